"""The interface of a mitigation method: `Method`, the arguments of its `fit`, and the resulting `Predictor`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, logit

from icu_fairness.mitigations.correction_terms import CorrectionTerms
from icu_fairness.mitigations.estimators import Learner
from icu_fairness.mitigations.matrix import Matrix, MatrixColumns
from icu_fairness.mitigations.thresholds import ThresholdPolicy
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray, to_indices
from icu_fairness.types.messages import Message

NO_GROUP = -1  # the `group_index` of a stay whose group is unknown, or has too few patients to train on


@dataclass(frozen=True, repr=False)
class PredictorInputs:
    """The arguments of a `Predictor`, with one row per stay. They never include outcomes."""

    matrix: Matrix
    group_index: IndexArray  # into the mitigated attribute's trainable groups, or NO_GROUP
    base_risk: FloatArray  # the unmitigated risk, out of fold for training stays; NaN while the baseline is fitted
    condition_masks: BoolArray | None = None  # one column per condition of `FitContext.correction_terms`

    def select_rows(self, rows: BoolArray | IndexArray) -> "PredictorInputs":
        rows = to_indices(rows)
        condition_masks = None if self.condition_masks is None else self.condition_masks[rows]
        return PredictorInputs(self.matrix[rows], self.group_index[rows], self.base_risk[rows], condition_masks)


@dataclass(frozen=True, repr=False)
class FitContext:
    """The settings and the baseline learner that `Method.fit` receives for one fit."""

    group_count: int  # of the mitigated attribute's trainable groups
    columns: MatrixColumns
    mitigated_column_mask: BoolArray  # the matrix columns that encode the mitigated attribute
    group_column_mask: BoolArray  # the matrix columns that encode any attribute
    threshold_policy: ThresholdPolicy
    seed: int
    base_threshold: float = 0.5  # the unmitigated model's, as a probability
    baseline_learner: Learner | None = None  # None where the method post-processes a score
    correction_terms: CorrectionTerms | None = None  # set only for a method that `uses_correction_terms`

    @property
    def learner(self) -> Learner:
        """The baseline's learner, fitted on the same folds as this fit. Its `fit` returns a refitted copy."""
        assert self.baseline_learner is not None
        return self.baseline_learner


Predictor = Callable[[PredictorInputs], FloatArray]
"""Returns each stay's risk, or its flag probability if `Method.outputs_risk` is False.

A predictor must be picklable.
"""


def accept_any_training_set(y_true: BoolArray, context: FitContext) -> Message | None:
    return None


@dataclass(frozen=True)
class Method:
    """A mitigation method's `fit`, and the properties by which it is trained, applied and reported."""

    name: str
    stage: Literal["baseline", "pre", "in", "post"]
    label: str
    """The display name in the report. Mark it and `description` with `translatable`."""
    description: str
    fit: Callable[[PredictorInputs, BoolArray, FitContext], Predictor]
    """Fits a predictor, in a worker process. Import slow libraries inside it, so that only the workers load them."""
    check_applicability: Callable[[BoolArray, FitContext], Message | None] = accept_any_training_set
    """Returns the reason to skip the method for this `y_true`, or None. The `check` command calls it too."""
    outputs_risk: bool = True
    """If False, the predictor returns flag probabilities, and no threshold is tuned."""
    learner_usage: Literal["plain", "weighted", "encoded", "none"] = "plain"
    """What the method requires of the learner, which decides whether it supports a `CustomLearner`.

    "plain": nothing. "weighted": `sample_weight`. "encoded": the encoded columns, which the method edits.
    "none": the method trains a separate model instead.
    """
    fits_on_groups: bool = True
    """`fit` reads `group_index`, so it requires at least two trainable groups."""
    needs_group_to_predict: bool = False
    """The predictor reads `group_index`. Stays with NO_GROUP keep the unmitigated prediction."""
    drops_group_features: bool = False
    """The predictor reads no feature that is also an attribute's column."""
    requires_two_groups: bool = False
    """The method is skipped if the mitigated attribute has more than two trainable groups."""
    is_randomized: bool = False
    """Flag probabilities can lie strictly between 0 and 1, so a flag depends on the stay's `random_draw`."""
    uses_correction_terms: bool = False
    """`fit` and the predictor read `condition_masks`, whose conditions depend on what the audit found."""

    @property
    def needs_base_prediction(self) -> bool:
        return self.stage == "post" or self.needs_group_to_predict

    def get_applicable_mask(self, inputs: PredictorInputs) -> BoolArray:
        """Return the mask of the stays that it fits on and predicts. The others keep the unmitigated prediction."""
        if self.needs_group_to_predict:
            return inputs.group_index != NO_GROUP
        return ~np.isnan(inputs.base_risk) if self.stage == "post" else np.ones(len(inputs.base_risk), dtype=bool)


@dataclass(frozen=True, repr=False)
class LearnerPredictor:
    """Predicts the risks of `learner`, with `log_odds_shift` added to their log-odds."""

    learner: Learner
    log_odds_shift: float = 0.0

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        risk = self.learner.predict_risk(inputs.matrix)
        return expit(logit(risk) + self.log_odds_shift) if self.log_odds_shift else risk


def apply_prior_correction(
    learner: Learner, y_resampled: BoolArray, y_true: BoolArray, context: FitContext
) -> LearnerPredictor:
    """Return a predictor whose risks are shifted from the event rate of `y_resampled` back to that of `y_true`.

    Resampling inflates the risks. The paper's protocol leaves them uncorrected.
    """
    if context.threshold_policy.is_paper_protocol:
        return LearnerPredictor(learner)
    return LearnerPredictor(learner, float(logit(np.mean(y_true)) - logit(np.mean(y_resampled))))
