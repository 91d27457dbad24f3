"""Select the stays behind each table of an audit, and exclude the few that differencing would isolate.

With one patient of unknown sex, all stays minus women minus men is that patient. Suppressing a figure would lose the
whole comparison by sex, whereas excluding the patient loses one stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from icu_fairness.evaluation.gate.alpha_spending import AlphaSpendingSchedule
from icu_fairness.evaluation.gate.score_feed import find_stays_before_deployment
from icu_fairness.evaluation.groups import (
    MAX_INTERSECTION_GROUPS,
    Group,
    build_stay_groups,
    count_intersection_groups,
    iter_group_combinations,
)
from icu_fairness.stats.cells import assign_cells
from icu_fairness.stats.leverage import (
    build_membership_matrix,
    count_patients_per_cell,
    find_cells_exposed_by_differencing,
)
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, IndexArray, to_indices
from icu_fairness.types.months import DateArray, truncate_to_months
from icu_fairness.types.patient_data import Cohort, LabelledStays, Split, Stays
from icu_fairness.types.reference_group import choose_default_reference
from icu_fairness.types.result import format_intersection_name

# The largest share of an analysis set's patients to exclude. Above it, disclosure control suppresses groups instead.
_MAX_EXCLUDED_PATIENT_SHARE = 0.1
_MIN_EVENTS_PER_PERIOD, _MAX_PERIOD_COUNT = 60, 24
# Keyed by the length of the period in months.
_PERIOD_NAME_FORMATS = {1: "{year}-{part:02d}", 3: "{year} Q{part}", 6: "{year} H{part}", 12: "{year}"}


@dataclass(frozen=True, repr=False, eq=False)
class AnalysisSet:
    """The stays behind one set of figures."""

    name: str
    row_mask: BoolArray  # over the cohort's labelled stays
    intersections: Sequence[list[str]] = ()


@dataclass(frozen=True, repr=False)
class CohortGrouping:
    """The cohort's labelled stays (those with a known outcome), and their groups and reference groups."""

    labelled_stays: LabelledStays  # without the features
    references: dict[str, str]  # the reference group of each attribute and intersection
    min_patient_count: int

    @classmethod
    def from_cohort(cls, cohort: Cohort, min_patient_count: int, intersections: Sequence[list[str]] = ()) -> Self:
        stays, references = cohort.labelled.stays, dict(cohort.references)
        for attributes in intersections:
            event_labels = stays.groups.iloc[to_indices(cohort.labelled.y_true)]
            event_counts = {name: len(rows) for name, rows in iter_group_combinations(event_labels, attributes)}
            combined_reference = ", ".join(references[name] for name in attributes)
            references[format_intersection_name(attributes)] = choose_default_reference(
                combined_reference, event_counts
            )
        labelled_stays = replace(cohort.labelled, stays=replace(stays, features=stays.features[[]]))
        return cls(labelled_stays, references, min_patient_count)

    def build_groups(self, analysis_set: AnalysisSet) -> list[Group]:
        row_mask = analysis_set.row_mask
        stays = self.labelled_stays if row_mask.all() else self.labelled_stays.select_rows(row_mask)
        return build_stay_groups(
            stays, self.references, analysis_set.intersections, self.min_patient_count, analysis_set.name
        )

    def exclude_exposed_stays(self, row_mask: BoolArray) -> BoolArray:
        """Return `row_mask` without the stays that differencing the totals by group would isolate."""
        return self._exclude_exposed_cells(row_mask, self._cells_by_group)

    @cached_property
    def included_mask(self) -> BoolArray:
        """The stays that figures may count: those that differencing totals by group or by score cannot isolate."""
        stays = self.labelled_stays.stays
        missing_score_labels = [score.isna().astype("category") for _, score in stays.scores.items() if score.hasnans]
        full_mask = np.ones(len(stays), dtype=bool)
        if not missing_score_labels:
            return self.exclude_exposed_stays(full_mask)
        labels = pd.concat([stays.groups, *missing_score_labels], axis=1, ignore_index=True)
        return self._exclude_exposed_cells(full_mask, _CellPartition.from_labels(labels))

    @cached_property
    def _cells_by_group(self) -> "_CellPartition":
        return _CellPartition.from_labels(self.labelled_stays.stays.groups)

    def _exclude_exposed_cells(self, row_mask: BoolArray, partition: "_CellPartition") -> BoolArray:
        row_indices = to_indices(row_mask)
        patients = self.labelled_stays.stays.patient_index[row_indices]
        patient_counts = count_patients_per_cell(partition.stay_cells[row_indices], patients, partition.cell_count)
        membership = build_membership_matrix(partition.group_cells, partition.cell_count)
        is_exposed = find_cells_exposed_by_differencing(membership, patient_counts, self.min_patient_count)
        if not 0 < patient_counts[is_exposed].sum() <= _MAX_EXCLUDED_PATIENT_SHARE * patient_counts.sum():
            return row_mask
        return row_mask & ~is_exposed[partition.stay_cells]


