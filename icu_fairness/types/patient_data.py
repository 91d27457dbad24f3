"""The frozen types that carry patient data from one stage to the next. They never leave store/."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray, to_indices
from icu_fairness.types.calibration import CalibrationCurve
from icu_fairness.types.messages import Message
from icu_fairness.types.result import Attrition, ModelSummary


@dataclass(frozen=True, repr=False)
class Stays:
    """What is known of each stay before its outcome."""

    features: pd.DataFrame  # a column holds floats or text
    groups: pd.DataFrame  # one categorical column per attribute
    scores: pd.DataFrame  # one column per score: a risk from 0 to 1, or points that rise with it; NaN for none
    day: NDArray[np.datetime64]  # NaT where there is none
    patient_index: IndexArray  # a patient's stays are contiguous; non-decreasing among labelled stays
    random_draw: FloatArray  # uniform and fixed per stay, so that a randomised method is reproducible in any batch
    site: pd.Series | None = None  # categorical; set for a cohort's stays, if the study names the column

    def __len__(self) -> int:
        return len(self.patient_index)

    def select_rows(self, rows: BoolArray | IndexArray) -> Self:
        rows = to_indices(rows)
        return type(self)(**{name: _select_rows(value, rows) for name, value in vars(self).items()})


def _select_rows(values: pd.DataFrame | pd.Series | np.ndarray | None, rows: IndexArray) -> Any:
    if values is None:
        return None
    return values[rows] if isinstance(values, np.ndarray) else values.iloc[rows].reset_index(drop=True)


@dataclass(frozen=True, repr=False)
class LabelledStays:
    """Stays whose outcome is known."""

    stays: Stays
    y_true: BoolArray

    def select_rows(self, rows: BoolArray | IndexArray) -> "LabelledStays":
        rows = to_indices(rows)
        return LabelledStays(self.stays.select_rows(rows), self.y_true[rows])


class CountRatio(NamedTuple):
    numerator: int
    denominator: int

    @property
    def share(self) -> float:
        return self.numerator / self.denominator

    @classmethod
    def pool_counts(cls, ratios: Collection["CountRatio"]) -> "CountRatio":
        """Sum the numerators and the denominators of `ratios`."""
        return cls(sum(ratio.numerator for ratio in ratios), sum(ratio.denominator for ratio in ratios))


@dataclass(frozen=True, repr=False)
class FileProfile:
    """One file's exact counts, by which it is compared with its table's earlier files."""

    name: str
    match_rate: CountRatio  # the file's rows that join to the cohort, over all of its rows

    @property
    def row_count(self) -> int:
        return self.match_rate.denominator


RawValuesByLabel = dict[str, list[str]]  # each label's spellings in the extracts, most frequent first


@dataclass(frozen=True, repr=False)
class Cohort:
    """The validated cohort: the stays with a known outcome (`labelled`) and those without (`pending`)."""

    labelled: LabelledStays
    pending: Stays
    pending_ids: pd.DataFrame  # the columns that identify the pending stays in a file of predictions
    patient_random_draw: FloatArray  # by `patient_index`: uniform, and unchanged by later extracts
    excluded_pending_count: int | None  # pending rows that cohort.sql excludes; None if they cannot be traced
    banded_values: pd.DataFrame  # a sample of each banded attribute's values, to compare new stays with
    references: dict[str, str]  # the reference group, by attribute
    spellings: dict[str, dict[str, str]]  # by attribute and group: the name in the extracts' letter case
    raw_feature_values: dict[str, RawValuesByLabel]  # by categorical feature
    raw_group_values: dict[str, RawValuesByLabel]  # by attribute without bands; excludes the group "other"
    attrition: Attrition
    notes: list[Message]
    site_count: int = 0  # before the small sites are pooled


@dataclass(frozen=True, repr=False)
class StaysToPredict:
    ids: pd.DataFrame
    stays: Stays
    excluded_row_count: int  # rows that the SQL filters out or fails to join
    banded_values: pd.DataFrame  # each banded attribute's values, where they are known
    column_locations: dict[str, str]  # by column: its name and source files, for error messages


@dataclass(frozen=True, repr=False)
class Split:
    """The train/test split of the labelled stays, and the cross-validation folds of the training set."""

    train: LabelledStays
    test: LabelledStays
    fold: IndexArray  # the fold index of each training stay
    is_train: BoolArray  # a mask over the cohort's labelled stays
    is_test: BoolArray


@dataclass(frozen=True, repr=False)
class Prediction:
    y_pred: BoolArray
    risk: FloatArray | None  # None for a method that gives only a flag; NaN for a stay that lacks the score
    # Set when `risk` holds points, which rank stays but are no probability.
    points_to_risk: CalibrationCurve | None = None

    def select_rows(self, rows: BoolArray | IndexArray) -> "Prediction":
        rows = to_indices(rows)
        return Prediction(self.y_pred[rows], None if self.risk is None else self.risk[rows], self.points_to_risk)

    @cached_property
    def ranks(self) -> tuple[FloatArray, NDArray[np.int32]]:
        """The distinct risks in ascending order, and each stay's index into them."""
        rank_indices, distinct_risks = pd.factorize(self.risk, sort=True, use_na_sentinel=False)
        return distinct_risks, rank_indices.astype(np.int32)

    @property
    def is_binary(self) -> bool:
        """Whether the risks have at most two distinct values, as a 0/1 flag has."""
        return self.risk is not None and len(self.ranks[0]) <= 2

    def to_probability(self, values: FloatArray | float | None) -> FloatArray:
        """Convert `values`, which are risks or a threshold on this model's scale, to probabilities."""
        assert values is not None
        return self.points_to_risk.predict_risk(values) if self.points_to_risk else np.asarray(values)


@dataclass(frozen=True, repr=False)
class ModelRun:
    """The status and predictions of one method or score. It has predictions only if `summary.status` is "ok"."""

    summary: ModelSummary
    test: Prediction | None = None
    full_cohort: Prediction | None = None  # of a score, for every stay whose outcome is known
    paper_y_pred: BoolArray | None = None  # of the test stays, at 0.5 and with no correction for resampling
    pending: Prediction | None = None  # of a score or the audited model, for the stays whose outcome is pending


@dataclass(frozen=True, repr=False)
class PrivacyTrials:
    is_test: BoolArray  # a mask over the cohort's labelled stays
    non_private: Prediction
    private: dict[float, list[Prediction]]  # by epsilon, one per fit
    illustrative_reason: Message | None
