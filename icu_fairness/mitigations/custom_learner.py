"""Adapt a scikit-learn classifier that is passed to `audit_frame` to the estimator interface of `Learner`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder
from sklearn.utils.validation import has_fit_parameter

from icu_fairness.errors import InputError
from icu_fairness.mitigations.matrix import Matrix, MatrixColumns
from icu_fairness.study import normalize_label, normalize_name
from icu_fairness.types.arrays import BoolArray, FloatArray

_COLUMN_TRANSFORMERS = (ColumnTransformer, FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder)
_IMPUTERS = (KNNImputer, SimpleImputer)


class DataFrameEncoder:
    """Converts the features to a matrix that the methods can resample, and back to the caller's columns and dtypes."""

    def __init__(self, original_features: pd.DataFrame) -> None:
        self._dtypes = original_features.dtypes.to_dict()
        self._distinct_values = {
            name: column.dropna().drop_duplicates().reset_index(drop=True)
            for name, column in original_features.items()
            if not pd.api.types.is_numeric_dtype(column)
        }
        feature_names = np.array([normalize_name(str(name)) for name in original_features], dtype=str)
        self.columns_ = MatrixColumns(
            source_feature=feature_names,
            is_indicator=np.zeros(len(feature_names), dtype=bool),
            is_common=np.ones(len(feature_names), dtype=bool),
        )

    def fit_transform(self, features: pd.DataFrame) -> Matrix:
        return self.transform(features)

    def transform(self, features: pd.DataFrame) -> Matrix:
        columns = [self._encode_column(name, features[normalize_name(str(name))]) for name in self._dtypes]
        return np.column_stack(columns)

    def _encode_column(self, name: str, values: pd.Series) -> FloatArray:
        """Return numbers unchanged, and each label as the index of the first distinct value that normalizes to it."""
        if name not in self._distinct_values:
            return values.to_numpy()
        index_by_label = {normalize_label(value): index for index, value in self._distinct_values[name][::-1].items()}
        return values.astype(str).map(index_by_label).to_numpy(dtype=float)

    def to_dataframe(self, matrix: Matrix) -> pd.DataFrame:
        columns = {
            name: self._distinct_values[name].reindex(values).array if name in self._distinct_values else values
            for name, values in zip(self._dtypes, matrix.T, strict=True)
        }
        return pd.DataFrame(columns).astype(self._dtypes)


@dataclass(repr=False)
class CustomLearner:
    """A caller's classifier, whose exceptions are redacted."""

    classifier: Any
    encoder: DataFrameEncoder | None  # None unless the classifier preprocesses the original columns itself

    @classmethod
    def from_classifier(cls, classifier: Any, features: pd.DataFrame, seed: int) -> Self:
        """Wrap an unfitted clone of `classifier`, with each unset `random_state` set to `seed`.

        `features` has the caller's original column names and dtypes.
        """
        if isinstance(classifier, type) or not hasattr(classifier, "__sklearn_tags__") or not is_classifier(classifier):
            raise InputError(
                'learner must be "logistic", "boosting", or an instance of a scikit-learn classifier or Pipeline.'
            )
        classifier = clone(classifier)
        if not hasattr(classifier, "predict_proba"):
            classifier = CalibratedClassifierCV(classifier)
        parameters = classifier.get_params()
        unseeded_parameters = [
            name for name, value in parameters.items() if name.endswith("random_state") and value is None
        ]
        classifier.set_params(**dict.fromkeys(unseeded_parameters, seed))
        preprocesses_columns = any(map(_is_column_preprocessor, parameters.values()))
        return cls(classifier, DataFrameEncoder(features) if preprocesses_columns else None)

    @property
    def sample_weight_parameter(self) -> str | None:
        """The keyword by which the classifier's `fit` takes sample weights, or None if it takes none."""
        prefix, final_step = "", self.classifier
        while isinstance(final_step, Pipeline):
            name, final_step = final_step.steps[-1]
            prefix += f"{name}__"
        return f"{prefix}sample_weight" if has_fit_parameter(final_step, "sample_weight") else None

    def fit(self, matrix: Matrix, y_true: BoolArray, sample_weight: FloatArray | None) -> Self:
        fit_parameters = {} if sample_weight is None else {str(self.sample_weight_parameter): sample_weight}
        with _redact_learner_errors():
            features, labels = self._to_classifier_input(matrix), y_true.astype(int)
            return replace(self, classifier=clone(self.classifier).fit(features, labels, **fit_parameters))

    def predict_proba(self, matrix: Matrix) -> FloatArray:
        with _redact_learner_errors():
            return np.asarray(self.classifier.predict_proba(self._to_classifier_input(matrix)), dtype=float)

    def _to_classifier_input(self, matrix: Matrix) -> Matrix | pd.DataFrame:
        return self.encoder.to_dataframe(matrix) if self.encoder else matrix


def _is_column_preprocessor(step: Any) -> bool:
    is_custom_transformer = hasattr(step, "transform") and not type(step).__module__.startswith("sklearn.")
    return is_custom_transformer or isinstance(step, _COLUMN_TRANSFORMERS + _IMPUTERS)


@contextmanager
def _redact_learner_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The learner raised {type(error).__name__}. Its message may quote a patient's value, so it is left out: "
            "fit the learner on the features yourself to see it. It must accept categories that it has not seen. It "
            "gets your columns by name only inside a Pipeline with a ColumnTransformer or a FunctionTransformer."
        ) from None
