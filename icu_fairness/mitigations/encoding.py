"""Encode the features as a numeric matrix, using statistics of the training set only."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.impute import MissingIndicator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler

from icu_fairness.mitigations.matrix import MAX_DENSE_COLUMNS, Matrix, MatrixColumns
from icu_fairness.types.arrays import IndexArray
from icu_fairness.types.floats import round_to_spread

MIN_STAYS_PER_COLUMN = 10  # for a category, or a numeric feature's missing values, to get an indicator column
MAX_CATEGORIES = 2_000  # per feature
_MIN_COMMON_CATEGORY_SHARE = 0.02  # of the stays, for `MatrixColumns.is_common` in a wide matrix


class ClippingImputer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Imputes the median, and clips to the training quantiles so that one mistyped value cannot dominate a risk."""

    def fit(self, numbers: pd.DataFrame, y_true: Any = None) -> Self:
        statistics = [_compute_clip_bounds_and_median(column.dropna().to_numpy()) for _, column in numbers.items()]
        self.low_, self.median_, self.high_ = np.array(statistics).T
        return self

    def transform(self, numbers: pd.DataFrame) -> Matrix:
        values = numbers.to_numpy()
        return np.where(np.isnan(values), self.median_, values).clip(self.low_, self.high_)


def _compute_clip_bounds_and_median(values: Matrix) -> tuple[float, float, float]:
    """Return the lower clip bound, the median and the upper clip bound."""
    if not len(values):
        return 0, 0, 0
    low, median, high = np.quantile(values, [0.002, 0.5, 0.998], method="nearest")
    if low == high:  # a rare 1 in a binary feature must not be clipped to 0
        low, high = values.min(), values.max()
    # An exported model contains these, and without rounding each would be a patient's exact value.
    low, median, high = round_to_spread(np.array([low, median, high]), (high - low) / 4)
    return low, median, high


class LabelIndexer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Maps each label to an integer, and an unseen label to -1. `OneHotEncoder` is ten times slower on strings."""

    def fit(self, labels: pd.DataFrame, y_true: Any = None) -> Self:
        self.labels_ = [pd.Index(sorted(column.dropna().unique()), dtype=str) for _, column in labels.items()]
        return self

    def transform(self, labels: pd.DataFrame) -> IndexArray:
        column_pairs = zip(self.labels_, labels.items(), strict=True)
        return np.column_stack([known_labels.get_indexer(column) for known_labels, (_, column) in column_pairs])


class NumericEncoding(NamedTuple):
    """The encoding of a numeric feature: impute `median`, clip to the bounds, then (value - `centre`) / `scale`."""

    feature: str
    lower_bound: float
    median: float
    upper_bound: float
    centre: float
    scale: float
    column_index: int
    missing_indicator_columns: list[int]  # zero or one column index


class CategoricalEncoding(NamedTuple):
    """The matrix columns of a one-hot encoded feature."""

    feature: str
    column_by_label: dict[str, int]
    rare_columns: list[int]  # zero or one column index, shared by the rare and the unseen labels


class FeatureEncoder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Standardizes the numeric features, adds missing-value indicators, and one-hot encodes the categorical features.

    A feature's rare categories share one column, which also takes the categories that were not seen in training.
    """

    def fit(self, features: pd.DataFrame, y_true: Any = None) -> Self:
        self.fit_transform(features)
        return self

    def fit_transform(self, features: pd.DataFrame, y_true: Any = None) -> Matrix:
        if not len(features):  # a split by time can leave no training stay, and scikit-learn needs a row
            return self.fit_transform(features.reindex([0]))[:0]
        numeric_names = list(features.select_dtypes(float))
        often_missing_names = [name for name in numeric_names if features[name].isna().sum() >= MIN_STAYS_PER_COLUMN]
        categorical_names = [name for name in features if name not in numeric_names]
        one_hot_start = len(numeric_names) + len(often_missing_names)
        one_hot_column_count = sum(
            (features[name].value_counts() >= MIN_STAYS_PER_COLUMN).sum() + 1 for name in categorical_names
        )
        is_wide = one_hot_start + one_hot_column_count > MAX_DENSE_COLUMNS
        one_hot = OneHotEncoder(
            min_frequency=MIN_STAYS_PER_COLUMN,
            max_categories=MAX_CATEGORIES + 1,
            handle_unknown="infrequent_if_exist",
            dtype=np.float32,
            feature_name_combiner=_get_source_feature_name,
        )
        # MaxAbsScaler changes no result, but keeps the variance of a huge number from overflowing.
        scaling = make_pipeline(ClippingImputer(), MaxAbsScaler(copy=False), StandardScaler(copy=False))
        self.transformer_ = ColumnTransformer(
            [
                ("numbers", scaling, numeric_names),
                ("empty", MissingIndicator(features="all"), often_missing_names),
                ("categories", make_pipeline(LabelIndexer(), one_hot), categorical_names),
            ],
            sparse_threshold=0.5 if is_wide else 0,
        )
        matrix = _to_float32_matrix(self.transformer_.fit_transform(features))

        source_features = [*numeric_names, *often_missing_names]
        is_common = np.ones(matrix.shape[1], dtype=bool)
        if categorical_names and is_wide:
            is_common[one_hot_start:] = matrix.mean(axis=0)[one_hot_start:] >= _MIN_COMMON_CATEGORY_SHARE
        if categorical_names:
            fitted_one_hot = self.transformer_.named_transformers_["categories"][-1]
            source_features.extend(fitted_one_hot.get_feature_names_out(categorical_names))
        is_indicator = np.arange(len(source_features)) >= len(numeric_names)
        self.columns_ = MatrixColumns(np.array(source_features, dtype=str), is_indicator, is_common)
        return matrix

    def transform(self, features: pd.DataFrame) -> Matrix:
        if not len(features):  # scikit-learn rejects an empty batch, and there is often no pending stay
            return np.zeros((0, len(self.columns_.source_feature)), dtype=np.float32)
        return _to_float32_matrix(self.transformer_.transform(features))

    def iter_numeric_encodings(self) -> Iterator[NumericEncoding]:
        _, scaling, names = self.transformer_.transformers_[0]
        for index, name in enumerate(names):
            imputer, max_abs, scaler = scaling[0], scaling[1].scale_[index], scaling[2]
            feature_columns = np.flatnonzero(self.columns_.source_feature == name).tolist()
            bounds_and_median = imputer.low_[index], imputer.median_[index], imputer.high_[index]
            centre, scale = max_abs * scaler.mean_[index], max_abs * scaler.scale_[index]
            yield NumericEncoding(name, *bounds_and_median, centre, scale, index, feature_columns[1:])

    def iter_categorical_encodings(self) -> Iterator[CategoricalEncoding]:
        _, (indexer, one_hot), names = self.transformer_.transformers_[2]
        for index, name in enumerate(names):
            rare_indices = one_hot.infrequent_categories_[index]
            labels = indexer.labels_[index].delete([] if rare_indices is None else rare_indices)
            feature_columns = np.flatnonzero(self.columns_.source_feature == name).tolist()
            column_by_label = dict(zip(labels, feature_columns, strict=False))
            yield CategoricalEncoding(name, column_by_label, feature_columns[len(labels) :])


def _get_source_feature_name(feature: str, category: int) -> str:
    """Name each one-hot column after its feature alone, so that the output names give `source_feature`."""
    return feature


def _to_float32_matrix(encoded: Any) -> Matrix:
    if sparse.issparse(encoded):
        return sparse.csr_array(encoded, dtype=np.float32)
    return np.ascontiguousarray(encoded, dtype=np.float32)
