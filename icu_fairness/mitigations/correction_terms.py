"""The sets of stays that `multicalibration` may correct. Each is a term: a conjunction of conditions."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from icu_fairness.study import UNKNOWN_GROUP
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.conditions import CorrectionTargets, StayCondition
from icu_fairness.types.patient_data import Stays
from icu_fairness.types.result import GroupKey

Term = tuple[int, ...]  # indices into `CorrectionTerms.conditions`; empty for all stays


class AttributeGroups(NamedTuple):
    trainable: list[str]
    named: list[str]  # any other label counts as "other"


@dataclass(frozen=True, repr=False)
class CorrectionTerms:
    conditions: list[StayCondition]
    candidates: list[Term]
    nuisance_terms: list[Term]  # fitted so that their errors do not bias the candidates, and never applied

    @classmethod
    def from_targets(cls, targets: CorrectionTargets, groups: dict[str, AttributeGroups]) -> Self:
        """List all stays, the trainable groups of `targets` and its subgroups, without the excluded groups' subsets."""
        indices: dict[StayCondition, int] = {}

        def build_term(conditions: Iterable[StayCondition]) -> Term:
            return tuple(indices.setdefault(condition, len(indices)) for condition in conditions)

        def build_group_term(components: Iterable[GroupKey]) -> Term:
            return build_term(StayCondition.from_group(name, group, groups[name].named) for name, group in components)

        candidates = [
            build_group_term(zip(names, combination, strict=True))
            for names in [[], *targets.attribute_sets]
            for combination in itertools.product(*(groups[name].trainable for name in names))
        ]
        candidates += map(build_term, targets.subgroups)
        attributes = dict.fromkeys(condition.name for condition in indices if condition.is_attribute)
        excluded_groups = [*targets.excluded_groups, *(((name, UNKNOWN_GROUP),) for name in attributes)]
        nuisance_terms = list(dict.fromkeys(map(build_group_term, excluded_groups)))
        allowed_candidates = [
            term for term in dict.fromkeys(candidates) if not any(set(term) >= set(other) for other in nuisance_terms)
        ]
        return cls(list(indices), allowed_candidates, nuisance_terms)

    @property
    def feature_names(self) -> list[str]:
        return list(dict.fromkeys(condition.name for condition in self.conditions if not condition.is_attribute))

    def compute_condition_masks(self, stays: Stays) -> BoolArray:
        """Return one row per stay, and one column per condition."""
        masks = np.empty((len(stays), len(self.conditions)), dtype=bool)
        for index, condition in enumerate(self.conditions):
            masks[:, index] = condition.compute_row_mask(stays)
        return masks


def compute_term_mask(condition_masks: BoolArray, term: Term) -> BoolArray:
    return np.asarray(condition_masks[:, list(term)].all(axis=1))
