"""Warn of drift: an extract or a month that differs from the earlier ones by a large and significant amount."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy.special import bdtr

from icu_fairness.cohort.batches import (
    MIN_COMPARISON_SIZE,
    Batch,
    ComparableColumns,
    LabelCounts,
    QuantileSummary,
    RowProvenance,
    count_labels,
    summarize_quantiles,
)
from icu_fairness.cohort.validation.recoding import compute_label_turnover
from icu_fairness.cohort.validation.unit_changes import detect_tail_shift_direction
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import CountRatio, FileProfile

T = TypeVar("T")
IndicesByDirection = dict[bool, list[int]]  # the batches that drifted: True for an increase, False for a decrease

_MIN_BASELINE_BATCHES, _MAX_BASELINE_BATCHES = 2, 12
_FAMILYWISE_ALPHA = 0.01  # for one column, over all of its batches
_Z_THRESHOLD = 4.5  # standard errors
_MIN_PROPORTION_SHIFT = 0.2  # an absolute difference
_MIN_QUARTILE_SAMPLE_SIZE = 100


def detect_file_drift(profiles: list[FileProfile]) -> Iterator[Message]:
    """Warn of those files of one table whose row count, or share of rows that reach the cohort, has drifted."""
    small_files, large_files = [], []
    for index, profile in enumerate(profiles[_MIN_BASELINE_BATCHES:], _MIN_BASELINE_BATCHES):
        expected_count = statistics.median(reference.row_count for reference in _select_baseline(profiles, index))
        if abs(profile.row_count - expected_count) > _Z_THRESHOLD * math.sqrt(max(expected_count, profile.row_count)):
            if profile.row_count < expected_count / 2:
                small_files.append(profile.name)
            elif profile.row_count > expected_count * 2:
                large_files.append(profile.name)
    for code, names in ((Code.FAR_FEWER_ROWS, small_files), (Code.FAR_MORE_ROWS, large_files)):
        if names:
            yield make_message(code, files=names)
    shifts = _find_proportion_shifts([profile.match_rate for profile in profiles], _is_large_absolute_shift)
    for is_increase, indices in shifts.items():
        yield make_message(Code.JOIN_RATE_MOVED, files=[profiles[index].name for index in indices], higher=is_increase)


def detect_column_drift(
    partitionings: list[list[Batch]],
    rows: pd.DataFrame,
    columns: ComparableColumns,
    y_true: BoolArray,
    is_labelled: BoolArray,
    provenance: RowProvenance,
    study: Study,
) -> Iterator[Message]:
    """Warn of drift in the event rate, and in each column's missing share and distribution.

    Each test stops at the first of `partitionings` that shows drift, so months count only if no extract differs.
    """
    min_row_count = max(MIN_COMPARISON_SIZE, study.audit.min_cell)
    partitionings = [
        [batch for batch in batches if len(batch.row_indices) >= min_row_count and not batch.is_correction]
        for batches in partitionings
    ]

    def make_warnings(
        code: Code, column: str, find_shifts: Callable[[list[Batch]], IndicesByDirection]
    ) -> Iterator[Message]:
        for batches in partitionings:
            shifts = find_shifts(batches)
            for is_increase, indices in shifts.items():
                locations = [batches[index].describe_location(column, provenance) for index in indices]
                yield make_message(code, files=locations, column=column, higher=is_increase)
            if shifts:
                return

    def find_event_rate_shifts(batches: list[Batch]) -> IndicesByDirection:
        rates = [
            CountRatio(int(y_true[batch.row_indices].sum()), int(is_labelled[batch.row_indices].sum()))
            for batch in batches
        ]
        # A warning about a batch with few labelled stays would disclose their outcomes.
        rates = [rate if rate.denominator >= min_row_count else CountRatio(0, 0) for rate in rates]
        return _find_proportion_shifts(rates, _is_large_relative_shift)

    yield from make_warnings(Code.DEATH_RATE_MOVED, study.cohort.outcome, find_event_rate_shifts)
    for column in rows.columns.drop(study.cohort.outcome):  # the newest outcomes are always pending
        if (is_missing := rows[column].isna().to_numpy()).any():
            find_shifts = partial(_find_missingness_shifts, is_missing=is_missing)
            yield from make_warnings(Code.EMPTY_SHARE_MOVED, column, find_shifts)
    for column, values in columns.numbers.items():
        yield from make_warnings(Code.VALUES_MOVED, column, partial(_find_numeric_shifts, values=values))
    for column, codes in (columns.feature_codes | columns.group_codes).items():
        yield from make_warnings(Code.MIX_MOVED, column, partial(_find_categorical_shifts, codes=codes))


def _select_baseline(items: list[T], index: int) -> list[T]:
    """Return the items that `items[index]` is compared with: the preceding ones, plus later ones if those are few."""
    preceding = items[max(index - _MAX_BASELINE_BATCHES, 0) : index]
    if len(preceding) >= _MIN_BASELINE_BATCHES or len(items) <= _MIN_BASELINE_BATCHES:
        return preceding
    return preceding + items[index + 1 : _MAX_BASELINE_BATCHES]


def _is_majority(conditions: list[bool]) -> bool:
    return sum(conditions) > len(conditions) / 2


def _is_large_absolute_shift(share: float, reference_share: float) -> bool:
    return abs(share - reference_share) > _MIN_PROPORTION_SHIFT


def _is_large_relative_shift(share: float, reference_share: float) -> bool:
    return not reference_share / 2 <= share <= reference_share * 2


def _find_proportion_shifts(
    ratios: list[CountRatio], is_large_shift: Callable[[float, float], bool]
) -> IndicesByDirection:
    """Find the `ratios` that are far from most of their baseline and, significantly so, from its pooled rate."""
    shifts: IndicesByDirection = {}
    for index, observed in enumerate(ratios):
        baseline = [ratio for ratio in _select_baseline(ratios, index) if ratio.denominator]
        if observed.denominator and _is_majority([is_large_shift(observed.share, ratio.share) for ratio in baseline]):
            pooled = CountRatio.pool_counts(baseline)
            alpha = _FAMILYWISE_ALPHA / len(ratios)  # the Bonferroni correction
            if is_large_shift(observed.share, pooled.share) and _compute_binomial_p_value(observed, pooled) < alpha:
                shifts.setdefault(observed.share > pooled.share, []).append(index)
    return shifts


def _compute_binomial_p_value(first: CountRatio, second: CountRatio) -> float:
    """Return the two-sided p-value of a conditional binomial test that `first` and `second` have the same rate."""
    if first.share + second.share > 1:  # the test has more power on the rarer outcome
        first, second = (
            CountRatio(ratio.denominator - ratio.numerator, ratio.denominator) for ratio in (first, second)
        )
    lower, pooled = min(first, second, key=lambda ratio: ratio.share), CountRatio.pool_counts([first, second])
    return 2 * bdtr(lower.numerator, pooled.numerator, lower.denominator / pooled.denominator)


def _find_missingness_shifts(batches: list[Batch], is_missing: BoolArray) -> IndicesByDirection:
    ratios = [CountRatio(int(is_missing[batch.row_indices].sum()), len(batch.row_indices)) for batch in batches]
    return _find_proportion_shifts(ratios, _is_large_absolute_shift)


def _find_outlier_batches(summaries: dict[int, T], is_different: Callable[[T, T], bool]) -> Iterator[tuple[int, T]]:
    """Yield each batch that differs from its neighbor and most of its baseline: its index, and the neighbor's summary.

    The neighbor is the preceding batch or, for the first batch, the following one.
    """
    ordered = list(summaries.values())
    for position, (batch_index, summary) in enumerate(summaries.items()):
        baseline = _select_baseline(ordered, position)
        neighbor = ordered[position - 1] if position else next(iter(baseline), summary)
        if is_different(summary, neighbor) and _is_majority([is_different(summary, other) for other in baseline]):
            yield batch_index, neighbor


def _find_numeric_shifts(batches: list[Batch], values: FloatArray) -> IndicesByDirection:
    summaries = {index: summarize_quantiles(values[batch.sample_indices]) for index, batch in enumerate(batches)}
    summaries = {index: summary for index, summary in summaries.items() if summary.value_count >= MIN_COMPARISON_SIZE}
    shifts: IndicesByDirection = {}
    for index, neighbor in _find_outlier_batches(summaries, _has_quantile_shift):
        shifts.setdefault(_is_upward_shift(summaries[index], neighbor), []).append(index)
    return shifts


def _has_quantile_shift(observed: QuantileSummary, reference: QuantileSummary) -> bool:
    if min(observed.value_count, reference.value_count) < _MIN_QUARTILE_SAMPLE_SIZE:
        return not reference.p10 <= observed.median <= reference.p90
    return (
        detect_tail_shift_direction(observed, reference) is not None
        or not reference.p25 <= observed.median <= reference.p75
    )


def _is_upward_shift(observed: QuantileSummary, reference: QuantileSummary) -> bool:
    tail_direction = detect_tail_shift_direction(observed, reference)
    return observed.median > reference.median if tail_direction is None else tail_direction == "up"


def _find_categorical_shifts(batches: list[Batch], codes: IndexArray) -> IndicesByDirection:
    """Report every shift under True, since a mix of labels has no direction."""
    summaries = {index: count_labels(codes[batch.sample_indices]) for index, batch in enumerate(batches)}
    summaries = {index: counts for index, counts in summaries.items() if counts.total() >= MIN_COMPARISON_SIZE}
    if all(len(counts) == 1 for counts in summaries.values()):  # constant within each batch, such as the hospital
        return {}
    indices = [index for index, _ in _find_outlier_batches(summaries, _has_categorical_shift)]
    return {True: indices} if indices else {}


def _has_categorical_shift(observed: LabelCounts, reference: LabelCounts) -> bool:
    observed_total, reference_total = observed.total(), reference.total()
    max_shift = max(
        abs(observed[label] / observed_total - reference[label] / reference_total)
        for label in observed.keys() | reference.keys()
    )
    max_standard_error = np.sqrt(0.25 / observed_total + 0.25 / reference_total)
    is_share_shifted = max_shift > max(_MIN_PROPORTION_SHIFT, _Z_THRESHOLD * max_standard_error)
    return is_share_shifted or compute_label_turnover(observed, reference) > 0
