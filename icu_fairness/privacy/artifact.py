"""The file that `release` writes: a model that can be scored from its JSON alone."""

from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict
from scipy.special import expit

from icu_fairness.errors import InputError
from icu_fairness.study import normalize_label
from icu_fairness.types.arrays import FloatArray
from icu_fairness.types.patient_data import Prediction

INTERCEPT_NORM_SHARE = 0.2  # the share of a training row's squared norm that the intercept column takes
SCORING_INSTRUCTIONS = (
    "Join the features' vectors in order. A number is clipped to its bounds and mapped to -1..1; empty is 0. "
    "A category, trimmed and in lower case, is its listed vector; any other is zeros. Divide the row by its "
    "Euclidean norm, unless that is 0. score = 1 / (1 + exp(-(intercept + row . coefficients))). Flag at or above "
    "threshold. Scores are shrunk by regularisation: they rank patients, and need recalibration to serve as risks."
)


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def check_feature_is_numeric(name: str, feature: pd.Series) -> None:
    if feature.dtype != float:
        raise InputError(f'"{name}" has bounds, but is not a number. List it in its table\'s numbers.')


class NumberInput(_FrozenModel):
    """A numeric feature, which is clipped to its public `bounds` and scaled to [-1, 1]. A missing value is 0."""

    name: str
    bounds: tuple[float, float]

    def encode_column(self, feature: pd.Series) -> FloatArray:
        check_feature_is_numeric(self.name, feature)
        low, high = self.bounds
        return np.nan_to_num(2 * (np.clip(feature.to_numpy(), low, high) - low) / (high - low) - 1)[:, None]


class CategoryInput(_FrozenModel):
    """A categorical feature, with a vector for each public category. Any other label is the zero vector."""

    name: str
    categories: dict[str, list[float]]

    def encode_column(self, feature: pd.Series) -> FloatArray:
        codes, distinct_values = pd.factorize(feature, use_na_sentinel=False)
        zeros = [0.0] * len(next(iter(self.categories.values())))
        vectors = [self.categories.get(normalize_label(value), zeros) for value in distinct_values]
        return np.array(vectors).reshape(len(distinct_values), len(zeros))[codes]


PublicInputs = list[NumberInput | CategoryInput]


def encode_unit_norm_rows(inputs: PublicInputs, features: pd.DataFrame) -> FloatArray:
    """Encode `features`, and scale each non-zero row to norm 1. No row depends on another patient's data."""
    rows = np.hstack([public_input.encode_column(features[public_input.name]) for public_input in inputs])
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


class LogisticClassifier(_FrozenModel):
    features: PublicInputs
    coefficients: list[float]
    intercept: float
    threshold: float

    def predict(self, rows: FloatArray) -> Prediction:
        """Score and flag `rows`, which come from `encode_unit_norm_rows`."""
        score = expit(rows @ np.array(self.coefficients) + self.intercept).round(12)
        return Prediction(score >= self.threshold, score)


class ReleasedModel(LogisticClassifier):
    format: Literal[1] = 1
    study: str
    synthetic: bool
    epsilon: float
    patients: int
    guarantee: str
    how_to_score: str = SCORING_INSTRUCTIONS
