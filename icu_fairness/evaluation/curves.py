"""The audited model's calibration curves, decision curve and threshold sweep, before disclosure control."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from icu_fairness.evaluation.disparities import DisaggregatedMetrics
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.evaluation.group_predictions import ConfusionMatrix, GroupPredictions
from icu_fairness.stats import intervals
from icu_fairness.stats.cells import assign_cells
from icu_fairness.stats.intervals import Estimate
from icu_fairness.stats.leverage import count_patients_per_cell
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.result import ALL

_MAX_CALIBRATION_BINS, _MIN_EVENTS_PER_BIN = 10, 20
# Each interval between two thresholds is a published cell, so more thresholds would force more suppression by group.
_DECISION_THRESHOLD_COUNT = 10
_POINT_SCORE_FLAG_RATES = (0.7, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.05)  # the sweep's thresholds, for a score in points


@dataclass(frozen=True, repr=False)
class CalibrationBin:
    group: ExactGroup
    mean_risk: float
    event_rate: Estimate


@dataclass(frozen=True, repr=False)
class GroupCalibration:
    group: ExactGroup
    # Lazy binnings from fine to coarse. Disclosure control publishes the first whose bins are large enough.
    bin_factories: list[Callable[[], list[CalibrationBin]]]


def compute_group_calibration(predictions: GroupPredictions) -> GroupCalibration:
    group, bin_factories = ExactGroup.from_group(predictions.group), list[Callable[[], list[CalibrationBin]]]()
    if _has_probabilities(predictions) and group.event_count:
        bin_count = min(max(group.event_count // _MIN_EVENTS_PER_BIN, 1), _MAX_CALIBRATION_BINS)
        while bin_count:
            bin_factories.append(partial(_compute_calibration_bins, predictions, bin_count))
            bin_count //= 2
    return GroupCalibration(group, bin_factories)


def _compute_calibration_bins(predictions: GroupPredictions, bin_count: int) -> list[CalibrationBin]:
    """Bin by quantiles of the events' risks, since equal-size bins would have too few events at low risks."""
    group, risk = predictions.group, predictions.risk
    edges = np.unique(np.quantile(risk[group.y_true], np.arange(1, bin_count) / bin_count))
    level_bins = np.searchsorted(edges, predictions.scores.levels.values).astype(np.uint8)
    stay_bins = predictions.scores.levels.expand_to_stays(level_bins, level_bins)

    def measure_bin(rows: IndexArray) -> CalibrationBin:
        bin_group = group.select_rows(rows)
        event_rate = intervals.estimate_clustered_proportion(bin_group.y_true, bin_group.clusters)
        return CalibrationBin(ExactGroup.from_group(bin_group), float(risk[rows].mean()), event_rate)

    return [
        measure_bin(np.flatnonzero(stay_bins == bin_index))
        for bin_index in np.unique(level_bins[predictions.scores.levels.stay_counts > 0])
    ]


@dataclass(frozen=True, repr=False)
class DecisionCurve:
    group: ExactGroup
    points: dict[float, tuple[ConfusionMatrix, int]]  # by threshold; the int counts the flagged patients


def compute_decision_curve(predictions: GroupPredictions) -> DecisionCurve:
    """Return the confusion matrix at each threshold. It has no points if the model predicts no probabilities."""
    points = {}
    if _has_probabilities(predictions) and len(predictions):
        levels, risk = predictions.scores.levels, predictions.risk
        for threshold in _choose_decision_thresholds(predictions):
            y_pred = levels.values >= threshold
            cells = [
                counts[mask].sum()
                for counts in (levels.non_event_counts, levels.event_counts)
                for mask in (~y_pred, y_pred)
            ]
            flagged_patient_count = predictions.group.clusters.count_clusters_with(risk >= threshold)
            points[threshold] = ConfusionMatrix(*map(int, cells)), flagged_patient_count
    return DecisionCurve(ExactGroup.from_group(predictions.group), points)


def _choose_decision_thresholds(predictions: GroupPredictions) -> list[float]:
    """Return evenly spaced risks, up to three times the model's threshold or the event rate, whichever is higher."""
    model_threshold = predictions.threshold_odds / (1 + predictions.threshold_odds)
    max_threshold = min(max(3 * model_threshold, 3 * predictions.group.y_true.mean(), 0.02), 0.9)
    return np.linspace(0, max_threshold, _DECISION_THRESHOLD_COUNT + 1)[1:].round(3).tolist()


