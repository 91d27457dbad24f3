"""Test whether switching from the audited score to another benefits or harms any group, on stays that have both."""

from dataclasses import dataclass, replace
from typing import Any

from scipy.special import ndtri

from icu_fairness.evaluation.analysis_sets import AnalysisSet
from icu_fairness.evaluation.disparities import DisaggregatedMetrics
from icu_fairness.evaluation.exact_results import ExactComparison, iter_paired_comparisons
from icu_fairness.evaluation.model_evaluation import AuditedModel
from icu_fairness.evaluation.selection.comparison import (
    FALSE_POSITIVES_PER_1000,
    NET_BENEFIT,
    RECALL,
    build_group_messages,
    list_harmed_groups,
    match_alert_count,
)
from icu_fairness.stats.intervals import Estimate
from icu_fairness.study import Study
from icu_fairness.types.patient_data import ModelRun
from icu_fairness.types.result import ALL, GroupKey, ScoreReview, SwitchingEffect

# Keyed by (some group benefits, some group is harmed).
_SWITCHING_OUTCOMES: dict[tuple[bool, bool], SwitchingEffect] = {
    (True, False): "helps",
    (False, True): "harms",
    (True, True): "mixed",
    (False, False): "no_difference",
}


@dataclass(frozen=True, repr=False)
class ScoreComparison:
    metrics_by_score: dict[str, DisaggregatedMetrics]  # each on the stays that have that score
    reviews: list[ScoreReview]
    comparisons: list[ExactComparison]


def compare_scores(audited: AuditedModel, scores: list[ModelRun], study: Study) -> ScoreComparison:
    """Compute the metrics of all `scores`. If one is audited, also decide the others' gates and compare them to it."""
    evaluator, analysis_sets = audited.evaluator, audited.evaluator.analysis_sets
    runs = {run.summary.name: run for run in scores}

    def measure_score(analysis_set: AnalysisSet, name: str) -> DisaggregatedMetrics:
        prediction = runs[name].full_cohort
        assert prediction is not None
        return evaluator.measure_on_cohort(runs[name], prediction, analysis_set)

    if study.audited_model_name not in runs:
        return ScoreComparison({name: measure_score(analysis_sets.scores[name], name) for name in runs}, [], [])
    evaluations = {study.audited_model_name: audited.evaluation} | {
        name: evaluator.evaluate_model(runs[name], None) for name in analysis_sets.score_overlaps
    }
    reviews, comparisons, attributes = [], list[ExactComparison](), (ALL, *study.groups)
    for name, evaluation in evaluations.items():
        gate = evaluation.gate
        harmed_groups = build_group_messages(list_harmed_groups(gate.failures))
        review = ScoreReview(model=name, gate=gate.state, gates=gate.attribute_gates, harmed_codes=harmed_groups)
        if overlap := analysis_sets.score_overlaps.get(name):
            before, after = (
                evaluations[score_name].cumulative_metrics
                if analysis_sets.scores[score_name] is overlap
                else measure_score(overlap, score_name)
                for score_name in (study.audited_model_name, name)
            )
            comparisons += iter_paired_comparisons(name, before, after, attributes)
            switching_fields = _compute_switching_fields(before, after, attributes, evaluator.criteria.alpha)
            review = review.model_copy(update={"stays": int(overlap.row_mask.sum()), **switching_fields})
        reviews.append(review)
    metrics_by_score = {name: evaluation.cumulative_metrics for name, evaluation in evaluations.items()}
    return ScoreComparison(metrics_by_score, reviews, comparisons)


def _compute_switching_fields(
    audited: DisaggregatedMetrics, other: DisaggregatedMetrics, attributes: tuple[str, ...], alpha: float
) -> dict[str, Any]:
    """Return the `ScoreReview` fields that list the groups which `other` benefits and harms.

    Each group has two two-sided tests: net benefit at each score's own threshold, and recall at equal alert load.
    `alpha` is divided among all of them (Bonferroni). The other lists use the same critical value.
    """
    keys = [
        key
        for key, metrics in audited.by_group.items()
        if key[0] in attributes and metrics.event_count and not metrics.group.is_below_min_size
    ]
    if not keys:
        return {}
    alert_count = int(other.by_group[ALL, ALL].predictions.y_pred.sum())
    equal_load_prediction = match_alert_count(audited.by_group[ALL, ALL].predictions.prediction, alert_count)
    net_benefit_changes, recall_changes, equal_load_recall_changes = {}, {}, {}
    for key in keys:
        before, after = audited.by_group[key].predictions, other.by_group[key].predictions
        net_benefit_changes[key] = NET_BENEFIT.estimate_change(before, after)
        recall_changes[key] = RECALL.estimate_change(before, after)
        equal_load_recall_changes[key] = RECALL.estimate_change(
            replace(before, prediction=equal_load_prediction), after
        )
    bonferroni_z = -float(ndtri(alpha / (2 * len(keys)) / 2))
    helps, harms = _find_significant_changes(net_benefit_changes, bonferroni_z)
    helps_at_equal_load, harms_at_equal_load = _find_significant_changes(equal_load_recall_changes, bonferroni_z)
    false_positive_changes = {
        key: FALSE_POSITIVES_PER_1000.estimate_change(
            audited.by_group[key].predictions, other.by_group[key].predictions
        )
        for key in keys
        if audited.criteria.intervention == "punitive"
    }
    return {
        "more_false_alerts_codes": build_group_messages(
            _find_significant_changes(false_positive_changes, bonferroni_z)[0]
        ),
        "switching": _SWITCHING_OUTCOMES[bool(helps), bool(harms)],
        "helps_codes": build_group_messages(helps),
        "harms_codes": build_group_messages(harms),
        "catches_fewer_codes": build_group_messages(_find_significant_changes(recall_changes, bonferroni_z)[1]),
        "helps_at_equal_load_codes": build_group_messages(helps_at_equal_load),
        "harms_at_equal_load_codes": build_group_messages(harms_at_equal_load),
    }


def _find_significant_changes(changes: dict[GroupKey, Estimate], z: float) -> tuple[list[GroupKey], list[GroupKey]]:
    """Return the groups whose interval at `z` is above 0, and those whose interval is below 0."""
    bounds = {key: change.compute_interval(z) for key, change in changes.items()}
    return [key for key, (low, _) in bounds.items() if low > 0], [key for key, (_, high) in bounds.items() if high < 0]
