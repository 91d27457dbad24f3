"""Measure one model on the stays that decide its gate, and decide it: as observed, and under other outcomes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from icu_fairness.evaluation.analysis_sets import AnalysisSet, AnalysisSets, GateSets
from icu_fairness.evaluation.disparities import (
    EvaluationCriteria,
    compute_disaggregated_metrics,
    compute_score_coverage,
)
from icu_fairness.evaluation.gate.overall_decision import GateDecision, GateSummary, decide_gate
from icu_fairness.evaluation.gate.overdue_outcomes import (
    OutcomeScenario,
    apply_scenario,
    build_outcome_scenarios,
    find_overdue_stays,
)
from icu_fairness.evaluation.gate.performance import RecentWindow, WindowMetrics
from icu_fairness.evaluation.gate.score_feed import find_feed_faults
from icu_fairness.evaluation.groups import Group
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.messages import Message
from icu_fairness.types.months import find_regular_months
from icu_fairness.types.patient_data import LabelledStays, ModelRun, Prediction, Stays

_GroupBuilder = Callable[[AnalysisSet], list[Group]]
_NEIGHBOURING_RISK_FACTORS = (0.5, 1.5)  # of the threshold
_NEIGHBOURING_FLAG_RATE_FACTORS = (2, 0.5)  # for a score in points, which has no natural step
_MIN_FLAG_RATE, _MAX_FLAG_RATE = 0.01, 0.9  # of a neighbouring threshold in points


class GateEvaluator:
    """Decides the gate of the model of `run`, whose `prediction` covers every labelled stay."""

    def __init__(
        self,
        study: Study,
        analysis_sets: AnalysisSets,
        sets: GateSets,
        get_groups: _GroupBuilder,
        criteria: EvaluationCriteria,
        run: ModelRun,
        prediction: Prediction,
    ) -> None:
        assert run.summary.threshold is not None
        self._study, self._analysis_sets, self._sets, self._criteria = study, analysis_sets, sets, criteria
        self._run, self._prediction, self.threshold = run, prediction, run.summary.threshold
        self.cumulative, self.recent = self._measure_windows(sets, get_groups, prediction)

    def decide_gate(self, threshold: float | None = None) -> GateDecision:
        """Decide the gate at the model's own threshold, or at `threshold`."""
        displayed_threshold = self._run.summary.to_score_scale(self.threshold if threshold is None else threshold)

        def decide_windows(cumulative: WindowMetrics, recent: RecentWindow | None, **options: Any) -> GateDecision:
            if threshold is not None:
                cumulative = _move_threshold(cumulative, threshold)
                recent = recent and recent._replace(metrics=_move_threshold(recent.metrics, threshold))
            return decide_gate(self._study, cumulative, recent, displayed_threshold, self._month_count, **options)

        def summarize_scenarios(scenarios: list[OutcomeScenario]) -> list[GateSummary]:
            return [decide_windows(*self._measure_scenario(scenario)).build_summary() for scenario in scenarios]

        decide_observed = partial(decide_windows, self.cumulative, self.recent, feed_faults=self._feed_faults)
        summaries = summarize_scenarios(self.scenarios)
        gate = decide_observed(scenarios=summaries)
        # The recent window need not pass, so its pending stays matter only if it has a finding.
        if gate.has_recent_finding and self._recent_scenarios:
            return decide_observed(scenarios=summaries + summarize_scenarios(self._recent_scenarios))
        return gate

    def list_neighbouring_thresholds(self) -> list[float]:
        """Return a lower and a higher threshold, where they exist. They are rounded, since a quantile is a score."""
        overall = self.cumulative.scored.overall.predictions
        if not len(overall):
            return []
        digit_count = 3
        if overall.prediction.points_to_risk:
            digit_count = 2
            flag_rates = np.multiply(_NEIGHBOURING_FLAG_RATE_FACTORS, overall.y_pred.mean())
            quantiles = 1 - flag_rates.clip(_MIN_FLAG_RATE, _MAX_FLAG_RATE)
            thresholds = list(np.quantile(overall.y_score, quantiles, method="nearest"))
        else:
            thresholds = [
                factor * self.threshold for factor in _NEIGHBOURING_RISK_FACTORS if factor * self.threshold < 1
            ]
        return sorted({float(f"{threshold:.{digit_count}g}") for threshold in thresholds} - {round(self.threshold, 6)})

    @cached_property
    def scenarios(self) -> list[OutcomeScenario]:
        """The plausible outcomes of the overdue stays. Their `row_indices` refer to `_pending_rows`."""
        if not len(self._pending_rows):
            return []
        settled = self._select_eligible_stays()
        return self._build_scenarios(settled, *find_overdue_stays(settled.stays.day, self._pending_stays.day))

    @cached_property
    def _recent_scenarios(self) -> list[OutcomeScenario]:
        """The plausible outcomes of the stays that are pending in the recent window, overdue or not."""
        is_in_window, settled = self._analysis_sets.schedule.is_in_window, self._select_eligible_stays()
        is_recent = is_in_window(self._pending_stays.day)
        return self._build_scenarios(settled.select_rows(is_in_window(settled.stays.day)), is_recent, is_recent)

    def _build_scenarios(
        self, settled: LabelledStays, is_overdue: BoolArray, is_covered: BoolArray
    ) -> list[OutcomeScenario]:
        overall = self.cumulative.scored.overall.predictions
        if not is_overdue.any() or not len(overall):
            return []
        scores = self._pending_scores
        log_odds = np.where(
            np.isnan(scores),
            compute_log_odds(overall.group.y_true.mean()),
            overall.scores.pooled_curve.predict_log_odds(scores),
        )
        return build_outcome_scenarios(settled, self._pending_stays, log_odds, is_overdue, is_covered)

    @cached_property
    def _month_count(self) -> int:
        """The number of months in which the evaluated stays accrued, or 0 if they have no dates."""
        days = self._analysis_sets.grouping.labelled_stays.stays.day[self._sets.scored.row_mask]
        return min(len(find_regular_months(days)), self._analysis_sets.schedule.look_count)

    def _select_eligible_stays(self) -> LabelledStays:
        return self._analysis_sets.grouping.labelled_stays.select_rows(self._sets.eligible_mask)

    @cached_property
    def _pending_rows(self) -> IndexArray:
        """The pending stays that the gate would count: not those before a deployment, or before a test period."""
        days = self._analysis_sets.grouping.labelled_stays.stays.day[self._sets.eligible_mask]
        days, pending_days = days[~np.isnat(days)], self._analysis_sets.pending.day
        if self._run.pending is None:
            return np.arange(0)
        return np.flatnonzero(~(pending_days < days.min())) if len(days) else np.arange(len(pending_days))

    @cached_property
    def _pending_stays(self) -> Stays:
        return self._analysis_sets.pending.select_rows(self._pending_rows)

    @cached_property
    def _pending_scores(self) -> FloatArray:
        pending = self._run.pending
        return np.empty(0) if pending is None or pending.risk is None else pending.risk[self._pending_rows]

    @property
    def _eligible_scores(self) -> FloatArray:
        assert self._prediction.risk is not None
        return self._prediction.risk[self._sets.eligible_mask]

    @cached_property
    def _feed_faults(self) -> list[Message]:
        months = self._analysis_sets.schedule.months
        if self._run.summary.stage != "score" or not len(months):
            return []
        settled, row_mask = self._analysis_sets.grouping.labelled_stays.stays, self._sets.eligible_mask
        days = np.concatenate([settled.day[row_mask], self._pending_stays.day])
        groups = pd.concat([settled.groups[row_mask], self._pending_stays.groups], ignore_index=True)
        scores = np.concatenate([self._eligible_scores, self._pending_scores])
        return find_feed_faults(
            days, scores, self.threshold, groups, months, self._analysis_sets.grouping.min_patient_count
        )

    def _measure_scenario(self, scenario: OutcomeScenario) -> tuple[WindowMetrics, RecentWindow | None]:
        stays, row_order = apply_scenario(self._select_eligible_stays(), self._pending_stays, scenario)
        scores = np.concatenate([self._eligible_scores, self._pending_scores[scenario.row_indices]])[row_order]
        grouping = replace(self._analysis_sets.grouping, labelled_stays=stays)
        scored = replace(self._sets.scored, row_mask=~np.isnan(scores))
        eligible = replace(scored, row_mask=np.ones(len(scores), dtype=bool)) if self._sets.eligible else None
        sets = GateSets.from_cumulative_sets(scored, eligible, grouping, self._analysis_sets.schedule)
        prediction = replace(self._prediction, y_pred=scores >= self.threshold, risk=scores)
        return self._measure_windows(sets, cache(grouping.build_groups), prediction)

    def _measure_windows(
        self, sets: GateSets, get_groups: _GroupBuilder, prediction: Prediction
    ) -> tuple[WindowMetrics, RecentWindow | None]:
        def measure_window(scored: AnalysisSet, eligible: AnalysisSet | None, alpha: float) -> WindowMetrics:
            criteria = replace(self._criteria, alpha=alpha)
            scored_prediction = prediction if scored.row_mask.all() else prediction.select_rows(scored.row_mask)
            coverage = None
            if eligible:
                coverage = compute_score_coverage(scored.row_mask[eligible.row_mask], get_groups(eligible), criteria)
            return WindowMetrics(
                compute_disaggregated_metrics(scored_prediction, self.threshold, get_groups(scored), criteria),
                coverage,
            )

        schedule = self._analysis_sets.schedule
        cumulative = measure_window(sets.scored, sets.eligible, schedule.cumulative_test_alpha)
        if sets.recent is None:
            return cumulative, None
        return cumulative, RecentWindow(
            measure_window(sets.recent, sets.recent_eligible, schedule.window_test_alpha),
            sets.recent.row_mask[sets.scored.row_mask],
            (sets.recent_eligible or sets.recent).row_mask[sets.eligible_mask],
            list(map(str, schedule.window_months)),
        )


def _move_threshold(window: WindowMetrics, threshold: float) -> WindowMetrics:
    return window._replace(scored=window.scored.move_threshold(threshold))
