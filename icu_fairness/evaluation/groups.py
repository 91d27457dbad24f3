"""Partition the stays into groups, by attribute and by intersection."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from icu_fairness.errors import InputError
from icu_fairness.stats.intervals import ClusterIndex
from icu_fairness.study.config_source import format_section
from icu_fairness.types.arrays import BoolArray, IndexArray, to_indices
from icu_fairness.types.patient_data import LabelledStays
from icu_fairness.types.result import ALL, GroupKey, format_intersection_name

MAX_INTERSECTION_GROUPS = 400


class PatientCounts(NamedTuple):
    total: int
    with_event: int  # in at least one stay
    with_non_event: int  # in at least one stay, so a patient can be in both counts


@dataclass(frozen=True, repr=False)
class Group:
    """The stays of one analysis set that have one value of an attribute or intersection."""

    attribute: str
    name: str
    reference: str | None  # None for the group of all stays
    row_indices: NDArray[np.int32]  # into the stays of the analysis set
    y_true: BoolArray
    clusters: ClusterIndex
    analysis_set_name: str = ""
    is_below_min_size: bool = False  # it has fewer than min_cell patients, so its gaps get no verdict
    components: tuple[GroupKey, ...] = ()  # the groups of single attributes that define it

    def select_rows(self, rows: BoolArray | IndexArray) -> "Group":
        rows = to_indices(rows)
        return replace(
            self,
            row_indices=self.row_indices[rows],
            y_true=self.y_true[rows],
            clusters=ClusterIndex(self.clusters.row_clusters[rows]),
        )

    @cached_property
    def patient_counts(self) -> PatientCounts:
        return PatientCounts(
            self.clusters.cluster_count,
            self.clusters.count_clusters_with(self.y_true),
            self.clusters.count_clusters_with(~self.y_true),
        )


def build_stay_groups(
    labelled_stays: LabelledStays,
    references: dict[str, str],
    intersections: Sequence[list[str]] = (),
    min_patient_count: int = 0,
    analysis_set_name: str = "",
) -> list[Group]:
    """Return the group of all stays, every group of each attribute, and the non-empty groups of `intersections`.

    `references` maps each attribute and intersection to its reference group, which is included even if it is empty.
    """

    def build_group(attribute: str, name: str, row_indices: IndexArray, components: tuple[GroupKey, ...]) -> Group:
        clusters = ClusterIndex(labelled_stays.stays.patient_index[row_indices])
        return Group(
            attribute,
            name,
            references.get(attribute),
            row_indices.astype(np.int32),
            labelled_stays.y_true[row_indices],
            clusters,
            analysis_set_name,
            is_below_min_size=clusters.cluster_count < min_patient_count,
            components=components,
        )

    labels, groups = labelled_stays.stays.groups, [build_group(ALL, ALL, np.arange(len(labelled_stays.y_true)), ())]
    for attributes in [*([name] for name in labels), *intersections]:
        attribute = format_intersection_name(attributes)
        combinations = itertools.product(
            *([(name, group) for group in labels[name].cat.categories] for name in attributes)
        )
        groups += [
            build_group(attribute, name, row_indices, components)
            for (name, row_indices), components in zip(
                iter_group_combinations(labels, attributes), combinations, strict=True
            )
            if len(row_indices) or len(attributes) == 1 or name == references[attribute]
        ]
    return groups


def count_intersection_groups(labels: pd.DataFrame, attributes: list[str]) -> int:
    return math.prod(len(labels[name].cat.categories) for name in attributes)


def check_intersection_size(labels: pd.DataFrame, attributes: list[str]) -> None:
    """Raise InputError if the intersection of `attributes` has more than `MAX_INTERSECTION_GROUPS` groups."""
    group_count = count_intersection_groups(labels, attributes)
    if group_count > MAX_INTERSECTION_GROUPS:
        raise InputError(
            f"{format_intersection_name(attributes)} has {group_count:,} groups; "
            f"the limit is {MAX_INTERSECTION_GROUPS}. Set intersections{format_section('audit')} to fewer, or to []."
        )


def iter_single_groups(labels: pd.DataFrame) -> Iterator[tuple[tuple[str, str], IndexArray]]:
    """Yield the (attribute, group) and the row indices of all rows, and then of each group of each attribute."""
    yield (ALL, ALL), np.arange(len(labels))
    for attribute in labels:
        for name, row_indices in iter_group_combinations(labels, [attribute]):
            yield (attribute, name), row_indices


def iter_group_combinations(labels: pd.DataFrame, attributes: list[str]) -> Iterator[tuple[str, IndexArray]]:
    """Yield the name and the row indices of each combination of the groups of `attributes`, even if it is empty."""
    check_intersection_size(labels, attributes)
    names = [labels[name].cat.categories for name in attributes]
    shape = [len(categories) for categories in names]
    combination_codes = np.zeros(len(labels), dtype=np.int16)
    for name, size in zip(attributes, shape, strict=True):
        combination_codes = combination_codes * size + labels[name].cat.codes.to_numpy()
    ends = np.bincount(combination_codes, minlength=math.prod(shape)).cumsum()
    row_indices = np.split(np.argsort(combination_codes, kind="stable"), ends[:-1])
    yield from zip(map(", ".join, itertools.product(*names)), row_indices, strict=True)
