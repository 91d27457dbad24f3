"""Cohort counts with disclosure control, for `check` and Dagster's metadata, which precede the findings."""

from dataclasses import dataclass, replace

from icu_fairness.evaluation.analysis_sets import AnalysisSet, build_analysis_sets
from icu_fairness.evaluation.cohort_profile import count_split_stays, profile_cohort
from icu_fairness.evaluation.disclosure.cohort_counts import (
    suppress_small_attrition_counts,
    suppress_small_cohort_counts,
    suppress_small_group_sizes,
)
from icu_fairness.evaluation.disclosure.policy import DisclosurePolicy
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.study import Study
from icu_fairness.types.messages import Message
from icu_fairness.types.patient_data import Cohort, Split
from icu_fairness.types.result import Attrition, CohortCounts, Count, GroupSize


@dataclass(frozen=True)
class CohortSizes:
    study: Study
    attrition: Attrition
    counts: CohortCounts
    groups: list[GroupSize]
    notes: list[Message]


def suppress_small_count(count: int, study: Study) -> Count:
    return DisclosurePolicy(study.audit.min_cell).suppress_or_round_count(count)


def suppress_attrition_counts(cohort: Cohort, study: Study) -> Attrition:
    return suppress_small_attrition_counts(cohort.attrition, DisclosurePolicy(study.audit.min_cell))


def compute_publishable_sizes(cohort: Cohort, split: Split, study: Study) -> CohortSizes:
    """Return the attrition, split and group counts, suppressed under the same policy as in the report."""
    analysis_sets = build_analysis_sets(cohort, split, study)
    grouping = analysis_sets.grouping
    policy = DisclosurePolicy.from_analysis_sets(grouping, analysis_sets.published)

    def build_exact_groups(analysis_set: AnalysisSet) -> list[ExactGroup]:
        groups = grouping.build_groups(replace(analysis_set, intersections=()))
        return [ExactGroup.from_group(group) for group in groups]

    cohort_groups = build_exact_groups(analysis_sets.cohort)
    return CohortSizes(
        study,
        suppress_small_attrition_counts(cohort.attrition, policy),
        suppress_small_cohort_counts(count_split_stays(cohort, split), cohort_groups[0], policy),
        suppress_small_group_sizes(cohort_groups, build_exact_groups(analysis_sets.audited), policy),
        profile_cohort(cohort, split, analysis_sets, grouping.build_groups(analysis_sets.cohort), study).notes,
    )
