"""Combine the decisions on an attribute's gaps into its state, and say what an undecided one rules out and needs."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from icu_fairness.evaluation.disparities import DisaggregatedMetrics, GroupMetrics
from icu_fairness.evaluation.gate.gap_decision import GapDecision, iter_other_pair_decisions, iter_reference_decisions
from icu_fairness.evaluation.gate.performance import WindowMetrics
from icu_fairness.evaluation.gate.sample_size import RequiredSampleSize, SampleSizeEstimator
from icu_fairness.evaluation.groups import Group
from icu_fairness.evaluation.metrics import GapDefinition
from icu_fairness.stats.intervals import Z95
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import AttributeGate, GapKey, GateState

BlockingState = Literal["failed", "undecided"]
# A group can be exempt from passing until it is shown to have this share of all events. With the point estimate, a
# group near the limit would move the gate between passed and undecided by chance.
_RARE_GROUP_EVENT_SHARE = 0.05
_MAX_TOTAL_RARE_EVENT_SHARE = 0.1  # of all events, in an attribute's exempt groups together
_REASONS_INDEPENDENT_OF_SAMPLE_SIZE = (
    Code.GROUP_LACKS_THE_SCORE,
    Code.SCORE_IS_A_FLAG,
    Code.OVERDUE_OUTCOMES_COULD_OVERTURN,
)
_SIGNAL_EVENT_COUNTS = range(5, 50)  # in the group that is served worse


@dataclass(frozen=True, repr=False)
class GapStatus:
    decision: GapDecision
    blocking_state: BlockingState | None
    can_only_fail: bool

    @property
    def state(self) -> GateState | None:
        """None for a gap that neither blocks the gate nor has passed. It is lazy, since it can fit curves."""
        return self.blocking_state or ("passed" if not self.can_only_fail and self.decision.is_passed else None)


def decide_gaps(window: WindowMetrics, estimator: SampleSizeEstimator | None) -> dict[GapKey, GapStatus]:
    """Return the status of each gap against a reference group, and of each other gap that blocks the gate.

    A pass requires the gaps of each attribute's groups to pass. Rare groups, intersections and the recent window, which
    has no `estimator`, would need many times as much data, so they need not pass. Each can still fail the gate.
    """
    attributes = window.scored.criteria.attributes
    cohort_groups = [metrics.group for metrics in (window.coverage or window.scored).by_group.values()]
    required_groups = {
        (name, group)
        for name in attributes
        for group in (_select_required_groups(cohort_groups, name, estimator) if estimator else [])
    }

    def is_pass_required(decision: GapDecision) -> bool:
        test, key = decision.disparity_test, decision.disparity_test.key
        is_required = all((key.attribute, group) in required_groups for group in filter(None, (key.group, key.against)))
        if is_required and not key.against and (test.gap.must_be_cleared or decision.is_strict):
            return True
        return decision.is_likely_to_fail(is_required)

    def decide_status(decision: GapDecision) -> GapStatus:
        key = decision.disparity_test.key
        # Among the many pairs of an intersection, one would nearly always look likely to fail.
        can_only_fail = estimator is None or bool(key.against and key.attribute not in attributes)
        if decision.is_failed:
            return GapStatus(decision, "failed", can_only_fail)
        is_undecided = not can_only_fail and is_pass_required(decision) and not decision.is_passed
        return GapStatus(decision, "undecided" if is_undecided else None, can_only_fail)

    measured = list(filter(None, window))
    statuses = {
        decision.disparity_test.key: decide_status(decision)
        for metrics in measured
        for decision in iter_reference_decisions(metrics)
    }

    def get_harm(status: GapStatus) -> tuple[object, ...]:
        return status.decision.worse_off_group, status.decision.disparity_test.gap.name, status.blocking_state

    # One gap per harmed group and metric is enough, where hundreds of pairs could show the same harm.
    reported_harm = {get_harm(status) for status in statuses.values() if status.blocking_state}
    for name in dict.fromkeys(group.attribute for group in cohort_groups):  # the intersections are last
        if name not in attributes and any(
            key.attribute in attributes and status.blocking_state == "failed" for key, status in statuses.items()
        ):
            continue  # an intersection's other pairs would only repeat that failure
        for decision in (decision for metrics in measured for decision in iter_other_pair_decisions(metrics, name)):
            status = decide_status(decision)
            if status.blocking_state and get_harm(status) not in reported_harm:
                statuses[decision.disparity_test.key] = status
                reported_harm.add(get_harm(status))
    return statuses


def get_worst_state(states: Iterable[GateState | None]) -> GateState:
    distinct_states = set(states)
    if "failed" in distinct_states:
        return "failed"
    return "undecided" if "undecided" in distinct_states else "passed"


def filter_by_state(blocking_state: BlockingState, statuses: Iterable[GapStatus]) -> list[GapDecision]:
    return [status.decision for status in statuses if status.blocking_state == blocking_state]


def _select_required_groups(cohort_groups: list[Group], attribute: str, estimator: SampleSizeEstimator) -> list[str]:
    """Return the groups of `attribute` whose gaps must pass. The rarest are exempt, up to a total share of events.

    The non-reference group with the most events is always required, so that there is at least one comparison.
    """
    groups = [group for group in cohort_groups if group.attribute == attribute]
    if any(group.is_below_min_size for group in groups if group.name == group.reference):
        return []
    event_counts = {
        group.name: group.y_true.sum()
        for group in groups
        if group.name != group.reference and not group.is_below_min_size
    }
    total_event_count = sum(group.y_true.sum() for group in groups)
    share_limit = _RARE_GROUP_EVENT_SHARE * total_event_count
    share_margin = Z95 * math.sqrt(share_limit * (1 - _RARE_GROUP_EVENT_SHARE))
    rare_event_limit = min(share_limit + share_margin, estimator.required_events_per_group)
    required_groups, exempt_event_count = sorted(event_counts, key=event_counts.__getitem__), 0
    while len(required_groups) > 1:
        exempt_event_count += event_counts[required_groups[0]]
        is_rare = event_counts[required_groups[0]] < rare_event_limit
        if not is_rare or exempt_event_count > _MAX_TOTAL_RARE_EVENT_SHARE * total_event_count:
            break
        required_groups.pop(0)
    return required_groups


def decide_attribute_gate(
    name: str,
    cumulative_statuses: list[GapStatus],
    recent_statuses: list[GapStatus],
    metrics: DisaggregatedMetrics,
    estimator: SampleSizeEstimator,
    is_overturnable: bool,
) -> AttributeGate:
    """Decide the gate of the attribute or intersection `name`, from the statuses of its gaps.

    `is_overturnable` is True if overdue outcomes could change its verdict.
    """
    state = get_worst_state(status.blocking_state for status in cumulative_statuses + recent_statuses)
    is_intersection = name not in metrics.criteria.attributes
    reason = None if is_intersection else _find_blocking_reason(cumulative_statuses)
    reason = Code.OVERDUE_OUTCOMES_COULD_OVERTURN if is_overturnable else reason
    small_groups = [] if is_intersection else _list_underpowered_groups(cumulative_statuses)
    signals = [] if is_intersection or reason else _list_strong_signals(cumulative_statuses)
    gate = AttributeGate(attribute=name, gate=state, too_small=small_groups, signals_codes=signals)
    if state == "failed" or (state == "passed" and not reason):
        return gate
    sample_size = RequiredSampleSize()
    if cumulative_statuses and reason not in _REASONS_INDEPENDENT_OF_SAMPLE_SIZE:
        sample_size = estimator.estimate_required_sample_size(filter_by_state("undecided", cumulative_statuses))
    judged_groups = [
        group_metrics
        for (attribute, group), group_metrics in metrics.by_group.items()
        if attribute == name and group not in small_groups
    ]
    error_gap = metrics.criteria.harmful_error_gap
    bound_field = "max_extra_false_alerts" if error_gap.is_flagging_harmful else "max_extra_misses"
    return gate.model_copy(
        update={
            "gate": "undecided",
            "reason_code": make_message(reason) if reason else None,
            bound_field: None if reason or is_intersection else _compute_max_extra_errors(error_gap, judged_groups),
            **sample_size._asdict(),
        }
    )


def _compute_max_extra_errors(error_gap: GapDefinition, groups: list[GroupMetrics]) -> int | None:
    """Return the largest 95% confidence limit of `error_gap` between any two of `groups`, in percentage points."""
    gaps = [
        error_gap.estimator(first.estimates, second.estimates) for first, second in itertools.permutations(groups, 2)
    ]
    if not gaps or not all(gap.is_defined for gap in gaps):
        return None
    return math.ceil(100 * max(gap.compute_interval()[1] for gap in gaps))


def _list_strong_signals(statuses: list[GapStatus]) -> list[Message]:
    """List the groups with few events that are served far worse, in a gap that has neither failed nor passed."""

    def count_events(decision: GapDecision) -> float:
        test = decision.disparity_test
        return (
            test.group_metrics if decision.worse_off_group[1] == test.key.group else test.reference_metrics
        ).event_count

    groups = [
        decision.worse_off_group
        for decision in (status.decision for status in statuses if status.blocking_state != "failed")
        if decision.disparity_test.gap.must_be_cleared and count_events(decision) in _SIGNAL_EVENT_COUNTS
        if decision.is_strong_signal and not decision.is_passed
    ]
    failed_groups = {decision.worse_off_group for decision in filter_by_state("failed", statuses)}
    return [
        make_message(Code.GROUP, attribute=attribute, group=group)
        for attribute, group in dict.fromkeys(groups)
        if (attribute, group) not in failed_groups
    ]


def _list_underpowered_groups(statuses: list[GapStatus]) -> list[str]:
    """List the groups that have an undecided gap which need not pass, and no gap that blocks the gate."""
    blocking_groups = {status.decision.disparity_test.key.group for status in statuses if status.blocking_state}
    tests = [
        test
        for status in statuses
        if (test := status.decision.disparity_test).gap.must_be_cleared
        and test.key.group not in blocking_groups
        and status.state is None
    ]
    underpowered = [
        test.reference_metrics if test.reference_metrics.group.is_below_min_size else test.group_metrics
        for test in tests
    ]
    return list(dict.fromkeys(metrics.group.name for metrics in underpowered))


def _find_blocking_reason(statuses: list[GapStatus]) -> Code | None:
    """Return the reason why the attribute with these `statuses` cannot be evaluated, or None."""
    tests = [status.decision.disparity_test for status in statuses]
    # A required group is large in the cohort, so if it is below min_cell here, its stays lack the score.
    if any(decision.disparity_test.has_group_below_min_size for decision in filter_by_state("undecided", statuses)):
        return Code.GROUP_LACKS_THE_SCORE
    if any(
        decision.disparity_test.verdict == "breach" and decision.needs_finer_score
        for decision in filter_by_state("undecided", statuses)
    ):
        return Code.SCORE_IS_A_FLAG
    if all(test.group_metrics.group.is_below_min_size for test in tests):
        return Code.NOTHING_TO_COMPARE
    return Code.REFERENCE_IS_TINY if tests[0].reference_metrics.group.is_below_min_size else None
