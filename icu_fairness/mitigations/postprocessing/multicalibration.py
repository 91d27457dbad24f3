"""Multicalibration: correct the risks of overlapping sets of stays, until none is shown to be miscalibrated.

It is a stepwise logistic regression whose offset is the model's log-odds. docs/methods.md describes it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, ndtri

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.correction_terms import Term, compute_term_mask
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.stats.cells import assign_cells
from icu_fairness.stats.leverage import build_membership_matrix
from icu_fairness.stats.logistic import LogisticFit, StepControl, fit_logistic_regression
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.conditions import StayCondition
from icu_fairness.types.messages import translatable

_SELECTION_ALPHA = 0.05  # for all candidates together, by Bonferroni's correction
_MIN_Z_TO_KEEP = 2.0
_MIN_COEFFICIENT = 0.1  # in a large sample, a negligible error is significant too
_MIN_INFORMATION = 5.0  # about that many events; with fewer, the score test is far from normal
_PENALTY_PER_CONDITION = 2.0  # on the chi-square scale, so that the simpler of two equivalent terms is selected
_MAX_STEP_COUNT = 60
_BIN_WIDTH = 0.1  # in log-odds
_RIDGE_PENALTY, _ZERO_INTERCEPT_PENALTY = 0.1, 1e12
_STEP_CONTROL = StepControl("max_coefficient", max_length=1, tolerance=1e-3, max_iterations=50)


class Correction(NamedTuple):
    """Adds `shift` + `slope` * the unmitigated log-odds to the log-odds of the stays that meet all `conditions`."""

    term: Term
    conditions: list[StayCondition]
    shift: float
    slope: float


@dataclass(frozen=True, repr=False)
class MulticalibrationPredictor:
    corrections: list[Correction]

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        assert inputs.condition_masks is not None
        base_log_odds = compute_log_odds(inputs.base_risk)
        log_odds = base_log_odds.copy()
        for term, _, shift, slope in self.corrections:
            log_odds += compute_term_mask(inputs.condition_masks, term) * (shift + slope * base_log_odds)
        return expit(log_odds)


@dataclass(frozen=True, repr=False)
class _BinnedRegression:
    """The stays, pooled by their conditions and by a bin of the log-odds, so that a step has a bounded cost."""

    design: sparse.csc_array  # one column per term for its shift, and then one per term for its slope
    log_odds: FloatArray
    event_counts: FloatArray
    stay_counts: FloatArray

    @classmethod
    def from_stays(cls, inputs: PredictorInputs, y_true: BoolArray, terms: list[Term], centre: float) -> Self:
        """A slope turns the log-odds about `centre`, so that on its own it changes no flag."""
        assert inputs.condition_masks is not None
        log_odds = compute_log_odds(inputs.base_risk)
        labels = pd.DataFrame(np.packbits(inputs.condition_masks, axis=1))
        stay_bins, representative_rows = assign_cells(
            labels.assign(bin=((log_odds - log_odds.min()) / _BIN_WIDTH).astype(np.intp))
        )
        stay_counts = np.bincount(stay_bins).astype(float)
        mean_log_odds = np.bincount(stay_bins, log_odds) / stay_counts
        bin_masks = inputs.condition_masks[representative_rows]
        membership = build_membership_matrix(
            [np.flatnonzero(compute_term_mask(bin_masks, term)) for term in terms], len(stay_counts)
        )
        design = sparse.hstack([membership, membership.multiply(mean_log_odds[:, None] - centre)], format="csc")
        return cls(design, mean_log_odds, np.bincount(stay_bins, y_true).astype(float), stay_counts)

    def fit_columns(self, columns: list[int]) -> LogisticFit:
        """Return the coefficients of `columns`. There is no intercept, since all stays are a candidate term."""
        zeros = np.zeros(len(columns) + 1)
        coefficients, covariance = fit_logistic_regression(
            self.design[:, columns].toarray().T,
            self.event_counts,
            initial_coefficients=zeros,
            prior_mean=zeros,
            prior_precision=np.array([_ZERO_INTERCEPT_PENALTY, *[_RIDGE_PENALTY] * len(columns)]),
            step_control=_STEP_CONTROL,
            offset=self.log_odds,
            trial_counts=self.stay_counts,
        )
        return LogisticFit(coefficients[1:], covariance[1:, 1:])

    def compute_score_statistics(self, columns: list[int], current_fit: LogisticFit) -> FloatArray:
        """Return Rao's chi-square for adding each column to `columns`, or 0 if its effect is negligible or unknown."""
        selected = self.design[:, columns].toarray()
        risk = expit(self.log_odds + selected @ current_fit.coefficients)
        variances = self.stay_counts * risk * (1 - risk)
        scores = (self.event_counts - self.stay_counts * risk) @ self.design
        cross_information = self.design.T @ (selected * variances[:, None])
        shared_information = (cross_information @ current_fit.covariance * cross_information).sum(axis=1)
        information = variances @ self.design.power(2) - shared_information
        is_eligible = (information >= _MIN_INFORMATION) & (np.abs(scores) >= _MIN_COEFFICIENT * information)
        return np.where(is_eligible, scores**2 / np.maximum(information, _MIN_INFORMATION), 0)


def _select_columns(regression: _BinnedRegression, terms: list[Term], candidate_count: int) -> dict[int, float]:
    """Return the coefficients by column. The `terms` after the first `candidate_count` are always in the fit."""
    nuisance_columns, columns = list(range(candidate_count, len(terms))), list[int]()
    is_candidate = np.tile(np.arange(len(terms)) < candidate_count, 2)
    penalties = np.tile([_PENALTY_PER_CONDITION * len(term) for term in terms], 2)
    critical_value = ndtri(_SELECTION_ALPHA / is_candidate.sum() / 2) ** 2
    current_fit = regression.fit_columns(nuisance_columns)
    for _ in range(_MAX_STEP_COUNT):
        z_scores = (np.abs(current_fit.coefficients) / np.sqrt(np.diag(current_fit.covariance)))[: len(columns)]
        if columns and z_scores.min() < _MIN_Z_TO_KEEP:  # later terms have made it redundant
            del columns[z_scores.argmin()]
        else:
            statistics = regression.compute_score_statistics(columns + nuisance_columns, current_fit)
            is_significant = is_candidate & (statistics > critical_value)
            if not is_significant.any():
                break
            columns.append(int(np.argmax(np.where(is_significant, statistics - penalties, -np.inf))))
        current_fit = regression.fit_columns(columns + nuisance_columns)
    return dict(zip(columns, current_fit.coefficients.tolist(), strict=False))


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    assert context.correction_terms is not None
    conditions, candidates = context.correction_terms.conditions, context.correction_terms.candidates
    terms, centre = (
        candidates + context.correction_terms.nuisance_terms,
        float(compute_log_odds(context.base_threshold)),
    )
    coefficients = _select_columns(_BinnedRegression.from_stays(inputs, y_true, terms, centre), terms, len(candidates))
    corrections = []
    for index, term in enumerate(candidates):
        shift, slope = coefficients.get(index, 0.0), coefficients.get(len(terms) + index, 0.0)
        if shift or slope:
            corrections.append(Correction(term, [conditions[item] for item in term], shift - slope * centre, slope))
    return MulticalibrationPredictor(corrections)


METHOD = Method(
    "multicalibration",
    "post",
    translatable("Risks corrected wherever they are wrong"),
    translatable("Corrects the risks of any groups, intersections and subgroups whose {events} show them to be wrong."),
    fit,
    fits_on_groups=False,
    uses_correction_terms=True,
)
