"""Apply fitted models to stays, to get risks and flags. No function here receives outcomes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import expit

from icu_fairness.mitigations.base import NO_GROUP, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.correction_terms import CorrectionTerms
from icu_fairness.mitigations.matrix import Matrix
from icu_fairness.mitigations.postprocessing.multicalibration import Correction, MulticalibrationPredictor
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.study import OTHER_GROUP, Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.calibration import CalibrationCurve
from icu_fairness.types.patient_data import Prediction, Stays
from icu_fairness.types.result import Recalibration

if TYPE_CHECKING:
    from icu_fairness.mitigations.custom_learner import DataFrameEncoder
    from icu_fairness.mitigations.encoding import FeatureEncoder


OUTPUT_DECIMALS = 9  # to which a predictor's output is rounded


@dataclass(frozen=True, repr=False)
class InputEncoder:
    """Converts `Stays` to `PredictorInputs`, with the groups of `attribute`."""

    feature_encoder: "FeatureEncoder | DataFrameEncoder"
    attribute: str
    trainable_groups: list[str]  # the groups with MIN_PATIENTS_PER_OUTCOME patients of each outcome, except "unknown"
    known_groups: list[str]  # any other label counts as "other", as it would in an audit
    correction_terms: CorrectionTerms | None = None

    def encode_stays(self, stays: Stays, matrix: Matrix | None = None) -> PredictorInputs:
        """Encode `stays`, with `base_risk` as NaN. Pass `matrix` if their features are already encoded."""
        if matrix is None:
            matrix = self.feature_encoder.transform(stays.features)
        condition_masks = self.correction_terms.compute_condition_masks(stays) if self.correction_terms else None
        return PredictorInputs(matrix, self.encode_groups(stays.groups), np.full(len(stays), np.nan), condition_masks)

    def encode_groups(self, groups: pd.DataFrame) -> IndexArray:
        """Return each stay's index in `trainable_groups`, or NO_GROUP."""
        labels = groups[self.attribute]
        names = [name if name in self.known_groups else OTHER_GROUP for name in labels.cat.categories]
        # get_indexer returns -1, which is NO_GROUP, for a name that is not in the index.
        return pd.Index(self.trainable_groups, dtype=str).get_indexer(names)[labels.cat.codes]


@dataclass(frozen=True, repr=False)
class ScoreModel:
    """A score that the hospital already computes."""

    name: str
    threshold: float
    points_to_risk: CalibrationCurve | None  # fitted on the training set, for the methods that build on the score

    def predict(self, stays: Stays, matrix: Matrix | None = None) -> Prediction:
        values = stays.scores[self.name].to_numpy()
        return Prediction(values >= self.threshold, values, self.points_to_risk)

    def get_unscored_mask(self, stays: Stays) -> BoolArray:
        return stays.scores[self.name].isna().to_numpy()


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """A method's fitted predictor, with its encoder, its threshold and the unmitigated model that it builds on."""

    input_encoder: InputEncoder
    method: Method
    predictor: Predictor
    threshold: float | None  # None if `method.outputs_risk` is False
    base_model: "TrainedModel | ScoreModel | None"

    def predict(self, stays: Stays, matrix: Matrix | None = None) -> Prediction:
        """Predict risks and flags. Pass `matrix` if the features of `stays` are already encoded."""
        inputs, unmitigated = self.input_encoder.encode_stays(stays, matrix), None
        if self.base_model and self.method.needs_base_prediction:
            unmitigated = to_risk_scale(self.base_model.predict(stays, inputs.matrix))
            inputs = attach_base_risk(inputs, unmitigated)
        output = apply_predictor(self.predictor, self.method, inputs)
        if self.threshold is None:
            return sample_flags(fill_flag_probabilities(output, unmitigated), stays.random_draw)
        return apply_threshold(output, self.threshold, unmitigated)

    @property
    def corrections(self) -> list[Correction]:
        return self.predictor.corrections if isinstance(self.predictor, MulticalibrationPredictor) else []

    def list_input_attributes(self) -> list[str]:
        """List the attributes whose groups it reads. It may read others' columns as features."""
        if self.method.needs_group_to_predict:
            return [self.input_encoder.attribute]
        conditions = [condition for correction in self.corrections for condition in correction.conditions]
        return list(dict.fromkeys(condition.name for condition in conditions if condition.is_attribute))

    def list_input_features(self, study: Study) -> list[str]:
        if isinstance(self.base_model, ScoreModel):
            conditions = [condition for correction in self.corrections for condition in correction.conditions]
            return list(dict.fromkeys(condition.name for condition in conditions if not condition.is_attribute))
        dropped_columns = [group.column for group in study.groups.values()] if self.method.drops_group_features else []
        return [feature for feature in study.cohort.features if feature not in dropped_columns]

    def get_unscored_mask(self, stays: Stays) -> BoolArray:
        """Return the mask of the stays that lack the base model's score, and so have no prediction."""
        return self.base_model.get_unscored_mask(stays) if self.base_model else np.zeros(len(stays), dtype=bool)


