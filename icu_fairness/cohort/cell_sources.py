"""Find the file and the line of a cohort's invalid cells."""

from dataclasses import dataclass

import pandas as pd
import pyarrow.parquet as pq

from icu_fairness.storage.workspace import RawFile

SOURCE_COLUMN = "_source"  # added to the rejected rows


@dataclass(frozen=True)
class CellSource:
    """The column of a table that a cohort's column copies."""

    files: list[RawFile]  # oldest first
    column: str
    identifying_columns: dict[str, str]  # the table's column by the cohort's, for the stay and the patient

    def locate_cells(self, rows: pd.DataFrame, cohort_column: str) -> pd.Series:
        """Return "file, line N" for each of `rows`: the newest file's first row with its value and identifiers."""
        names = self.identifying_columns | {cohort_column: self.column}
        locations = pd.Series(None, index=rows.index, dtype="str")
        for file in reversed(self.files):
            if locations.notna().all() or not set(names.values()) <= set(pq.read_schema(file.parquet_path).names):
                continue
            cells = pd.read_parquet(file.parquet_path, columns=list(set(names.values())))
            cells = pd.DataFrame({name: _to_text(cells[source]) for name, source in names.items()}).drop_duplicates()
            keys = rows.loc[locations.isna(), list(names)].apply(_to_text)
            matches = keys.reset_index(names="__cohort_row").merge(cells.reset_index(names="__file_row"))
            if len(matches):
                get_location = file.load_row_locator()
                locations[matches["__cohort_row"].to_numpy()] = [
                    f"{file.name}, {get_location(row)}" for row in matches["__file_row"]
                ]
        return locations


def _to_text(cells: pd.Series) -> pd.Series:
    """The merge rewrites an identifier such as 4.0 as 4."""
    return cells.astype("str").str.replace(r"[.,]0+$", "", regex=True)
