"""Counterfactual data augmentation: also train on a copy of each stay with another group's attribute value."""

import numpy as np

from icu_fairness.mitigations.base import NO_GROUP, FitContext, LearnerPredictor, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.matrix import concatenate_rows, mask_columns
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import Code, Message, make_message, translatable


def check_applicability(y_true: BoolArray, context: FitContext) -> Message | None:
    return None if context.mitigated_column_mask.any() else make_message(Code.ATTRIBUTE_IS_NO_FEATURE)


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    swap_mask = context.mitigated_column_mask
    rng = np.random.default_rng(context.seed)
    source_rows = np.flatnonzero(inputs.group_index != NO_GROUP)
    # A copy takes the attribute's value from a real stay of its target group, which also works for banded numbers.
    group_offset = rng.integers(1, context.group_count, len(source_rows))
    target_group = (inputs.group_index[source_rows] + group_offset) % context.group_count
    donor_rows = np.empty_like(source_rows)
    for group in range(context.group_count):
        is_target = target_group == group
        donor_rows[is_target] = rng.choice(np.flatnonzero(inputs.group_index == group), is_target.sum())
    copies = mask_columns(inputs.matrix[source_rows], ~swap_mask) + mask_columns(inputs.matrix[donor_rows], swap_mask)
    # One copy carries the weight of all the other groups, so that the row count only doubles.
    original_weight = np.where(inputs.group_index == NO_GROUP, 1.0, 1 / context.group_count)
    sample_weight = np.concatenate([original_weight, 1 - original_weight[source_rows]])
    matrix, y_augmented = concatenate_rows(inputs.matrix, copies), np.concatenate([y_true, y_true[source_rows]])
    return LearnerPredictor(context.learner.fit(matrix, y_augmented, sample_weight))


METHOD = Method(
    "counterfactual_augmentation",
    "pre",
    translatable("Training with swapped groups"),
    translatable("Also trains on a copy of each stay, moved to another group."),
    fit,
    check_applicability,
    learner_usage="weighted",
)
