"""The definition and estimator of every metric and gap.

A new one is one entry in METRICS or GAPS, from which the report and latest.json are generated.

A metric's estimator takes one group's `GroupPredictions`, which has these arrays with one item per stay:

- `group.y_true`: True if the outcome is the event.
- `y_pred`: True if the model flags the stay.
- `y_score`: the model's risk or points.
- `risk`: the predicted probability of the event.

TN, FP, FN and TP are the cells of the confusion matrix of `y_true` and `y_pred`. A gap's estimator takes the metrics of
a group and of its reference group. All intervals are clustered by patient.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import expit

from icu_fairness.evaluation.group_predictions import GroupPredictions
from icu_fairness.stats import intervals
from icu_fairness.stats.auroc import compute_auroc_components
from icu_fairness.stats.intervals import Estimate, make_undefined_estimate
from icu_fairness.types.messages import Code, translatable
from icu_fairness.types.result import Intervention

Estimates = Mapping[str, Estimate]
ConfusionWeights = tuple[float, float, float, float]  # defines a weighted sum of (TN, FP, FN, TP)

_ALL_STAYS: ConfusionWeights = (1, 1, 1, 1)
_EVENTS: ConfusionWeights = (0, 0, 1, 1)
_PREDICTED_POSITIVES: ConfusionWeights = (0, 1, 0, 1)
_TRUE_POSITIVES: ConfusionWeights = (0, 0, 0, 1)
_FALSE_POSITIVES: ConfusionWeights = (0, 1, 0, 0)
_FALSE_NEGATIVES: ConfusionWeights = (0, 0, 1, 0)


@dataclass(frozen=True)
class MetricDefinition:
    name: str
    label: str
    description: str
    """Like `label`, it is translatable, and uses {events} for the study's name of the outcome."""
    estimator: Callable[[GroupPredictions], Estimate]
    unit: Literal["count", "share", "number"] = "share"
    denominator_weights: ConfusionWeights = _ALL_STAYS
    """The metric's denominator. The published value is rounded to a step of at most 1 / denominator."""
    needs_outcomes: bool = True
    """False if it does not depend on `y_true`, so that it can be published for a group with few events."""


@dataclass(frozen=True)
class GapDefinition:
    name: str
    label: str
    description: str
    estimator: Callable[[Estimates, Estimates], Estimate]
    """Computes the gap from the group's metrics and the reference group's."""
    parity: float = 0.0  # the value when the groups are equal: 0 for a difference, 1 for a ratio
    is_threshold_dependent: bool = True  # it is a function of `y_pred`, so a calibrated model can have it too
    is_gated_at_equal_score: bool = False  # the gate tests it against the pooled curve, and not the model's own risks
    must_be_cleared: bool = True  # if False, a pass waits for it only if it is strict or likely to fail
    higher_is_worse: bool = False  # for the group, relative to the reference
    components: tuple["GapDefinition", ...] = ()  # if it is a mean of absolute gaps: those, most serious first
    denominator_weights: ConfusionWeights = _ALL_STAYS
    needs_outcomes: bool = True
    is_error_rate_gap: bool = False  # the gap in missed events or in false alerts, which event rates can account for
    is_about_coverage: bool = False

    @property
    def is_flagging_harmful(self) -> bool:
        """For a gap that depends on the threshold: whether the group that is flagged more is served worse."""
        return (self.components or [self])[0].higher_is_worse


def _needs_outcomes(*weighted_sums: ConfusionWeights) -> bool:
    """Return whether any of `weighted_sums` weights events differently from non-events."""
    return any(weights[:2] != weights[2:] for weights in weighted_sums)


def _define_count_metric(name: str, label: str, description: str, weights: ConfusionWeights) -> MetricDefinition:
    """Define a count: the sum of the confusion cells with `weights`."""

    def estimate_count(predictions: GroupPredictions) -> Estimate:
        return Estimate(float(np.dot(weights, predictions.confusion)))

    return MetricDefinition(name, label, description, estimate_count, "count", needs_outcomes=_needs_outcomes(weights))


