"""Estimate how many more events and months an undecided gate requires, if the groups' shares stay constant."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from icu_fairness.evaluation.disparities import GroupMetrics
from icu_fairness.evaluation.gate.equivalence_test import round_to_1_significant_digit
from icu_fairness.evaluation.gate.gap_decision import GapDecision
from icu_fairness.study import Study

_MIN_EVENTS_TO_EXTRAPOLATE = 20  # in each of a gap's two groups


class RequiredSampleSize(NamedTuple):
    """The additional data that a decision requires. A field is None if it cannot be estimated."""

    more_deaths: int | None = None  # over all groups
    more_months: int | None = None


def estimate_required_events_per_group(study: Study) -> float:
    """Return the approximate event count that each of two groups needs for a pass: 300 at a recall tolerance of 0.1."""
    return 3 / study.tolerances.recall_gap**2


@dataclass(frozen=True, repr=False)
class SampleSizeEstimator:
    overall_metrics: GroupMetrics
    required_events_per_group: float
    month_count: int  # 0 if the stays have no dates

    def estimate_required_sample_size(self, undecided: list[GapDecision]) -> RequiredSampleSize:
        """Return the additional data at which all `undecided` gaps can pass or one can fail, whichever is less.

        If `undecided` is empty, assume a comparison of two groups of equal size.
        """
        event_count = self.overall_metrics.event_count
        events_to_pass = max(map(self._estimate_events_to_pass, undecided), default=2 * self.required_events_per_group)
        events_to_fail = [
            decision.sample_multiplier_to_fail * event_count for decision in undecided if _can_extrapolate(decision)
        ]
        required_events = min([events_to_pass, *events_to_fail])
        if required_events == math.inf or (not undecided and required_events <= event_count):
            return RequiredSampleSize()
        additional_events = max(required_events - event_count, event_count / 10)
        additional_months = None
        if event_count and self.month_count:
            additional_months = round_to_1_significant_digit(additional_events / event_count * self.month_count)
        return RequiredSampleSize(round_to_1_significant_digit(additional_events), additional_months)

    def _estimate_events_to_pass(self, decision: GapDecision) -> float:
        """Return the total event count, over all groups, at which this gap can pass."""
        event_count, test = self.overall_metrics.event_count, decision.disparity_test
        if _can_extrapolate(decision):
            if decision.sample_multiplier_to_pass < math.inf:
                return decision.sample_multiplier_to_pass * event_count
            share = test.min_event_count / event_count
        else:  # use the share of stays, since a small event count is imprecise, and may be suppressed
            min_stay_count = min(len(test.group_metrics.predictions), len(test.reference_metrics.predictions))
            share = min_stay_count / len(self.overall_metrics.predictions)
            share = min(share, _MIN_EVENTS_TO_EXTRAPOLATE / max(event_count, 1))
        required_events = self.required_events_per_group / share if share else math.inf
        # If the cohort already has that many events, more events would not decide the gap.
        return required_events if required_events > event_count else math.inf


def _can_extrapolate(decision: GapDecision) -> bool:
    return decision.disparity_test.min_event_count >= _MIN_EVENTS_TO_EXTRAPOLATE
