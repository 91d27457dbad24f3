"""Conditions that select stays, and the sets of stays that the audit asks `multicalibration` to correct."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Stays
from icu_fairness.types.result import GroupKey


@dataclass(frozen=True)
class StayCondition:
    """An attribute or a feature has one of `labels` or, if that is None, a number in [`low`, `high`)."""

    name: str
    description: Message = field(compare=False)
    labels: tuple[str, ...] | None = None
    low: float = -math.inf
    high: float = math.inf
    is_negated: bool = False  # a missing number is in no range, so it satisfies every negated range
    is_attribute: bool = False

    @classmethod
    def from_group(cls, attribute: str, group: str, named_groups: Sequence[str]) -> Self:
        """A `group` that is not in `named_groups` stands for every other label, including one that is new."""
        description, is_named = make_message(Code.GROUP, attribute=attribute, group=group), group in named_groups
        labels = (group,) if is_named else tuple(named_groups)
        return cls(attribute, description, labels, is_negated=not is_named, is_attribute=True)

    def compute_row_mask(self, stays: Stays) -> BoolArray:
        values = (stays.groups if self.is_attribute else stays.features)[self.name]
        if self.labels is not None:
            return values.isin(self.labels).to_numpy() != self.is_negated
        numbers = values.to_numpy()
        return ((numbers >= self.low) & (numbers < self.high)) != self.is_negated


@dataclass(frozen=True)
class CorrectionTargets:
    """Where `multicalibration` looks for wrong risks."""

    attribute_sets: list[list[str]]  # attributes, as lists of one, and intersections
    subgroups: list[list[StayCondition]] = field(default_factory=list)
    excluded_groups: list[tuple[GroupKey, ...]] = field(default_factory=list)  # each as `Group.components`
