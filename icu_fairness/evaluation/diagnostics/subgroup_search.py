"""Search for subgroups in which the audited model underpredicts risk. docs/methods.md describes the method.

A subgroup is a conjunction of up to three conditions. `_SubgroupScanner` ranks the conjunctions by their excess of
observed over expected events, and `search_subgroups` tests the best with a Bonferroni-corrected likelihood ratio test.
If the intervention is punitive, overprediction is the harm, so the same search runs on the non-events.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_ndtr

from icu_fairness.evaluation.analysis_sets import AnalysisSet, AnalysisSets
from icu_fairness.evaluation.diagnostics.binning import BinnedColumn, Condition, build_binned_columns
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.evaluation.group_predictions import GroupPredictions
from icu_fairness.stats import intervals
from icu_fairness.stats.calibration import compute_log_odds, fit_calibration_curve
from icu_fairness.stats.intervals import ClusterIndex, Estimate
from icu_fairness.stats.logistic import StepControl, fit_logistic_regression
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.conditions import StayCondition
from icu_fairness.types.messages import Code
from icu_fairness.types.patient_data import Cohort, Stays

MAX_SEARCHED_STAYS = 100_000  # the reported figures still count all stays
_MAX_DETECTED_SUBGROUPS, _MAX_REPORTED_SUBGROUPS = 6, 4
_MIN_EVENT_COUNT = 10
# The alpha of one search. Overlapping conditions make the Bonferroni bound conservative, and successive audits share
# most of their data, so the false alarm rate over years of audits stays below 5% (benchmarks/simulations/subgroups.py).
_SEARCH_ALPHA = 0.025
_ALPHA_SHARE_BY_CONDITION_COUNT = {1: 0.2, 2: 0.6, 3: 0.2}
_MIN_Z_TO_KEEP_CONDITION = 3.3  # the condition was selected from about 100, so a lower z would often be chance
_MAX_JACCARD_INDEX = 0.5  # with any subgroup that is already reported
_SPLINE_KNOT_QUANTILES = (0.1, 0.35, 0.65, 0.9)  # of the events' log-odds
_RIDGE_PENALTY = 0.01
_STEP_CONTROL = StepControl("max_coefficient", max_length=1, tolerance=1e-3, max_iterations=30)
_MAX_TOTAL_BINS = 300  # above this, only the columns with the highest-scoring single conditions are combined
_PAIR_BEAM_WIDTH = 20  # the number of pairs that are extended by a third condition
_TOP_CANDIDATES_PER_LENGTH = 4


@dataclass(frozen=True, repr=False)
class ExactSubgroup:
    conditions: list[StayCondition]
    sql_predicate: str
    row_mask: BoolArray  # over the stays of `AnalysisSets.audited`
    analysis_set: AnalysisSet
    group: ExactGroup
    expected_event_count: float
    observed_expected: Estimate


class SubgroupCandidate(NamedTuple):
    conditions: list[tuple[BinnedColumn, Condition]]
    row_mask: BoolArray

    def compute_row_mask(self, stays: Stays) -> BoolArray:
        return np.logical_and.reduce(
            [condition.stay_condition.compute_row_mask(stays) for _, condition in self.conditions]
        )


def find_miscalibrated_subgroups(
    predictions: GroupPredictions, cohort: Cohort, analysis_sets: AnalysisSets, study: Study
) -> list[ExactSubgroup]:
    """Return the distinct subgroups whose observed/expected ratio is beyond tolerance, most significant first.

    `predictions` are the audited model's, for all stays of `analysis_sets.audited`.
    """
    y_true, labelled_stays = predictions.group.y_true, cohort.labelled.stays
    audited_rows = np.flatnonzero(analysis_sets.audited.row_mask)
    search_slice = slice(MAX_SEARCHED_STAYS)  # a random sample, because the cohort's patients are in random order
    if min(y_true[search_slice].sum(), (~y_true[search_slice]).sum()) < _MIN_EVENT_COUNT:
        return []
    stays = labelled_stays.select_rows(audited_rows[search_slice])
    risk, reported = predictions.risk, list[ExactSubgroup]()
    columns = build_binned_columns(stays, cohort, study, analysis_sets.grouping.min_patient_count)
    searched_outcomes, log_odds = y_true[search_slice], compute_log_odds(risk[search_slice])
    if study.audit.is_punitive:
        searched_outcomes, log_odds = ~searched_outcomes, -log_odds
    for candidate in search_subgroups(columns, stays, searched_outcomes, log_odds):
        cohort_mask = candidate.compute_row_mask(labelled_stays) & analysis_sets.audited.row_mask
        row_mask = cohort_mask[audited_rows]
        is_distinct = all(
            (row_mask & subgroup.row_mask).sum() <= _MAX_JACCARD_INDEX * (row_mask | subgroup.row_mask).sum()
            for subgroup in reported
        )
        if is_distinct and _is_beyond_tolerance(row_mask, y_true, risk, study):
            analysis_set = AnalysisSet(f"subgroup {len(reported)}", cohort_mask)
            reported.append(_measure_subgroup(candidate, analysis_set, row_mask, predictions, risk))
        if len(reported) == _MAX_REPORTED_SUBGROUPS:
            break
    return reported


def _is_beyond_tolerance(row_mask: BoolArray, y_true: BoolArray, risk: FloatArray, study: Study) -> bool:
    """Return whether observed/expected in `row_mask` is beyond the tolerance, relative to 1 and to the other stays.

    In a large sample, a negligible effect can be significant too.
    """
    ratio, complement_ratio = (y_true[mask].sum() / max(risk[mask].sum(), 1e-9) for mask in (row_mask, ~row_mask))
    min_ratio, max_ratio = study.tolerances.observed_expected_ratio
    if study.audit.is_punitive:
        return ratio < min_ratio * min(complement_ratio, 1)
    return ratio > max_ratio * max(complement_ratio, 1)


def _measure_subgroup(
    candidate: SubgroupCandidate,
    analysis_set: AnalysisSet,
    row_mask: BoolArray,
    predictions: GroupPredictions,
    risk: FloatArray,
) -> ExactSubgroup:
    group = replace(predictions.group.select_rows(row_mask), analysis_set_name=analysis_set.name)
    return ExactSubgroup(
        conditions=[condition.stay_condition for _, condition in candidate.conditions],
        sql_predicate=" and ".join(condition.sql_predicate for _, condition in candidate.conditions),
        row_mask=row_mask,
        analysis_set=analysis_set,
        group=ExactGroup.from_group(group),
        expected_event_count=float(risk[row_mask].sum()),
        observed_expected=intervals.estimate_poisson_rate(
            group.y_true, risk[row_mask], group.clusters, Code.RISKS_ALL_ZERO
        ),
    )


def search_subgroups(
    columns: list[BinnedColumn], stays: Stays, y_true: BoolArray, log_odds: FloatArray
) -> Iterator[SubgroupCandidate]:
    """Yield the subgroups with significantly more events than expected, by forward selection.

    `y_true` is the outcome, and `log_odds` the model's predicted log-odds, of each of `stays`. The expected risks are
    adjusted for each subgroup before the next is sought, so that one error is not reported several times.
    """
    if not columns:
        return
    detected_masks: list[BoolArray] = []
    expected_log_odds = _compute_expected_log_odds(log_odds, y_true, detected_masks)
    scanner = _SubgroupScanner(columns, stays, y_true, expit(expected_log_odds))

    def compute_adjusted_log_p_value(candidate: SubgroupCandidate) -> float:
        log_bonferroni_factor = _compute_log_bonferroni_factor(len(candidate.conditions), columns)
        return _compute_log_p_value(candidate, y_true, expected_log_odds, stays) + log_bonferroni_factor

    def is_significant(candidate: SubgroupCandidate) -> bool:
        return compute_adjusted_log_p_value(candidate) <= math.log(_SEARCH_ALPHA)

    def prune_conditions(candidate: SubgroupCandidate) -> SubgroupCandidate:
        """Drop each condition that adds no significant effect, as "high lactate" adds none to an error in all women."""
        for parent in filter(is_significant, scanner.iter_parent_candidates(candidate)):
            z = _compute_incremental_z(candidate.row_mask, log_odds, y_true, [*detected_masks, parent.row_mask])
            if z < _MIN_Z_TO_KEEP_CONDITION:
                return prune_conditions(parent)
        return candidate

    while len(detected_masks) < _MAX_DETECTED_SUBGROUPS:
        best = min(
            scanner.iter_top_candidates(expit(expected_log_odds)), key=compute_adjusted_log_p_value, default=None
        )
        if best is None or not is_significant(best):
            return
        best = prune_conditions(best)
        yield best
        detected_masks.append(best.row_mask)
        expected_log_odds = _compute_expected_log_odds(log_odds, y_true, detected_masks)


def _compute_expected_log_odds(log_odds: FloatArray, y_true: BoolArray, subgroup_masks: list[BoolArray]) -> FloatArray:
    """Return the log-odds under the null hypothesis: the higher of the model's and its overall calibration spline's.

    Both are shifted within each of `subgroup_masks`. Against the model alone, underprediction for all stays would make
    every subgroup significant. Against the spline alone, overprediction for some stays would make the rest significant.
    """
    calibrated, shifts = _fit_calibration_spline(log_odds, y_true, subgroup_masks)
    total_shift = sum(shift * row_mask for shift, row_mask in zip(shifts, subgroup_masks, strict=True))
    return np.maximum(calibrated, log_odds + total_shift)


def _fit_calibration_spline(
    log_odds: FloatArray, y_true: BoolArray, subgroup_masks: list[BoolArray]
) -> tuple[FloatArray, FloatArray]:
    """Fit a linear spline in `log_odds`, with a shift per subgroup. Return the fitted log-odds and the shifts."""
    hinges = [np.maximum(log_odds - knot, 0) for knot in np.quantile(log_odds[y_true], _SPLINE_KNOT_QUANTILES)]
    features = np.array([log_odds, *hinges, *subgroup_masks])
    linear_fit = fit_calibration_curve(log_odds, y_true).predict_log_odds(log_odds)
    coefficients = _fit_offset_regression(features, y_true, linear_fit)
    shifts = coefficients[len(coefficients) - len(subgroup_masks) :]
    return linear_fit + coefficients[0] + coefficients[1:] @ features, shifts


def _compute_incremental_z(
    row_mask: BoolArray, log_odds: FloatArray, y_true: BoolArray, subgroup_masks: list[BoolArray]
) -> float:
    """Return the square root of the likelihood ratio statistic for a shift in `row_mask`, given `subgroup_masks`."""
    reduced_fit, _ = _fit_calibration_spline(log_odds, y_true, subgroup_masks)
    full_fit, _ = _fit_calibration_spline(log_odds, y_true, [*subgroup_masks, row_mask])
    log_ratio = _compute_log_likelihood(full_fit, y_true) - _compute_log_likelihood(reduced_fit, y_true)
    return math.sqrt(2 * max(log_ratio, 0))


def _compute_log_likelihood(log_odds: FloatArray, y_true: BoolArray) -> float:
    return float(log_odds @ y_true - np.logaddexp(0, log_odds).sum())


def _fit_offset_regression(features: FloatArray, y_true: BoolArray, offset: FloatArray) -> FloatArray:
    """Return the intercept and coefficients of a ridge logistic regression whose log-odds have the fixed `offset`."""
    zeros = np.zeros(len(features) + 1)
    return fit_logistic_regression(
        features,
        y_true,
        initial_coefficients=zeros,
        prior_mean=zeros,
        prior_precision=zeros + _RIDGE_PENALTY,
        step_control=_STEP_CONTROL,
        offset=offset,
    ).coefficients


def _compute_log_p_value(
    candidate: SubgroupCandidate, y_true: BoolArray, expected_log_odds: FloatArray, stays: Stays
) -> float:
    """Return the log p-value of a one-sided likelihood ratio test for a shift in log-odds within `candidate`.

    The statistic is divided by the dispersion between patients, to allow for repeat stays.
    """
    y_true, expected_log_odds = y_true[candidate.row_mask], expected_log_odds[candidate.row_mask]
    clusters = ClusterIndex(stays.patient_index[candidate.row_mask])
    if clusters.count_clusters_with(y_true) < _MIN_EVENT_COUNT:
        return 0.0
    shift = max(_fit_offset_regression(np.empty((0, len(y_true))), y_true, expected_log_odds)[0], 0)
    shifted_log_odds = expected_log_odds + shift
    log_ratio = _compute_log_likelihood(shifted_log_odds, y_true) - _compute_log_likelihood(expected_log_odds, y_true)
    residuals = y_true - expit(shifted_log_odds)
    patient_residuals = clusters.sum_by_cluster(residuals)
    dispersion = max((patient_residuals @ patient_residuals) / (residuals @ residuals), 1)
    return float(log_ndtr(-math.sqrt(2 * max(log_ratio, 0) / dispersion)))


def _compute_log_bonferroni_factor(length: int, columns: list[BinnedColumn]) -> float:
    """Return the log of the weighted number of conjunctions of at most `length` conditions.

    Counting the shorter conjunctions too makes every added condition increase the factor.
    """
    condition_count = sum(len(column.conditions) for column in columns)
    return math.log(
        sum(math.comb(condition_count, n) / _ALPHA_SHARE_BY_CONDITION_COUNT[n] for n in range(1, length + 1))
    )


class _SubgroupScanner:
    """Ranks conjunctions of conditions. One Gram matrix of the bin indicators gives the totals of all pairs."""

    def __init__(self, columns: list[BinnedColumn], stays: Stays, y_true: BoolArray, expected_risk: FloatArray) -> None:
        self._y_true = y_true
        binned = _select_top_columns([(column, column.assign_bins(stays)) for column in columns], y_true, expected_risk)
        starts = np.cumsum([0, *(column.bin_count for column, _ in binned)])
        self._conditions = [(column, condition) for column, _ in binned for condition in column.conditions]
        self._bins_by_column = {id(column): bins for column, bins in binned}
        self._stay_bin_matrix = np.zeros((len(y_true), starts[-1]), dtype=np.float32)
        condition_bins = []
        for start, (column, bins) in zip(starts, binned, strict=False):
            self._stay_bin_matrix[np.arange(len(y_true)), start + bins] = 1
            condition_bins += [
                np.isin(np.arange(starts[-1]) - start, condition.bin_indices) for condition in column.conditions
            ]
        self._condition_bin_matrix = np.array(condition_bins, dtype=np.float32)
        self._pair_event_counts = self._sum_over_condition_pairs(self._stay_bin_matrix[y_true])

    def iter_top_candidates(self, expected_risk: FloatArray) -> Iterator[SubgroupCandidate]:
        """Yield the top-scoring conjunctions of one, two and three conditions. Triples come from a beam search."""
        variance = expected_risk * (1 - expected_risk)
        pair_expected_counts, pair_variances = (
            self._sum_over_condition_pairs(self._stay_bin_matrix * np.sqrt(values, dtype=np.float32)[:, None])
            for values in (expected_risk, variance)
        )
        pair_scores = _compute_bennett_score(self._pair_event_counts - pair_expected_counts, pair_variances)
        singles = _find_top_indices(np.diag(pair_scores), _TOP_CANDIDATES_PER_LENGTH)
        pairs = _find_top_indices(np.triu(pair_scores, 1), _PAIR_BEAM_WIDTH)
        yield from map(self._build_candidate_from_indices, singles + pairs[:_TOP_CANDIDATES_PER_LENGTH])
        if pairs:
            pair_masks = np.array(
                [self._build_candidate_from_indices(pair).row_mask for pair in pairs], dtype=np.float32
            )
            triple_excess, triple_variances = (
                (pair_masks * values.astype(np.float32)) @ self._stay_bin_matrix @ self._condition_bin_matrix.T
                for values in (self._y_true - expected_risk, variance)
            )
            triple_scores = _compute_bennett_score(triple_excess, triple_variances)
            triples = [
                (*pairs[pair], third) for pair, third in _find_top_indices(triple_scores, _TOP_CANDIDATES_PER_LENGTH)
            ]
            yield from map(self._build_candidate_from_indices, triples)

    def iter_parent_candidates(self, candidate: SubgroupCandidate) -> Iterator[SubgroupCandidate]:
        """Yield each conjunction that has one condition fewer than `candidate`."""
        if parent_length := len(candidate.conditions) - 1:
            yield from (
                self._build_candidate(list(conditions))
                for conditions in itertools.combinations(candidate.conditions, parent_length)
            )

    def _sum_over_condition_pairs(self, bin_matrix: FloatArray) -> FloatArray:
        return self._condition_bin_matrix @ (bin_matrix.T @ bin_matrix) @ self._condition_bin_matrix.T

    def _build_candidate_from_indices(self, indices: tuple[int, ...]) -> SubgroupCandidate:
        return self._build_candidate([self._conditions[index] for index in sorted(set(indices))])

    def _build_candidate(self, conditions: list[tuple[BinnedColumn, Condition]]) -> SubgroupCandidate:
        masks = [
            np.isin(np.arange(column.bin_count), condition.bin_indices)[self._bins_by_column[id(column)]]
            for column, condition in conditions
        ]
        return SubgroupCandidate(conditions, np.logical_and.reduce(masks))


def _compute_bennett_score(excess: NDArray[np.floating], variance: NDArray[np.floating]) -> FloatArray:
    """Return Bennett's bound on -log P(an excess of at least `excess`). Unlike a z score, it holds for few events."""
    variance = np.maximum(variance, 1e-3)
    relative_excess = np.maximum(excess, 0) / variance
    return variance * ((1 + relative_excess) * np.log1p(relative_excess) - relative_excess)


