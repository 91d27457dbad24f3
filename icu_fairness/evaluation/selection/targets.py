"""Decide what a fix may address: the failed gaps, the attribute to mitigate, and the targets of `multicalibration`."""

from dataclasses import dataclass
from typing import Self

from icu_fairness.evaluation.gate.gap_decision import GapDecision, select_reported_failures
from icu_fairness.evaluation.groups import Group
from icu_fairness.evaluation.model_evaluation import AuditedModel
from icu_fairness.evaluation.selection.comparison import build_group_messages, list_harmed_groups
from icu_fairness.study import UNKNOWN_GROUP, Study
from icu_fairness.types.conditions import CorrectionTargets, StayCondition
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import GroupKey, SiteFinding


@dataclass(frozen=True, repr=False)
class FailedGaps:
    """The gaps in the predictions that fail the gate, split by whether a correction by group may address them."""

    fixable: list[GapDecision]
    unfixable: list[tuple[GapDecision, Message]]  # each with the reason
    site_dependent_groups: dict[tuple[GroupKey, ...], Message]  # by `Group.components`

    @classmethod
    def from_audited_model(cls, model: AuditedModel) -> Self:
        failures = [item for item in model.evaluation.gate.failures if not item.disparity_test.gap.is_about_coverage]
        groups = model.evaluation.cumulative_metrics.by_group
        site_dependent_groups = {
            groups[key].group.components: _describe_site_finding(finding)
            for finding in (model.site_gaps.findings if model.site_gaps else [])
            if finding.gap != "within_sites" and (key := (finding.attribute, finding.group)) in groups
        }

        def find_reason(decision: GapDecision) -> Message | None:
            test = decision.disparity_test
            pair = [test.group_metrics.group, test.reference_metrics.group]
            reasons = [
                reason
                for components, reason in site_dependent_groups.items()
                if any(set(components) <= set(group.components) for group in pair)
            ]
            return next(iter(reasons), None) or _find_unrecorded_attribute(pair) or _find_spared_group(decision, model)

        reasons = [(decision, find_reason(decision)) for decision in failures]
        fixable = [decision for decision, reason in reasons if reason is None]
        return cls(fixable, [(decision, reason) for decision, reason in reasons if reason], site_dependent_groups)

    @property
    def all_decisions(self) -> list[GapDecision]:
        return [*self.fixable, *(decision for decision, _ in self.unfixable)]

    @property
    def reported_fixable(self) -> list[GapDecision]:
        """The fixable gaps of the groups that the report names as harmed. A fix is sought only for these."""
        reported = select_reported_failures(self.all_decisions)
        return [decision for decision in self.fixable if any(decision is item for item in reported)]


def _describe_site_finding(finding: SiteFinding) -> Message:
    if finding.gap == "confounded":
        return make_message(Code.NO_FIX_WHILE_CONFOUNDED)
    return make_message(Code.NO_FIX_FOR_SITES, sites=finding.sites)


def _find_unrecorded_attribute(groups: list[Group]) -> Message | None:
    """Why a value is blank differs between sites and periods, so a correction of that group would not carry over."""
    attributes = [attribute for group in groups for attribute, name in group.components if name == UNKNOWN_GROUP]
    return make_message(Code.NO_FIX_FOR_UNRECORDED_GROUP, attribute=attributes[0]) if attributes else None


def _find_spared_group(decision: GapDecision, model: AuditedModel) -> Message | None:
    """Find a punitive gap whose cause is that the other group's risks are too low, and not the harmed group's too high.

    A fix could then help the harmed group only by dropping alerts that its true risks justify.
    """
    test, criteria = decision.disparity_test, model.evaluator.criteria
    if criteria.intervention != "punitive" or decision.is_strict:
        return None
    harmed, other = sorted(
        (test.group_metrics, test.reference_metrics), key=lambda item: item.group.name != decision.harmed_group[1]
    )
    harmed_ratio, other_ratio = (metrics.estimates["observed_expected"] for metrics in (harmed, other))
    min_ratio, max_ratio = criteria.tolerances["observed_expected_ratio"].band
    high = harmed_ratio.compute_interval()[1]
    if harmed_ratio.value > min_ratio and high >= 1 and other_ratio.compute_interval()[0] > max(max_ratio, high):
        groups = build_group_messages([(test.key.attribute, other.group.name)])
        return make_message(Code.NO_FIX_FOR_SPARED_GROUP, groups=groups)
    return None


