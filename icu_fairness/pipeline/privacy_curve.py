"""The privacy curve stage as one worker task: simulation, evaluation and disclosure control."""

from dataclasses import dataclass, field

from icu_fairness.errors import format_redacted_error
from icu_fairness.evaluation.analysis_sets import AnalysisSet, CohortGrouping
from icu_fairness.evaluation.disclosure.policy import DisclosurePolicy
from icu_fairness.evaluation.disclosure.privacy_curve import suppress_small_cells_in_privacy_curve
from icu_fairness.evaluation.privacy_curve import evaluate_privacy_trials
from icu_fairness.study import Study
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Cohort
from icu_fairness.types.result import PrivacyFindings


@dataclass(frozen=True, repr=False)
class PrivacyCurve:
    findings: PrivacyFindings = field(default_factory=PrivacyFindings)
    notes: list[Message] = field(default_factory=list)


def make_privacy_curve(cohort: Cohort, study: Study) -> PrivacyCurve:
    """Compute the curve. A failure must not stop the audit, so it returns an empty curve with a note."""
    try:
        # Imported lazily: diffprivlib is slow to import, and only the workers need it.
        from icu_fairness.privacy.tradeoff import simulate_privacy_tradeoff

        trials = simulate_privacy_tradeoff(cohort, study)
        if trials is None:
            return PrivacyCurve()
        grouping = CohortGrouping.from_cohort(cohort, study.audit.min_cell)
        test_set = AnalysisSet("test", grouping.exclude_exposed_stays(grouping.included_mask & trials.is_test))
        policy = DisclosurePolicy.from_analysis_sets(grouping, [test_set])
        exact_curve = evaluate_privacy_trials(trials, grouping, test_set)
        return PrivacyCurve(suppress_small_cells_in_privacy_curve(exact_curve, policy))
    except Exception as error:
        return PrivacyCurve(notes=[make_message(Code.PRIVACY_CURVE_FAILED, error=format_redacted_error(error))])
