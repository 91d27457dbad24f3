"""Plausibility checks: data that passes the schema but is probably an error.

All give warnings, except that an inverted score is a blocking issue. No message has a patient value or a count.
"""

import math
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from icu_fairness.cohort.batches import MAX_CATEGORICAL_CARDINALITY, MIN_COMPARISON_SIZE, RowProvenance
from icu_fairness.cohort.labels import has_undeclared_missing_tokens, normalize_outcome_labels
from icu_fairness.cohort.validation.blocking_issues import SCORES_RANK_FORWARD, BlockingIssue
from icu_fairness.cohort.validation.leakage import LEAKAGE_AUROC_THRESHOLD, MAX_SAMPLE_ROWS, MIN_EVENT_COUNT
from icu_fairness.cohort.validation.unit_changes import has_mixed_units
from icu_fairness.stats.auroc import compute_auroc
from icu_fairness.study import OTHER_GROUP, UNKNOWN_GROUP, Study, normalize_label, strip_accents
from icu_fairness.study.config_source import format_file_location
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.missing_values import OUTCOME_MISSING_TOKENS
from icu_fairness.types.months import find_regular_months, truncate_to_months
from icu_fairness.types.patient_data import LabelledStays, Stays

_AGE_COLUMN_PATTERN = re.compile(
    r"(patient|admission|admit|anchor)?[ _]?(age|idade|edad)[ _]?(years?|yrs?|anos|at[ _]\w+)?"
)
_MAX_AGE_YEARS = 120

# A sentinel is a number that stands for a missing value.
_HIGH_SENTINELS = (999, 9_999, 99_999)
_NEGATIVE_SENTINELS = (-1, -9, -99, -999, -9_999)
_MIN_SENTINEL_COUNT = 3  # cells that hold a negative sentinel or 0
# 0 is a sentinel only if the next larger value exceeds both of these.
_MIN_ZERO_GAP = 3  # in the column's unit, so that a count such as 0, 1, 2 has no gap
_MIN_ZERO_GAP_FRACTION = 0.2  # of the median of the other values

_MIN_EXCLUDED_EVENT_SHARE = 0.1
_MIN_UNDATED_SHARE = 0.1
_MIN_LATEST_MONTH = np.datetime64("1980-01")  # day numbers from 1960 or 1970, read as Excel's, are before this

_INVERTED_SCORE_AUROC = 0.45
_INVERTED_SCORE_Z_THRESHOLD = 3.1  # standard errors: a random score exceeds it in one audit of a thousand


def check_plausibility(
    rows: pd.DataFrame, stays: Stays, y_true: BoolArray, labelled_groups: pd.DataFrame, study: Study
) -> Iterator[Message]:
    """Warn of implausible features, numbers, groups, outcomes and dates.

    `labelled_groups` has the groups of the stays with an outcome, after rare groups are collapsed.
    """
    yield from _check_features(stays.features)
    yield from _check_numeric_columns(rows, study)
    for name, attribute in study.groups.items():
        if name in labelled_groups and _count_named_groups(labelled_groups[name]) < 2:
            yield make_message(Code.ONE_GROUP, attribute=name, column=attribute.column)
        if not attribute.bands and has_undeclared_missing_tokens(rows[attribute.column], attribute):
            yield make_message(Code.PLACEHOLDER_GROUP, attribute=name, column=attribute.column)
    if study.cohort.has_outcome_wildcard and _has_undeclared_pending_tokens(rows[study.cohort.outcome], study):
        yield make_message(Code.PLACEHOLDER_OUTCOME, column=study.cohort.outcome)
    if study.cohort.date:
        yield from _check_dates(stays, study.cohort.date)
        if study.cohort.event.is_death and study.cohort.patient and _has_stays_after_death(stays, y_true):
            yield make_message(Code.STAYS_AFTER_DEATH, column=study.cohort.patient)


def _count_named_groups(groups: pd.Series) -> int:
    return len(set(groups.cat.categories) - {OTHER_GROUP, UNKNOWN_GROUP})


def _has_undeclared_pending_tokens(outcomes: pd.Series, study: Study) -> bool:
    undeclared = {normalize_label(cell) for cell in outcomes.dropna().unique()} - set(study.cohort.outcome_labels)
    return not undeclared.isdisjoint(OUTCOME_MISSING_TOKENS)


def _check_features(features: pd.DataFrame) -> Iterator[Message]:
    for name, feature in features.items():
        is_text = feature.dtype != float
        if (feature == "" if is_text else feature.isna()).all():
            yield make_message(Code.ALWAYS_EMPTY, feature=name)
        elif is_text and _are_numeric_labels(feature.cat.categories):
            yield make_message(Code.NUMBER_USED_AS_CATEGORIES, feature=name)
        elif is_text and feature.cat.categories.map(strip_accents).has_duplicates:
            yield make_message(Code.ACCENTS_DIFFER, feature=name)


def _are_numeric_labels(labels: pd.Index) -> bool:
    return len(labels) > 20 and labels.str.fullmatch(r"-?(0|[1-9]\d*)([.,]\d+)?|").mean() > 0.9


