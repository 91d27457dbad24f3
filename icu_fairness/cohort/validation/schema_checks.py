"""Validate the merged rows against the cohort's schema, with error messages that quote no patient value."""

import pandas as pd
from pandera.errors import SchemaError, SchemaErrorReason, SchemaErrors

from icu_fairness.cohort.cell_sources import SOURCE_COLUMN
from icu_fairness.cohort.labels import compute_outcome_masks
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.cohort.query import get_pivot_hint
from icu_fairness.cohort.validation import blocking_issues, schema
from icu_fairness.errors import DataValidationError, ErrorCollector, format_spelling_hint
from icu_fairness.study import EXTRACT_COLUMN, Study
from icu_fairness.study.config_source import format_section, select_wording
from icu_fairness.types.result import Attrition

CHECK_DESCRIPTIONS = {
    "columns_present": "Every column that the study names is there, with the type that it needs.",
    "one_row_a_stay": "There is one row per stay: no join multiplied a stay.",
    "values_valid": "Every outcome is listed in the study or empty, and every number and score is in range.",
    "has_deaths": "There are stays with the outcome, and stays without it.",
    "no_outcome_leak": "No feature leaks the outcome.",
    **blocking_issues.BLOCKING_CHECK_DESCRIPTIONS,
}
_JOIN_FAN_OUT_HINT = (
    "A join multiplies stays when a table has several rows for one: filter or aggregate it in cohort.sql."
)


def validate_rows(merged: MergedRows, study: Study, error_collector: ErrorCollector) -> Study:
    """Add an error to `error_collector` for each violation of the schema. It applies to stays to predict too.

    Return `study` without the columns that are absent or have the wrong type, so that later checks can still run. Raise
    at once if the outcome is such a column.
    """
    schema_errors = _collect_schema_errors(merged.rows, study)
    column_errors = dict(filter(None, (_describe_column_error(error, merged, study) for error in schema_errors)))
    for message in column_errors.values():
        error_collector.add_error(DataValidationError("columns_present", message))
    with error_collector.collect_errors():
        _check_no_join_fan_out(merged.attrition, study)
    cell_errors = [
        _convert_cell_error(error, merged, study)
        for error in schema_errors
        if error.schema.name in merged.rows and error.schema.name not in column_errors and error.check is not None
    ]
    check_names = list(CHECK_DESCRIPTIONS)
    for cell_error in sorted(filter(None, cell_errors), key=lambda error: check_names.index(error.check_name)):
        error_collector.add_error(cell_error)
    if study.cohort.outcome in column_errors:
        error_collector.raise_if_any()
    return _limit_study_to_columns(study, set(study.required_columns) - set(column_errors))


def validate_outcomes(rows: pd.DataFrame, outcomes: pd.Series, study: Study, error_collector: ErrorCollector) -> None:
    """Add an error if either outcome class is empty, or a score is all missing or not on its declared scale."""
    event = study.cohort.event
    class_names = ("deaths", "survivors")
    if not event.is_death:
        class_names = f"stay with {event.name}", f"stay without {event.name}"
    masks = compute_outcome_masks(outcomes, study)
    for mask, key, class_name in zip(masks, study.cohort.outcome_keys, class_names, strict=True):
        if not mask.any():
            message = (
                f"The cohort has no {class_name}: none of its {len(rows):,} rows has an outcome that cohort.{key} "
                "lists. Check that list, and the joins and filters of cohort.sql."
            )
            error_collector.add_error(DataValidationError("has_deaths", message))
    for name, score in study.scores.items():
        values = rows[score.column][outcomes != ""]
        if values.isna().all():
            message = f"No stay with a known outcome has scores.{name}. Check its column and join."
            error_collector.add_error(DataValidationError("values_valid", message))
        elif score.scale != "points" and _is_flag(values.dropna()):
            message = (
                f"scores.{name} has only the values 0 and {values.max():g}, so it is a flag and not a risk. Set "
                f'scale = "points" and threshold = {values.max():g}{format_section(f"scores.{name}")}.'
            )
            error_collector.add_error(DataValidationError("values_valid", message))
        elif score.scale == "percent" and values.max() <= 1:
            message = f"scores.{name} is declared in percent, but is never above 1. Remove scale."
            error_collector.add_error(DataValidationError("values_valid", message))


def _is_flag(values: pd.Series) -> bool:
    return values.max() in (1, 100) and values.min() == 0 and bool(values.isin([0, values.max()]).all())


def _collect_schema_errors(rows: pd.DataFrame, study: Study) -> list[SchemaError]:
    """Return pandera's errors. Their messages quote patient values, so never show or raise them."""
    try:
        schema.build_cohort_schema(study).validate(schema.cast_to_schema_types(rows, study), lazy=True, inplace=True)
    except SchemaErrors as errors:
        return errors.schema_errors
    return []