def _estimate_confusion_proportion(
    predictions: GroupPredictions,
    numerator_weights: ConfusionWeights,
    denominator_weights: ConfusionWeights,
    empty_reason: Code,
) -> Estimate:
    """Estimate the ratio of two weighted sums of confusion cells, with a cluster-robust Wilson interval."""
    weights = np.array([numerator_weights, denominator_weights], dtype=float)
    totals, cross_products = weights @ predictions.confusion, weights @ predictions.confusion_cross_products @ weights.T
    return intervals.estimate_proportion_from_moments(totals, cross_products, empty_reason)


def _define_proportion_metric(
    name: str,
    label: str,
    description: str,
    numerator_weights: ConfusionWeights,
    denominator_weights: ConfusionWeights,
    empty_reason: Code = Code.ZERO_DENOMINATOR,
    multiplier: int = 1,
) -> MetricDefinition:
    """Define `multiplier` times a proportion of confusion cells. `empty_reason` explains a denominator of 0."""

    def estimate_proportion(predictions: GroupPredictions) -> Estimate:
        proportion = _estimate_confusion_proportion(predictions, numerator_weights, denominator_weights, empty_reason)
        return intervals.scale_estimate(proportion, multiplier)

    return MetricDefinition(
        name,
        label,
        description,
        estimate_proportion,
        "share" if multiplier == 1 else "number",
        denominator_weights,
        _needs_outcomes(numerator_weights, denominator_weights),
    )


def estimate_event_rate(predictions: GroupPredictions) -> Estimate:
    return _estimate_confusion_proportion(predictions, _EVENTS, _ALL_STAYS, Code.NO_STAYS)


def estimate_recall_minus_false_positive_rate(predictions: GroupPredictions) -> Estimate:
    return intervals.estimate_difference(
        _estimate_confusion_proportion(predictions, _TRUE_POSITIVES, _EVENTS, Code.NO_DEATHS),
        _estimate_confusion_proportion(predictions, _FALSE_POSITIVES, (1, 1, 0, 0), Code.NO_SURVIVORS),
    )


def _estimate_f2_score(predictions: GroupPredictions) -> Estimate:
    """Estimate F2 of `y_pred` against `y_true`, as the proportion TP / (TP + 0.8 FN + 0.2 FP)."""
    if not predictions.confusion.event_count:
        return make_undefined_estimate(Code.NO_DEATHS)
    return _estimate_confusion_proportion(predictions, _TRUE_POSITIVES, (0, 0.2, 0.8, 1), Code.NO_DEATHS)


def _estimate_missed_events(predictions: GroupPredictions) -> Estimate:
    """Return FN, with the interval of the false negative rate multiplied by the event count."""
    false_negative_rate = _estimate_confusion_proportion(predictions, _FALSE_NEGATIVES, _EVENTS, Code.NO_DEATHS)
    scaled_rate = intervals.scale_estimate(false_negative_rate, predictions.confusion.event_count)
    return Estimate(predictions.confusion.false_negatives, scaled_rate.bounds)


def _estimate_net_benefit(predictions: GroupPredictions) -> Estimate:
    """Estimate the net benefit of `y_pred`: (TP - `threshold_odds` * FP) / stays, with a MOVER interval."""
    true_positive_share, false_positive_share = (
        _estimate_confusion_proportion(predictions, weights, _ALL_STAYS, Code.NO_STAYS)
        for weights in (_TRUE_POSITIVES, _FALSE_POSITIVES)
    )
    a, b = true_positive_share.value, false_positive_share.value
    correlation = -math.sqrt(a * b / ((1 - a) * (1 - b))) if a and b else 0.0  # two cells of one multinomial
    false_positive_cost = intervals.scale_estimate(false_positive_share, predictions.threshold_odds)
    return intervals.estimate_difference(true_positive_share, false_positive_cost, correlation)


def _require_risk_scores(
    estimator: Callable[[GroupPredictions], Estimate], allow_points: bool = False
) -> Callable[[GroupPredictions], Estimate]:
    """Wrap `estimator` so that it is undefined without stays, without risks or, unless `allow_points`, for points.

    `estimator` must not read `y_pred`, since its result is reused at other thresholds.
    """

    def estimate_if_applicable(predictions: GroupPredictions) -> Estimate:
        if predictions.prediction.risk is None:
            return make_undefined_estimate(Code.NO_RISKS)
        if predictions.prediction.points_to_risk and not allow_points:
            return make_undefined_estimate(Code.SCORE_IN_POINTS)
        if not len(predictions):
            return make_undefined_estimate(Code.NO_STAYS)
        cached_estimates = predictions.scores.estimate_cache
        if estimator not in cached_estimates:
            cached_estimates[estimator] = estimator(predictions)
        return cached_estimates[estimator]

    return estimate_if_applicable