@dataclass(frozen=True, repr=False)
class RecalibratedModel:
    """The audited model with one correction of its risks for every stay. It flags the same stays."""

    base_model: TrainedModel | ScoreModel
    recalibration: Recalibration

    def correct_risk(self, risk: FloatArray | float) -> FloatArray:
        return expit(self.recalibration.intercept + self.recalibration.slope * compute_log_odds(risk))

    def predict(self, stays: Stays) -> Prediction:
        prediction = self.base_model.predict(stays)
        return Prediction(prediction.y_pred, self.correct_risk(prediction.to_probability(prediction.risk)))

    def get_unscored_mask(self, stays: Stays) -> BoolArray:
        return self.base_model.get_unscored_mask(stays)


def to_risk_scale(prediction: Prediction) -> Prediction:
    """Return `prediction` with any points converted to probabilities."""
    return Prediction(prediction.y_pred, prediction.to_probability(prediction.risk))


def attach_base_risk(inputs: PredictorInputs, unmitigated: Prediction) -> PredictorInputs:
    """Return `inputs` with the risks of `unmitigated`. A stay with no risk gets NO_GROUP, so it is not mitigated."""
    assert unmitigated.risk is not None
    group_index = np.where(np.isnan(unmitigated.risk), NO_GROUP, inputs.group_index)
    return replace(inputs, group_index=group_index, base_risk=unmitigated.risk)


def apply_predictor(predictor: Predictor, method: Method, inputs: PredictorInputs) -> FloatArray:
    """Return each stay's output, or NaN for a stay that keeps the unmitigated prediction.

    Raise ArithmeticError if `predictor` returns a value that is not finite.
    """
    row_mask = method.get_applicable_mask(inputs)
    output = np.full(len(row_mask), np.nan)
    if row_mask.any():
        # Rounded, since a matrix product's last bit depends on the size of the batch.
        output[row_mask] = predictor(inputs if row_mask.all() else inputs.select_rows(row_mask)).round(OUTPUT_DECIMALS)
    if not np.isfinite(output[row_mask]).all():
        raise ArithmeticError("The predictor returned a value that is not finite.")
    return output


def apply_threshold(risk: FloatArray, threshold: float, unmitigated: Prediction | None) -> Prediction:
    """Flag each `risk` at or above `threshold`. Where `risk` is NaN, use the risk and flag of `unmitigated`."""
    if unmitigated is None or unmitigated.risk is None:
        return Prediction(risk >= threshold, risk)
    is_unmitigated = np.isnan(risk)
    y_pred = np.where(is_unmitigated, unmitigated.y_pred, risk >= threshold)
    return Prediction(y_pred, np.where(is_unmitigated, unmitigated.risk, risk))


def fill_flag_probabilities(output: FloatArray, unmitigated: Prediction | None) -> FloatArray:
    """Replace each NaN in the flag probabilities `output` with the flag of `unmitigated`, as 0 or 1."""
    return output if unmitigated is None else np.where(np.isnan(output), unmitigated.y_pred, output)


def sample_flags(flag_probability: FloatArray, random_draw: FloatArray) -> Prediction:
    return Prediction(random_draw < flag_probability, None)
