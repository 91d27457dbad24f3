"""Build the scenarios of a sensitivity analysis: plausible outcomes for the stays that are pending long after others.

Which outcomes stay pending is seldom random. Survivors may lack a discharge record, and events may await coding. So a
verdict stands only if it also holds in every scenario.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit

from icu_fairness.evaluation.groups import iter_single_groups
from icu_fairness.stats import intervals
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.months import DateArray
from icu_fairness.types.patient_data import LabelledStays, Stays

OVERDUE_DAYS = 30  # a pending stay is overdue if it is this much older than the settled ones, or has no date
# How far the odds of the event may exceed those of settled stays with the same score: for any overdue stay, and for
# the share by which a group's stays are overdue more often than the others'.
_ODDS_RATIO, _EXCESS_ODDS_RATIO = 2, 10
# A scenario is evaluated only if it moves a group's event count by more than both of these.
_MIN_EVENT_SHARE, _MIN_EVENT_COUNT = 0.05, 3


@dataclass(frozen=True, repr=False)
class OutcomeScenario:
    row_indices: IndexArray  # the pending stays that get an outcome; the others stay out, as if missing at random
    y_true: BoolArray
    affected_groups: list[tuple[str, str]]  # (attribute, group)


def find_overdue_stays(settled_days: DateArray, pending_days: DateArray) -> tuple[BoolArray, BoolArray]:
    """Return two masks over the pending stays: the overdue ones, and all that are no newer than the settled stays."""
    settled_days = settled_days[~np.isnat(settled_days)]
    if not len(settled_days):
        return np.ones(len(pending_days), dtype=bool), np.ones(len(pending_days), dtype=bool)
    # Not the maximum, which one mistyped year would set.
    newest_day = np.quantile(settled_days.view(np.int64), 0.995, method="higher").view(settled_days.dtype)
    return ~(pending_days > newest_day - np.timedelta64(OVERDUE_DAYS, "D")), ~(pending_days > newest_day)


def build_outcome_scenarios(
    settled: LabelledStays, pending: Stays, log_odds: FloatArray, is_overdue: BoolArray, is_covered: BoolArray
) -> list[OutcomeScenario]:
    """Return the scenarios that could matter. `log_odds` is what each of `pending` has if it is like a settled stay.

    In the first, no pending stay has the event. In each other, one group's pending stays have it more often. The stays
    in `is_overdue` decide which scenarios matter, and those in `is_covered` get an outcome in them.
    """
    risk, high_risk, excess_risk = (expit(log_odds + np.log(ratio)) for ratio in (1, _ODDS_RATIO, _EXCESS_ODDS_RATIO))
    scenarios, groups_with_fewer_events = [], []
    pending_rows_by_group = dict(iter_single_groups(pending.groups))
    for key, settled_rows in iter_single_groups(settled.stays.groups):
        pending_rows = pending_rows_by_group[key]
        overdue_rows, covered_rows = pending_rows[is_overdue[pending_rows]], pending_rows[is_covered[pending_rows]]
        min_change = max(_MIN_EVENT_SHARE * settled.y_true[settled_rows].sum(), _MIN_EVENT_COUNT)
        if risk[overdue_rows].sum() > min_change:
            groups_with_fewer_events.append(key)
        excess_share = _compute_excess_share(
            len(overdue_rows), len(settled_rows), is_overdue.sum(), len(settled.y_true)
        )
        scenario_risk = high_risk + excess_share * (excess_risk - high_risk)
        if (scenario_risk - risk)[overdue_rows].sum() > min_change:
            y_true = pending.random_draw[covered_rows] < scenario_risk[covered_rows]
            scenarios.append(OutcomeScenario(covered_rows, y_true, [key]))
    if not (scenarios or groups_with_fewer_events):
        return []
    covered_rows = np.flatnonzero(is_covered)
    return [
        OutcomeScenario(covered_rows, np.zeros(len(covered_rows), dtype=bool), groups_with_fewer_events),
        *scenarios,
    ]


def _compute_excess_share(overdue_count: int, settled_count: int, total_overdue: int, total_settled: int) -> float:
    """Return the share of a group's overdue stays that it is established to have beyond the other stays' rate."""
    counts = (overdue_count, settled_count), (total_overdue - overdue_count, total_settled - settled_count)
    if not overdue_count or not sum(counts[1]):
        return 0.0
    group_rate, other_rate = (
        intervals.estimate_binomial_proportion(overdue / (overdue + settled), overdue + settled)
        for overdue, settled in counts
    )
    return max(intervals.estimate_difference(group_rate, other_rate).compute_interval()[0], 0) / group_rate.value


def apply_scenario(
    settled: LabelledStays, pending: Stays, scenario: OutcomeScenario
) -> tuple[LabelledStays, IndexArray]:
    """Return `settled` with the scenario's stays, sorted by patient, and the order in which the two were merged."""
    parts = settled.stays, pending.select_rows(scenario.row_indices)
    groups = pd.concat([stays.groups for stays in parts], ignore_index=True)
    merged = replace(
        parts[0],
        features=groups[[]],
        groups=groups,
        scores=groups[[]],
        site=None,
        **{
            name: np.concatenate([getattr(stays, name) for stays in parts])
            for name in ("day", "patient_index", "random_draw")
        },
    )
    row_order = np.argsort(merged.patient_index, kind="stable")
    return LabelledStays(merged, np.concatenate([settled.y_true, scenario.y_true])).select_rows(row_order), row_order