def _has_probabilities(predictions: GroupPredictions) -> bool:
    return predictions.prediction.risk is not None and not predictions.prediction.points_to_risk


@dataclass(frozen=True, repr=False)
class ThresholdSweep:
    """Counts from which each group's flag rate and recall follow, at several thresholds.

    The stays are partitioned into cells that no group, subgroup or threshold divides. Each array has one item per cell.
    """

    thresholds: dict[str, list[float]]  # by attribute
    group_masks: list[tuple[ExactGroup, BoolArray]]  # each group, and the mask of its cells
    subgroup_masks: list[BoolArray]  # one per subgroup
    y_pred: BoolArray  # at the model's own threshold
    y_pred_by_threshold: dict[float, BoolArray]  # at `thresholds`, and at those of the decision curve
    patient_counts: FloatArray
    stay_counts: FloatArray
    event_counts: FloatArray


def compute_threshold_sweep(
    metrics: DisaggregatedMetrics, attributes: tuple[str, ...], subgroup_masks: list[BoolArray]
) -> ThresholdSweep:
    """Count the cells for the groups of `attributes`. Each of `subgroup_masks` covers the stays of `metrics`."""
    overall = metrics.by_group[ALL, ALL].predictions
    groups = [
        group_metrics.group for (attribute, _), group_metrics in metrics.by_group.items() if attribute in attributes
    ]
    has_decision_curve = len(overall) and not overall.prediction.points_to_risk
    decision_thresholds = _choose_decision_thresholds(overall) if has_decision_curve else []
    thresholds = _choose_sweep_thresholds(overall, decision_thresholds, [name for name in attributes if name != ALL])
    all_thresholds = sorted(set(decision_thresholds).union(*thresholds.values()))
    labels = {attribute: np.zeros(len(overall), dtype=np.int16) for attribute in attributes}
    for index, group in enumerate(groups):
        labels[group.attribute][group.row_indices] = index
    level_bands = np.searchsorted(all_thresholds, overall.scores.levels.values, side="right").astype(np.int16)
    stay_bands = overall.scores.levels.expand_to_stays(level_bands, level_bands)
    cell_labels = [*labels.values(), stay_bands, overall.y_pred, *subgroup_masks]
    stay_cells, representative_rows = assign_cells(pd.DataFrame(dict(enumerate(cell_labels))))
    return ThresholdSweep(
        thresholds=thresholds,
        group_masks=[
            (ExactGroup.from_group(group), labels[group.attribute][representative_rows] == index)
            for index, group in enumerate(groups)
        ],
        subgroup_masks=[mask[representative_rows] for mask in subgroup_masks],
        y_pred=overall.y_pred[representative_rows],
        y_pred_by_threshold={
            threshold: stay_bands[representative_rows] > index for index, threshold in enumerate(all_thresholds)
        },
        patient_counts=count_patients_per_cell(
            stay_cells, overall.group.clusters.row_clusters, len(representative_rows)
        ),
        stay_counts=np.bincount(stay_cells).astype(float),
        event_counts=np.bincount(stay_cells, overall.group.y_true).astype(float),
    )


def _choose_sweep_thresholds(
    predictions: GroupPredictions, decision_thresholds: list[float], attributes: list[str]
) -> dict[str, list[float]]:
    """Return the thresholds by attribute. For risks, each attribute gets different ones, between `decision_thresholds`.

    At a shared threshold, the total from one attribute minus the large groups of another would disclose a small group,
    and disclosure control would have to suppress a large group.
    """
    if decision_thresholds:
        step, starts = decision_thresholds[0], np.array([0, *decision_thresholds[:-1]])
        shifts = step * np.linspace(0, 1, len(attributes) + 2)[1:-1]
        return {name: (starts + shift).round(5).tolist() for name, shift in zip(attributes, shifts, strict=True)}
    if not len(predictions):
        return {}
    quantiles = np.quantile(predictions.y_score, 1 - np.array(_POINT_SCORE_FLAG_RATES), method="nearest")
    # Round, because an exact quantile is a patient's score.
    rounded = sorted({float(f"{points:.2g}") for points in quantiles})
    return dict.fromkeys(attributes, rounded)
