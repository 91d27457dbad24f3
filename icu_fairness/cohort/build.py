"""Validate the merged rows, and convert them to a Cohort or to StaysToPredict."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from icu_fairness.cohort.hashing import (
    HashArray,
    apply_order_key,
    derive_order_key,
    draw_uniform_from_hashes,
    hash_rows,
    rehash_duplicates,
    sort_row_indices,
)
from icu_fairness.cohort.labels import (
    assign_groups,
    assign_sites,
    check_group_count,
    collapse_rare_categories,
    collect_raw_values_by_label,
    compute_outcome_masks,
    convert_to_labels,
    find_group_spellings,
    normalize_outcome_labels,
    resolve_reference_group,
)
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.cohort.validation.integrity import is_missing_identifier
from icu_fairness.cohort.validation.leakage import check_no_target_leakage
from icu_fairness.cohort.validation.runner import run_quality_checks
from icu_fairness.cohort.validation.schema_checks import validate_outcomes, validate_rows
from icu_fairness.errors import ErrorCollector
from icu_fairness.study import OTHER_GROUP, Study
from icu_fairness.types.calibration import normalize_score
from icu_fairness.types.floats import cast_to_float64_via_text
from icu_fairness.types.messages import Code, make_message
from icu_fairness.types.patient_data import Cohort, LabelledStays, RawValuesByLabel, Stays, StaysToPredict

_BANDED_SAMPLE_ROWS = 20_000


def build_cohort(merged: MergedRows, study: Study) -> Cohort:
    """Validate `merged` and build the cohort. All validation errors are collected and raised together."""
    merged, error_collector = _clean_merged_rows(merged, study), ErrorCollector()
    rows, notes = merged.rows, []
    study = validate_rows(merged, study, error_collector)
    outcomes = normalize_outcome_labels(rows[study.cohort.outcome], study.cohort.outcome_labels)
    validate_outcomes(rows, outcomes, study, error_collector)
    if not len(rows) or not (study.cohort.features or study.groups):
        error_collector.raise_if_any()
    stays, patient_hash, stay_hash = build_stays(rows, study)
    y_true, is_non_event = compute_outcome_masks(outcomes, study)
    is_pending = ~y_true & ~is_non_event
    if not (study.cohort.stay or study.cohort.patient):
        # Otherwise all stays with the same values, such as one group at one score, would be on one side of the split.
        sort_keys = pd.concat([pd.Series(stays.day, index=rows.index), stays.scores], axis=1, ignore_index=True)
        sort_keys = sort_keys.assign(site=rows.get(study.cohort.site or ""))
        patient_hash = rehash_duplicates(patient_hash, y_true + 2 * is_pending, sort_keys)

    # Sort the rows in a canonical order, which does not depend on how they were delivered.
    order_key = derive_order_key(stays, stay_hash, ~is_pending)
    row_order = sort_row_indices(
        patient=apply_order_key(patient_hash, order_key),
        stay=apply_order_key(stay_hash, order_key),
        y_true=y_true,
        is_pending=is_pending,
    )
    is_first_stay = np.ones(len(row_order), dtype=bool)
    if study.cohort.patient:  # otherwise two stays with the same values are still two patients
        is_first_stay[1:] = np.diff(patient_hash[row_order]) != 0
    patient_index = np.empty(len(row_order), dtype=np.intp)
    patient_index[row_order] = np.cumsum(is_first_stay) - 1
    stays = replace(stays, patient_index=patient_index)

    groups, references, min_cell = {}, {}, study.audit.min_cell
    for name, attribute in study.groups.items():
        with error_collector.collect_errors():
            collapsed_groups = collapse_rare_categories(stays.groups[name], patient_index, attribute, min_cell)
            check_group_count(collapsed_groups, name, attribute)
            groups[name] = collapsed_groups
            references[name] = resolve_reference_group(groups[name], y_true, name, attribute)
    site, site_count = None, 0
    if study.cohort.site in rows:
        with error_collector.collect_errors():
            site, site_count = assign_sites(rows[study.cohort.site], patient_index, min_cell)
    collapsed_stays = replace(stays, groups=pd.DataFrame(groups, index=rows.index), site=site)
    labelled = LabelledStays(collapsed_stays, y_true).select_rows(row_order[~is_pending[row_order]])
    with error_collector.collect_errors():
        notes = run_quality_checks(merged, LabelledStays(stays, y_true), is_pending, row_order, labelled, study)
    with error_collector.collect_errors():
        check_no_target_leakage(labelled, study.cohort.allow_leaks)
    error_collector.raise_if_any()
    # Pending stays are never sent to a worker, so sort them by unkeyed hashes, which no other stay can change.
    pending_order = np.flatnonzero(is_pending)[np.lexsort((stay_hash[is_pending], patient_hash[is_pending]))]
    hash_by_patient = patient_hash[row_order][is_first_stay]
    sampled_rows = rows.iloc[row_order[:: len(row_order) // _BANDED_SAMPLE_ROWS + 1]]
    return Cohort(
        labelled=labelled,
        pending=collapsed_stays.select_rows(pending_order),
        pending_ids=select_identifying_columns(rows.iloc[pending_order], study),
        patient_random_draw=draw_uniform_from_hashes(hash_by_patient, study.audit.seed, "split"),
        banded_values=_select_banded_columns(sampled_rows, study),
        excluded_pending_count=None if merged.excluded_outcomes is None else int(merged.excluded_outcomes.isna().sum()),
        references=references,
        spellings={
            name: find_group_spellings(rows[attribute.column], groups[name], attribute)
            for name, attribute in study.groups.items()
        },
        raw_feature_values={
            name: collect_raw_values_by_label(rows[name], labels)
            for name, labels in stays.features.items()
            if labels.dtype != float
        },
        raw_group_values={
            name: _drop_other_group(collect_raw_values_by_label(rows[attribute.column], groups[name]))
            for name, attribute in study.groups.items()
            if not attribute.bands
        },
        attrition=merged.attrition,
        notes=[*merged.notes, *notes],
        site_count=site_count,
    )


def build_stays_to_predict(merged: MergedRows, audited: Stays, study: Study) -> StaysToPredict:
    """Validate `merged`, ignoring its outcomes. Groups get the spelling that they have in `audited`."""
    merged, error_collector = _clean_merged_rows(merged, study), ErrorCollector()
    rows = merged.rows.assign(**{study.cohort.outcome: None})
    validate_rows(replace(merged, rows=rows), study, error_collector)
    error_collector.raise_if_any()
    known_groups = {name: list(labels.cat.categories) for name, labels in audited.groups.items()}
    stays = build_stays(rows, study, known_groups)[0]
    column_locations = {column: merged.provenance.describe_column_location(column) for column in rows}
    return StaysToPredict(
        select_identifying_columns(rows, study),
        stays,
        merged.attrition.left_out or 0,
        _select_banded_columns(rows, study),
        column_locations,
    )


def _drop_other_group(values_by_group: RawValuesByLabel) -> RawValuesByLabel:
    return {group: values for group, values in values_by_group.items() if group != OTHER_GROUP}


def _select_banded_columns(rows: pd.DataFrame, study: Study) -> pd.DataFrame:
    columns = [attribute.column for attribute in study.groups.values() if attribute.bands]
    return pd.DataFrame({column: _coerce_to_float_or_labels(rows[column]) for column in columns})


def _clean_merged_rows(merged: MergedRows, study: Study) -> MergedRows:
    """Widen float32 columns by their decimal text, and replace placeholder identifiers such as "NULL" with nulls."""
    rows, notes = merged.rows, list(merged.notes)
    float32_columns = [name for name, cells in rows.items() if cells.dtype.kind == "f" and cells.dtype.itemsize == 4]
    cleaned_columns = {
        name: cast_to_float64_via_text(pa.array(rows[name])).to_numpy(zero_copy_only=False) for name in float32_columns
    }
    for column in filter(None, {study.cohort.stay, study.cohort.patient}):
        if column in rows and (is_placeholder := is_missing_identifier(rows[column])).any():
            cleaned_columns[column] = rows[column].mask(is_placeholder)
            notes.append(make_message(Code.PLACEHOLDER_PATIENT, column=column))  # a null stay fails validation
    return replace(merged, rows=rows.assign(**cleaned_columns), notes=notes)


def build_stays(
    rows: pd.DataFrame, study: Study, known_groups: dict[str, list[str]] | None = None
) -> tuple[Stays, HashArray, HashArray]:
    """Return the stays in the order of `rows`, the patient hashes and the stay hashes.

    `patient_index` treats each stay as a separate patient. `known_groups` has the preferred spellings, by attribute.
    """
    features = pd.DataFrame(
        {name: _coerce_to_float_or_labels(rows[name]) for name in study.cohort.features}, index=rows.index
    )
    groups = {
        name: assign_groups(rows[attribute.column], attribute, (known_groups or {}).get(name, []))
        for name, attribute in study.groups.items()
    }
    scores = {
        name: normalize_score(_coerce_to_float_or_labels(rows[score.column]).to_numpy(), score.scale, score.higher_is)
        for name, score in study.scores.items()
    }
    stay_hash, patient_hash = _hash_stays_and_patients(rows, features, study)
    stays = Stays(
        features=features,
        groups=pd.DataFrame(groups),
        scores=pd.DataFrame(scores, index=rows.index),
        day=_extract_dates(rows, study),
        patient_index=np.arange(len(rows)),
        random_draw=draw_uniform_from_hashes(stay_hash, study.audit.seed, "flag"),
    )
    return stays, patient_hash, stay_hash


def select_identifying_columns(rows: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Return the stay and patient columns or, if there is no stay column, all required columns but the outcome."""
    cohort = study.cohort
    input_columns = [column for column in study.required_columns if column != cohort.outcome]
    columns = [cohort.stay, cohort.patient] if cohort.stay else input_columns
    return rows[[column for column in dict.fromkeys(columns) if column]].reset_index(drop=True)


