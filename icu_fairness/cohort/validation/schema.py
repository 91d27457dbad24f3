"""The cohort's pandera schema, generated from the study."""

import numpy as np
import pandas as pd
import pandera.pandas as pa
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from icu_fairness.cohort.labels import normalize_outcome_labels
from icu_fairness.study import Study

NUMBER_DTYPE, DATE_DTYPE = "float64", "datetime64[ns]"
# The names of the pandera checks.
IN_RANGE_CHECK = "in_range"
IS_IN_CHECK = "isin"
FINITE_CHECK = "finite"
NUMBER_OR_TEXT_CHECK = "number_or_text"


def build_cohort_schema(study: Study) -> pa.DataFrameSchema:
    """Return the schema for rows from `cast_to_schema_types`. A feature keeps the type that cohort.sql gives it."""
    cohort = study.cohort
    dtypes = dict.fromkeys(get_required_numeric_columns(study), NUMBER_DTYPE)
    if cohort.date:
        dtypes[cohort.date] = DATE_DTYPE
    checks: dict[str, list[pa.Check]] = {column: [] for column in study.required_columns}
    if not cohort.has_outcome_wildcard:
        checks[cohort.outcome].append(pa.Check.isin(cohort.outcome_labels))
    for score in study.scores.values():
        if score.scale != "points":
            checks[score.column].append(pa.Check.in_range(0, 100 if score.scale == "percent" else 1))
    for feature in cohort.features:
        checks[feature].append(pa.Check(_is_number_or_text, name=NUMBER_OR_TEXT_CHECK, error="number or text"))
    for column in study.required_columns.keys() - {cohort.outcome, cohort.date}:
        checks[column].append(pa.Check(_is_finite, name=FINITE_CHECK, error="not infinite"))
    columns = {
        column: pa.Column(
            dtypes.get(column),
            checks[column],
            required=True,
            nullable=column != cohort.stay,
            unique=column == cohort.stay,
            description=f"Named by {key} in study.toml.",
        )
        for column, key in study.required_columns.items()
    }
    return pa.DataFrameSchema(columns, name="cohort")


def get_required_numeric_columns(study: Study) -> dict[str, str]:
    """Return the columns that must be numeric, each with the reason, for error messages."""
    banded = {group.column: f"groups.{name} has bands" for name, group in study.groups.items() if group.bands}
    return banded | {score.column: f"scores.{name} reads it" for name, score in study.scores.items()}


def cast_to_schema_types(rows: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Cast the required numeric columns to float, drop the date's time zone, and normalize the outcome's labels.

    Text is never converted to a number. pandera's own coercion is not used, since it would turn a missing outcome into
    an event.
    """
    converted = {
        column: rows[column].to_numpy(dtype=float, na_value=np.nan)
        for column in get_required_numeric_columns(study)
        if column in rows and is_numeric_dtype(rows[column])
    }
    date, outcome = study.cohort.date, study.cohort.outcome
    if date and date in rows and is_datetime64_any_dtype(rows[date]):
        converted[date] = rows[date].dt.tz_localize(None)
    if outcome in rows:
        labels = normalize_outcome_labels(rows[outcome], study.cohort.outcome_labels)
        converted[outcome] = labels.cat.remove_categories("")
    return rows.assign(**converted)


def _is_number_or_text(cells: pd.Series) -> bool:
    return cells.dtype.kind not in "mM"


def _is_finite(cells: pd.Series) -> pd.Series | bool:
    return ~np.isinf(cells) if cells.dtype.kind == "f" else True
