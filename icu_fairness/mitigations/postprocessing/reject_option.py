"""Kamiran, Karim and Zhang's reject option (2012), with a vectorized version of aif360's grid search."""

from dataclasses import dataclass

import numpy as np

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.thresholds import ThresholdPolicy
from icu_fairness.types.arrays import BoolArray, FloatArray, to_indices
from icu_fairness.types.messages import translatable

AIF360_THRESHOLDS = np.linspace(0.01, 0.99, 100)
MARGIN_COUNT = 50
MAX_FLAG_RATE_GAP = 0.05


@dataclass(frozen=True)
class RejectOptionPredictor:
    """Within `margin` of the threshold, the under-flagged group is flagged and the other is not."""

    threshold: float
    margin: float
    under_flagged_group: int

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        shift = np.where(inputs.group_index == self.under_flagged_group, -self.margin, self.margin)
        return (inputs.base_risk > self.threshold + shift).astype(float)


def search_threshold_and_margin(
    inputs: PredictorInputs,
    y_true: BoolArray,
    under_flagged_group: int,
    thresholds: FloatArray,
    max_gap: float,
    policy: ThresholdPolicy,
) -> RejectOptionPredictor:
    """Return the candidate of highest utility among those whose flag rates differ by at most `max_gap`.

    If there is none, choose among those with the smallest gap.
    """
    margins = np.linspace(0, np.minimum(thresholds, 1 - thresholds), MARGIN_COUNT, axis=1).ravel()
    centres = np.repeat(thresholds, MARGIN_COUNT)

    def count_risks_above(row_mask: BoolArray, cutoffs: FloatArray) -> FloatArray:
        sorted_risks = np.sort(inputs.base_risk[to_indices(row_mask)])
        return (len(sorted_risks) - np.searchsorted(sorted_risks, cutoffs, side="right")).astype(float)

    is_under_flagged = inputs.group_index == under_flagged_group
    groups = ((is_under_flagged, centres - margins), (~is_under_flagged, centres + margins))
    # One row per group, and one column per candidate.
    true_positives = np.array([count_risks_above(row_mask & y_true, cutoffs) for row_mask, cutoffs in groups])
    false_positives = np.array([count_risks_above(row_mask & ~y_true, cutoffs) for row_mask, cutoffs in groups])
    flag_counts = true_positives + false_positives
    gap = np.abs(flag_counts[0] / is_under_flagged.sum() - flag_counts[1] / (~is_under_flagged).sum())
    utility = policy.compute_utility(true_positives.sum(axis=0), false_positives.sum(axis=0), y_true)
    best_index = np.argmax(np.where(gap <= max(max_gap, gap.min()), utility, -np.inf))
    return RejectOptionPredictor(float(centres[best_index]), float(margins[best_index]), under_flagged_group)


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    y_pred = inputs.base_risk >= context.base_threshold
    thresholds, max_gap = AIF360_THRESHOLDS, MAX_FLAG_RATE_GAP
    if not context.threshold_policy.is_paper_protocol:
        # At a low flag rate, threshold steps of 0.01 are too coarse, and a gap of 0.05 is a large disparity.
        thresholds = np.quantile(np.sort(inputs.base_risk), np.linspace(0, 1, 201)[:-1] ** 0.5)
        max_gap *= y_pred.mean()
    rows_by_group = (to_indices(inputs.group_index == group) for group in (0, 1))
    # The mean risk breaks a tie between the flag rates.
    rates = [(y_pred[rows].mean(), inputs.base_risk[rows].mean()) for rows in rows_by_group]
    under_flagged_group = rates.index(min(rates))
    return search_threshold_and_margin(
        inputs, y_true, under_flagged_group, thresholds, max_gap, context.threshold_policy
    )


METHOD = Method(
    "reject_option",
    "post",
    translatable("Borderline alerts shifted between groups"),
    translatable("Near the threshold, flags the under-flagged group and not the other, until flag rates match."),
    fit,
    outputs_risk=False,
    needs_group_to_predict=True,
    requires_two_groups=True,
)
