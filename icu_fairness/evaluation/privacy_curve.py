"""Compute the exact metrics of the differentially private models, for the privacy-utility curve."""

from dataclasses import dataclass, replace

from icu_fairness.evaluation.analysis_sets import AnalysisSet, CohortGrouping
from icu_fairness.evaluation.disparities import EvaluationCriteria, compute_disaggregated_metrics
from icu_fairness.evaluation.exact_results import ExactModelMetrics
from icu_fairness.evaluation.groups import Group
from icu_fairness.types.messages import Message
from icu_fairness.types.patient_data import Prediction, PrivacyTrials

OVERALL_METRIC_NAMES = ("accuracy", "auroc", "recall")  # the metrics of all stays that the curve shows


@dataclass(frozen=True, repr=False)
class ExactPrivacyCurve:
    non_private: ExactModelMetrics
    private: dict[float, list[ExactModelMetrics]]  # by epsilon, one per fit
    illustrative_reason: Message | None


def evaluate_privacy_trials(
    trials: PrivacyTrials, grouping: CohortGrouping, analysis_set: AnalysisSet
) -> ExactPrivacyCurve:
    """Compute each fit's overall metrics and gaps on `analysis_set`, which must lie within the test set."""
    overall_group, *attribute_groups = grouping.build_groups(analysis_set)
    criteria = EvaluationCriteria.create_without_tolerances()

    def measure_groups(prediction: Prediction, groups: list[Group], metric_names: tuple[str, ...]) -> ExactModelMetrics:
        metrics = compute_disaggregated_metrics(prediction, None, groups, criteria)
        return ExactModelMetrics.from_disaggregated_metrics(metrics, "private", "test", metric_names=metric_names)

    def measure_fit(test_prediction: Prediction) -> ExactModelMetrics:
        prediction = test_prediction.select_rows(analysis_set.row_mask[trials.is_test])
        overall = measure_groups(prediction, [overall_group], OVERALL_METRIC_NAMES)
        # The curve shows only threshold-dependent gaps, so the groups are measured without the risks.
        by_group = measure_groups(Prediction(prediction.y_pred, None), attribute_groups, ())
        return replace(overall, gaps=by_group.gaps)

    private = {epsilon: [measure_fit(fit) for fit in fits] for epsilon, fits in trials.private.items()}
    return ExactPrivacyCurve(measure_fit(trials.non_private), private, trials.illustrative_reason)