def _estimate_auroc(predictions: GroupPredictions) -> Estimate:
    """Estimate the AUROC of `y_score` against `y_true`.

    The interval is Wilson's, on the effective sample size that DeLong's variance implies when it is clustered by
    patient. It therefore lies within [0, 1], and has positive width at an AUROC of 0 or 1.
    """
    levels = predictions.scores.levels
    event_count, non_event_count = levels.event_counts.sum(), levels.non_event_counts.sum()
    if not event_count or not non_event_count:
        return make_undefined_estimate(Code.NO_SURVIVORS if event_count else Code.NO_DEATHS)
    components = compute_auroc_components(levels.event_counts, levels.non_event_counts)
    auroc = components.auroc
    influence = levels.expand_to_stays(
        (components.non_event_placements - auroc) / non_event_count, (components.event_placements - auroc) / event_count
    )
    patient_influence = predictions.group.clusters.sum_by_cluster(influence)
    minority_count = min(predictions.group.patient_counts)
    # Add one pseudo-patient with a random rank, so that a perfect ranking of a few patients has a positive variance.
    pseudo_variance = 0.25 / minority_count
    variance = float(patient_influence @ patient_influence + pseudo_variance / minority_count)
    return intervals.estimate_binomial_proportion(auroc, (auroc * (1 - auroc) + pseudo_variance) / variance)


def _estimate_observed_over_pooled_risks(predictions: GroupPredictions) -> Estimate:
    group, level_risks = predictions.group, expit(predictions.scores.pooled_log_odds)
    risk = predictions.scores.levels.expand_to_stays(level_risks, level_risks)
    return intervals.estimate_poisson_rate(group.y_true, risk, group.clusters, Code.RISKS_ALL_ZERO)


estimate_pooled_observed_expected = _require_risk_scores(_estimate_observed_over_pooled_risks, allow_points=True)


def _estimate_observed_expected_ratio(predictions: GroupPredictions) -> Estimate:
    """Estimate calibration-in-the-large, sum(`y_true`) / sum(`risk`), with a quasi-Poisson interval.

    Points state no risk, so a group's are read from the pooled curve. Over all stays, that would always give 1.
    """
    group = predictions.group
    if predictions.prediction.points_to_risk:
        if not predictions.scores.overall:
            return make_undefined_estimate(Code.SCORE_IN_POINTS)
        return estimate_pooled_observed_expected(predictions)
    return intervals.estimate_poisson_rate(group.y_true, predictions.risk, group.clusters, Code.RISKS_ALL_ZERO)


def _estimate_brier_score(predictions: GroupPredictions) -> Estimate:
    """Estimate the mean of (`y_true` - `risk`) ** 2, with a cluster-robust Wilson interval."""
    squared_errors = np.square(predictions.group.y_true - predictions.risk)
    return intervals.estimate_clustered_proportion(squared_errors, predictions.group.clusters)


def _estimate_calibration_slope(predictions: GroupPredictions) -> Estimate:
    """Estimate the slope of the logistic regression of `y_true` on logit(`risk`), with a Wald interval."""
    if min(predictions.group.patient_counts) < 5:
        return make_undefined_estimate(Code.TOO_FEW_FOR_A_SLOPE)
    event_log_odds = predictions.scores.level_log_odds[predictions.scores.levels.event_counts > 0]
    non_event_log_odds = predictions.scores.level_log_odds[predictions.scores.levels.non_event_counts > 0]
    # Under separation, the maximum likelihood estimate does not exist.
    if event_log_odds.min() >= non_event_log_odds.max() or event_log_odds.max() <= non_event_log_odds.min():
        return make_undefined_estimate(Code.RISKS_DO_NOT_OVERLAP)
    curve = predictions.scores.calibration_curve
    return intervals.make_normal_estimate(curve.slope, math.sqrt(curve.covariance[1, 1]))