@dataclass(frozen=True, repr=False)
class _CellPartition:
    stay_cells: IndexArray
    cell_count: int
    group_cells: list[IndexArray]  # the cells of all stays, and of each group

    @classmethod
    def from_labels(cls, labels: pd.DataFrame) -> Self:
        stay_cells, representative_rows = assign_cells(labels)
        codes = [column.cat.codes.to_numpy()[representative_rows] for _, column in labels.items()]
        group_cells = [np.flatnonzero(column == code) for column in codes for code in np.unique(column)]
        return cls(stay_cells, len(representative_rows), [np.arange(len(representative_rows)), *group_cells])


@dataclass(frozen=True, repr=False)
class GateSets:
    """The stays that decide one model's gate. An eligible set is the scored set itself if no score is missing."""

    scored: AnalysisSet  # the stays that have a prediction
    eligible: AnalysisSet | None  # for a score: those, and the unscored stays since its deployment
    recent: AnalysisSet | None = None  # `scored` within the recent window, if there is one
    recent_eligible: AnalysisSet | None = None

    @classmethod
    def from_cumulative_sets(
        cls,
        scored: AnalysisSet,
        eligible: AnalysisSet | None,
        grouping: CohortGrouping,
        schedule: AlphaSpendingSchedule,
    ) -> Self:
        if not len(schedule.window_months):
            return cls(scored, eligible)
        is_recent = schedule.is_in_window(grouping.labelled_stays.stays.day)
        recent = replace(
            scored,
            name=f"recent of {scored.name}",
            row_mask=grouping.exclude_exposed_stays(scored.row_mask & is_recent),
        )
        if eligible is None:
            return cls(scored, None, recent)
        is_unscored = eligible.row_mask & ~scored.row_mask & is_recent
        recent_eligible = replace(recent, name=f"recent of {eligible.name}", row_mask=recent.row_mask | is_unscored)
        return cls(scored, eligible, recent, recent_eligible if is_unscored.any() else recent)

    @property
    def eligible_mask(self) -> BoolArray:
        return (self.eligible or self.scored).row_mask


@dataclass(frozen=True, repr=False)
class AnalysisSets:
    """Every analysis set of one audit. Two fields can refer to the same object, which callers test with `is`."""

    grouping: CohortGrouping
    schedule: AlphaSpendingSchedule
    cohort: AnalysisSet
    pending: Stays  # without the features
    audited_gate: GateSets
    score_gates: dict[str, GateSets]  # by score, if a score is audited
    fitted_gate: GateSets  # of a fitted model
    test: AnalysisSet
    training: AnalysisSet  # used to select the recommended method; none of its figures is published
    scores: dict[str, AnalysisSet]  # by score: the stays that have it
    scores_on_test: dict[str, AnalysisSet]
    score_overlaps: dict[str, AnalysisSet]  # by score: its stays that have the audited score too
    periods: dict[str, AnalysisSet] = field(default_factory=dict)  # `audited` by period, for the trends

    @property
    def audited(self) -> AnalysisSet:
        """The stays on which the gate evaluates the audited model."""
        return self.audited_gate.scored

    def get_gate_sets(self, model_name: str) -> GateSets:
        return self.score_gates.get(model_name, self.fitted_gate)

    @property
    def published(self) -> list[AnalysisSet]:
        """The sets whose figures are published, by priority: on a differencing risk, the later one is suppressed."""
        main_sets = [self.audited, self.test, self.cohort, *self.scores.values(), *self.scores_on_test.values()]
        gate = self.audited_gate
        other_sets = [gate.eligible, gate.recent, gate.recent_eligible, *reversed(self.periods.values())]
        return list(dict.fromkeys([*main_sets, *filter(None, other_sets), *self.score_overlaps.values()]))


