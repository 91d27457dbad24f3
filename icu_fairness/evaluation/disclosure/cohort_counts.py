"""Suppress small cells in the cohort's counts: split sizes, attrition, and the size and profile of each group."""

import math

from icu_fairness.evaluation.cohort_profile import GroupProfile
from icu_fairness.evaluation.disclosure.policy import DisclosurePolicy
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.stats.intervals import Z95
from icu_fairness.types.result import Attrition, CohortCounts, Count, GroupPopulation, GroupSize

_TYPICAL_RECALL = 0.75


def suppress_small_cohort_counts(
    split_counts: dict[str, int], overall_group: ExactGroup, policy: DisclosurePolicy
) -> CohortCounts:
    published_counts = {name: policy.suppress_or_round_count(count) for name, count in split_counts.items()}
    return CohortCounts(deaths=_suppress_small_event_count(overall_group, policy), **published_counts)


def _suppress_small_event_count(group: ExactGroup, policy: DisclosurePolicy) -> Count:
    return None if policy.is_suppressed(group) else policy.suppress_or_round_count(group.event_count)


def suppress_small_attrition_counts(exact: Attrition, policy: DisclosurePolicy) -> Attrition:
    fields = ("read", "repeated", "replaced", "kept", "unmatched")
    return Attrition(
        tables=[
            table.model_copy(update={name: policy.suppress_or_round_count(getattr(table, name)) for name in fields})
            for table in exact.tables
        ],
        lead_table=exact.lead_table,
        left_out=policy.suppress_or_round_count(exact.left_out),
        rows=policy.suppress_or_round_count(exact.rows),
    )


def suppress_small_cells_in_profile(exact: GroupProfile, policy: DisclosurePolicy) -> GroupPopulation:
    """Return the publishable profile. A group of min_cell patients shows its size even if its events are suppressed."""
    group = exact.group
    if group.patient_counts.total < policy.min_cell:
        return GroupPopulation(attribute=group.attribute, group=group.name, withheld=True)

    def suppress_or_round_share(stay_count: int) -> float | None:
        """Return None if `stay_count` or its complement in the group is a small cell."""
        if not group.stay_count or any(map(policy.is_small_cell, (stay_count, group.stay_count - stay_count))):
            return None
        return policy.round_rate(stay_count / group.stay_count, group.stay_count)

    omit_missing_share = exact.missing_feature_share is None or policy.is_suppressed(group, needs_outcomes=False)
    return GroupPopulation(
        attribute=group.attribute,
        group=group.name,
        patients=policy.suppress_or_round_count(group.patient_counts.total),
        stays=policy.suppress_or_round_count(group.stay_count),
        deaths=_suppress_small_event_count(group, policy),
        death_rate=None if policy.is_suppressed(group) else suppress_or_round_share(group.event_count),
        pending=policy.suppress_or_round_count(exact.pending_count),
        empty_share=None if omit_missing_share else round(exact.missing_feature_share or 0, 2),
        without_score={
            name: policy.suppress_or_round_count(stay_count) for name, stay_count in exact.missing_score_counts.items()
        },
        top_band_shares={
            name: suppress_or_round_share(stay_count) for name, stay_count in exact.top_band_counts.items()
        },
    )


def suppress_small_group_sizes(
    cohort_groups: list[ExactGroup], audited_groups: list[ExactGroup], policy: DisclosurePolicy
) -> list[GroupSize]:
    """Return each group's publishable size, and the approximate 95% margin of error of its recall gap.

    `cohort_groups` cover the whole cohort. `audited_groups` are the same groups within the stays that the gate
    evaluates.
    """
    audited_event_counts = {
        (group.attribute, group.name): _suppress_small_event_count(group, policy) for group in audited_groups
    }

    def build_group_size(group: ExactGroup) -> GroupSize:
        if group.patient_counts.total < policy.min_cell:
            return GroupSize(attribute=group.attribute, group=group.name)
        event_count, margin = audited_event_counts[group.attribute, group.name], None
        if event_count and group.reference and group.reference != group.name:
            reference_event_count = audited_event_counts[group.attribute, group.reference]
            if reference_event_count:
                margin = Z95 * math.sqrt(
                    _TYPICAL_RECALL * (1 - _TYPICAL_RECALL) * (1 / event_count + 1 / reference_event_count)
                )
        return GroupSize(
            attribute=group.attribute,
            group=group.name,
            stays=policy.suppress_or_round_count(group.stay_count),
            deaths=_suppress_small_event_count(group, policy),
            judged_deaths=event_count,
            recall_gap_margin=margin,
        )

    return [build_group_size(group) for group in cohort_groups]
