"""The unmitigated model, as a `Method`."""

from icu_fairness.mitigations.base import FitContext, LearnerPredictor, Method, Predictor, PredictorInputs
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import translatable


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    return LearnerPredictor(context.learner)  # `tune_and_fit_baseline` has already fitted it on these stays


METHOD = Method(
    "baseline",
    "baseline",
    translatable("Newly trained model"),
    translatable("The model with no fix, chosen by its log-loss out of fold."),
    fit,
    fits_on_groups=False,
)