def _describe_column_error(error: SchemaError, merged: MergedRows, study: Study) -> tuple[str, str] | None:
    """Return the column and a message if `error` is about a column that is absent or has the wrong type."""
    if error.reason_code == SchemaErrorReason.COLUMN_NOT_IN_DATAFRAME:
        column = error.failure_cases
        hint = format_spelling_hint(column, merged.all_columns) or " Fix the name, or select the column in cohort.sql."
        hint += get_pivot_hint(study.sql)
        key = study.required_columns[column]
        return column, f'The cohort has no column "{column}", which {key} in study.toml names.{hint}'
    column = error.schema.name
    if error.reason_code == SchemaErrorReason.WRONG_DATATYPE:
        if column == study.cohort.date:
            return column, f'cohort.date is "{column}", which is not a date. {_format_type_fix("dates")}'
        reason = schema.get_required_numeric_columns(study)[column]
        return column, f'"{column}" is not a number, but {reason}. {_format_type_fix("numbers")}'
    if error.reason_code == SchemaErrorReason.DATAFRAME_CHECK and error.check.name == schema.NUMBER_OR_TEXT_CHECK:
        fix = "Convert it to a number in cohort.sql, or remove it."
        return column, f'The feature "{column}" is a date or a duration. {fix}'
    return None


def _format_type_fix(type_key: str) -> str:
    return select_wording(
        for_file=f"List it in its table's {type_key}.", for_arguments=f"Convert the column to {type_key}."
    )


def _convert_cell_error(error: SchemaError, merged: MergedRows, study: Study) -> DataValidationError | None:
    """Return an error that counts the invalid rows and carries them, for the quarantine, outside its message."""
    column, check_name = error.schema.name, "values_valid"
    invalid_rows = merged.rows.loc[error.failure_cases["index"].sort_values()]
    if error.reason_code == SchemaErrorReason.SERIES_CONTAINS_NULLS:
        check_name = "one_row_a_stay"
        cause = "the stay is empty. Fill it in, or begin cohort.sql with the table that has every stay."
    elif error.reason_code == SchemaErrorReason.SERIES_CONTAINS_DUPLICATES:
        check_name, invalid_rows = (
            "one_row_a_stay",
            invalid_rows.dropna(subset=column),
        )  # empty stays have their own message
        cause = (
            f"the same stay appears more than once. {_JOIN_FAN_OUT_HINT} If extracts repeat stays, give their table a "
            f"key. If hospitals use the same numbers, select {EXTRACT_COLUMN} || ' ' || {column} in cohort.sql, as the "
            "stay."
        )
    elif error.check.name == schema.IS_IN_CHECK:
        fix = select_wording(for_file="to its table's missing", for_arguments="make it NaN")
        cause = (
            f"the outcome is a value that the study does not list. Add it to {' or '.join(study.cohort.outcome_keys)}"
            f"{format_section('cohort')} or, if it means that the outcome is not known yet, {fix}."
        )
    elif error.check.name == schema.IN_RANGE_CHECK:
        name = next(name for name, score in study.scores.items() if score.column == column)
        fix = select_wording(for_file="add it to the key missing of its table", for_arguments="make it NaN")
        cause = (
            f"the score is outside 0 to {error.check.statistics['max_value']}. If it is in percent or points, add "
            f'scale = "percent" or "points"{format_section(f"scores.{name}")}. If a code such as -1 stands for no '
            f"score, {fix}."
        )
    else:
        cause = "the number is infinite. Fix cohort.sql."
    if invalid_rows.empty:
        return None
    location = ""
    if source := merged.provenance.cell_sources.get(column):
        invalid_rows = invalid_rows.assign(**{SOURCE_COLUMN: source.locate_cells(invalid_rows, column)})
        location = next((f", such as {item}" for item in invalid_rows[SOURCE_COLUMN].dropna()), "")
    return DataValidationError(
        check_name,
        f'{len(invalid_rows):,} of the cohort\'s rows{location}, in column "{column}": {cause}',
        invalid_rows,
    )


def _limit_study_to_columns(study: Study, columns: set[str]) -> Study:
    cohort = study.cohort
    cleared_roles = {role: None for role in ("stay", "patient", "date") if getattr(cohort, role) not in columns}
    features = [feature for feature in cohort.features if feature in columns]
    return study.model_copy(
        update={
            "cohort": cohort.model_copy(update={"features": features, **cleared_roles}),
            "groups": {name: attribute for name, attribute in study.groups.items() if attribute.column in columns},
            "scores": {name: score for name, score in study.scores.items() if score.column in columns},
        }
    )


def _check_no_join_fan_out(attrition: Attrition, study: Study) -> None:
    """Raise if a join multiplies the lead table's rows. With a stay column, its uniqueness check covers this."""
    for table in attrition.tables:
        lead_row_count = (table.kept or 0) - (attrition.left_out or 0)
        if not study.cohort.stay and table.table == attrition.lead_table and (attrition.rows or 0) > lead_row_count:
            raise DataValidationError(
                "one_row_a_stay",
                f'cohort.sql turns {lead_row_count:,} rows of "{table.table}" into {attrition.rows:,}. '
                f"{_JOIN_FAN_OUT_HINT} "
                "If each of the new rows is a stay, set stay under [cohort] to the column that identifies it.",
            )
