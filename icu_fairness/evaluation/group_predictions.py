"""The sufficient statistics of one model's predictions in one group.

`GroupPredictions` is the input of every estimator in metrics.py.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from icu_fairness.evaluation.groups import Group
from icu_fairness.stats.calibration import compute_log_odds, fit_calibration_curve
from icu_fairness.stats.intervals import ClusterIndex, Estimate
from icu_fairness.stats.monotone_curve import MonotoneCurve, fit_monotone_curve
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.calibration import CalibrationCurve
from icu_fairness.types.patient_data import Prediction

_FLAG_DELTAS = np.array([-1.0, 0.0, 1.0])  # `y_pred` after minus `y_pred` before
OutcomeWeights = tuple[float, float]  # (non-event, event)


class ConfusionMatrix(NamedTuple):
    true_negatives: float
    false_positives: float
    false_negatives: float
    true_positives: float

    @property
    def event_count(self) -> float:
        return self.false_negatives + self.true_positives

    @property
    def stay_count(self) -> float:
        return sum(self)


@dataclass(frozen=True, repr=False)
class FlagChanges:
    """The paired table of two models' flags on the same stays: 2 outcomes x 3 `_FLAG_DELTAS`.

    It is sufficient for every paired comparison of the flags.
    """

    stay_counts: FloatArray
    cross_products: FloatArray  # see `ClusterIndex.compute_cell_moments`

    @classmethod
    def from_predictions(
        cls, y_pred_before: BoolArray, y_pred_after: BoolArray, y_true: BoolArray, clusters: ClusterIndex
    ) -> Self:
        stay_cells = np.uint8(3) * y_true + np.uint8(1) + y_pred_after - y_pred_before
        return cls(*clusters.compute_cell_moments(stay_cells, 6))

    @property
    def has_changes(self) -> bool:
        return bool(self.stay_counts @ np.tile(_FLAG_DELTAS, 2) ** 2)

    def estimate_mean_change(
        self, flag_values: OutcomeWeights, outcome_weights: OutcomeWeights, step: float
    ) -> tuple[float, float] | None:
        """Return the weighted mean change and its cluster-robust standard error, or None if the total weight is 0.

        `flag_values` is the utility of an added flag, and `outcome_weights` is a stay's weight, each for (non-event,
        event). A pseudo-count of 0.5 at each of +`step` and -`step` keeps the variance positive when few or no flags
        differ.
        """
        cell_weights = np.repeat(outcome_weights, len(_FLAG_DELTAS))
        cell_changes = np.outer(flag_values, _FLAG_DELTAS).ravel() * cell_weights
        total_weight = float(self.stay_counts @ cell_weights)
        if not total_weight:
            return None
        mean = float(self.stay_counts @ cell_changes) / total_weight
        residuals = cell_changes - mean * cell_weights
        return mean, math.sqrt(max(residuals @ self.cross_products @ residuals, 0) + step**2) / total_weight


@dataclass(frozen=True, repr=False)
class RiskLevels:
    """A group's event and non-event counts at each distinct risk (a level).

    Scores are usually rounded, so there are often far fewer levels than stays.
    """

    values: FloatArray  # ascending: the risks or, for a score in points, the points
    non_event_counts: FloatArray
    event_counts: FloatArray
    stay_cells: NDArray[np.int32]  # per stay: 2 * level index + y_true

    @classmethod
    def from_prediction(cls, prediction: Prediction, row_indices: NDArray[np.int32], y_true: BoolArray) -> Self:
        values, all_level_indices = prediction.ranks
        level_indices: NDArray[np.integer] = all_level_indices.take(row_indices)
        if len(level_indices) < len(values) / 10:  # sorting a small group is faster than counting every level
            present_levels, level_indices = np.unique(level_indices, return_inverse=True)
            values = values[present_levels]
        stay_cells = 2 * level_indices.astype(np.int32, copy=False) + y_true
        cell_counts = np.bincount(stay_cells, minlength=2 * len(values))
        non_event_counts, event_counts = cell_counts.reshape(-1, 2).T.astype(float)
        return cls(values, non_event_counts, event_counts, stay_cells)

    @property
    def stay_counts(self) -> FloatArray:
        """The number of stays at each level, which can be 0."""
        return self.non_event_counts + self.event_counts

    def expand_to_stays(self, non_event_values: NDArray[Any], event_values: NDArray[Any]) -> NDArray[Any]:
        """Return, for each stay, its level's item of `event_values` or `non_event_values`, by its outcome."""
        return np.column_stack([non_event_values, event_values]).ravel().take(self.stay_cells)


