"""Detect a categorical column whose coding changes between extracts, such as M and F that become 1 and 2."""

import math
import statistics
from collections.abc import Iterator
from functools import partial

from icu_fairness.cohort.batches import (
    MIN_COMPARISON_SIZE,
    Batch,
    ComparableColumns,
    LabelCounts,
    RowProvenance,
    count_labels,
)
from icu_fairness.cohort.validation.blocking_issues import BlockingIssue
from icu_fairness.cohort.validation.change_points import (
    CONVERSION_HINT,
    MIN_BATCH_VALUE_COUNT,
    ChangePoint,
    find_change_points,
    make_change_point_issues,
)
from icu_fairness.types.arrays import BoolArray, IndexArray

# The label turnover, which ranges from 0 to 2, that counts as a recoding.
_MIN_FEATURE_TURNOVER = 0.8
_MIN_GROUP_TURNOVER = 0.5
_MIN_UNSEEN_LABEL_SHARE = 0.05
_Z_THRESHOLD = 5  # standard errors

_MAX_REFERENCE_EVENT_RATE = 0.35  # of each batch that serves as a reference
_MAX_MEDIAN_REFERENCE_EVENT_RATE = 0.25
_MIN_SWAPPED_EVENT_RATE = 0.7

_GROUP_MESSAGE = (
    f"has different labels, as after a change of coding or encoding. {CONVERSION_HINT}, "
    "or list both in the group's values"
)
_FEATURE_MESSAGE = f"has different values, as after a change of coding or encoding. {CONVERSION_HINT}"
_OUTCOME_MESSAGE = f"has the event in most stays, as if its two codes were swapped. {CONVERSION_HINT}"


def detect_recodings(
    partitionings: list[list[Batch]], columns: ComparableColumns, provenance: RowProvenance
) -> Iterator[BlockingIssue]:
    """Yield a blocking issue for each batch in which an attribute or a categorical feature has a new coding."""
    for codes_by_column, min_turnover, message in (
        (columns.group_codes, _MIN_GROUP_TURNOVER, _GROUP_MESSAGE),
        (columns.feature_codes, _MIN_FEATURE_TURNOVER, _FEATURE_MESSAGE),
    ):
        for column, codes in codes_by_column.items():
            find_in_batches = partial(_find_recoding_change_points, codes=codes, min_turnover=min_turnover)
            yield from make_change_point_issues("recoding", column, message, find_in_batches, partitionings, provenance)


def _find_recoding_change_points(batches: list[Batch], codes: IndexArray, min_turnover: float) -> list[ChangePoint]:
    def summarize_rows(row_indices: IndexArray) -> LabelCounts:
        return count_labels(codes[row_indices])

    def is_recoded(first: LabelCounts, second: LabelCounts) -> bool:
        return compute_label_turnover(first, second) >= min_turnover

    summaries = [(batch, summarize_rows(batch.sample_indices)) for batch in batches]
    # A column that is constant within a batch, such as the hospital, is expected to differ between batches.
    summaries = [
        (batch, counts) for batch, counts in summaries if len(counts) > 1 and counts.total() >= MIN_BATCH_VALUE_COUNT
    ]
    return find_change_points(summaries, summarize_rows, lambda counts: counts.total(), is_recoded)


def compute_label_turnover(first: LabelCounts, second: LabelCounts) -> float:
    """Return the sum, over both batches, of the share of rows whose label does not occur in the other batch.

    It is 0 unless both shares reach _MIN_UNSEEN_LABEL_SHARE: a recoding removes labels as well as adding them.
    """
    shares = [_estimate_unseen_label_share(first, second), _estimate_unseen_label_share(second, first)]
    return sum(shares) if min(shares) >= _MIN_UNSEEN_LABEL_SHARE else 0


def _estimate_unseen_label_share(counts: LabelCounts, reference: LabelCounts) -> float:
    """Return the share of `counts` with a label not in `reference`, minus that expected by chance.

    Return 0 if the excess is within _Z_THRESHOLD standard errors.
    """
    unseen_share = sum(counts[label] for label in counts.keys() - reference.keys()) / counts.total()
    if not unseen_share:
        return 0
    expected_share = list(reference.values()).count(1) / reference.total()  # the Good-Turing estimate
    mean_share = (unseen_share + expected_share) / 2
    standard_error = math.sqrt(mean_share * (1 - mean_share) * (1 / counts.total() + 1 / reference.total()))
    excess = unseen_share - expected_share
    return excess if excess > _Z_THRESHOLD * standard_error else 0


def detect_swapped_outcome_codes(
    partitionings: list[list[Batch]], y_true: BoolArray, is_non_event: BoolArray, column: str, provenance: RowProvenance
) -> Iterator[BlockingIssue]:
    """Yield a blocking issue for the first batch with mostly events, if the event is rare in other batches."""
    find_in_batches = partial(_find_outcome_swap, y_true=y_true, is_non_event=is_non_event)
    return make_change_point_issues("recoding", column, _OUTCOME_MESSAGE, find_in_batches, partitionings, provenance)


def _find_outcome_swap(batches: list[Batch], y_true: BoolArray, is_non_event: BoolArray) -> list[ChangePoint]:
    batches = [batch for batch in batches if len(batch.row_indices) >= MIN_COMPARISON_SIZE and not batch.is_correction]
    # Skip a file that reports only events, such as late deaths.
    rates = [(batch, y_true[batch.row_indices].mean()) for batch in batches if is_non_event[batch.row_indices].any()]
    references = [(batch, rate) for batch, rate in rates if rate < _MAX_REFERENCE_EVENT_RATE]
    if not references or statistics.median(rate for _, rate in references) > _MAX_MEDIAN_REFERENCE_EVENT_RATE:
        return []
    return [ChangePoint(batch, references[0][0]) for batch, rate in rates if rate > _MIN_SWAPPED_EVENT_RATE][:1]
