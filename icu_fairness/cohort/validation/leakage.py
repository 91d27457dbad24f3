"""Detect target leakage: a feature that encodes the outcome, such as one that is recorded at discharge."""

import math

import numpy as np
import pandas as pd

from icu_fairness.errors import DataValidationError
from icu_fairness.stats.auroc import compute_auroc
from icu_fairness.study.config_source import format_file_location
from icu_fairness.types.arrays import BoolArray, IndexArray
from icu_fairness.types.patient_data import LabelledStays

MIN_EVENT_COUNT = 20  # with fewer events or non-events, chance alone can look like leakage
MAX_SAMPLE_ROWS = 200_000  # far more than detecting leakage needs
LEAKAGE_AUROC_THRESHOLD = 0.96
_BIN_COUNT = 50

# A "pure" bin of a feature holds almost only events.
_MIN_PURE_BIN_SIZE = 5
_MIN_PURE_BIN_EVENT_RATE = 0.9
_MIN_PURE_BIN_ODDS_RATIO = 60  # where events are common, a legitimate score reaches that rate too
# Pure bins are leakage if together they hold this share of all events, and this many.
_MIN_LEAKED_EVENT_SHARE, _MIN_LEAKED_EVENT_COUNT = 0.25, 15
_MAX_COHORT_EVENT_RATE = 0.7  # above this, pure bins are no evidence


def check_no_target_leakage(labelled: LabelledStays, allowed_features: list[str]) -> None:
    """Raise DataValidationError if a feature that is not in `allowed_features` leaks the outcome."""
    features = labelled.stays.features.drop(columns=allowed_features, errors="ignore")
    if leaks := detect_target_leakage(features, labelled.y_true):
        causes = [f'The feature "{name}" leaks the outcome: {evidence}.' for name, evidence in leaks.items()]
        fix = (
            "Remove it from features or, if its value is known at prediction time, "
            f'add allow_leaks = ["{next(iter(leaks))}"]{format_file_location("cohort")}.'
        )
        raise DataValidationError("no_outcome_leak", "\n".join([*causes, fix]))


def detect_target_leakage(features: pd.DataFrame, y_true: BoolArray) -> dict[str, str]:
    """Return a description of the evidence for each feature that leaks the outcome, by the feature's name."""
    if min(y_true.sum(), (~y_true).sum()) < MIN_EVENT_COUNT:
        return {}
    step = math.ceil(len(y_true) / MAX_SAMPLE_ROWS)
    features, y_true = features.iloc[::step], y_true[::step]
    return {
        name: evidence
        for name, feature in features.items()
        if (evidence := _find_leakage_evidence(_bin_feature(feature), y_true))
    }


def _bin_feature(feature: pd.Series) -> IndexArray:
    """Return each row's category or quantile bin. Missing values get their own, since missingness can leak."""
    codes, unique_values = pd.factorize(feature, use_na_sentinel=False)
    if feature.dtype != float or unique_values.notna().sum() <= _BIN_COUNT:
        return codes
    values = feature.to_numpy()
    edges = np.unique(np.quantile(np.sort(values[np.isfinite(values)]), np.linspace(0, 1, _BIN_COUNT + 1)))
    return np.where(unique_values.isna(), 0, np.searchsorted(edges, unique_values) + 1)[codes]


def _find_leakage_evidence(bin_index: IndexArray, y_true: BoolArray) -> str | None:
    if _has_pure_bins(bin_index, y_true):
        return "some of its values occur almost only with the event, and they cover a quarter of the events or more"
    if _compute_held_out_auroc(bin_index, y_true) >= LEAKAGE_AUROC_THRESHOLD:
        return f"it alone predicts the outcome with an AUROC of {LEAKAGE_AUROC_THRESHOLD} or more"
    return None


def _has_pure_bins(bin_index: IndexArray, y_true: BoolArray) -> bool:
    """Return whether the bins that hold almost only events account for many of the events."""
    stay_counts, event_counts = np.bincount(bin_index), np.bincount(bin_index, y_true)
    event_total, non_event_total = y_true.sum(), (~y_true).sum()
    is_pure = (
        (stay_counts >= _MIN_PURE_BIN_SIZE)
        & (event_counts >= _MIN_PURE_BIN_EVENT_RATE * stay_counts)
        & (event_counts * non_event_total >= _MIN_PURE_BIN_ODDS_RATIO * (stay_counts - event_counts) * event_total)
    )
    min_event_count = max(_MIN_LEAKED_EVENT_SHARE * event_total, _MIN_LEAKED_EVENT_COUNT)
    return bool(event_counts[is_pure].sum() >= min_event_count and y_true.mean() < _MAX_COHORT_EVENT_RATE)


def _compute_held_out_auroc(bin_index: IndexArray, y_true: BoolArray) -> float:
    """Estimate each bin's smoothed event rate on a stratified half of the stays, and return its AUROC on the rest."""
    bin_count = bin_index.max() + 1
    order = np.argsort(y_true, kind="stable")
    train_rows, test_rows = order[::2], order[1::2]
    event_counts = np.bincount(bin_index[train_rows], y_true[train_rows], bin_count)
    event_rates = (event_counts + y_true.mean()) / (np.bincount(bin_index[train_rows], minlength=bin_count) + 1)
    return compute_auroc(y_true[test_rows], event_rates[bin_index[test_rows]])
