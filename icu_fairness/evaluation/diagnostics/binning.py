"""Discretize attributes and features into the conditions of the subgroup search, such as lactate >= 4."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from icu_fairness.study import OTHER_GROUP, UNKNOWN_GROUP, Attribute, Study
from icu_fairness.types.arrays import FloatArray, IndexArray
from icu_fairness.types.conditions import StayCondition
from icu_fairness.types.floats import round_to_spread
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Cohort, RawValuesByLabel, Stays
from icu_fairness.types.sql import quote_identifier, quote_literal

_CUT_QUANTILES = np.arange(1, 10) / 10
_MAX_DISCRETE_VALUES = 8  # a numeric feature with no more distinct values, such as a 1-5 class, is cut at each
_MAX_CATEGORIES_PER_FEATURE = 30
_MIN_PATIENTS_PER_CONDITION = 30  # a rarer label could identify a patient, such as a name entered in the wrong field


@dataclass(frozen=True, repr=False)
class Condition:
    bin_indices: list[int]  # the bins of its BinnedColumn that satisfy it
    stay_condition: StayCondition
    sql_predicate: str


@dataclass(frozen=True, repr=False)
class BinnedColumn:
    """An attribute or a feature, discretized so that each of its conditions is a union of bins."""

    assign_bins: Callable[[Stays], IndexArray]
    bin_count: int
    conditions: list[Condition]


def build_binned_columns(stays: Stays, cohort: Cohort, study: Study, min_patient_count: int) -> list[BinnedColumn]:
    """Bin the attributes, and then the features. The bins depend on the values of `stays`, and not on outcomes.

    A condition is kept only if at least `min_patient_count` patients satisfy it, and at least as many do not.
    """
    min_patient_count = max(min_patient_count, _MIN_PATIENTS_PER_CONDITION)
    columns = [_bin_attribute(name, attribute, stays, cohort) for name, attribute in study.groups.items()]
    attribute_columns = {attribute.column for attribute in study.groups.values() if not attribute.bands}
    for name, values in stays.features.items():
        if name not in attribute_columns:
            is_numeric = values.dtype == float
            columns.append(
                _bin_numeric_feature(name, values) if is_numeric else _bin_categorical_feature(name, values, cohort)
            )
    filtered_columns = [_drop_rare_conditions(column, stays, min_patient_count) for column in columns]
    return [column for column in filtered_columns if column.conditions]


def _drop_rare_conditions(column: BinnedColumn, stays: Stays, min_patient_count: int) -> BinnedColumn:
    """Drop each condition that fewer than `min_patient_count` patients satisfy, or fail to satisfy."""
    stay_weights = 1 / np.bincount(stays.patient_index)[stays.patient_index]
    patient_counts = np.bincount(column.assign_bins(stays), stay_weights, minlength=column.bin_count)
    conditions = [
        condition
        for condition in column.conditions
        if min_patient_count <= patient_counts[condition.bin_indices].sum() <= patient_counts.sum() - min_patient_count
    ]
    return BinnedColumn(column.assign_bins, column.bin_count, conditions)


def _bin_attribute(name: str, attribute: Attribute, stays: Stays, cohort: Cohort) -> BinnedColumn:
    groups = list(stays.groups[name].cat.categories)

    def build_predicate(group: str) -> str:
        if attribute.bands:
            return _build_band_predicate(attribute, group)
        raw_values = cohort.raw_group_values[name]
        if group == OTHER_GROUP:  # its rare labels must not be published, so the predicate lists all other labels
            return _build_membership_predicate(
                attribute.column, [value for values in raw_values.values() for value in values], "not in"
            )
        return _build_membership_predicate(attribute.column, raw_values[group])

    named_groups = attribute.list_named_groups(groups)
    conditions = [
        Condition([code], StayCondition.from_group(name, group, named_groups), build_predicate(group))
        for code, group in enumerate(groups)
    ]
    return BinnedColumn(lambda stays: stays.groups[name].cat.codes.to_numpy(np.intp), len(groups), conditions)


def _build_band_predicate(attribute: Attribute, group: str) -> str:
    column = quote_identifier(attribute.column)
    if group == UNKNOWN_GROUP:
        return f"{column} is null"
    band, edges = attribute.declared_groups.index(group), attribute.bands
    lower_bound = [f"{column} >= {edges[band - 1]!r}"] if band else []
    upper_bound = [f"{column} < {edges[band]!r}"] if band < len(edges) else []
    return " and ".join(lower_bound + upper_bound)


def _build_membership_predicate(column: str, raw_values: list[str], operator: str = "in") -> str:
    lowercase_values = list(dict.fromkeys(value.lower() for value in raw_values))
    expression = f"lower(trim({quote_identifier(column)}::varchar))"
    if "" in lowercase_values or operator != "in":
        expression = f"coalesce({expression}, '')"
    return f"{expression} {operator} ({', '.join(map(quote_literal, lowercase_values))})"


def _bin_categorical_feature(name: str, values: pd.Series, cohort: Cohort) -> BinnedColumn:
    """Give each of the most frequent labels a bin, and put all other labels in the last bin."""
    counts = values.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    raw_values = cohort.raw_feature_values[name]
    labels = list(counts.index[counts > 0][:_MAX_CATEGORIES_PER_FEATURE])
    category_bins = pd.Index(labels).get_indexer(values.cat.categories) % (len(labels) + 1)
    conditions = [
        Condition(
            [index],
            StayCondition(name, _describe_category(name, label, raw_values), labels=(label,)),
            _build_membership_predicate(name, raw_values[label]),
        )
        for index, label in enumerate(labels)
    ]
    return BinnedColumn(lambda stays: category_bins[stays.features[name].cat.codes], len(labels) + 1, conditions)


def _describe_category(feature: str, label: str, raw_values: RawValuesByLabel) -> Message:
    if not label:
        return make_message(Code.FEATURE_IS_EMPTY, feature=feature)
    return make_message(Code.FEATURE_HAS_LABEL, feature=feature, label=raw_values[label][0])


def _bin_numeric_feature(name: str, values: pd.Series) -> BinnedColumn:
    """Bin `values` between the cut points, and put missing values in the last bin."""
    observed_values = values.dropna().to_numpy()
    cuts = _compute_cut_points(observed_values)
    missing_bin = len(cuts) + 1

    def assign_bins(stays: Stays) -> IndexArray:
        feature_values = stays.features[name].to_numpy()
        return np.where(np.isnan(feature_values), missing_bin, np.searchsorted(cuts, feature_values, side="right"))

    def iter_conditions() -> Iterator[Condition]:
        is_binary = np.isin(observed_values, (0, 1)).all()
        # A binary feature can have the SQL type boolean.
        column = f"{quote_identifier(name)}::integer" if is_binary else quote_identifier(name)
        for index, cut in enumerate(cuts.tolist(), 1):
            below, above = (
                make_message(code, feature=name, value=cut) for code in (Code.FEATURE_BELOW, Code.FEATURE_AT_LEAST)
            )
            if is_binary:
                below, above = (make_message(Code.FEATURE_HAS_LABEL, feature=name, label=label) for label in "01")
            yield Condition(
                list(range(index, missing_bin)), StayCondition(name, above, low=cut), f"{column} >= {cut!r}"
            )
            yield Condition(list(range(index)), StayCondition(name, below, high=cut), f"{column} < {cut!r}")
        empty, recorded = (
            make_message(code, feature=name) for code in (Code.FEATURE_IS_EMPTY, Code.FEATURE_IS_RECORDED)
        )
        yield Condition([missing_bin], StayCondition(name, empty, is_negated=True), f"{column} is null")
        yield Condition(list(range(missing_bin)), StayCondition(name, recorded), f"{column} is not null")

    return BinnedColumn(assign_bins, missing_bin + 1, list(iter_conditions()))


def _compute_cut_points(values: FloatArray) -> FloatArray:
    """Return the rounded deciles or distinct `values`. An exact quantile would disclose a patient's value."""
    if not len(values):
        return values
    distinct = pd.unique(values)
    cuts = distinct if len(distinct) <= _MAX_DISCRETE_VALUES else np.quantile(values, _CUT_QUANTILES, method="nearest")
    cuts = np.unique(round_to_spread(cuts, np.ptp(cuts)))
    return cuts[cuts > values.min()]
