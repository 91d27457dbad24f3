"""Find the batch at which a column changes its convention, that is, its unit or its coding.

unit_changes.py and recoding.py each supply a summary of a batch and a test of whether two summaries differ.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from icu_fairness.cohort.batches import MIN_COMPARISON_SIZE, Batch, RowProvenance
from icu_fairness.cohort.validation.blocking_issues import EXTRACTS_AGREE, BlockingIssue
from icu_fairness.types.arrays import IndexArray

SummaryT = TypeVar("SummaryT")

MIN_BATCH_VALUE_COUNT = 5
MAX_CHANGE_POINTS = 2  # a column with more, such as the week of the year, is taken to vary by design
CONVERSION_HINT = "Fix the export, or convert the values in cohort.sql"


class ChangePoint(NamedTuple):
    batch: Batch  # the first with the new convention
    reference_batch: Batch  # one with another convention


def find_change_points(
    summaries: list[tuple[Batch, SummaryT]],
    summarize_rows: Callable[[IndexArray], SummaryT],
    count_values: Callable[[SummaryT], int],
    is_different: Callable[[SummaryT, SummaryT], bool],
) -> list[ChangePoint]:
    """Return each batch that differs from every convention so far, and from one of the last two baseline windows.

    The second condition excludes gradual drift. `summaries` is in chronological order. The result is empty if there
    are more than MAX_CHANGE_POINTS.
    """
    windows = _summarize_baseline_windows(summaries, summarize_rows, count_values)
    if not windows:
        return []
    first_batch, first_window = summaries[0][0], next(iter(windows.values()))
    conventions, past_windows, change_points = [first_window], [first_window], []
    for index, (batch, summary) in enumerate(summaries):
        # If the change began inside the last window, that window mixes both conventions, so compare with two.
        is_abrupt = any(is_different(summary, window) for window in past_windows[-2:])
        if is_abrupt and all(is_different(summary, convention) for convention in conventions):
            change_points.append(ChangePoint(batch, first_batch if index else summaries[1][0]))
            conventions.append(summary)
        if index in windows:
            past_windows.append(windows[index])
    return change_points if len(change_points) <= MAX_CHANGE_POINTS else []


def _summarize_baseline_windows(
    summaries: list[tuple[Batch, SummaryT]],
    summarize_rows: Callable[[IndexArray], SummaryT],
    count_values: Callable[[SummaryT], int],
) -> dict[int, SummaryT]:
    """Pool consecutive batches into windows of at least MIN_COMPARISON_SIZE values, keyed by their last batch's index.

    A batch that is large enough alone is its window's summary.
    """
    windows, row_indices, value_count = {}, [], 0
    for index, (batch, summary) in enumerate(summaries):
        row_indices.append(batch.sample_indices)
        value_count += count_values(summary)
        if value_count >= MIN_COMPARISON_SIZE:
            is_large = count_values(summary) >= MIN_COMPARISON_SIZE
            windows[index] = summary if is_large else summarize_rows(np.concatenate(row_indices))
            row_indices, value_count = [], 0
    return windows


def make_change_point_issues(
    kind: str,
    column: str,
    cause_and_fix: str,
    find_in_batches: Callable[[list[Batch]], list[ChangePoint]],
    partitionings: list[list[Batch]],
    provenance: RowProvenance,
) -> Iterator[BlockingIssue]:
    """Yield an issue for each change point of `column`, in the first of `partitionings` that has any.

    `kind` begins the issue's key under [accept].
    """
    for batch, reference_batch in next(filter(None, map(find_in_batches, partitionings)), []):
        location = batch.describe_location(column, provenance)
        reference_location = reference_batch.describe_location(column, provenance)
        yield BlockingIssue(
            EXTRACTS_AGREE,
            f"{kind}: {column} in {batch.name}",
            f'The column "{column}" of {location}, compared with {reference_location}, {cause_and_fix}.',
        )
