"""Random undersampling of the majority class, to equal class sizes."""

import numpy as np

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs, apply_prior_correction
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import translatable


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    from imblearn.under_sampling import RandomUnderSampler

    row_indices = np.arange(len(y_true))[:, None]
    sampled_rows = RandomUnderSampler(random_state=context.seed).fit_resample(row_indices, y_true)[0][:, 0]
    learner = context.learner.fit(inputs.matrix[sampled_rows], y_true[sampled_rows])
    return apply_prior_correction(learner, y_true[sampled_rows], y_true, context)


METHOD = Method(
    "undersampling",
    "pre",
    translatable("Training on a balanced sample"),
    translatable("Trains on the {events} and as many {others}, drawn at random."),
    fit,
    fits_on_groups=False,
)