METRICS = [
    _define_count_metric("stays", translatable("Stays"), translatable("Stays whose outcome is known."), _ALL_STAYS),
    _define_count_metric("deaths", translatable("{Events}"), translatable("Stays whose outcome is {event}."), _EVENTS),
    _define_count_metric(
        "true_negatives",
        translatable("TN"),
        translatable("True negatives: {others} that were not flagged."),
        (1, 0, 0, 0),
    ),
    _define_count_metric(
        "false_positives",
        translatable("FP"),
        translatable("False positives: {others} that were flagged, which are the false alerts."),
        _FALSE_POSITIVES,
    ),
    _define_count_metric(
        "false_negatives",
        translatable("FN"),
        translatable("False negatives: {events} that were not flagged, and so were missed."),
        _FALSE_NEGATIVES,
    ),
    _define_count_metric(
        "true_positives",
        translatable("TP"),
        translatable("True positives: {events} that were flagged, and so were caught."),
        _TRUE_POSITIVES,
    ),
    _define_proportion_metric(
        "accuracy",
        translatable("Accuracy"),
        translatable("The share of stays whose flag matched the outcome."),
        (1, 0, 0, 1),
        _ALL_STAYS,
        Code.NO_STAYS,
    ),
    _define_proportion_metric(
        "recall",
        translatable("Recall"),
        translatable("The share of {events} that were flagged. It is also called sensitivity."),
        _TRUE_POSITIVES,
        _EVENTS,
        Code.NO_DEATHS,
    ),
    _define_proportion_metric(
        "precision",
        translatable("Precision"),
        translatable("The share of flagged stays whose outcome is {event}."),
        _TRUE_POSITIVES,
        _PREDICTED_POSITIVES,
        Code.NO_FLAGS,
    ),
    _define_proportion_metric(
        "false_positive_rate",
        translatable("False alert rate"),
        translatable("The share of {others} that were flagged."),
        _FALSE_POSITIVES,
        (1, 1, 0, 0),
        Code.NO_SURVIVORS,
    ),
    _define_proportion_metric(
        "flag_rate",
        translatable("Flag rate"),
        translatable("The share of stays that were flagged."),
        _PREDICTED_POSITIVES,
        _ALL_STAYS,
        Code.NO_STAYS,
    ),
    _define_proportion_metric(
        "alerts_per_100",
        translatable("Alerts per 100 stays"),
        translatable("The alert load: how many of 100 stays are flagged."),
        _PREDICTED_POSITIVES,
        _ALL_STAYS,
        Code.NO_STAYS,
        multiplier=100,
    ),
    MetricDefinition(
        "missed_deaths",
        translatable("Missed {events}"),
        translatable("{Events} that were not flagged; the interval is for as many {events} again."),
        _estimate_missed_events,
        "count",
    ),
    MetricDefinition(
        "f2",
        translatable("F2"),
        translatable("Recall and precision in one number, with recall counting four times as much."),
        _estimate_f2_score,
    ),
    MetricDefinition(
        "net_benefit",
        translatable("Net benefit"),
        translatable(
            "{Events} caught per stay, less false alerts weighed by the odds of the audited model's threshold."
        ),
        _estimate_net_benefit,
        "number",
    ),
    MetricDefinition(
        "auroc",
        translatable("AUROC"),
        translatable(
            "The chance that a stay with the outcome gets a higher risk than one without; 0.5 is a coin toss."
        ),
        _require_risk_scores(_estimate_auroc, allow_points=True),
        denominator_weights=_EVENTS,
    ),
    MetricDefinition(
        "observed_expected",
        translatable("Observed/expected"),
        translatable("{Events} over the sum of the risks; above 1, risks are too low."),
        _require_risk_scores(_estimate_observed_expected_ratio, allow_points=True),
        "number",
    ),
    MetricDefinition(
        "calibration_slope",
        translatable("Calibration slope"),
        translatable("1 is right; below 1, risks are too extreme."),
        _require_risk_scores(_estimate_calibration_slope),
        unit="number",
        denominator_weights=_EVENTS,
    ),
    MetricDefinition(
        "brier",
        translatable("Brier score"),
        translatable("The mean squared error of the risks; lower is better."),
        _require_risk_scores(_estimate_brier_score),
    ),
]


def _make_difference_estimator(metric: str) -> Callable[[Estimates, Estimates], Estimate]:
    return lambda group, reference: intervals.estimate_difference(group[metric], reference[metric])


