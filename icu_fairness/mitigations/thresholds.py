"""The threshold policy that all methods share, so that a comparison of methods is not one of thresholds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from icu_fairness.stats.thresholds import compute_alert_rate_threshold, compute_f2_score
from icu_fairness.types.arrays import BoolArray, FloatArray


@dataclass(frozen=True)
class ThresholdPolicy:
    """How a threshold is chosen: by `alert_rate` if it is set, else as the fixed `threshold`, or by maximum F2."""

    threshold: Literal["f2"] | float = "f2"
    alert_rate: float | None = None
    is_paper_protocol: bool = False

    def choose_threshold(self, risk: FloatArray, y_true: BoolArray) -> float:
        """Return the threshold at or above which a stay is flagged. `risk` must be out of fold."""
        if self.alert_rate:
            return compute_alert_rate_threshold(risk, self.alert_rate)
        if self.threshold != "f2":
            return self.threshold
        distinct_risks, risk_rank = np.unique(risk, return_inverse=True)
        true_positives, false_positives = (
            np.bincount(risk_rank, outcome_mask)[::-1].cumsum()[::-1] for outcome_mask in (y_true, ~y_true)
        )
        best_index = int(np.argmax(compute_f2_score(true_positives, false_positives, y_true.sum())))
        return float(distinct_risks[max(best_index - 1, 0)] + distinct_risks[best_index]) / 2

    def compute_utility(self, true_positives: FloatArray, false_positives: FloatArray, y_true: BoolArray) -> FloatArray:
        """Return the objective of each candidate, for a method that searches for its thresholds. Higher is better."""
        if self.alert_rate:
            is_within_alert_rate = true_positives + false_positives <= self.alert_rate * len(y_true)
            return np.where(is_within_alert_rate, true_positives, -false_positives)
        if self.threshold == "f2":
            return compute_f2_score(true_positives, false_positives, y_true.sum())
        if self.is_paper_protocol:  # aif360's balanced accuracy
            return 0.5 * (true_positives / y_true.sum() + ((~y_true).sum() - false_positives) / (~y_true).sum())
        return true_positives * (1 - self.threshold) - false_positives * self.threshold