def select_attribute_to_mitigate(model: AuditedModel, study: Study) -> str:
    """Return the attribute that fails the gate or, if none does, the study's default.

    If several fail, those that a fix may read and address come first, and one that fails only in AUROC comes last. Then
    the priority is the largest number of true positives that recalibration would add in one of the attribute's groups.
    """
    failed_gaps = FailedGaps.from_audited_model(model)
    failures = [decision.disparity_test for decision in failed_gaps.all_decisions]
    fixable_attributes = {decision.disparity_test.key.attribute for decision in failed_gaps.fixable}

    def compute_priority(attribute: str) -> tuple[bool, bool, float]:
        attribute_failures = [test for test in failures if test.key.attribute == attribute]
        groups = {group for test in attribute_failures for group in (test.group_metrics, test.reference_metrics)}
        added_true_positives = [
            group.event_count * (group.calibrated_estimates["recall"].value - group.estimates["recall"].value)
            for group in groups
            if group.event_count
        ]
        if study.audit.is_punitive:  # the harm is then in the flags that recalibration would remove
            added_true_positives = [-count for count in added_true_positives]
        return (
            attribute in fixable_attributes and study.groups[attribute].allow_as_input,
            any(test.key.metric != "auroc_gap" for test in attribute_failures),
            max(added_true_positives, default=0),
        )

    failed_attributes = dict.fromkeys(test.key.attribute for test in failures if test.key.attribute in study.groups)
    return max(failed_attributes, key=compute_priority, default=study.mitigated_attribute)


def select_correction_targets(model: AuditedModel, study: Study) -> CorrectionTargets:
    """Return the attributes of the fixable gaps, or else all, with their intersections and the search's subgroups."""
    failed_gaps = FailedGaps.from_audited_model(model)
    failed_attributes = {
        attribute
        for decision in failed_gaps.fixable
        for attribute, _ in decision.disparity_test.group_metrics.group.components
    }
    forbidden_columns = {attribute.column for attribute in study.groups.values() if not attribute.allow_as_input}
    attributes = [
        name
        for name, attribute in study.groups.items()
        if attribute.column not in forbidden_columns and name in (failed_attributes or study.groups)
    ]
    intersections = model.evaluator.analysis_sets.audited.intersections
    attribute_columns = {attribute.column for attribute in study.groups.values()}

    def is_allowed(condition: StayCondition) -> bool:
        column = study.groups[condition.name].column if condition.is_attribute else condition.name
        tests_presence = condition.description.code in (Code.FEATURE_IS_EMPTY, Code.FEATURE_IS_RECORDED)
        return column not in forbidden_columns and not (tests_presence and column in attribute_columns)

    # Otherwise the error of a group that may not be read would be spread over all stays.
    groups = model.evaluation.cumulative_metrics.by_group
    forbidden_groups = [
        groups[key].group.components
        for key in list_harmed_groups(failed_gaps.fixable)
        if any(study.groups[name].column in forbidden_columns for name, _ in groups[key].group.components)
    ]
    return CorrectionTargets(
        [*([name] for name in attributes), *(parts for parts in intersections if set(parts) <= set(attributes))],
        subgroups=[subgroup.conditions for subgroup in model.subgroups if all(map(is_allowed, subgroup.conditions))],
        excluded_groups=[*failed_gaps.site_dependent_groups, *forbidden_groups],
    )
