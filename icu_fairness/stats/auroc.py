"""The area under the ROC curve (AUROC), and its placement values (DeLong et al., 1988).

A tie between an event and a non-event counts as 0.5. Every function requires at least one event and one non-event.
"""

from typing import NamedTuple

import numpy as np

from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray


class AurocComponents(NamedTuple):
    """The AUROC and, for each distinct score, the placement values that DeLong's variance requires."""

    auroc: float
    event_placements: FloatArray  # the share of non-events that an event with this score outranks
    event_shares: FloatArray  # the share of events that have this score

    @property
    def non_event_placements(self) -> FloatArray:
        """The share of events that outrank a non-event with each score."""
        return 1 - self.event_shares.cumsum() + self.event_shares / 2


def compute_auroc(y_true: BoolArray, y_score: FloatArray) -> float:
    """Return the AUROC, as `sklearn.metrics.roc_auc_score` does.

    `y_true` is True for each event. `y_score` is each row's score, on any scale on which higher means riskier.
    """
    _, event_counts, non_event_counts = _count_by_score(y_true, y_score)
    return compute_auroc_components(event_counts, non_event_counts).auroc


def compute_auroc_components(event_counts: FloatArray, non_event_counts: FloatArray) -> AurocComponents:
    """Return the AUROC and the placement values, from counts.

    `event_counts` and `non_event_counts` have one item per distinct score, in ascending order of the score.
    """
    event_shares, non_event_shares = event_counts / event_counts.sum(), non_event_counts / non_event_counts.sum()
    event_placements = _sum_below(non_event_shares)
    return AurocComponents(min(float(event_shares @ event_placements), 1.0), event_placements, event_shares)


def compute_placement_values(y_true: BoolArray, y_score: FloatArray) -> FloatArray:
    """Return, for each row, the share of non-events whose `y_score` is lower than that row's.

    `y_true` is True for each event. The mean placement value of the events is the AUROC.
    """
    score_index, _, non_event_counts = _count_by_score(y_true, y_score)
    return (_sum_below(non_event_counts) / non_event_counts.sum())[score_index]


def _count_by_score(y_true: BoolArray, y_score: FloatArray) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Return each row's index into the sorted distinct scores, and the event and non-event counts per score."""
    score_index = np.unique(y_score, return_inverse=True)[1]
    event_counts = np.bincount(score_index, y_true).astype(float, copy=False)
    return score_index, event_counts, np.bincount(score_index) - event_counts


def _sum_below(weights: FloatArray) -> FloatArray:
    """Return, for each distinct score, the sum of `weights` at lower scores plus half of the weight at that score."""
    return weights.cumsum() - weights / 2
