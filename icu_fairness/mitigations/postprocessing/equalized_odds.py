"""Hardt, Price and Srebro's equalized-odds post-processing (2016), through aif360."""

from dataclasses import dataclass

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.postprocessing.quantile_sampling import sample_risk_quantiles
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import translatable


@dataclass(frozen=True)
class RandomFlipPredictor:
    """Applies aif360's flag probabilities, since aif360's `predict` depends on the batch and reseeds NumPy."""

    threshold: float
    flag_probabilities: FloatArray  # indexed by [group, unmitigated flag]

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        return self.flag_probabilities[inputs.group_index, (inputs.base_risk >= self.threshold).astype(int)]


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    from icu_fairness.mitigations.aif360_adapter import fit_equalized_odds_probabilities

    sample = sample_risk_quantiles(inputs, y_true)
    y_pred = sample.risk >= context.base_threshold
    flag_probabilities = fit_equalized_odds_probabilities(sample.group_index, sample.y_true, y_pred)
    return RandomFlipPredictor(context.base_threshold, flag_probabilities)


METHOD = Method(
    "equalized_odds",
    "post",
    translatable("Random changes to equalise errors"),
    translatable("Flips some decisions at random, until recall and false alerts match between the groups."),
    fit,
    outputs_risk=False,
    needs_group_to_predict=True,
    requires_two_groups=True,
    is_randomized=True,
)
