"""Fairness through unawareness: refit the learner without the columns of any attribute."""

from icu_fairness.mitigations.base import FitContext, LearnerPredictor, Method, Predictor, PredictorInputs
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import Code, Message, make_message, translatable


def check_applicability(y_true: BoolArray, context: FitContext) -> Message | None:
    return make_message(Code.ONLY_GROUP_FEATURES) if context.group_column_mask.all() else None


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    return LearnerPredictor(context.learner.with_columns(~context.group_column_mask).fit(inputs.matrix, y_true))


METHOD = Method(
    "unaware",
    "pre",
    translatable("Training without the groups"),
    translatable("Trains without the group columns."),
    fit,
    check_applicability,
    learner_usage="encoded",
    fits_on_groups=False,
    drops_group_features=True,
)
