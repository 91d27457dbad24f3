"""Escaping against CSV injection, for files that are opened in a spreadsheet."""

import pandas as pd


def to_escaped_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, with an apostrophe before text that would run as a formula. Numbers are unchanged."""
    text_columns = table.select_dtypes(include=["object", "str", "category"]).astype("string")
    escaped_table = table.assign(**{name: _escape_formulas(cells) for name, cells in text_columns.items()})
    return escaped_table.to_csv(
        index=False, header=list(_escape_formulas(table.columns.to_series())), lineterminator="\n"
    )


def _escape_formulas(cells: pd.Series) -> pd.Series:
    return cells.str.replace(r"^(\s*[=+@-]|[\t\r])", r"'\1", regex=True)
