"""Paired comparison of a model with the audited model on the same stays, and the review of a mitigation."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from icu_fairness.evaluation.disparities import DisaggregatedMetrics, DisparityTest
from icu_fairness.evaluation.gate.gap_decision import GapDecision, select_reported_failures
from icu_fairness.evaluation.group_predictions import GroupPredictions
from icu_fairness.evaluation.metrics import Estimates, GapDefinition
from icu_fairness.stats import intervals
from icu_fairness.stats.intervals import Bounds, Estimate
from icu_fairness.study import Study
from icu_fairness.types.arrays import FloatArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Prediction
from icu_fairness.types.result import ALL, GapKey, GroupKey, MitigationReview, ModelSummary

_MIN_RELATIVE_GAIN = 0.05  # in a group's true or false positives; a smaller change is what any refit would make


@dataclass(frozen=True)
class PairedEffect:
    """A metric that is linear in the flags: a mean over stays or, with `is_per_event`, over events."""

    name: str
    true_positive_value: float  # the utility of flagging an event
    false_positive_value: float | None  # the utility of flagging a non-event; None for -threshold_odds
    is_per_event: bool = False

    def estimate_change(self, before: GroupPredictions, after: GroupPredictions) -> Estimate:
        """Estimate this metric for `after` minus that for `before`, with a paired cluster-robust Wald interval."""
        false_positive_value = (
            -before.threshold_odds if self.false_positive_value is None else self.false_positive_value
        )
        outcome_weights, empty_reason = ((0, 1), Code.NO_DEATHS) if self.is_per_event else ((1, 1), Code.NO_STAYS)
        step = max(self.true_positive_value, abs(false_positive_value))
        flag_values = false_positive_value, self.true_positive_value
        change = after.compute_flag_changes(before).estimate_mean_change(flag_values, outcome_weights, step)
        return intervals.make_normal_estimate(*change) if change else intervals.make_undefined_estimate(empty_reason)


TRUE_POSITIVES_PER_1000 = PairedEffect("deaths_caught_per_1000", 1000, 0)
FALSE_POSITIVES_PER_1000 = PairedEffect("false_alerts_per_1000", 0, 1000)
NET_BENEFIT = PairedEffect("net_benefit", 1, None)
RECALL = PairedEffect("recall", 1, 0, is_per_event=True)
PAIRED_EFFECTS = [TRUE_POSITIVES_PER_1000, FALSE_POSITIVES_PER_1000, NET_BENEFIT, RECALL]


@dataclass(frozen=True, repr=False)
class PairedComparison:
    """The metrics of the audited model (`before`) and of a mitigation (`after`), on the same stays."""

    before: DisaggregatedMetrics
    after: DisaggregatedMetrics
    study: Study
    _reductions: dict[GapKey, float] = field(default_factory=dict, init=False)

    def estimate_change(self, effect: PairedEffect, key: GroupKey = (ALL, ALL)) -> Estimate:
        return effect.estimate_change(self.before.by_group[key].predictions, self.after.by_group[key].predictions)

    @cached_property
    def net_benefit_intervals(self) -> dict[GroupKey, Bounds]:
        """The 95% interval of the change in net benefit, for each group in which a flag changes."""
        return {
            key: self.estimate_change(NET_BENEFIT, key).compute_interval()
            for key, group_metrics in self.before.by_group.items()
            if key[0] in self.study.groups and not group_metrics.group.is_below_min_size
            if self.has_flag_changes(key)
        }

    def has_flag_changes(self, key: GroupKey) -> bool:
        before, after = self.before.by_group[key].predictions, self.after.by_group[key].predictions
        return after.compute_flag_changes(before).has_changes

    def is_harm_reduced(self, decision: GapDecision) -> bool:
        """Return whether the harmed group of `decision` gains, and not only the gap because another group loses."""
        key = decision.harmed_group
        before, after = (metrics.by_group[key].predictions.confusion for metrics in (self.before, self.after))
        if decision.overpredicted_group or self.study.audit.is_punitive:
            has_fewer_errors = after.false_positives < (1 - _MIN_RELATIVE_GAIN) * before.false_positives
        else:
            has_fewer_errors = after.true_positives > (1 + _MIN_RELATIVE_GAIN) * before.true_positives
        return has_fewer_errors or self.estimate_change(NET_BENEFIT, key).compute_interval()[0] > 0

    @property
    def benefited_groups(self) -> list[GroupKey]:
        return [group for group, (low, _) in self.net_benefit_intervals.items() if low > 0]

    @cached_property
    def harmed_groups(self) -> list[GroupKey]:
        """The attributes' groups whose net benefit is shown to fall or, if there is none, the intersections' groups."""
        if groups := [group for group, (_, high) in self.net_benefit_intervals.items() if high < 0]:
            return groups
        keys = [
            key
            for key, metrics in self.before.by_group.items()
            if len(metrics.group.components) > 1 and not metrics.group.is_below_min_size
        ]
        bonferroni_z = -float(ndtri(0.025 / max(len(keys), 1)))
        return [key for key in keys if self.estimate_change(NET_BENEFIT, key).compute_interval(bonferroni_z)[1] < 0]

    @property
    def possibly_harmed_groups(self) -> list[GroupKey]:
        return [group for group, (low, _) in self.net_benefit_intervals.items() if low < 0]

    def compute_gap_reductions(self, keys: list[GapKey]) -> list[float]:
        """Return the relative reduction of each gap in `keys` that is defined for both models. 1 is full closure."""
        for key in set(keys) - self._reductions.keys():
            before, after = (metrics.find_gate_test(key) for metrics in (self.before, self.after))
            is_strict = key.attribute in self.before.criteria.strict_attributes
            self._reductions[key] = _compute_gap_reduction(before, after, is_strict) if before and after else math.nan
        return [self._reductions[key] for key in keys if not math.isnan(self._reductions[key])]


def _compute_gap_reduction(before: DisparityTest, after: DisparityTest, is_strict: bool) -> float:
    """Return the share of the distance to parity that is closed or, if that is larger, to the calibrated gap.

    Correct risks leave the gap that event rates cause, even where that has the other sign. NaN if a gap is undefined.
    """
    gap = before.gap
    start, end = (_compute_signed_distances(gap, *test.group_estimates) for test in (before, after))
    if not np.abs(start).sum() > 0:
        return math.nan
    reduction = float(1 - np.abs(end).sum() / np.abs(start).sum())
    if before.is_at_equal_score and reduction < 0:
        # Correcting one group moves the pooled curve, and with it the gap between two groups whose risks are unchanged.
        before, after = (replace(test, is_at_equal_score=False) for test in (before, after))
        return float(np.fmax(reduction, np.minimum(_compute_gap_reduction(before, after, is_strict), 0)))
    if is_strict or not gap.is_threshold_dependent or before.tolerance is None:
        return reduction
    calibrated = _compute_signed_distances(
        gap, before.group_metrics.calibrated_estimates, before.reference_metrics.calibrated_estimates
    )
    target = np.where((start - calibrated) * start > 0, calibrated, 0)  # one that is wider still excuses nothing
    excess, remaining_excess = (np.abs(distances - target).mean() for distances in (start, end))
    # The floor keeps a small change in a negligible excess from counting as a large share.
    return max(reduction, (excess - remaining_excess) / max(excess, _to_signed_distance(gap, before.tolerance.band[1])))


def _compute_signed_distances(gap: GapDefinition, group: Estimates, reference: Estimates) -> FloatArray:
    """Return the distance from parity of each component of `gap`."""
    return np.array(
        [_to_signed_distance(gap, item.estimator(group, reference).value) for item in gap.components or [gap]]
    )


def _to_signed_distance(gap: GapDefinition, value: float) -> float:
    """Ratios of 2 and 1/2 are equally far from parity, and one of 0 is finitely far."""
    return (value - 1) / (value + 1) if gap.parity else value


def match_alert_count(audited: Prediction, alert_count: int) -> Prediction:
    """Return a prediction that flags the `alert_count` stays with the highest risk in `audited`.

    Ties are broken by row order, which is random.
    """
    assert audited.risk is not None
    if not alert_count:
        return Prediction(np.zeros(len(audited.risk), dtype=bool), None)
    threshold = np.partition(audited.risk, -alert_count)[-alert_count]
    y_pred = audited.risk > threshold
    y_pred[np.flatnonzero(audited.risk == threshold)[: alert_count - y_pred.sum()]] = True
    return Prediction(y_pred, None)


def build_group_messages(groups: list[GroupKey]) -> list[Message]:
    return [make_message(Code.GROUP, attribute=attribute, group=group) for attribute, group in groups]


def list_harmed_groups(failures: list[GapDecision]) -> list[GroupKey]:
    """Return the groups that `failures` are about, as the report names them."""
    return list(dict.fromkeys(decision.harmed_group for decision in select_reported_failures(failures)))


def build_method_review(
    method: ModelSummary, comparison: PairedComparison, rejection_reason: Message | None
) -> MitigationReview:
    """Summarize the benefits and harms of adopting `method`, from its `comparison` on the test set."""
    study = comparison.study
    old_breaches = {test.key for test in comparison.before.disparity_tests if test.verdict == "breach"}
    new_breaches = {test.key for test in comparison.after.disparity_tests if test.verdict == "breach"} - old_breaches
    harmed_attributes = {key.attribute for key in new_breaches}
    harmed_attributes |= {attribute for attribute, _ in comparison.harmed_groups}
    harms_calibration = None
    before, after = (metrics.by_group[ALL, ALL].predictions for metrics in (comparison.before, comparison.after))
    if brier_change := _estimate_brier_change(before, after):
        has_new_calibration_breach = any(key.metric == "observed_expected_ratio" for key in new_breaches)
        harms_calibration = brier_change.compute_interval()[0] > 0 or has_new_calibration_breach
    return MitigationReview(
        model=method.name,
        gains_codes=build_group_messages(comparison.benefited_groups),
        loses_codes=build_group_messages(comparison.harmed_groups),
        harm_not_excluded_codes=build_group_messages(comparison.possibly_harmed_groups),
        levels_down=_is_levelling_down(comparison),
        harms_calibration=harms_calibration,
        harms_attributes=[
            name for name in study.groups if name in harmed_attributes and name != study.mitigated_attribute
        ],
        needs_attribute=study.mitigated_attribute in (method.uses_attributes or []),
        random=method.random,
        why_not_code=rejection_reason,
    )


def _is_levelling_down(comparison: PairedComparison) -> bool:
    """Return whether the method reduces the largest weighted `harmful_error_gap` only by adding such errors."""
    attribute, gap = comparison.study.mitigated_attribute, comparison.before.criteria.harmful_error_gap
    tests = [
        test
        for test in comparison.before.disparity_tests
        if test.key.attribute == attribute and test.gap is gap and test.estimate.is_defined
    ]
    if not tests:
        return False
    largest = max(tests, key=lambda test: test.group_metrics.event_count * abs(test.estimate.value))
    after = comparison.after.find_gate_test(largest.key)
    effect, sign = (FALSE_POSITIVES_PER_1000, -1) if gap.is_flagging_harmful else (TRUE_POSITIVES_PER_1000, 1)
    gains = [
        sign * comparison.estimate_change(effect, key).value
        for key in comparison.before.by_group
        if key[0] == attribute
    ]
    is_gap_reduced = after is not None and abs(after.estimate.value) < abs(largest.estimate.value)
    return is_gap_reduced and any(gain < 0 for gain in gains) and not any(gain > 0 for gain in gains)


def _estimate_brier_change(before: GroupPredictions, after: GroupPredictions) -> Estimate | None:
    """Estimate the Brier score of `after` minus that of `before`. None unless both predict probabilities."""
    if before.prediction.points_to_risk or before.prediction.risk is None or after.prediction.risk is None:
        return None
    y_true = before.group.y_true
    differences = np.square(y_true - after.risk) - np.square(y_true - before.risk)
    return intervals.estimate_mean_paired_difference(differences, before.group.clusters, 0.25)
