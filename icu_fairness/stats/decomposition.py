"""Gelbach's (2016) decomposition of the difference between two groups' means.

The outcome is regressed linearly on the features and the group. A feature's contribution is its coefficient times the
between-group difference in its mean. The group's coefficient is the unexplained part. The contributions and the
unexplained part sum exactly to the difference.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray

_MIN_ROWS_PER_INDICATOR = 10  # a rarer category, or rarer missingness, gets no indicator column
_MAX_CATEGORIES_PER_FEATURE = 12
_MAX_COLUMN_COUNT, _MIN_ROWS_PER_COLUMN = 80, 10


class Term(NamedTuple):
    """A covariate that can contribute to a gap: a feature's values or, with `is_emptiness`, its missingness."""

    feature: str
    is_emptiness: bool


@dataclass(frozen=True, repr=False)
class Covariates:
    """The design matrix of the features. A categorical term has one indicator column per category."""

    terms: list[Term]
    column_term_indices: IndexArray  # for each column of `matrix`, its index in `terms`
    matrix: FloatArray  # NaN where the feature is missing, except in its missingness indicator

    @classmethod
    def from_features(cls, features: pd.DataFrame) -> Self:
        columns = [column for name, values in features.items() for column in _encode_feature(name, values)]
        terms = list(dict.fromkeys(term for term, _ in columns))
        matrix = np.array([values for _, values in columns], dtype=float).reshape(-1, len(features)).T
        return cls(terms, np.array([terms.index(term) for term, _ in columns], dtype=np.intp), matrix)

    def subtract_reference_means(self, mask_pairs: list[tuple[BoolArray, BoolArray]]) -> Self:
        """For each (row mask, reference mask) in `mask_pairs`, centre those rows on the reference rows' mean.

        Missingness indicators are not centred.
        """
        matrix, is_value_term = self.matrix.copy(), ~np.array([term.is_emptiness for term in self.terms], dtype=bool)
        for row_mask, reference_mask in mask_pairs:
            reference_means = _compute_weighted_nanmean(self.matrix[reference_mask], np.ones(reference_mask.sum()))
            matrix[row_mask] -= reference_means * is_value_term[self.column_term_indices]
        return type(self)(self.terms, self.column_term_indices, matrix)


def _encode_feature(name: str, values: pd.Series) -> Iterator[tuple[Term, FloatArray]]:
    """Yield the design columns of one feature: its winsorized values or category indicators, then missingness."""
    is_numeric = values.dtype == float
    is_missing = (values.isna() if is_numeric else values == "").to_numpy()
    if (~is_missing).sum() < _MIN_ROWS_PER_INDICATOR:
        return
    if is_numeric:
        low, high = np.quantile(values.to_numpy()[~is_missing], [0.002, 0.998])
        yield Term(name, False), values.to_numpy().clip(low, high)
    else:
        codes = values.cat.codes.to_numpy()
        counts = np.bincount(codes[~is_missing])
        for code in np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES_PER_FEATURE]:
            if counts[code] >= _MIN_ROWS_PER_INDICATOR:
                yield Term(name, False), np.where(is_missing, np.nan, codes == code)
    if is_missing.sum() >= _MIN_ROWS_PER_INDICATOR:
        yield Term(name, True), is_missing.astype(float)


def _compute_weighted_nanmean(matrix: FloatArray, sample_weight: FloatArray) -> FloatArray:
    return sample_weight @ np.nan_to_num(matrix) / np.maximum(sample_weight @ ~np.isnan(matrix), 1e-300)


@dataclass(frozen=True, repr=False)
class Decomposition:
    """The result of `decompose_mean_difference`."""

    contributions: FloatArray  # one per term, followed by the unexplained part
    influence: FloatArray  # the influence function: one row per stay, and one column per item of `contributions`
    mean_differences: FloatArray  # per term: the standardized between-group difference in its first column


def decompose_mean_difference(
    covariates: Covariates, is_first: BoolArray, row_mask: BoolArray, outcome: FloatArray, sample_weight: FloatArray
) -> Decomposition:
    """Decompose the mean of the group `is_first` minus the mean of the other rows, within `row_mask`.

    A group's mean is its sum of `outcome` divided by its sum of `sample_weight`. That is a proportion if the weights
    are 1, and an observed/expected ratio if they are the predicted risks.
    """
    is_first, outcome, sample_weight = is_first[row_mask], outcome[row_mask], sample_weight[row_mask]
    contrast = np.where(is_first, 1 / sample_weight[is_first].sum(), -1 / sample_weight[~is_first].sum())
    # Impute the mean, so that missingness affects only its indicator column.
    matrix = covariates.matrix[row_mask]
    matrix = np.nan_to_num(matrix - _compute_weighted_nanmean(matrix, sample_weight))
    matrix /= np.maximum(np.sqrt(sample_weight @ matrix**2 / sample_weight.sum()), 1e-9)
    differences = (contrast * sample_weight) @ matrix
    # A balanced column contributes nothing, so a small sample drops the most balanced columns first.
    max_column_count = min(_MAX_COLUMN_COUNT, len(outcome) // _MIN_ROWS_PER_COLUMN)
    selected_columns = np.argsort(-np.abs(differences), kind="stable")[:max_column_count]
    column_in_term = covariates.column_term_indices[selected_columns, None] == np.arange(len(covariates.terms))
    design = np.column_stack([matrix[:, selected_columns], is_first, ~is_first])
    ridge = np.diag([sample_weight.mean()] * len(selected_columns) + [0, 0])
    inverse_gram = np.linalg.inv((design.T * sample_weight) @ design + ridge)
    coefficients = inverse_gram @ (outcome @ design)
    residuals = outcome - sample_weight * (design @ coefficients)

    # Each contribution is a linear combination of the coefficients.
    loadings = np.zeros((len(selected_columns) + 2, len(covariates.terms) + 1))
    loadings[:-2, :-1], loadings[-2:, -1] = column_in_term * differences[selected_columns, None], (1, -1)
    influence = (design @ (inverse_gram @ loadings)) * residuals[:, None]
    effects = design[:, :-2] @ (column_in_term * coefficients[:-2, None])
    for group_mask in (is_first, ~is_first):
        effects[group_mask] -= np.average(effects[group_mask], axis=0, weights=sample_weight[group_mask])
    influence[:, :-1] += effects * (contrast * sample_weight)[:, None]
    full_influence = np.zeros((len(row_mask), influence.shape[1]))
    full_influence[row_mask] = influence
    first_columns = np.unique(covariates.column_term_indices, return_index=True)[1]
    return Decomposition(coefficients @ loadings, full_influence, differences[first_columns])
