"""fairlearn's constraint and objective, with the methods that each iteration calls computed in NumPy.

fairlearn's own index a pandas MultiIndex and format each result as text, which takes longer than refitting the learner
on a cohort of the paper's size. The values are the same.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from fairlearn.reductions import EqualizedOdds, ErrorRate

from icu_fairness.types.arrays import IndexArray

Classifier = Callable[[Any], IndexArray]


class VectorizedEqualizedOdds(EqualizedOdds):  # type: ignore[misc]
    """Supports `difference_bound` only. Every `lambda_vec` must be in the order of `index`: all "+", then all "-"."""

    def load_data(self, *arguments: Any, **options: Any) -> None:
        super().load_data(*arguments, **options)
        self._constraint_matrix, self._bound = self.U.to_numpy(), super().bound()
        self._group_shares = self.prob_group_event.div(self.prob_event, level="event").to_numpy()
        outcomes = self.prob_group_event.index.get_level_values("event")
        self._indices_by_outcome = [np.flatnonzero(outcomes == outcome) for outcome in outcomes.unique()]

    def bound(self) -> pd.Series:
        return self._bound

    def gamma(self, predictor: Classifier) -> pd.Series:
        violations = -np.dot(self._constraint_matrix.T, predictor(self.X).astype(float)) / self.total_samples
        return pd.Series(violations, self.index)

    def signed_weights(self, lambda_vec: pd.Series) -> pd.Series:
        return pd.Series(np.dot(self._constraint_matrix, lambda_vec.to_numpy()))

    def project_lambda(self, lambda_vec: pd.Series) -> pd.Series:
        """Return the equivalent multipliers of least L1 norm: shift each outcome's by their weighted median."""
        positive, negative = lambda_vec.to_numpy(dtype=float).reshape(2, -1)
        signed = positive - negative
        for indices in self._indices_by_outcome:
            shares = self._group_shares[indices]
            ratios = signed[indices] / shares
            order = np.argsort(ratios, kind="stable")
            median_index = order[np.searchsorted(shares[order].cumsum(), shares.sum() / 2)]
            signed[indices] -= shares * ratios[median_index]
        return pd.Series(np.concatenate([signed, -signed]).clip(min=0), self.index)


class VectorizedErrorRate(ErrorRate):  # type: ignore[misc]
    def load_data(self, X: Any, y: Any, *, sensitive_features: Any) -> None:
        super().load_data(X, y, sensitive_features=sensitive_features)
        self._y_true, self._signed_weights = np.asarray(y), super().signed_weights()
        self._result_index = pd.Index(self.index)

    def gamma(self, predictor: Classifier) -> pd.Series:
        errors = self._y_true - predictor(self.X)
        cost = np.sum(errors[errors > 0] * self.fn_cost) + np.sum(-errors[errors < 0] * self.fp_cost)
        return pd.Series([cost / self.total_samples], self._result_index)

    def signed_weights(self, lambda_vec: pd.Series | None = None) -> pd.Series:
        return self._signed_weights if lambda_vec is None else super().signed_weights(lambda_vec)
