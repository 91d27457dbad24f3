"""Detect a unit change in a numeric column, such as a weight that is in kilograms and then in pounds.

A unit change multiplies every value by one factor, so each test here compares quantiles by their ratio, through
`detect_scale_shift`. The factors are far beyond ordinary drift, which drift.py reports as a warning.

- `detect_unit_changes` compares extracts or months, by `is_unit_change`. It stops the audit.
- `detect_tail_shift_direction` finds another unit in part of a batch, for drift.py.
- `has_mixed_units` finds two units in one column, for plausibility.py.
- `count_scale_outliers` compares the stays to predict with the audited ones, for serving_skew.py.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from icu_fairness.cohort.batches import (
    MIN_COMPARISON_SIZE,
    Batch,
    ComparableColumns,
    QuantileSummary,
    RowProvenance,
    summarize_quantiles,
)
from icu_fairness.cohort.validation.blocking_issues import BlockingIssue
from icu_fairness.cohort.validation.change_points import (
    CONVERSION_HINT,
    MAX_CHANGE_POINTS,
    MIN_BATCH_VALUE_COUNT,
    ChangePoint,
    find_change_points,
    make_change_point_issues,
)
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray

MIN_UNIT_FACTOR = 1.5  # pounds are 2.2 times kilograms
LARGE_UNIT_FACTOR = 5
_MIN_TENFOLD_SHIFT_RATIO = 8  # a factor of 10, as from g/dL to g/L, with a margin for sampling error
OUTLIER_TAIL_SHARE = 0.005  # of the reference values, ignored at each end because they may be errors themselves
_MIN_COUNT_FOR_QUARTILES = 60
_MIN_COUNT_FOR_PERCENTILES = 300

QuantileBounds = tuple[float | FloatArray, float | FloatArray]  # lower and upper


def detect_unit_changes(
    partitionings: list[list[Batch]], columns: ComparableColumns, y_true: BoolArray, provenance: RowProvenance
) -> Iterator[BlockingIssue]:
    """Yield a blocking issue for each extract or month in which a numeric column has a new unit.

    `partitionings` holds the cohort's rows split by extract and by month. Months are tested only if no extract differs.
    """
    message = f"has far larger or smaller values, as after a change of unit or scale. {CONVERSION_HINT}"
    for column, values in columns.numbers.items():
        # Ignore stays with the event, since a file of late deaths has far higher risk scores in the same unit.
        # They are set to 0, which `summarize_magnitudes` drops, so that the row indices stay valid.
        find_in_batches = partial(_find_unit_change_points, values=np.where(y_true, 0, values))
        yield from make_change_point_issues("unit change", column, message, find_in_batches, partitionings, provenance)


def _find_unit_change_points(batches: list[Batch], values: FloatArray) -> list[ChangePoint]:
    def summarize_rows(row_indices: IndexArray) -> QuantileSummary:
        return summarize_magnitudes(values[row_indices])

    summaries = [(batch, summarize_rows(batch.sample_indices)) for batch in batches]
    # A column that is constant within a batch, such as the month, is expected to differ between batches.
    summaries = [
        (batch, summary)
        for batch, summary in summaries
        if summary.value_count >= MIN_BATCH_VALUE_COUNT and summary.p10 < summary.p90
    ]
    if _is_monotonic_trend([summary for _, summary in summaries]):
        return []
    return find_change_points(summaries, summarize_rows, lambda summary: summary.value_count, is_unit_change)


def _is_monotonic_trend(summaries: list[QuantileSummary]) -> bool:
    """Return whether the column increases with every batch, as a counter or the days since a study began do."""
    pairs = list(itertools.pairwise(summaries))
    disjoint_count = sum(later.p10 > earlier.p90 for earlier, later in pairs)
    is_increasing = all(later.median > earlier.median for earlier, later in pairs)
    return is_increasing and disjoint_count > max(MAX_CHANGE_POINTS, len(pairs) / 2)


def is_unit_change(first: QuantileSummary, second: QuantileSummary) -> bool:
    """Return whether two results of `summarize_magnitudes` seem to be in different units, in either direction.

    The smaller the sample, the larger the shift that is required.
    """
    low, high = sorted((first, second), key=lambda summary: summary.median)
    value_count = min(low.value_count, high.value_count)
    if value_count < MIN_COMPARISON_SIZE:
        return _is_shifted_up(high.p10, low.p90, _MIN_TENFOLD_SHIFT_RATIO)
    # In a narrow distribution, such as weight, even a small factor leaves no overlap.
    if high.p10 > low.p90 and _is_shifted_up(high.median, low.median, MIN_UNIT_FACTOR):
        return True
    if value_count < _MIN_COUNT_FOR_QUARTILES:
        return False
    # A skewed one, such as C-reactive protein, still overlaps after a factor of 10, so compare the quartiles.
    is_median_shifted = high.p25 > low.p75 and _is_shifted_up(high.median, low.median, _MIN_TENFOLD_SHIFT_RATIO)
    # If the unit changes in the middle of a batch, a quartile moves though the median may not.
    return is_median_shifted or any(
        any(detect_scale_shift((observed.p25, observed.p75), (reference.p10, reference.p90), _MIN_TENFOLD_SHIFT_RATIO))
        for observed, reference in ((low, high), (high, low))
    )


def detect_tail_shift_direction(observed: QuantileSummary, reference: QuantileSummary) -> Literal["up", "down"] | None:
    """Return "up" if the top tenth of `observed` is far higher, "down" if the bottom tenth is far lower, else None.

    This happens when one ward uses another unit.
    """
    shift = detect_scale_shift((observed.p10, observed.p90), (reference.p10, reference.p90), LARGE_UNIT_FACTOR)
    # These summaries keep their signs, and a factor is meaningful only between positive values.
    if shift.is_up and reference.median > 0:
        return "up"
    return "down" if shift.is_down and observed.p10 > 0 else None


def has_mixed_units(values: FloatArray) -> bool:
    """Return whether two consecutive percentiles of `values` are an order of magnitude apart."""
    magnitudes = _get_nonzero_magnitudes(values)
    if len(magnitudes) < _MIN_COUNT_FOR_PERCENTILES:
        return False
    percentiles = np.quantile(magnitudes, np.arange(2, 99) / 100, method="nearest")
    return _is_shifted_up(percentiles[1:], percentiles[:-1], _MIN_TENFOLD_SHIFT_RATIO)


def count_scale_outliers(values: FloatArray, reference: FloatArray, factor: float) -> int:
    """Count the `values` whose magnitude is outside the trimmed range of `reference` by more than `factor`."""
    magnitudes, reference_magnitudes = _get_nonzero_magnitudes(values), _get_nonzero_magnitudes(reference)
    if not len(reference_magnitudes):
        return 0
    lower, upper = np.quantile(reference_magnitudes, [OUTLIER_TAIL_SHARE, 1 - OUTLIER_TAIL_SHARE])
    shift = detect_scale_shift((magnitudes, magnitudes), (lower, upper), factor)
    return int((shift.is_up | shift.is_down).sum())


class ScaleShift(NamedTuple):
    """Each field is a boolean, or an array of them where the bounds are arrays."""

    is_up: Any
    is_down: Any


def detect_scale_shift(observed: QuantileBounds, reference: QuantileBounds, factor: float) -> ScaleShift:
    """Test whether each bound of `observed` lies outside the same bound of `reference` by more than `factor`."""
    return ScaleShift(observed[1] > factor * reference[1], factor * observed[0] < reference[0])


def _is_shifted_up(observed: float | FloatArray, reference: float | FloatArray, factor: float) -> bool:
    return bool(np.any(detect_scale_shift((observed, observed), (reference, reference), factor).is_up))


def summarize_magnitudes(values: FloatArray) -> QuantileSummary:
    """Return the quantiles of the absolute `values`, without zeros."""
    return summarize_quantiles(_get_nonzero_magnitudes(values))


def _get_nonzero_magnitudes(values: FloatArray) -> FloatArray:
    """Drop zeros and signs, which a conversion factor does not change."""
    return np.abs(values[values != 0])