def build_analysis_sets(cohort: Cohort, split: Split, study: Study) -> AnalysisSets:
    """Build every analysis set of the audit, without the exposed stays, and the alpha spending schedule."""
    stays = cohort.labelled.stays
    # An intersection that the study lists is refused earlier if it is too large, so this omits only default ones.
    feasible_intersections = [
        parts
        for parts in study.intersections
        if count_intersection_groups(stays.groups, parts) <= MAX_INTERSECTION_GROUPS
    ]
    grouping = CohortGrouping.from_cohort(cohort, study.audit.min_cell, feasible_intersections)
    included_mask, months = grouping.included_mask, truncate_to_months(stays.day)
    schedule = AlphaSpendingSchedule.from_dates(months[included_mask], truncate_to_months(cohort.pending.day))

    def build_set(
        name: str, row_mask: BoolArray, intersections: Sequence[list[str]] = feasible_intersections
    ) -> AnalysisSet:
        return AnalysisSet(name, grouping.exclude_exposed_stays(row_mask), intersections)

    def build_score_set(score: str) -> AnalysisSet:
        row_mask = included_mask & stays.scores[score].notna().to_numpy()
        return cohort_set if np.array_equal(row_mask, included_mask) else build_set(f"score {score}", row_mask)

    def build_overlap_set(first: AnalysisSet, second: AnalysisSet, name: str) -> AnalysisSet:
        row_mask = first.row_mask & second.row_mask
        equal_sets = (operand for operand in (first, second) if np.array_equal(row_mask, operand.row_mask))
        return next(equal_sets, None) or build_set(name, row_mask)

    def build_score_gate_sets(name: str) -> GateSets:
        scored, has_score = scores[name], stays.scores[name].notna().to_numpy()
        is_unscored = included_mask & ~has_score & ~find_stays_before_deployment(stays.day, has_score, stays.groups)
        eligible_set = replace(scored, name=f"eligible for {name}", row_mask=scored.row_mask | is_unscored)
        equal_sets = (other for other in (scored, cohort_set) if np.array_equal(other.row_mask, eligible_set.row_mask))
        return GateSets.from_cumulative_sets(scored, next(equal_sets, eligible_set), grouping, schedule)

    cohort_set = AnalysisSet("cohort", included_mask, feasible_intersections)
    scores = {name: build_score_set(name) for name in study.scores}
    eligible, test = cohort_set, build_set("test", included_mask & split.is_test)
    scores_on_test = {
        name: build_set(f"test of {name}", score_set.row_mask & test.row_mask) for name, score_set in scores.items()
    }
    is_score_audited = study.audited_model_name in scores
    if is_score_audited:
        eligible, test = scores[study.audited_model_name], scores_on_test[study.audited_model_name]
    # Under a temporal split, out-of-fold predictions for earlier stays would come from models trained on later ones.
    fitted = test if study.audit.split == "time" else eligible
    score_gates = {name: build_score_gate_sets(name) for name in scores if is_score_audited}
    fitted_gate = GateSets.from_cumulative_sets(fitted, None, grouping, schedule)
    audited_gate = score_gates.get(study.audited_model_name, fitted_gate)
    score_overlaps = {
        name: build_overlap_set(eligible, scores[name], f"shared with {name}")
        for name in scores
        if is_score_audited and name != study.audited_model_name
    }
    training = AnalysisSet("training", eligible.row_mask & split.is_train, feasible_intersections)
    analysis_sets = AnalysisSets(
        grouping=grouping,
        schedule=schedule,
        cohort=cohort_set,
        pending=replace(cohort.pending, features=cohort.pending.features[[]]),
        audited_gate=audited_gate,
        score_gates=score_gates,
        fitted_gate=fitted_gate,
        test=test,
        training=training,
        scores=scores,
        scores_on_test=scores_on_test,
        score_overlaps=score_overlaps,
    )
    if not study.cohort.date:
        return analysis_sets
    dated_mask = audited_gate.scored.row_mask & schedule.is_in_study_period(months)
    period_masks = split_into_periods(months, dated_mask, cohort.labelled.y_true)
    periods = {name: build_set(name, row_mask, ()) for name, row_mask in period_masks.items()}
    return replace(analysis_sets, periods=periods)


def split_into_periods(days: DateArray, row_mask: BoolArray, y_true: BoolArray) -> dict[str, BoolArray]:
    """Return a row mask per month, quarter, half-year or year, by name.

    The period is the shortest that averages `_MIN_EVENTS_PER_PERIOD` events and gives at most `_MAX_PERIOD_COUNT`
    periods. If none does, the result has the last `_MAX_PERIOD_COUNT` years.
    """
    dated_mask, month_indices = row_mask & ~np.isnat(days), truncate_to_months(days).view(np.int64)
    months, event_count = pd.unique(month_indices[dated_mask]), (y_true & row_mask).sum()
    for months_per_period in _PERIOD_NAME_FORMATS:
        period_indices = np.unique(months // months_per_period)
        if len(period_indices) <= min(_MAX_PERIOD_COUNT, event_count / _MIN_EVENTS_PER_PERIOD):
            break
    period_masks = {}
    for period in period_indices[-_MAX_PERIOD_COUNT:]:
        year, part = divmod(period, 12 // months_per_period)
        name = _PERIOD_NAME_FORMATS[months_per_period].format(year=1970 + year, part=part + 1)
        start = period * months_per_period
        period_masks[name] = dated_mask & (month_indices >= start) & (month_indices < start + months_per_period)
    return period_masks