def _find_top_indices(scores: FloatArray, count: int) -> list[tuple[int, ...]]:
    """Return the indices of the `count` highest positive `scores`. Ties go to the lower index."""
    flat_scores = scores.ravel()
    min_score = np.partition(flat_scores, -count)[-count] if len(flat_scores) > count else 0
    candidates = np.flatnonzero((flat_scores >= min_score) & (flat_scores > 0))
    top_indices = candidates[np.argsort(-flat_scores[candidates], kind="stable")[:count]]
    return [tuple(map(int, np.unravel_index(index, scores.shape))) for index in top_indices]


def _select_top_columns(
    binned: list[tuple[BinnedColumn, IndexArray]], y_true: BoolArray, expected_risk: FloatArray
) -> list[tuple[BinnedColumn, IndexArray]]:
    """Return the highest-scoring columns that have at most `_MAX_TOTAL_BINS` bins in all, in their original order."""

    def score_column(column: BinnedColumn, bins: IndexArray) -> float:
        excess, variance = (
            np.bincount(bins, values, column.bin_count)
            for values in (y_true - expected_risk, expected_risk * (1 - expected_risk))
        )
        return max(
            float(_compute_bennett_score(excess[condition.bin_indices].sum(), variance[condition.bin_indices].sum()))
            for condition in column.conditions
        )

    bin_counts = np.array([column.bin_count for column, _ in binned])
    if bin_counts.sum() <= _MAX_TOTAL_BINS:
        return binned
    order = np.argsort([-score_column(*binned_column) for binned_column in binned], kind="stable")
    return [binned[index] for index in np.sort(order[bin_counts[order].cumsum() <= _MAX_TOTAL_BINS])]
