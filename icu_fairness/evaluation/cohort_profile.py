"""Descriptive statistics of the cohort: split sizes and, by group, pending outcomes, missing data and case mix."""

from dataclasses import dataclass

import numpy as np

from icu_fairness.evaluation.analysis_sets import AnalysisSets
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.evaluation.groups import MAX_INTERSECTION_GROUPS, Group, build_stay_groups
from icu_fairness.study import Study
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Cohort, LabelledStays, Split
from icu_fairness.types.result import format_intersection_name

_MISSING_SCORE_WARNING_SHARE = 0.25  # of a group's stays


@dataclass(frozen=True, repr=False)
class GroupProfile:
    group: ExactGroup
    pending_count: int
    missing_feature_share: float | None  # of all feature values in the group
    missing_score_counts: dict[str, int]
    top_band_counts: dict[str, int]  # by banded attribute: the stays in its highest band


@dataclass(frozen=True, repr=False)
class CohortProfile:
    split_counts: dict[str, int]
    groups: list[GroupProfile]  # the first is the group of all stays
    notes: list[Message]


def profile_cohort(
    cohort: Cohort, split: Split, analysis_sets: AnalysisSets, groups: list[Group], study: Study
) -> CohortProfile:
    """Return the exact profile, before disclosure control. `groups` are those of `analysis_sets.cohort`."""
    profiles = _profile_groups(cohort, analysis_sets, groups, study)
    notes = _build_excluded_stay_notes(analysis_sets)
    if skipped := [parts for parts in study.intersections if parts not in analysis_sets.cohort.intersections]:
        names = [format_intersection_name(parts) for parts in skipped]
        notes.append(make_message(Code.INTERSECTIONS_SKIPPED, intersections=names, limit=MAX_INTERSECTION_GROUPS))
    notes += _build_missing_score_notes(profiles, study, analysis_sets.grouping.min_patient_count)
    return CohortProfile(count_split_stays(cohort, split), profiles, notes)


def _build_missing_score_notes(profiles: list[GroupProfile], study: Study, min_stay_count: int) -> list[Message]:
    groups = [
        make_message(Code.GROUP, attribute=profile.group.attribute, group=profile.group.name)
        for profile in profiles
        if profile.group.attribute in study.groups
        if profile.missing_score_counts.get(study.audited_model_name, 0)
        >= max(_MISSING_SCORE_WARNING_SHARE * profile.group.stay_count, min_stay_count, 1)
    ]
    return [make_message(Code.SCORE_OFTEN_MISSING, groups=groups)] if groups else []


def count_split_stays(cohort: Cohort, split: Split) -> dict[str, int]:
    stay_count, train_count, test_count = (len(subset.y_true) for subset in (cohort.labelled, split.train, split.test))
    return {
        "stays": stay_count,
        "pending": len(cohort.pending),
        "train": train_count,
        "test": test_count,
        "set_aside": stay_count - train_count - test_count,
    }


def _build_excluded_stay_notes(analysis_sets: AnalysisSets) -> list[Message]:
    if analysis_sets.cohort.row_mask.all():
        return []
    return [make_message(Code.STAYS_NOT_COUNTED, fewest=analysis_sets.grouping.min_patient_count)]


def _profile_groups(
    cohort: Cohort, analysis_sets: AnalysisSets, groups: list[Group], study: Study
) -> list[GroupProfile]:
    stays, included_rows = cohort.labelled.stays, np.flatnonzero(analysis_sets.cohort.row_mask)
    pending_stays = LabelledStays(cohort.pending, np.zeros(len(cohort.pending), dtype=bool))
    pending_counts = {
        (group.attribute, group.name): len(group.row_indices)
        for group in build_stay_groups(
            pending_stays, analysis_sets.grouping.references, analysis_sets.cohort.intersections
        )
    }
    missing_feature_counts = np.zeros(len(stays))
    for _, feature in stays.features.items():
        missing_feature_counts += (feature.isna() if feature.dtype == float else feature == "").to_numpy()
    missing_score_masks = {name: score.isna().to_numpy() for name, score in stays.scores.items()}
    top_band_masks = {
        name: (stays.groups[name] == attribute.declared_groups[-1]).to_numpy()
        for name, attribute in study.groups.items()
        if attribute.bands
    }

    def profile_group(group: Group) -> GroupProfile:
        rows = included_rows[group.row_indices]
        has_features = len(rows) and stays.features.size
        missing_share = missing_feature_counts[rows].mean() / stays.features.shape[1] if has_features else None
        return GroupProfile(
            group=ExactGroup.from_group(group),
            pending_count=pending_counts.get((group.attribute, group.name), 0),
            missing_feature_share=missing_share,
            missing_score_counts={name: int(mask[rows].sum()) for name, mask in missing_score_masks.items()},
            top_band_counts={name: int(mask[rows].sum()) for name, mask in top_band_masks.items()},
        )

    return [profile_group(group) for group in groups]