def _check_numeric_columns(rows: pd.DataFrame, study: Study) -> Iterator[Message]:
    attribute_by_column = {attribute.column: name for name, attribute in study.groups.items() if attribute.bands}
    for name, cells in rows.items():
        if not is_numeric_dtype(cells) or name in (study.cohort.stay, study.cohort.patient):
            continue
        values = cells.dropna().to_numpy(dtype=float)
        if not len(values):
            continue
        minimum, maximum = values.min(), values.max()
        sample = np.sort(values[:: len(values) // MAX_SAMPLE_ROWS + 1])
        is_continuous = len(np.unique(sample)) > MAX_CATEGORICAL_CARDINALITY
        is_age = _is_age_column(name) or _is_age_column(attribute_by_column.get(name, ""))
        if maximum in _HIGH_SENTINELS and (values[values < maximum] < maximum / 3).all():
            yield make_message(Code.ALL_NINES, column=name)
        elif is_age and (minimum < 0 or maximum > _MAX_AGE_YEARS):
            yield make_message(Code.IMPOSSIBLE_AGES, column=name, oldest=_MAX_AGE_YEARS)
        elif is_continuous and _has_low_sentinel(sample):
            yield make_message(Code.LOW_CODE, column=name)
        elif is_continuous and has_mixed_units(sample):
            yield make_message(Code.TWO_CLUSTERS, column=name)


def _has_low_sentinel(sorted_values: FloatArray) -> bool:
    """Return whether several cells hold a sentinel: a code such as -1 among non-negative values, or an isolated 0."""
    minimum, larger_values = sorted_values[0], sorted_values[sorted_values > sorted_values[0]]
    if len(sorted_values) - len(larger_values) < _MIN_SENTINEL_COUNT:
        return False
    if minimum == 0:
        return larger_values[0] > _MIN_ZERO_GAP_FRACTION * np.median(larger_values) and larger_values[0] > _MIN_ZERO_GAP
    return minimum in _NEGATIVE_SENTINELS and larger_values[0] >= 0


def check_excluded_events(outcomes: pd.Series | None, y_true: BoolArray, study: Study) -> Iterator[Message]:
    """Warn if the rows that cohort.sql excludes hold many of the events, at over twice the cohort's event rate.

    `outcomes` is the outcome column of the excluded rows, and `y_true` is that of the cohort's labelled stays.
    """
    if outcomes is None or outcomes.count() < max(MIN_COMPARISON_SIZE, study.audit.min_cell) or not len(y_true):
        return
    is_event = normalize_outcome_labels(outcomes.dropna(), study.cohort.outcome_labels).isin(study.cohort.positive)
    event_total = is_event.sum() + y_true.sum()
    if is_event.sum() >= _MIN_EXCLUDED_EVENT_SHARE * event_total and is_event.mean() > 2 * y_true.mean():
        yield make_message(Code.DEATHS_LEFT_OUT)


def _is_age_column(name: str) -> bool:
    return bool(_AGE_COLUMN_PATTERN.fullmatch(name.lower()))


def _check_dates(stays: Stays, column: str) -> Iterator[Message]:
    months = truncate_to_months(stays.day[~np.isnat(stays.day)])
    regular_months = find_regular_months(stays.day)
    if len(stays) - len(months) >= _MIN_UNDATED_SHARE * len(stays):
        yield make_message(Code.OFTEN_UNDATED, column=column)
    if not len(regular_months):
        return
    if regular_months[-1] < _MIN_LATEST_MONTH:
        yield make_message(Code.DATES_TOO_OLD, column=column)
    # Allow one month on each side, since the first and the last are often partial.
    if months.min() < regular_months[0] - 1 or months.max() > regular_months[-1] + 1:
        yield make_message(Code.FAR_OFF_DATES, column=column)
    missing_months = np.setdiff1d(np.arange(regular_months[0], regular_months[-1]), regular_months)
    if len(missing_months) and len(months) >= MIN_COMPARISON_SIZE * len(regular_months):
        yield make_message(Code.MONTHS_LACKING, months=[str(month) for month in missing_months])


def _has_stays_after_death(stays: Stays, y_true: BoolArray) -> bool:
    """Ignore a later stay that also ended in death, since it may be part of the same admission."""
    day_of_death = pd.Series(stays.day[y_true]).groupby(stays.patient_index[y_true]).min()
    return bool((stays.day[~y_true] > day_of_death.reindex(stays.patient_index[~y_true]).to_numpy()).any())


def check_score_discrimination(
    labelled: LabelledStays, provenance: RowProvenance, study: Study
) -> Iterator[BlockingIssue | Message]:
    """Yield a blocking issue for an inverted score, and a warning for one whose AUROC suggests target leakage."""
    for name, values in labelled.stays.scores.items():
        row_indices = np.flatnonzero(values.notna())
        row_indices = row_indices[:: len(row_indices) // MAX_SAMPLE_ROWS + 1]
        y_true = labelled.y_true[row_indices]
        event_count, non_event_count = int(y_true.sum()), int((~y_true).sum())
        if not event_count or not non_event_count:
            continue
        auroc = compute_auroc(y_true, values.to_numpy()[row_indices])
        null_standard_error = math.sqrt((len(row_indices) + 1) / (12 * event_count * non_event_count))
        if auroc < min(_INVERTED_SCORE_AUROC, 0.5 - _INVERTED_SCORE_Z_THRESHOLD * null_standard_error):
            yield _make_inverted_score_issue(name, provenance, study)
        elif auroc >= LEAKAGE_AUROC_THRESHOLD and min(event_count, non_event_count) >= MIN_EVENT_COUNT:
            yield make_message(Code.SCORE_TOO_ACCURATE, score=name)


def _make_inverted_score_issue(name: str, provenance: RowProvenance, study: Study) -> BlockingIssue:
    score = study.scores[name]
    event_direction, opposite_setting = ("lower", "safer") if score.higher_is == "riskier" else ("higher", "riskier")
    location = provenance.describe_column_location(score.column)
    section = format_file_location(f"scores.{name}")
    return BlockingIssue(
        SCORES_RANK_FORWARD,
        f"backwards score: {name}",
        f"{location} ranks patients backwards: stays with the event have the {event_direction} values. "
        f'If a higher value is {opposite_setting}, set higher_is = "{opposite_setting}"{section}. '
        f"Otherwise check that {' and '.join(study.cohort.outcome_keys)} are not swapped.",
    )
