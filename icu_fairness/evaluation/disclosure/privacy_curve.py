"""Suppress small cells in each fit of the privacy curve, and publish the median and range for each epsilon."""

import statistics

from icu_fairness.evaluation.disclosure.policy import DisclosurePolicy
from icu_fairness.evaluation.exact_results import ExactModelMetrics
from icu_fairness.evaluation.privacy_curve import OVERALL_METRIC_NAMES, ExactPrivacyCurve
from icu_fairness.types.result import ALL, Metric, MetricEstimate, PrivacyFindings, PrivacyPoint, PrivacySummary

MIN_RETAINED_AUROC_SHARE = 0.95
_PUBLISHED_METRIC_NAMES = (*OVERALL_METRIC_NAMES, "recall_gap", "disparate_impact", "average_abs_odds_difference")


def suppress_small_cells_in_privacy_curve(exact: ExactPrivacyCurve, policy: DisclosurePolicy) -> PrivacyFindings:
    def build_rows(fit: ExactModelMetrics) -> list[Metric]:
        return [row for row in policy.build_metric_rows(fit) if row.metric in _PUBLISHED_METRIC_NAMES]

    def build_point(epsilon: float | None, fits: list[ExactModelMetrics]) -> PrivacyPoint:
        summaries = [_summarize_fits(rows) for rows in zip(*map(build_rows, fits), strict=True)]
        overall = {row.metric: row.value for row in summaries if row.attribute == ALL}
        return PrivacyPoint(epsilon=epsilon, figures=summaries, **overall)

    curve = [build_point(epsilon, fits) for epsilon, fits in exact.private.items()]
    non_private, smallest_useful_epsilon = build_point(None, [exact.non_private]), None
    if non_private.auroc and not exact.illustrative_reason:
        min_auroc = MIN_RETAINED_AUROC_SHARE * non_private.auroc
        smallest_useful_epsilon = next((point.epsilon for point in curve if (point.auroc or 0) >= min_auroc), None)
    summary = PrivacySummary(
        illustrative=exact.illustrative_reason is not None,
        reason_code=exact.illustrative_reason,
        fits=len(next(iter(exact.private.values()))),
        non_private=non_private,
        smallest_useful_epsilon=smallest_useful_epsilon,
    )
    return PrivacyFindings(privacy_curve=curve, privacy=summary)


def _summarize_fits(fits: tuple[MetricEstimate, ...]) -> MetricEstimate:
    """Return the median and range of one metric over `fits`, or no value unless most of them have one."""
    names = fits[0].model_dump(include={"model", "attribute", "group", "metric", "withheld"})
    values = [row.value for row in fits if row.value is not None]
    if 2 * len(values) <= len(fits):
        return MetricEstimate(**names)
    return MetricEstimate(**names, value=statistics.median_low(values), low=min(values), high=max(values))