def _coerce_to_float_or_labels(cells: pd.Series) -> pd.Series:
    if is_numeric_dtype(cells):
        return pd.Series(cells.to_numpy(dtype=float, na_value=np.nan) + 0.0, index=cells.index)  # -0.0 becomes 0.0
    return convert_to_labels(cells)


def _extract_dates(rows: pd.DataFrame, study: Study) -> NDArray[np.datetime64]:
    if not study.cohort.date:
        return np.full(len(rows), "NaT", dtype="datetime64[D]")
    return rows[study.cohort.date].dt.tz_localize(None).to_numpy().astype("datetime64[D]")


def _hash_stays_and_patients(rows: pd.DataFrame, features: pd.DataFrame, study: Study) -> tuple[HashArray, HashArray]:
    """Return a hash of each stay and of its patient. Neither depends on the outcome.

    Without a stay column, a stay is identified by its values. A stay without a patient is its own patient.
    """
    stay, patient = study.cohort.stay, study.cohort.patient
    if stay:
        stay_hash = hash_rows(rows[[stay]])
    else:
        extra_columns = [attribute.column for attribute in study.groups.values()] + ([patient] if patient else [])
        if not study.cohort.features:  # a hash of the groups alone would put a whole group on one side of the split
            extra_columns += [score.column for score in study.scores.values()]
        stay_hash = hash_rows(
            features.assign(**{column: _coerce_to_float_or_labels(rows[column]) for column in extra_columns})
        )
    if not patient:
        return stay_hash, stay_hash
    return stay_hash, np.where(rows[patient].isna(), ~stay_hash, hash_rows(rows[[patient]]))
