"""Infer each column's role in the study: stay, patient, date, outcome, attribute, score or candidate feature."""

from dataclasses import dataclass

import pandas as pd

from icu_fairness.cohort.batches import MAX_CATEGORICAL_CARDINALITY
from icu_fairness.cohort.labels import convert_to_labels
from icu_fairness.cohort.validation.leakage import detect_target_leakage
from icu_fairness.commands.init.column_profile import ColumnProfile
from icu_fairness.commands.init.joins import JoinPlan
from icu_fairness.commands.init.name_patterns import (
    NamePattern,
    is_identifier_name,
    is_outcome_name,
    is_post_outcome_name,
)
from icu_fairness.commands.init.redcap import CheckboxGroup, find_checkbox_groups

_MAX_OUTCOME_CANDIDATES = 4
_MIN_PATIENT_COUNT = 20
_MAX_AGE_YEARS = 120


@dataclass(frozen=True, repr=False)
class ColumnRoles:
    """The template's input. A role is None if no column certainly has it, and the draft then lists its candidates."""

    stay: str | None
    patient: str | None
    patient_candidates: list[str]
    date: str | None
    outcome_candidates: list[ColumnProfile]
    is_readmission: bool
    sex: ColumnProfile | None
    sex_candidates: list[ColumnProfile]
    age: str | None
    is_age_banded: bool
    age_candidates: list[str]
    ethnicities: list[str]
    ethnicity_candidates: list[str]
    checkbox_groups: list[CheckboxGroup]
    scores: list[str]
    survival_scores: list[str]  # the scores for which higher is safer
    computed_columns: dict[str, str]  # SQL expression by column name
    features: dict[str, str]  # the comment on each candidate feature, which may be empty
    excluded_columns: dict[str, list[str]]  # the remaining columns, by the reason for their exclusion


def infer_column_roles(join: JoinPlan) -> ColumnRoles:
    columns = [join.get_column(name) for name in join.tables_by_column]
    categorical_columns = [column for column in columns if column.has_low_cardinality]
    outcomes = [column for column in categorical_columns if _is_outcome_candidate(column)]
    date = min(
        join.base_table.stay_date_columns, key=lambda name: not NamePattern.STAY.matches_name(name), default=None
    )
    censored_names = [column.name for column in columns if column.kind == "censored number"]
    computed_columns = {name: _build_censored_number_cast(join.get_qualified_name(name)) for name in censored_names}
    sex_candidates = [column for column in categorical_columns if NamePattern.SEX.matches_name(column.name)]
    age_candidates = [
        column for column in columns if NamePattern.AGE.matches_name(column.name) and column.kind != "empty"
    ]
    age_column = _select_age_column(age_candidates)
    age = age_column.name if age_column else None
    birth_date_names = [
        column.name for column in columns if NamePattern.BIRTH.matches_name(column.name) and column.kind == "date"
    ]
    if not age and birth_date_names and date:
        age = "age_in_years"
        birth_date, stay_date = join.get_qualified_name(birth_date_names[0]), join.get_qualified_name(date)
        computed_columns[age] = f"date_sub('year', {birth_date}, {stay_date})"
    checkbox_groups = find_checkbox_groups(columns)
    computed_columns |= {group.name: group.render_sql(join) for group in checkbox_groups}
    checkbox_names = {checkbox.name for group in checkbox_groups for checkbox in group.columns_by_choice.values()}
    ethnicity_columns = [
        column
        for column in categorical_columns
        if NamePattern.ETHNICITY.matches_name(column.name) and column.name not in checkbox_names
    ]
    patient_candidates = _find_patient_id_candidates(columns)
    scores = [column.name for column in columns if column.kind == "number" and _is_risk_score(column)]
    features, excluded_columns = _classify_feature_candidates(join, outcomes, scores)
    return ColumnRoles(
        stay=join.base_table.key,
        patient=_select_patient_id_column(patient_candidates, join),
        patient_candidates=patient_candidates,
        date=None if date and _has_shifted_dates(join.get_column(date)) else date,
        outcome_candidates=outcomes,
        is_readmission=bool(outcomes) and all(NamePattern.READMISSION.matches_name(column.name) for column in outcomes),
        sex=_select_unique_match(sex_candidates, NamePattern.SEX),
        sex_candidates=sex_candidates,
        age=age,
        is_age_banded=bool(age_column and age_column.contains_ranges),
        age_candidates=[column.name for column in age_candidates],
        ethnicities=[
            column.name for column in ethnicity_columns if NamePattern.ETHNICITY.matches_entire_name(column.name)
        ],
        ethnicity_candidates=[
            column.name for column in ethnicity_columns if not NamePattern.ETHNICITY.matches_entire_name(column.name)
        ],
        checkbox_groups=checkbox_groups,
        scores=scores,
        survival_scores=list(filter(NamePattern.SURVIVAL.matches_name, scores)),
        computed_columns=computed_columns,
        features=features | {name: "" for name in computed_columns if name not in join.tables_by_column},
        excluded_columns=excluded_columns,
    )


def _is_outcome_candidate(column: ColumnProfile) -> bool:
    # A column that is filled only for deaths, such as the certifying doctor, is not an outcome, and the draft must not
    # quote its values.
    return is_outcome_name(column.name) and column.cells.notna().mean() > 0.5


