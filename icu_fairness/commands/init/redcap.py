"""Recognize two layouts of REDCap exports: one column per checkbox, and extra rows for repeated forms or events."""

import re
from dataclasses import dataclass, replace

import pandas as pd

from icu_fairness.commands.init.column_profile import ColumnProfile
from icu_fairness.commands.init.joins import JoinPlan
from icu_fairness.commands.init.name_patterns import NamePattern, is_outcome_name
from icu_fairness.commands.init.tables import TableDraft
from icu_fairness.types.sql import quote_literal

_CHECKBOX_NAME_PATTERN = re.compile(
    r"(?P<attribute>.+?)(?:___| \(choice=)(?P<choice>.+?)\)?|(?P<word>[^\W_]+)[_ .](?P<rest>.+)"
)
_CHECKED_BY_UNCHECKED = {"0": "1", "unchecked": "Checked", "false": "true", "no": "Yes", "não": "Sim"}
_CHECKED_VALUES = {value.lower() for value in _CHECKED_BY_UNCHECKED.values()}
_UNCHECKED_VALUES = set(_CHECKED_BY_UNCHECKED)


@dataclass(frozen=True, repr=False)
class CheckboxGroup:
    """The checkbox columns that together encode one attribute, such as race."""

    name: str  # of the computed column that combines them
    columns_by_choice: dict[str, ColumnProfile]

    def render_sql(self, join: JoinPlan) -> str:
        """Render an expression for the checked choices, such as "2" or "1+3", which is null if none is checked."""
        cases = [
            f"case when {join.get_qualified_name(column.name)} = {quote_literal(_get_checked_value(column))} "
            f"then {quote_literal(choice)} end"
            for choice, column in self.columns_by_choice.items()
        ]
        return "nullif(concat_ws('+',\n           " + ",\n           ".join(cases) + "), '')"


def find_checkbox_groups(columns: list[ColumnProfile]) -> list[CheckboxGroup]:
    """Return the checkbox groups of race or ethnicity. Other checkboxes, such as diagnoses, stay separate features."""
    checkboxes_by_attribute: dict[str, dict[str, ColumnProfile]] = {}
    for column in filter(_is_checkbox_column, columns):
        if match := _CHECKBOX_NAME_PATTERN.fullmatch(column.name):
            attribute = match["attribute"] or match["word"]
            if NamePattern.ETHNICITY.matches_name(attribute):
                checkboxes_by_attribute.setdefault(attribute, {})[match["choice"] or match["rest"]] = column
    existing_names = {column.name for column in columns}
    return [
        CheckboxGroup(f"{attribute}_checked" if attribute in existing_names else attribute, checkboxes)
        for attribute, checkboxes in checkboxes_by_attribute.items()
        if len(checkboxes) > 1
    ]


def _is_checkbox_column(column: ColumnProfile) -> bool:
    return 0 < len(column.distinct_values) <= 2 and bool(
        column.distinct_values.str.lower().isin(_CHECKED_VALUES | _UNCHECKED_VALUES).all()
    )


def _get_checked_value(column: ColumnProfile) -> str:
    """Return the value that means checked in `column`. If no row is checked, derive it from the unchecked value."""
    checked = next((cell for cell in column.distinct_values if cell.lower() in _CHECKED_VALUES), None)
    return checked or _CHECKED_BY_UNCHECKED[column.distinct_values[0].lower()]


@dataclass(frozen=True, repr=False)
class PrimaryRows:
    """A table reduced to one row per record."""

    table: TableDraft  # without the rows of repeated forms
    repeat_marker: str | None = None  # the column that is non-null only in the rows of repeated forms
    # true if filtering cannot give one row per stay with its outcome; `table` is then unfiltered
    is_ambiguous: bool = False


def select_primary_rows(table: TableDraft) -> PrimaryRows:
    """Drop the rows of repeated forms from `table`, if it is a REDCap export and that leaves one row per record."""
    markers = [
        name for name in table.rows if NamePattern.REDCAP_REPEAT.matches_name(name) and table.rows[name].notna().any()
    ]
    if not markers and not any(map(NamePattern.REDCAP_EVENT.matches_name, table.rows)):
        return PrimaryRows(table)
    marker = max(markers, key=lambda name: table.rows[name].count(), default=None)
    is_primary = table.rows[marker].isna() if marker else table.file_indices.notna()
    repeat_outcomes = table.rows.loc[~is_primary, list(filter(is_outcome_name, table.rows))]
    record_ids = table.rows.iloc[:, 0]  # REDCap's first column is the record ID
    has_duplicates = pd.DataFrame({"file": table.file_indices, "record": record_ids})[is_primary].duplicated().any()
    if repeat_outcomes.notna().any(axis=None) or has_duplicates or not is_primary.any():
        return PrimaryRows(table, is_ambiguous=True)
    primary_table = replace(
        table,
        rows=table.rows[is_primary].reset_index(drop=True),
        file_indices=table.file_indices[is_primary].reset_index(drop=True),
    )
    return PrimaryRows(primary_table, marker)
