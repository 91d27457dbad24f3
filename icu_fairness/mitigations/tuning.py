"""Tune the learner's hyperparameters once for all methods, and fit it on the training set and without each fold."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import xlogy

from icu_fairness.mitigations.estimators import Learner
from icu_fairness.mitigations.features import TrainingSet
from icu_fairness.types.arrays import BoolArray, IndexArray

TARGET_VALIDATION_STAY_COUNT = 20_000  # beyond this, further validation folds would not change the selection
_NO_FOLD = -1  # the held-out fold of the fit on the whole training set

TaskSubmitter = Callable[..., Callable[[], Any]]
"""`submit_task(task, *arguments)` schedules `task(training, *arguments)`, and returns a blocking result getter."""


@dataclass(frozen=True, repr=False)
class BaselineFits:
    parameters: dict[str, Any]  # the selected hyperparameters
    full_fit: Learner
    fit_by_held_out_fold: dict[int, Learner]  # none depends on its held-out fold, even through a warm start


def list_folds(fold: IndexArray) -> list[int]:
    return np.flatnonzero(np.bincount(fold)).tolist()


def select_tuning_folds(fold: IndexArray, target_count: int, row_mask: BoolArray | None = None) -> list[int]:
    """Return the shortest prefix of the folds that has `target_count` rows in `row_mask`, or else all folds."""
    folds = list_folds(fold)
    return folds[: np.searchsorted(np.bincount(fold, row_mask)[folds].cumsum(), target_count) + 1]


def tune_and_fit_baseline(
    learner: Learner, parameter_grid: list[dict[str, Any]], fold: IndexArray, submit_task: TaskSubmitter
) -> BaselineFits:
    """Try `parameter_grid` in order until the held-out log-loss stops falling, and fit with the best parameters.

    Log-loss is smooth in the risks. F2 is a step function of them, so a selection by F2 would be mostly noise.
    """

    def fit_concurrently(learner_by_fold: dict[int, Learner]) -> tuple[dict[int, Learner], float]:
        """Fit each learner without its fold. Return the fits by fold, and their total held-out log-loss."""
        result_getters = [submit_task(_fit_without_fold, *task_arguments) for task_arguments in learner_by_fold.items()]
        fits, losses = zip(*(get_result() for get_result in result_getters), strict=True)
        return dict(zip(learner_by_fold, fits, strict=True)), sum(losses)

    tuning_folds = select_tuning_folds(fold, TARGET_VALIDATION_STAY_COUNT)
    best_fits, best_parameters, best_loss = dict.fromkeys(tuning_folds, learner), None, np.inf
    for parameters in parameter_grid:
        warm_starts = {held_out_fold: fit.with_parameters(parameters) for held_out_fold, fit in best_fits.items()}
        fits, loss = fit_concurrently(warm_starts)
        if best_parameters is not None and not loss < best_loss:
            break
        best_fits, best_parameters, best_loss = fits, parameters, loss
    assert best_parameters is not None
    remaining_folds = [held_out_fold for held_out_fold in list_folds(fold) if held_out_fold not in best_fits]
    cold_starts = dict.fromkeys(remaining_folds, learner.with_parameters(best_parameters))
    best_fits |= fit_concurrently(cold_starts | {_NO_FOLD: best_fits[tuning_folds[0]]})[0]
    return BaselineFits(best_parameters, best_fits.pop(_NO_FOLD), best_fits)


def _fit_without_fold(training: TrainingSet, fold: int, learner: Learner) -> tuple[Learner, float]:
    """Return `learner` fitted without `fold`, and its summed log-loss on that fold."""
    matrix, y_true, is_held_out = training.inputs.matrix, training.y_true, training.fold == fold
    with warnings.catch_warnings(action="ignore"):  # a library's warning may quote its input
        if fold == _NO_FOLD:
            return learner.fit(matrix, y_true), 0.0
        fitted_learner = learner.fit(matrix[~is_held_out], y_true[~is_held_out])
        risk, y_held_out = fitted_learner.predict_risk(matrix[is_held_out]), y_true[is_held_out]
    return fitted_learner, -float(np.sum(xlogy(y_held_out, risk) + xlogy(~y_held_out, 1 - risk)))
