"""Detect training-serving skew: a model input that differs between the stays to predict and the audited stays.

The stays to predict may be few, and only the sickest, so only values outside the audited range are blocking.
"""

from collections.abc import Iterator

import pandas as pd

from icu_fairness.cohort.batches import MAX_CATEGORICAL_CARDINALITY
from icu_fairness.cohort.validation.blocking_issues import EXTRACTS_AGREE, BlockingIssue
from icu_fairness.cohort.validation.unit_changes import (
    LARGE_UNIT_FACTOR,
    MIN_UNIT_FACTOR,
    OUTLIER_TAIL_SHARE,
    count_scale_outliers,
    is_unit_change,
    summarize_magnitudes,
)
from icu_fairness.study import UNKNOWN_GROUP
from icu_fairness.types.arrays import FloatArray
from icu_fairness.types.messages import Code, Message, make_message

_MIN_VALUE_COUNT = 3
_MIN_SHARE_INCREASE = 0.4
_MAX_SINGLETON_SHARE = 0.02  # the share of audited stays whose label no other stay has


def detect_serving_skew(
    serving_column: pd.Series, audited_column: pd.Series, column: str, location: str
) -> Iterator[BlockingIssue | Message]:
    """Yield blocking issues and warnings for one model input. `location` names `column` and its file, for messages."""
    values, reference = _drop_missing(serving_column), _drop_missing(audited_column)
    if not len(serving_column) or not len(reference):
        return
    missing_share_increase = len(reference) / len(audited_column) - len(values) / len(serving_column)
    if len(serving_column) >= _MIN_VALUE_COUNT and missing_share_increase > _MIN_SHARE_INCREASE:
        yield make_message(Code.OFTEN_EMPTY, column=column)
    if not len(values):
        return
    is_numeric = serving_column.dtype == audited_column.dtype == float
    if is_numeric and _has_different_unit(values.to_numpy(), reference.to_numpy()):
        yield _make_skew_issue(
            "unit change", column, f"{location} has values far outside the audited ones, as in another unit."
        )
    elif not is_numeric or reference.nunique() <= MAX_CATEGORICAL_CARDINALITY:
        yield from _detect_unseen_categories(values, reference, column, location)
    elif _has_unusual_values(values.to_numpy(), reference.to_numpy()):
        yield make_message(Code.UNUSUAL_VALUES, column=column)


def _drop_missing(cells: pd.Series) -> pd.Series:
    return cells.dropna() if cells.dtype == float else cells[~cells.isin(["", UNKNOWN_GROUP])]


def _make_skew_issue(kind: str, column: str, cause: str) -> BlockingIssue:
    fix = "Deliver it as in the study's extracts, or convert it in cohort.sql."
    return BlockingIssue(EXTRACTS_AGREE, f"{kind}: {column} in predictions", f"{cause} {fix}")


def _has_different_unit(values: FloatArray, reference: FloatArray) -> bool:
    if count_scale_outliers(values, reference, MIN_UNIT_FACTOR) >= max(_MIN_VALUE_COUNT, len(values) / 4):
        return True
    return count_scale_outliers(values, reference, LARGE_UNIT_FACTOR) > len(values) / 2


def _has_unusual_values(values: FloatArray, reference: FloatArray) -> bool:
    if count_scale_outliers(values, reference, MIN_UNIT_FACTOR) > 2 * OUTLIER_TAIL_SHARE * len(values):
        return True
    summary, reference_summary = summarize_magnitudes(values), summarize_magnitudes(reference)
    # Ignore the sample size, so that even a few stays give a warning if all of them are shifted.
    resized_summary = summary._replace(value_count=reference_summary.value_count)
    return summary.value_count >= _MIN_VALUE_COUNT and is_unit_change(resized_summary, reference_summary)


def _detect_unseen_categories(
    values: pd.Series, reference: pd.Series, column: str, location: str
) -> Iterator[BlockingIssue | Message]:
    reference_counts = reference.value_counts()
    unseen_count = int((~values.isin(reference_counts.index[reference_counts > 0])).sum())
    singleton_share = (reference_counts == 1).sum() / len(reference)  # the Good-Turing estimate of the unseen share
    unseen_share = unseen_count / len(values)
    if singleton_share < _MAX_SINGLETON_SHARE and unseen_count >= max(_MIN_VALUE_COUNT, len(values) / 2):
        yield _make_skew_issue(
            "recoding", column, f"{location} mostly has values that no audited stay has, as in another coding."
        )
    elif unseen_count and (not singleton_share or unseen_share > singleton_share + _MIN_SHARE_INCREASE / 2):
        yield make_message(Code.UNSEEN_VALUES, column=column)