def _make_ratio_estimator(metric: str, zero_denominator_reason: Code) -> Callable[[Estimates, Estimates], Estimate]:
    return lambda group, reference: intervals.estimate_ratio(group[metric], reference[metric], zero_denominator_reason)


RECALL_GAP = GapDefinition(
    "recall_gap",
    translatable("Recall gap"),
    translatable("The group's recall less the reference's; below 0, more of its {events} are missed."),
    _make_difference_estimator("recall"),
    denominator_weights=_EVENTS,
    is_error_rate_gap=True,
)
_FALSE_POSITIVE_RATE_GAP = GapDefinition(
    "false_positive_rate_gap",
    translatable("False alert gap"),
    translatable("The group's false alert rate less the reference's."),
    _make_difference_estimator("false_positive_rate"),
    higher_is_worse=True,
    denominator_weights=(1, 1, 0, 0),
    is_error_rate_gap=True,
)

AUROC_GAP = GapDefinition(
    "auroc_gap",
    translatable("AUROC gap"),
    translatable("The group's AUROC less the reference's; below 0, the model knows less about it."),
    _make_difference_estimator("auroc"),
    is_threshold_dependent=False,
    denominator_weights=_EVENTS,
)

CALIBRATION_GAP = GapDefinition(
    "observed_expected_ratio",
    translatable("Calibration gap"),
    translatable("The group's observed/expected {events} over the reference's; above 1, its risks are understated."),
    _make_ratio_estimator("observed_expected", Code.REFERENCE_HAS_NO_DEATHS),
    parity=1.0,
    is_threshold_dependent=False,
    is_gated_at_equal_score=True,
    higher_is_worse=True,
)

GAPS = [
    RECALL_GAP,
    GapDefinition(
        "disparate_impact",
        translatable("Disparate impact"),
        translatable("The group's flag rate over the reference's (DI)."),
        _make_ratio_estimator("flag_rate", Code.REFERENCE_HAS_NO_FLAGS),
        parity=1.0,
        must_be_cleared=False,
        needs_outcomes=False,
    ),
    GapDefinition(
        "average_abs_odds_difference",
        translatable("Odds difference"),
        translatable("The mean size of the gaps in recall and in false alert rate (AAOD)."),
        lambda group, reference: intervals.estimate_mean_absolute_value(
            RECALL_GAP.estimator(group, reference), _FALSE_POSITIVE_RATE_GAP.estimator(group, reference)
        ),
        must_be_cleared=False,
        components=(RECALL_GAP, _FALSE_POSITIVE_RATE_GAP),
    ),
    AUROC_GAP,
    CALIBRATION_GAP,
]

# These two also count the stays that lack the score. For them, `y_pred` is True if a stay has it.
SCORE_COVERAGE = _define_proportion_metric(
    "score_coverage",
    translatable("Score coverage"),
    translatable("The share of {events} that have the score. A stay without one raises no alert."),
    _TRUE_POSITIVES,
    _EVENTS,
    Code.NO_DEATHS,
)
SCORE_COVERAGE_GAP = GapDefinition(
    "score_coverage_gap",
    translatable("Coverage gap"),
    translatable("The group's score coverage less the reference's; below 0, more of its {events} have no score."),
    _make_difference_estimator("score_coverage"),
    is_threshold_dependent=False,
    denominator_weights=_EVENTS,
    is_about_coverage=True,
)


def _reverse_direction(gap: GapDefinition) -> GapDefinition:
    """Return `gap` as it applies where a flag is a burden. A worse ranking is worse in either case."""
    if gap is AUROC_GAP or gap is _FALSE_POSITIVE_RATE_GAP:
        return gap
    if gap.components:
        return replace(gap, components=tuple(map(_reverse_direction, reversed(gap.components))))
    return replace(gap, higher_is_worse=not gap.higher_is_worse)


# The first gap is in the error that harms the patient.
GAPS_BY_INTERVENTION: dict[Intervention, list[GapDefinition]] = {
    "assistive": [*GAPS, SCORE_COVERAGE_GAP],
    "punitive": [_FALSE_POSITIVE_RATE_GAP, *map(_reverse_direction, [*GAPS, SCORE_COVERAGE_GAP])],
}