@dataclass(frozen=True, repr=False, eq=False)
class GroupScores:
    """The statistics of one model's scores in one group. They are shared by all thresholds."""

    group: Group
    prediction: Prediction  # for all stays of the group's analysis set
    overall: "GroupScores | None" = None  # of all those stays; None if `group` has all of them
    estimate_cache: dict[object, Estimate] = field(default_factory=dict, init=False)  # by estimator

    @cached_property
    def levels(self) -> RiskLevels:
        return RiskLevels.from_prediction(self.prediction, self.group.row_indices, self.group.y_true)

    @cached_property
    def level_log_odds(self) -> FloatArray:
        """The model's own log-odds at each level."""
        return compute_log_odds(self.prediction.to_probability(self.levels.values))

    @cached_property
    def calibration_curve(self) -> CalibrationCurve:
        """The group's logistic calibration curve, on the model's own log-odds."""
        return self._fit_calibration_curve(self.level_log_odds)

    @cached_property
    def pooled_curve(self) -> MonotoneCurve:
        """The curve of outcome on score over all groups together.

        The gate reads risks from it, and not from the model, so its answer does not depend on the score's scale.
        """
        if self.overall:
            return self.overall.pooled_curve
        return fit_monotone_curve(self.levels.values, self.levels.event_counts, self.levels.stay_counts)

    @cached_property
    def pooled_log_odds(self) -> FloatArray:
        """The log-odds of `pooled_curve` at each level."""
        return self.pooled_curve.predict_log_odds(self.levels.values)

    @cached_property
    def pooled_calibration_curve(self) -> CalibrationCurve:
        """The group's logistic calibration curve, on `pooled_log_odds`."""
        return self._fit_calibration_curve(self.pooled_log_odds)

    def _fit_calibration_curve(self, log_odds: FloatArray) -> CalibrationCurve:
        """Regress the outcome on `log_odds`, which has one item per level, with a cluster-robust covariance."""
        levels = self.levels
        nonempty = np.flatnonzero(levels.stay_counts)
        # The weak prior matters only where the likelihood has no maximum, as in a group with no events.
        prior_precision = (1e-8, 1e-8) if min(self.group.patient_counts) >= 5 else (0.05, 0.25)
        curve = fit_calibration_curve(
            log_odds[nonempty], levels.event_counts[nonempty], prior_precision, levels.stay_counts[nonempty]
        )
        risk = curve.predict_risk(log_odds)
        intercept_scores, slope_scores = (
            self.group.clusters.sum_by_cluster(levels.expand_to_stays(-risk * covariate, (1 - risk) * covariate))
            for covariate in (1, log_odds)
        )
        cross_term = intercept_scores @ slope_scores
        score_covariance = np.array(
            [[intercept_scores @ intercept_scores, cross_term], [cross_term, slope_scores @ slope_scores]]
        )
        sandwich = curve.covariance @ score_covariance @ curve.covariance
        # The sandwich estimator is biased downward in small groups, so it may only inflate the model-based variance.
        variance_inflation = max(1.0, *(np.diag(sandwich) / np.maximum(np.diag(curve.covariance), 1e-300)))
        return CalibrationCurve(curve.intercept, curve.slope, curve.covariance * variance_inflation)


@dataclass(frozen=True, repr=False, eq=False)
class GroupPredictions:
    """One model's `y_pred`, `y_score` and `risk` for one group, whose outcomes are `group.y_true`.

    An audit holds hundreds of instances, so they cache summary statistics and few per-stay arrays.
    """

    scores: GroupScores
    prediction: Prediction  # for all stays of the group's analysis set; its threshold can differ from that of `scores`
    threshold_odds: float  # the cost of a false positive, in true positives
    _flag_changes_cache: dict["GroupPredictions", FlagChanges] = field(default_factory=dict, init=False)

    @property
    def group(self) -> Group:
        return self.scores.group

    def __len__(self) -> int:
        return len(self.group.row_indices)

    @cached_property
    def y_pred(self) -> BoolArray:
        """Whether the model flags each stay."""
        return self.prediction.y_pred.take(self.group.row_indices)

    @property
    def y_score(self) -> FloatArray:
        """The model's risks or, for a score in points, its points."""
        assert self.prediction.risk is not None
        return self.prediction.risk.take(self.group.row_indices)

    @property
    def risk(self) -> FloatArray:
        """Each stay's predicted probability of the event. Points are converted by their calibration curve."""
        return self.prediction.to_probability(self.y_score)

    @cached_property
    def _confusion_moments(self) -> tuple[FloatArray, FloatArray]:
        return self.group.clusters.compute_cell_moments(np.uint8(2) * self.group.y_true + self.y_pred, 4)

    @cached_property
    def confusion(self) -> ConfusionMatrix:
        return ConfusionMatrix(*map(int, self._confusion_moments[0]))

    @property
    def confusion_cross_products(self) -> FloatArray:
        """The per-patient cross-products of the confusion cells, for cluster-robust variances of proportions."""
        return self._confusion_moments[1]

    def compute_flag_changes(self, before: "GroupPredictions") -> FlagChanges:
        """Return the paired table of these flags against those of `before`, which must cover the same stays."""
        if before not in self._flag_changes_cache:
            self._flag_changes_cache[before] = FlagChanges.from_predictions(
                before.y_pred, self.y_pred, self.group.y_true, self.group.clusters
            )
        return self._flag_changes_cache[before]
