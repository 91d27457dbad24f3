"""Kamiran and Calders's reweighing (2012): sample weights that make the group and the outcome independent."""

import numpy as np

from icu_fairness.mitigations.base import NO_GROUP, FitContext, LearnerPredictor, Method, Predictor, PredictorInputs
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import translatable


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    from icu_fairness.mitigations.aif360_adapter import compute_reweighing_weights

    has_group = inputs.group_index != NO_GROUP
    sample_weight = np.ones(len(y_true))
    sample_weight[has_group] = compute_reweighing_weights(inputs.group_index[has_group], y_true[has_group])
    return LearnerPredictor(context.learner.fit(inputs.matrix, y_true, sample_weight))


METHOD = Method(
    "reweighing",
    "pre",
    translatable("Training with groups reweighted"),
    translatable("Weights the training stays so that every group has the same {event} rate."),
    fit,
    learner_usage="weighted",
)