def _find_patient_id_candidates(columns: list[ColumnProfile]) -> list[str]:
    """Return the possible patient ID columns. A low-cardinality one would merge all stays into a few patients."""
    return [
        column.name
        for column in columns
        if NamePattern.PATIENT.matches_name(column.name) and not NamePattern.STAY.matches_name(column.name)
        if (column.is_join_key or column.kind == "identifier") and not column.contains_multiword_text
        if len(column.distinct_values) > _MIN_PATIENT_COUNT
    ]


def _select_patient_id_column(candidates: list[str], join: JoinPlan) -> str | None:
    """Among the `candidates` named only as a patient ID, return the most complete, if they all map one-to-one."""
    id_names = [name for name in candidates if is_identifier_name(name, NamePattern.PATIENT.matches_name)]
    if not id_names:
        return None
    rows = join.select_columns(id_names)
    id_combinations = rows.dropna().drop_duplicates()
    return str(rows.count().idxmax()) if all(id_combinations[name].is_unique for name in id_names) else None


def _build_censored_number_cast(column: str) -> str:
    return f"try_cast(replace(trim({column}, '<>=+ '), ',', '.') as double)"


def _select_unique_match(candidates: list[ColumnProfile], pattern: NamePattern) -> ColumnProfile | None:
    """Return the candidate whose entire name matches `pattern`, if there is exactly one."""
    matches = [column for column in candidates if pattern.matches_entire_name(column.name)]
    return matches[0] if len(matches) == 1 else None


def _select_age_column(candidates: list[ColumnProfile]) -> ColumnProfile | None:
    """Select an age in years or else in bands. Return None if a unit column shows that some ages are not in years."""
    if any(NamePattern.UNIT.matches_name(column.name) for column in candidates):
        return None
    in_years = list(filter(_is_plausible_age_in_years, candidates))
    in_bands = [column for column in candidates if column.contains_ranges]
    return _select_unique_match(in_years, NamePattern.AGE) or _select_unique_match(in_bands, NamePattern.AGE)


def _is_plausible_age_in_years(column: ColumnProfile) -> bool:
    """Return whether the values can be years. A low-cardinality numeric column holds codes of age bands."""
    if column.kind != "number":
        return column.kind == "censored number"
    return (
        len(column.distinct_values) > MAX_CATEGORICAL_CARDINALITY
        and column.distinct_numbers.quantile(0.9) <= _MAX_AGE_YEARS
    )


def _has_shifted_dates(column: ColumnProfile) -> bool:
    """Return whether the median date is in the future. De-identification often shifts dates, which breaks trends."""
    return next(iter(column.dates_by_order.values())).to_pandas().dt.tz_localize(None).median() > pd.Timestamp.now()


def _is_risk_score(column: ColumnProfile) -> bool:
    values = column.distinct_numbers[column.distinct_numbers != -1]
    min_cardinality = 20 if NamePattern.RISK.matches_name(column.name) else 200
    return bool(values.between(0, 1).all()) and len(values) > min_cardinality


def _classify_feature_candidates(
    join: JoinPlan, outcomes: list[ColumnProfile], scores: list[str]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return the values of `ColumnRoles.features` and `ColumnRoles.excluded_columns`."""
    reasons = {"identifier": "Identifiers", "free text": "Free text", "date": "Dates", "empty": "Empty or constant"}
    remarks = {"mostly numbers": "mostly numbers: list it in numbers, and check will name the other cells"}
    leaking_names = _detect_leaking_columns(join, outcomes)
    features: dict[str, str] = {}
    excluded_columns: dict[str, list[str]] = {}
    for column in map(join.get_column, join.tables_by_column):
        kind = "empty" if column.cells.nunique(dropna=False) < 2 else column.kind
        if column.name in scores:
            reason = "Risks, to audit as scores"
        elif any(column is outcome for outcome in outcomes):
            reason = "Outcomes"
        elif column.name in leaking_names or _is_post_outcome_column(column.name, join):
            reason = reasons.get(kind, "Suspected leaks")
        elif kind in reasons:
            reason = reasons[kind]
        else:
            cardinality_remark = f"{len(column.distinct_values):,} categories" if kind == "category" else ""
            features[column.name] = remarks.get(kind, cardinality_remark)
            continue
        excluded_columns.setdefault(reason, []).append(column.name)
    return features, excluded_columns


def _is_post_outcome_column(name: str, join: JoinPlan) -> bool:
    """Judge by the column's name, and by the name of its table if that is joined, such as a death register."""
    table = join.tables_by_column[name]
    return is_post_outcome_name(name) or (table is not join.base_table and is_post_outcome_name(table.name))


def _detect_leaking_columns(join: JoinPlan, outcomes: list[ColumnProfile]) -> set[str]:
    """Return the columns with target leakage for any of `outcomes`.

    The positive label is not known yet, so each outcome's second and third most frequent labels are tested.
    """
    names = [name for name in join.tables_by_column if join.get_column(name).kind in ("number", "category")]
    rows, leaking_names = join.select_columns(names), set[str]()
    numeric_names = [name for name in names if join.get_column(name).kind == "number"]
    typed_rows = rows.assign(**{name: join.get_column(name).parse_numbers(rows[name]) for name in numeric_names})
    for outcome in sorted(outcomes, key=lambda column: len(column.distinct_values))[:_MAX_OUTCOME_CANDIDATES]:
        labels = convert_to_labels(rows[outcome.name])
        has_common_label = labels.isin(outcome.common_labels).to_numpy()
        for label in outcome.common_labels[1:3]:
            y_true = (labels == label).to_numpy()[has_common_label]
            leaking_names |= set(detect_target_leakage(typed_rows[has_common_label], y_true))
    return leaking_names
