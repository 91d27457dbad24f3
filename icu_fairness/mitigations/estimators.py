"""`Learner`: the scikit-learn classifier of the baseline, which the other methods refit."""

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from scipy import sparse

from icu_fairness.mitigations.matrix import Matrix, MatrixColumns, to_dense
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.types.arrays import BoolArray, FloatArray

if TYPE_CHECKING:
    from icu_fairness.mitigations.custom_learner import CustomLearner


C_GRID = (0.01, 0.1, 1.0, 10.0)
MAX_LEAF_NODES_GRID = (4, 12)
_FALLBACK_LOGISTIC_C = 0.1  # for a logistic method, when the learner is not logistic and so has no tuned C


@dataclass(frozen=True, repr=False)
class Learner:
    """A scikit-learn classifier, with the mask of the matrix columns that it reads.

    A fitted logistic regression warm-starts its next fit, which can converge without moving. To avoid leakage, refit it
    only on rows that exclude the fold that it held out.
    """

    estimator: Any
    column_mask: BoolArray
    is_logistic: bool = False
    needs_dense: bool = False
    event_log_odds: float | None = None  # of the weighted event rate in its training rows; None until it is fitted

    def predict_risk(self, matrix: Matrix) -> FloatArray:
        # In double precision, so that a stay's risk does not depend on its batch.
        return self.estimator.predict_proba(self.select_columns(matrix).astype(float))[:, 1]

    def fit(self, matrix: Matrix, y_true: BoolArray, sample_weight: FloatArray | None = None) -> Self:
        """Return a fitted copy. `self` is unchanged."""
        return self.fit_selected_columns(self.select_columns(matrix), y_true, sample_weight)

    def fit_selected_columns(
        self, selected_matrix: Matrix, y_true: BoolArray, sample_weight: FloatArray | None = None
    ) -> Self:
        """Like `fit`, for a matrix that `select_columns` has already reduced."""
        estimator = copy.deepcopy(self.estimator)
        event_log_odds = float(compute_log_odds(np.average(y_true, weights=sample_weight)))
        if self.is_logistic:
            # Newton's method takes two or three steps, but each is slow over thousands of columns.
            estimator.set_params(solver="lbfgs" if sparse.issparse(selected_matrix) else "newton-cholesky")
            if self.event_log_odds is not None:
                estimator.intercept_ += event_log_odds - self.event_log_odds
        fitted_estimator = estimator.fit(selected_matrix, y_true, sample_weight)
        return replace(self, estimator=fitted_estimator, event_log_odds=event_log_odds)

    def select_columns(self, matrix: Matrix) -> Matrix:
        selected_matrix = matrix if self.column_mask.all() else matrix[:, self.column_mask]
        return to_dense(selected_matrix) if self.needs_dense else selected_matrix

    def with_columns(self, column_mask: BoolArray) -> Self:
        """Return a copy that is further restricted to `column_mask`. It must be refitted before it predicts."""
        estimator = copy.deepcopy(self.estimator)
        if self.is_logistic and self.event_log_odds is not None:
            estimator.coef_ = estimator.coef_[:, column_mask[self.column_mask]]
        return replace(self, estimator=estimator, column_mask=self.column_mask & column_mask)

    def with_parameters(self, parameters: dict[str, Any]) -> Self:
        return replace(self, estimator=copy.deepcopy(self.estimator).set_params(**parameters)) if parameters else self

    def get_logistic_warm_start(self, matrix: Matrix, y_true: BoolArray) -> tuple[FloatArray, float]:
        """Return the initial weights (intercept first) and C for a method that always trains a logistic model.

        If this learner is not logistic, fit a logistic regression on `matrix` and `y_true` to get them.
        """
        estimator = self.estimator
        if not self.is_logistic:
            fallback = _create_logistic_learner(matrix.shape[1]).with_parameters({"C": _FALLBACK_LOGISTIC_C})
            estimator = fallback.fit(matrix, y_true).estimator
        return np.concatenate([estimator.intercept_, estimator.coef_[0]], dtype=float), estimator.C


def create_learner_and_grid(
    kind: "Literal['logistic', 'boosting'] | CustomLearner", columns: MatrixColumns
) -> tuple[Learner, list[dict[str, Any]]]:
    """Return an unfitted learner and its hyperparameter grid, ordered from most to least regularized."""
    if not isinstance(kind, str):
        return Learner(kind, columns.is_common, needs_dense=True), [{}]
    if kind == "logistic":
        return _create_logistic_learner(len(columns.source_feature)), [{"C": c} for c in C_GRID]
    from sklearn.ensemble import HistGradientBoostingClassifier

    # Early stopping would split a patient's stays between its training and validation rows.
    estimator = HistGradientBoostingClassifier(
        learning_rate=0.08, l2_regularization=5.0, early_stopping=False, random_state=0
    )
    grid = [{"max_leaf_nodes": leaf_count} for leaf_count in MAX_LEAF_NODES_GRID]
    return Learner(estimator, columns.is_common, needs_dense=True), grid


def _create_logistic_learner(column_count: int) -> Learner:
    from sklearn.linear_model import LogisticRegression

    estimator = LogisticRegression(warm_start=True, max_iter=1_000)
    return Learner(estimator, np.ones(column_count, dtype=bool), is_logistic=True)
