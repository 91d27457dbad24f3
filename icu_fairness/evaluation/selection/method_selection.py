"""Select a mitigation: chosen on the training set, and confirmed on the test set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from icu_fairness.evaluation.disparities import DisaggregatedMetrics, DisparityTest
from icu_fairness.evaluation.gate.gap_decision import GapDecision
from icu_fairness.evaluation.gate.overall_decision import GateDecision
from icu_fairness.evaluation.selection.comparison import NET_BENEFIT, PairedComparison, build_group_messages
from icu_fairness.evaluation.selection.targets import FailedGaps
from icu_fairness.study import Study
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import GapKey, ModelSummary

MIN_GAP_REDUCTION, _WORST_ALLOWED_GAP_REDUCTION = 1 / 3, -0.1  # as shares of the gap; negative if it widens
_MIN_SHARE_OF_BEST = 0.8  # of the best method's gains, for a simpler one to do about as well
_GATE_STATES_WORST_FIRST = ("failed", None, "undecided", "passed")  # None for a method that gives no risks


class MethodSelection(NamedTuple):
    model: str | None
    reason: Message  # why `model` is selected or, if it is None, why no method is
    rejection_reasons: dict[str, Message]  # by method
    training_comparison: PairedComparison | None = None
    group_blind_model: str | None = None  # the best method that qualifies and reads no attribute


@dataclass(frozen=True, repr=False)
class _SelectionTargets:
    """The failed gaps that the training set shows too."""

    reported: list[GapDecision]  # a method must narrow one of these
    fixable: list[GapKey]  # those and their intersections' gaps, by which the methods are ranked
    unfixable: list[tuple[GapDecision, Message]]

    @classmethod
    def from_failed_gaps(cls, failed_gaps: FailedGaps, training_metrics: DisaggregatedMetrics) -> Self:
        def is_replicated(decision: GapDecision) -> bool:
            training_test = training_metrics.find_gate_test(decision.disparity_test.key)
            direction = _get_breach_direction(decision.disparity_test)
            return training_test is not None and _get_breach_direction(training_test) == direction

        return cls(
            list(filter(is_replicated, failed_gaps.reported_fixable)),
            _list_gap_keys(list(filter(is_replicated, failed_gaps.fixable))),
            [(decision, reason) for decision, reason in failed_gaps.unfixable if is_replicated(decision)],
        )


class _RankingKey(NamedTuple):
    """The sort key of the methods that qualify. The best has the highest."""

    is_deterministic: bool
    reduced_breach_count: int
    net_benefit_lower_bound: float


@dataclass(frozen=True, repr=False)
class _QualifiedMethod:
    summary: ModelSummary
    ranking_key: _RankingKey
    gains: tuple[float, float]  # the total reduction of the gaps, and the change in net benefit

    @classmethod
    def from_comparison(cls, method: ModelSummary, comparison: PairedComparison, breaches: list[GapKey]) -> Self:
        reductions, net_benefit = comparison.compute_gap_reductions(breaches), comparison.estimate_change(NET_BENEFIT)
        reduced_count = sum(reduction >= MIN_GAP_REDUCTION for reduction in reductions)
        ranking_key = _RankingKey(not method.random, reduced_count, net_benefit.compute_interval()[0])
        return cls(method, ranking_key, (sum(reductions), net_benefit.value))

    @property
    def complexity(self) -> tuple[int, int]:
        return len(self.summary.uses_attributes or []), len(self.summary.corrected_codes)

    def is_comparable_to(self, best: Self) -> bool:
        """Return whether it does about as well as `best`."""
        return self is best or (
            self.summary.random == best.summary.random
            and all(gain >= _MIN_SHARE_OF_BEST * other for gain, other in zip(self.gains, best.gains, strict=True))
        )


def select_method(
    study: Study,
    failed_gaps: FailedGaps,
    methods: list[ModelSummary],
    measure_on_training_set: Callable[[str], DisaggregatedMetrics | Message],
    test_comparisons: dict[str, PairedComparison],
    decide_method_gate: Callable[[str], GateDecision | None],
) -> MethodSelection:
    """Select at most one of `methods` to reduce `failed_gaps`.

    The ranking uses out-of-fold metrics on the training set. `test_comparisons` and a method's own gate can only veto.
    """

    def reject_all_methods(reason: Message) -> MethodSelection:
        return MethodSelection(None, reason, dict.fromkeys(test_comparisons, reason))

    if not failed_gaps.reported_fixable:
        return reject_all_methods(failed_gaps.unfixable[0][1])
    if not methods:
        return reject_all_methods(make_message(Code.NO_METHODS))
    audited_metrics = measure_on_training_set(study.audited_model_name)
    assert isinstance(audited_metrics, DisaggregatedMetrics)
    targets = _SelectionTargets.from_failed_gaps(failed_gaps, audited_metrics)
    if not targets.reported:
        return reject_all_methods(make_message(Code.BREACH_NOT_IN_TRAINING))
    comparisons, rejection_reasons, qualified = {}, {}, list[_QualifiedMethod]()
    for method in sorted(methods, key=lambda method: method.random):
        rivals = [item.summary for item in qualified if not item.summary.random]
        if method.random and any(method.uses_attributes or not rival.uses_attributes for rival in rivals):
            rejection_reasons[method.name] = make_message(Code.RANDOM_IS_NOT_NEEDED)
            continue
        method_metrics = measure_on_training_set(method.name)
        if isinstance(method_metrics, Message):
            rejection_reasons[method.name] = make_message(Code.FAILED_IN_A_FOLD, cause=method_metrics)
            continue
        comparison = comparisons[method.name] = PairedComparison(audited_metrics, method_metrics, study)
        if rejection := _find_rejection_reason(method, comparison, targets):
            rejection_reasons[method.name] = rejection
        else:
            qualified.append(_QualifiedMethod.from_comparison(method, comparison, targets.fixable))
    if not qualified:
        return MethodSelection(
            None, _explain_no_method(study, targets, comparisons, rejection_reasons), rejection_reasons
        )

    qualified.sort(key=lambda method: method.ranking_key, reverse=True)
    selection = _select_qualified_method(qualified, test_comparisons, targets, decide_method_gate)
    return selection._replace(
        rejection_reasons=rejection_reasons | selection.rejection_reasons,
        training_comparison=comparisons.get(selection.model or ""),
    )


def _select_qualified_method(
    ranked: list[_QualifiedMethod],
    test_comparisons: dict[str, PairedComparison],
    targets: _SelectionTargets,
    decide_method_gate: Callable[[str], GateDecision | None],
) -> MethodSelection:
    """Select the simplest method that does about as well as the best, unless the best has the better gate."""

    def is_vetoed(method: _QualifiedMethod) -> bool:
        comparison = test_comparisons[method.summary.name]
        reductions = comparison.compute_gap_reductions(_list_gap_keys(targets.reported))
        is_helpful = sum(reductions) >= 0 and any(map(comparison.is_harm_reduced, targets.reported))
        return bool(comparison.harmed_groups) or not is_helpful

    def list_losers(method: _QualifiedMethod) -> list[Message]:
        return build_group_messages(test_comparisons[method.summary.name].harmed_groups)

    def rank_gate(method: _QualifiedMethod) -> int:
        gate = decide_method_gate(method.summary.name)
        return _GATE_STATES_WORST_FIRST.index(gate.state if gate else None)

    best = ranked[0]
    simplest = min((method for method in ranked if method.is_comparable_to(best)), key=lambda item: item.complexity)
    group_blind = next((method for method in ranked if not method.summary.uses_attributes), None)
    vetoes = {
        method.summary.name: make_message(Code.VETOED, losers=list_losers(method))
        for method in (simplest, best, group_blind)
        if method and is_vetoed(method)
    }
    finalists = [method for method in (simplest, best) if method.summary.name not in vetoes]
    chosen = finalists[0] if finalists else best
    if len(finalists) > 1 and rank_gate(chosen) < _GATE_STATES_WORST_FIRST.index("passed"):
        chosen = max(finalists, key=rank_gate)
    name = chosen.summary.name
    rejection_reasons = {
        method.summary.name: make_message(_get_runner_up_reason(method, chosen), best=name)
        for method in ranked
        if method is not chosen
    } | vetoes
    if not finalists:
        return MethodSelection(
            None, make_message(Code.CHOICE_VETOED, model=name, losers=list_losers(best)), rejection_reasons
        )
    narrowed_attributes = dict.fromkeys(decision.disparity_test.key.attribute for decision in targets.reported)
    reason = make_message(Code.ADOPT, model=name, attribute=", ".join(narrowed_attributes))
    group_blind = group_blind if chosen.summary.uses_attributes else chosen
    group_blind_name = group_blind.summary.name if group_blind and group_blind.summary.name not in vetoes else None
    return MethodSelection(name, reason, rejection_reasons, group_blind_model=group_blind_name)


def _list_gap_keys(decisions: list[GapDecision]) -> list[GapKey]:
    return list(dict.fromkeys(decision.disparity_test.key for decision in decisions))


def _get_breach_direction(test: DisparityTest) -> int:
    """Return -1 for an estimate below the tolerance, 1 for one above it, and 0 otherwise."""
    assert test.tolerance is not None
    low, high = test.tolerance.band
    return int(test.estimate.value > high) - int(test.estimate.value < low)


def _find_rejection_reason(
    method: ModelSummary, comparison: PairedComparison, targets: _SelectionTargets
) -> Message | None:
    """Return why `method`, with this training-set `comparison`, does not qualify, or None if it does."""
    reductions, attributes = (
        comparison.compute_gap_reductions(_list_gap_keys(targets.reported)),
        method.uses_attributes or [],
    )
    if not reductions:
        return make_message(Code.BREACH_IS_IN_THE_RISKS)
    if max(reductions) < MIN_GAP_REDUCTION:
        return make_message(Code.CLOSES_TOO_LITTLE)
    failed_keys = targets.fixable + _list_gap_keys([decision for decision, _ in targets.unfixable])
    if min(comparison.compute_gap_reductions(failed_keys)) < _WORST_ALLOWED_GAP_REDUCTION:
        return make_message(Code.WIDENS_ANOTHER_BREACH)
    harmed_groups = [decision.harmed_group for decision in targets.reported]
    if not any(map(comparison.is_harm_reduced, targets.reported)):
        return make_message(Code.LEAVES_HARMED_GROUP_UNCHANGED)
    if comparison.harmed_groups:
        return make_message(Code.HARMS_GROUPS, losers=build_group_messages(comparison.harmed_groups))
    if comparison.estimate_change(NET_BENEFIT).value < 0:
        return make_message(Code.HARMS_OVERALL)
    for decision, reason in targets.unfixable:
        key = decision.disparity_test.key
        is_corrected = (
            key.attribute in attributes and sum(comparison.compute_gap_reductions([key])) >= MIN_GAP_REDUCTION
        )
        if (
            is_corrected
            and decision.harmed_group not in harmed_groups
            and comparison.has_flag_changes(decision.harmed_group)
        ):
            return reason
    if forbidden := [name for name in attributes if not comparison.study.groups[name].allow_as_input]:
        return make_message(Code.READS_FORBIDDEN_ATTRIBUTE, attribute=", ".join(forbidden))
    return None


def _explain_no_method(
    study: Study,
    targets: _SelectionTargets,
    comparisons: dict[str, PairedComparison],
    rejection_reasons: dict[str, Message],
) -> Message:
    breaches, mitigated = _list_gap_keys(targets.reported), study.mitigated_attribute
    attributes = list(dict.fromkeys(key.attribute for key in breaches))
    if forbidden := [name for name in attributes if name in study.groups and not study.groups[name].allow_as_input] + [
        name
        for reason in rejection_reasons.values()
        if reason.code == Code.READS_FORBIDDEN_ATTRIBUTE
        for name in str(reason.parameters["attribute"]).split(", ")
    ]:
        return make_message(Code.NO_ALLOWED_METHOD_HELPS, attribute=", ".join(dict.fromkeys(forbidden)))
    if mitigated not in attributes and "multicalibration" not in comparisons:
        if other_attributes := [name for name in attributes if name in study.groups]:
            return make_message(Code.BREACH_BY_ANOTHER_ATTRIBUTE, attribute=mitigated, other=other_attributes[0])
        return make_message(Code.BREACH_IN_AN_INTERSECTION, attribute=mitigated)
    return make_message(
        Code.NO_METHOD_HELPS,
        attribute=", ".join(attributes),
        some_method_narrows=any(
            reduction >= MIN_GAP_REDUCTION
            for comparison in comparisons.values()
            for reduction in comparison.compute_gap_reductions(breaches)
        ),
        includes_ranking=any(
            decision.disparity_test.key.metric == "auroc_gap" or decision.cause == "ranking"
            for decision in targets.reported
        ),
    )


def _get_runner_up_reason(runner_up: _QualifiedMethod, chosen: _QualifiedMethod) -> Code:
    if runner_up.ranking_key > chosen.ranking_key:
        return Code.RUNNER_UP_IS_MORE_COMPLEX
    if runner_up.summary.random != chosen.summary.random:
        return Code.RUNNER_UP_IS_RANDOM
    if runner_up.ranking_key.reduced_breach_count != chosen.ranking_key.reduced_breach_count:
        return Code.RUNNER_UP_NARROWS_FEWER
    return Code.RUNNER_UP_IS_NO_BETTER if runner_up.ranking_key == chosen.ranking_key else Code.RUNNER_UP_GAINS_LESS
