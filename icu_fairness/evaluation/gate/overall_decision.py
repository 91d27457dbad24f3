"""Decide the gate: failed if harm or a fault is established, passed if they are ruled out, and otherwise undecided."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from icu_fairness.evaluation.gate.attribute_decision import (
    GapStatus,
    decide_attribute_gate,
    decide_gaps,
    filter_by_state,
    get_worst_state,
)
from icu_fairness.evaluation.gate.gap_decision import GapDecision
from icu_fairness.evaluation.gate.performance import (
    PerformanceTest,
    RecentWindow,
    WindowMetrics,
    describe_fault,
    run_performance_tests,
)
from icu_fairness.evaluation.gate.sample_size import (
    RequiredSampleSize,
    SampleSizeEstimator,
    estimate_required_events_per_group,
)
from icu_fairness.study import Study
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import ALL, AttributeGate, GapKey, GateState


class GateSummary(NamedTuple):
    """What a sensitivity analysis needs of one scenario's gate. It holds no per-stay data."""

    states: dict[str, GateState]  # by attribute
    harmed_groups: set[tuple[str, str]]
    blocking_gaps: set[GapKey]  # of the whole period
    failed_checks: set[str]
    is_miscalibrated: bool


@dataclass(frozen=True, repr=False)
class GateDecision:
    """The gate's state for each attribute and for performance, and the tests behind them."""

    attribute_gates: list[AttributeGate]  # the last is that of performance
    cumulative_statuses: dict[GapKey, GapStatus]
    recent_statuses: dict[GapKey, GapStatus]
    performance_tests: list[PerformanceTest]
    is_miscalibrated: bool  # for all groups together, in the whole period or the recent window
    required_sample_size: RequiredSampleSize

    @property
    def state(self) -> GateState:
        return get_worst_state(attribute.gate for attribute in self.attribute_gates)

    @property
    def failures(self) -> list[GapDecision]:
        """The gaps that fail the gate."""
        return filter_by_state("failed", [*self.cumulative_statuses.values(), *self.recent_statuses.values()])

    @property
    def failed_checks(self) -> set[str]:
        return {test.name for test in self.performance_tests if test.state == "failed"}

    @property
    def has_recent_finding(self) -> bool:
        """Whether the recent window has a failure or a miscalibration."""
        return bool(filter_by_state("failed", self.recent_statuses.values())) or any(
            test.is_recent and (test.state == "failed" or test.is_miscalibration) for test in self.performance_tests
        )

    def build_summary(self) -> GateSummary:
        states = {gate.attribute: gate.gate for gate in self.attribute_gates}
        harmed_groups = {decision.worse_off_group for decision in self.failures}
        blocking_gaps = {key for key, status in self.cumulative_statuses.items() if status.blocking_state}
        return GateSummary(states, harmed_groups, blocking_gaps, self.failed_checks, self.is_miscalibrated)


