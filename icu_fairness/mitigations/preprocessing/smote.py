"""SMOTE: oversample the minority class by interpolating between nearest neighbours."""

import numpy as np

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs, apply_prior_correction
from icu_fairness.mitigations.matrix import Matrix, to_dense
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import Code, Message, make_message, translatable

NEIGHBOUR_COUNT = 5
MAX_MINORITY_CLASS_SIZE = 20_000  # the neighbour search is quadratic in this


def check_applicability(y_true: BoolArray, context: FitContext) -> Message | None:
    minority_count = min(y_true.sum(), (~y_true).sum())
    if minority_count <= NEIGHBOUR_COUNT:
        return make_message(Code.TOO_FEW_NEIGHBOURS, neighbours=NEIGHBOUR_COUNT)
    if minority_count > MAX_MINORITY_CLASS_SIZE:
        return make_message(Code.TOO_MANY_DEATHS, most=MAX_MINORITY_CLASS_SIZE)
    return None


def oversample_minority_class(
    matrix: Matrix, y_true: BoolArray, is_indicator: BoolArray, seed: int
) -> tuple[Matrix, BoolArray]:
    """Run SMOTE and round the indicator columns, so that a synthetic stay has its nearer parent's categories.

    SMOTENC also keeps categories valid, but it edits a sparse matrix cell by cell, and is many times slower.
    """
    from imblearn.over_sampling import SMOTE

    sampler = SMOTE(k_neighbors=NEIGHBOUR_COUNT, random_state=seed)
    resampled_matrix, y_resampled = sampler.fit_resample(to_dense(matrix), y_true)
    return np.rint(resampled_matrix, out=resampled_matrix, where=is_indicator), y_resampled


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    learner = context.learner.with_columns(context.columns.is_common)  # SMOTE needs a dense matrix
    is_indicator = context.columns.is_indicator[learner.column_mask]
    matrix, y_resampled = oversample_minority_class(
        learner.select_columns(inputs.matrix), y_true, is_indicator, context.seed
    )
    return apply_prior_correction(learner.fit_selected_columns(matrix, y_resampled), y_resampled, y_true, context)


METHOD = Method(
    "smote",
    "pre",
    translatable("Training with synthetic cases"),
    translatable("Adds synthetic {events} between real ones, until they are as many as the {others}."),
    fit,
    check_applicability,
    learner_usage="encoded",
    fits_on_groups=False,
)
