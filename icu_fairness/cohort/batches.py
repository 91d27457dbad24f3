"""Partition the cohort's rows into batches, by extract and by month, and summarize a batch for comparison."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from icu_fairness.cohort.cell_sources import CellSource
from icu_fairness.storage.workspace import RawFile
from icu_fairness.study import UNKNOWN_GROUP, Study
from icu_fairness.types.arrays import FloatArray, IndexArray
from icu_fairness.types.months import truncate_to_months
from icu_fairness.types.patient_data import Stays

MIN_COMPARISON_SIZE = 25  # values; a smaller sample has too much sampling error
MAX_CATEGORICAL_CARDINALITY = 12  # a numeric column with at most this many unique values is categorical
LabelCounts = Counter[int]  # the row count by label code, without missing values
_MAX_SAMPLE_ROWS = 5_000
_QUANTILES = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


class QuantileSummary(NamedTuple):
    value_count: int
    p10: float
    p25: float
    median: float
    p75: float
    p90: float


@dataclass(frozen=True, repr=False)
class RowProvenance:
    """The files that the cohort's columns and rows come from. It is empty for an in-memory DataFrame."""

    files_by_column: dict[str, list[RawFile]] = field(default_factory=dict)  # the files of the column's table
    cell_sources: dict[str, CellSource] = field(default_factory=dict)  # of the columns that are not computed
    extract_files: list[RawFile] = field(default_factory=list)
    extract_index: IndexArray | None = None  # each row's index in `extract_files`, or -1
    correction_extracts: set[str] = field(default_factory=set)

    def describe_column_location(self, column: str) -> str:
        """Return the name of `column` and its files, as the subject of a message."""
        files = self.files_by_column.get(column, [])
        suffix = " and the earlier files" if len(files) > 1 else ""
        return f'The column "{column}" of {files[-1].name}{suffix}' if files else f'The column "{column}"'


@dataclass(frozen=True, repr=False)
class Batch:
    """The cohort's rows from one extract or one month."""

    name: str  # of the extract, or the month
    row_indices: IndexArray
    file_name: str | None = None  # None for a month
    is_correction: bool = False

    @property
    def sample_indices(self) -> IndexArray:
        """An evenly spaced sample of at most _MAX_SAMPLE_ROWS of `row_indices`."""
        return self.row_indices[:: len(self.row_indices) // _MAX_SAMPLE_ROWS + 1]

    def describe_location(self, column: str, provenance: RowProvenance) -> str:
        """Return the file that holds the batch's values of `column` or, for a month, that month."""
        files = provenance.files_by_column.get(column, [])
        if self.file_name:
            return next((file.name for file in files if file.extract == self.name), self.file_name)
        return f"{files[0].name} in {self.name}" if len(files) == 1 else f"the month {self.name}"


def partition_into_batches(provenance: RowProvenance, stays: Stays, row_order: IndexArray) -> list[list[Batch]]:
    """Return the partitionings that have several batches: by extract, then by month.

    Months show a change inside one file, such as a snapshot. Each batch's rows follow `row_order`, so that its sample
    does not depend on the order of rows in the files.
    """
    by_extract = []
    if provenance.extract_index is not None:
        traced_rows = row_order[provenance.extract_index[row_order] >= 0]
        for index, row_indices in _group_row_indices(provenance.extract_index, traced_rows).items():
            file = provenance.extract_files[index]
            by_extract.append(
                Batch(file.extract, row_indices, file.name, file.extract in provenance.correction_extracts)
            )
    months = truncate_to_months(stays.day)
    rows_by_month = _group_row_indices(months.astype(np.int64), row_order[~np.isnat(months)[row_order]])
    by_month = [Batch(str(months[row_indices[0]]), row_indices) for row_indices in rows_by_month.values()]
    return [batches for batches in (by_extract, by_month) if len(batches) > 1]


def _group_row_indices(keys: IndexArray, row_indices: IndexArray) -> dict[int, IndexArray]:
    """Group `row_indices` by their value in `keys`, and keep their order within each group."""
    codes, unique_keys = pd.factorize(keys[row_indices], sort=True, size_hint=1_024)
    narrow_codes = codes.astype(np.min_scalar_type(len(unique_keys)))  # a narrow integer type sorts faster
    sorted_rows = row_indices[np.argsort(narrow_codes, kind="stable")]
    return dict(zip(unique_keys.tolist(), np.split(sorted_rows, np.bincount(codes).cumsum()[:-1]), strict=False))


@dataclass(frozen=True, repr=False)
class ComparableColumns:
    """The columns whose values are compared between batches, by their names in the cohort."""

    numbers: dict[str, FloatArray]
    feature_codes: dict[str, IndexArray]  # -1 for an empty cell
    group_codes: dict[str, IndexArray]


def select_comparable_columns(rows: pd.DataFrame, stays: Stays, study: Study) -> ComparableColumns:
    """Return the features, scores and attributes, each as numbers or as categorical codes.

    An attribute is encoded by its groups, not its raw labels, so that listing both codings in its `values` fixes a
    recoding.
    """
    numbers = {name: cells.to_numpy() for name, cells in stays.features.items() if cells.dtype == float}
    banded_columns = [attribute.column for attribute in study.groups.values() if attribute.bands]
    for column in banded_columns + [score.column for score in study.scores.values()]:
        numbers[column] = rows[column].to_numpy(dtype=float, na_value=np.nan)
    feature_codes = {name: _encode_labels(cells, "") for name, cells in stays.features.items() if name not in numbers}
    for name, values in list(numbers.items()):
        if len(pd.unique(values[:: len(values) // _MAX_SAMPLE_ROWS + 1])) <= MAX_CATEGORICAL_CARDINALITY:
            feature_codes[name] = pd.factorize(numbers.pop(name))[0]
    group_codes = {
        attribute.column: _encode_labels(stays.groups[name], UNKNOWN_GROUP)
        for name, attribute in study.groups.items()
        if not attribute.bands
    }
    return ComparableColumns(numbers, feature_codes, group_codes)


def _encode_labels(labels: pd.Series, missing_label: str) -> IndexArray:
    return np.where(labels == missing_label, -1, labels.cat.codes)


def count_labels(codes: IndexArray) -> LabelCounts:
    return Counter(codes[codes >= 0].tolist())


def summarize_quantiles(values: FloatArray) -> QuantileSummary:
    """Return the count and quantiles of the finite `values`. The quantiles are NaN if there are none."""
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return QuantileSummary(0, *[np.nan] * len(_QUANTILES))
    return QuantileSummary(len(values), *values[(_QUANTILES * len(values)).astype(int)].tolist())