def decide_gate(
    study: Study,
    cumulative: WindowMetrics,
    recent: RecentWindow | None,
    displayed_threshold: float,
    month_count: int,
    feed_faults: Sequence[Message] = (),
    scenarios: Sequence[GateSummary] = (),
) -> GateDecision:
    """Decide the gate from the gaps, the performance tests and `feed_faults`, which keep it from passing.

    A failure or a pass stands only if each of `scenarios` has it too. `displayed_threshold` is on the score's own
    scale. `month_count` is 0 if the stays have no dates.
    """
    estimator = SampleSizeEstimator(cumulative.scored.overall, estimate_required_events_per_group(study), month_count)
    overturnable = set()

    def apply_scenarios_to_gap(status: GapStatus) -> GapStatus:
        harmed_group = status.decision.worse_off_group if status.blocking_state == "failed" else None
        if harmed_group is None or all(harmed_group in scenario.harmed_groups for scenario in scenarios):
            return status
        overturnable.add(harmed_group[0])
        return replace(status, blocking_state="undecided")

    def apply_scenarios_to_test(test: PerformanceTest) -> PerformanceTest:
        if test.state != "failed" or all(test.name in scenario.failed_checks for scenario in scenarios):
            return test
        overturnable.add(ALL)
        return replace(test, state="undecided")

    def is_overturnable(name: str, states: list[GateState | None]) -> bool:
        state = get_worst_state(states)
        return name in overturnable or any(scenario.states.get(name, state) != state for scenario in scenarios)

    def decide_attribute(name: str) -> AttributeGate:
        by_window = [
            [status for key, status in statuses.items() if key.attribute == name]
            for statuses in (cumulative_statuses, recent_statuses)
        ]
        # If a scenario reopens a cleared gap, further stays alone would not settle an undecided attribute.
        is_reopened = any(
            status.decision.disparity_test.key in scenario.blocking_gaps and status.state == "passed"
            for scenario in scenarios
            for status in by_window[0]
        )
        could_change = is_reopened or is_overturnable(
            name, [status.blocking_state for statuses in by_window for status in statuses]
        )
        return decide_attribute_gate(name, by_window[0], by_window[1], cumulative.scored, estimator, could_change)

    cumulative_statuses, recent_statuses = (
        {key: apply_scenarios_to_gap(status) for key, status in statuses.items()}
        for statuses in (decide_gaps(cumulative, estimator), decide_gaps(recent.metrics, None) if recent else {})
    )
    recent_statuses |= {
        key: replace(status, decision=replace(status.decision, cumulative_decision=cumulative_statuses[key].decision))
        for key, status in recent_statuses.items()
        if status.blocking_state and key in cumulative_statuses
    }
    tests = [apply_scenarios_to_test(test) for test in run_performance_tests(cumulative, recent, study.performance)]
    all_statuses = [*cumulative_statuses.items(), *recent_statuses.items()]
    blocking_attributes = [key.attribute for key, status in all_statuses if status.blocking_state]
    blocking_attributes += [attribute for scenario in scenarios for attribute, _ in sorted(scenario.harmed_groups)]
    attribute_gates = [decide_attribute(name) for name in dict.fromkeys([*study.groups, *blocking_attributes])]
    performance_gate = _decide_performance_gate(
        tests,
        displayed_threshold,
        recent.months if recent else [],
        feed_faults,
        is_overturnable(ALL, [test.state for test in tests]),
    )
    undecided_gates = [gate for gate in attribute_gates if gate.gate == "undecided"]
    is_undecided = get_worst_state(gate.gate for gate in [*attribute_gates, performance_gate]) == "undecided"
    sample_size = RequiredSampleSize()
    if is_undecided and undecided_gates and all(gate.more_deaths for gate in undecided_gates):
        sample_size = estimator.estimate_required_sample_size(
            filter_by_state("undecided", cumulative_statuses.values())
        )
    is_miscalibrated = _is_miscalibrated(cumulative, cumulative_statuses, tests)
    return GateDecision(
        [*attribute_gates, performance_gate],
        cumulative_statuses,
        recent_statuses,
        tests,
        is_miscalibrated and all(scenario.is_miscalibrated for scenario in scenarios),
        sample_size,
    )


def _decide_performance_gate(
    tests: list[PerformanceTest],
    displayed_threshold: float,
    recent_months: list[str],
    feed_faults: Sequence[Message],
    is_overturnable: bool,
) -> AttributeGate:
    state = get_worst_state(test.state for test in tests)
    cumulative_failures = {test.name for test in tests if test.state == "failed" and not test.is_recent}
    descriptions = [
        describe_fault(test, displayed_threshold, recent_months)
        for test in tests
        if test.state == state != "passed" and not (test.is_recent and test.name in cumulative_failures)
    ]
    faults = [*(descriptions if state == "failed" else []), *feed_faults]
    if faults:
        reason = faults[0]
    elif is_overturnable:
        reason = make_message(Code.OVERDUE_OUTCOMES_COULD_OVERTURN)
    elif descriptions:
        reason = make_message(Code.PERFORMANCE_UNDECIDED, fault=descriptions[0])
    else:
        return AttributeGate(attribute=ALL, gate="passed")
    state = get_worst_state([state, "undecided"])
    return AttributeGate(attribute=ALL, gate=state, reason_code=reason, faults_codes=faults)


def _is_miscalibrated(
    cumulative: WindowMetrics, statuses: dict[GapKey, GapStatus], tests: list[PerformanceTest]
) -> bool:
    """Return whether the risks are shown to be wrong for all groups together.

    That includes a calibration gap that is a breach in the model's own risks, and is cleared at equal score.
    """
    return any(test.is_miscalibration for test in tests) or any(
        test.gap.is_gated_at_equal_score and test.verdict == "breach" and statuses[test.key].state == "passed"
        for test in cumulative.scored.disparity_tests
    )
