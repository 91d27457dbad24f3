"""Attribute each failed gap to the features, and estimate the share that remains after adjusting for them.

Each gap is written as a difference between two means, to which stats/decomposition.py applies.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
from scipy.special import ndtri

from icu_fairness.evaluation.analysis_sets import AnalysisSets
from icu_fairness.evaluation.disparities import DisparityTest, GroupMetrics
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.evaluation.gate.attribute_decision import GapStatus
from icu_fairness.evaluation.group_predictions import GroupPredictions
from icu_fairness.evaluation.model_evaluation import ModelEvaluation
from icu_fairness.stats.auroc import compute_placement_values
from icu_fairness.stats.decomposition import Covariates, Decomposition, Term, decompose_mean_difference
from icu_fairness.stats.intervals import Estimate, make_normal_estimate
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Cohort, Stays
from icu_fairness.types.result import GapKey, Side, split_intersection_name

_MAX_STAYS_PER_GROUP = 20_000  # a random sample, because the cohort's patients are in random order
_MIN_STAYS_PER_GROUP_AND_OUTCOME = 10
_MIN_FACTOR_SHARE, _MAX_FACTOR_COUNT = 0.1, 3
_GAPS_OVER_ALL_STAYS = ("disparate_impact", "observed_expected_ratio")
_MIN_OVERALL_Z = 2.5


@dataclass(frozen=True, repr=False)
class ExactFactor:
    term: Term
    description: Message
    share: Estimate


@dataclass(frozen=True, repr=False)
class ExactAttribution:
    key: GapKey
    side: Side
    disadvantaged_group: ExactGroup
    advantaged_group: ExactGroup
    unexplained_share: Estimate | None  # None if the groups have too few stays, or the gap is 0
    factors: list[ExactFactor]


@dataclass(frozen=True, repr=False)
class _GroupPairData:
    """Per-stay arrays: the disadvantaged group's stays, followed by the advantaged group's."""

    is_disadvantaged: BoolArray
    y_true: BoolArray
    y_pred: BoolArray
    risk: FloatArray
    patient_indices: IndexArray
    features: pd.DataFrame

    @cached_property
    def covariates(self) -> Covariates:
        return Covariates.from_features(self.features)

    def decompose_flag_rate(self, row_mask: BoolArray) -> Decomposition:
        return decompose_mean_difference(
            self.covariates, self.is_disadvantaged, row_mask, self.y_pred.astype(float), np.ones(len(row_mask))
        )

    def decompose_observed_expected(self) -> Decomposition:
        row_mask = np.ones(len(self.y_true), dtype=bool)
        return decompose_mean_difference(
            self.covariates, self.is_disadvantaged, row_mask, self.y_true.astype(float), np.maximum(self.risk, 1e-6)
        )

    def decompose_auroc(self) -> Decomposition:
        """Decompose the events' mean placement value, with each group's features centred on its non-events."""
        placement_values, mask_pairs = np.zeros(len(self.y_true)), []
        for group_mask in (self.is_disadvantaged, ~self.is_disadvantaged):
            placement_values[group_mask] = compute_placement_values(self.y_true[group_mask], self.risk[group_mask])
            mask_pairs.append((group_mask, group_mask & ~self.y_true))
        covariates = self.covariates.subtract_reference_means(mask_pairs)
        return decompose_mean_difference(
            covariates, self.is_disadvantaged, self.y_true, placement_values, np.ones(len(placement_values))
        )


# By gap: the decompositions of the mean differences whose absolute values the gap sums.
_DECOMPOSERS_BY_GAP: dict[str, Callable[[_GroupPairData], list[Decomposition]]] = {
    "recall_gap": lambda stays: [stays.decompose_flag_rate(stays.y_true)],
    "false_positive_rate_gap": lambda stays: [stays.decompose_flag_rate(~stays.y_true)],
    "disparate_impact": lambda stays: [stays.decompose_flag_rate(np.ones_like(stays.y_true))],
    "average_abs_odds_difference": lambda stays: [
        stays.decompose_flag_rate(stays.y_true),
        stays.decompose_flag_rate(~stays.y_true),
    ],
    "auroc_gap": lambda stays: [stays.decompose_auroc()],
    "observed_expected_ratio": lambda stays: [stays.decompose_observed_expected()],
}


def explain_failed_gaps(
    evaluation: ModelEvaluation, cohort: Cohort, analysis_sets: AnalysisSets, study: Study
) -> Iterator[ExactAttribution]:
    """Yield an attribution for each gap that fails the gate, or none if the study has no features."""

    @lru_cache(maxsize=1)  # one pair's gaps are consecutive, and hundreds of pairs would not fit in memory
    def get_pair_data(disadvantaged: GroupMetrics, advantaged: GroupMetrics, side: Side) -> _GroupPairData:
        analysis_set = analysis_sets.audited_gate.recent if side == "recent" else analysis_sets.audited
        assert analysis_set is not None
        attribute_columns = [
            study.groups[name].column for name in _list_component_attributes(disadvantaged.group.attribute, study)
        ]
        features = cohort.labelled.stays.features.drop(columns=attribute_columns, errors="ignore")
        stays = replace(cohort.labelled.stays, features=features)
        return _build_group_pair_data(disadvantaged, advantaged, stays, np.flatnonzero(analysis_set.row_mask))

    for side, test in _select_gaps_to_explain(evaluation) if study.cohort.features else []:
        disadvantaged, advantaged = test.group_metrics, test.reference_metrics
        if test.disadvantaged_group == advantaged.group.name:
            disadvantaged, advantaged = advantaged, disadvantaged
        unexplained_share, factors = _compute_attribution_shares(
            test.gap.name, get_pair_data(disadvantaged, advantaged, side)
        )
        side = "test" if side == "all" and analysis_sets.audited is analysis_sets.test else side
        groups = ExactGroup.from_group(disadvantaged.group), ExactGroup.from_group(advantaged.group)
        yield ExactAttribution(test.key, side, *groups, unexplained_share, factors)


def _list_component_attributes(name: str, study: Study) -> list[str]:
    return [name] if name in study.groups else split_intersection_name(name)


def _select_gaps_to_explain(evaluation: ModelEvaluation) -> list[tuple[Side, DisparityTest]]:
    """Return each failed gap, from the cumulative test if it fails there, and otherwise from the recent window.

    Add the `harmful_error_gap` if it disadvantages the same group. A feature that is measured with a bias in one group
    shows in the decomposition of that gap, but not in that of the calibration gap.
    """
    selected: dict[GapKey, tuple[Side, DisparityTest]] = {}
    statuses_by_side: dict[Side, dict[GapKey, GapStatus]] = {
        "all": evaluation.gate.cumulative_statuses,
        "recent": evaluation.gate.recent_statuses,
    }
    for side, statuses in statuses_by_side.items():
        for key, status in statuses.items():
            if status.blocking_state == "failed" and key.metric in _DECOMPOSERS_BY_GAP:
                selected.setdefault(key, (side, status.decision.disparity_test))
    for side, failed_test in list(selected.values()):
        error_test = replace(
            failed_test, gap=evaluation.cumulative_metrics.criteria.harmful_error_gap, is_at_equal_score=False
        )
        is_published = error_test.key in statuses_by_side[side]
        if (
            is_published
            and error_test.disadvantaged_group
            and error_test.disadvantaged_group == failed_test.disadvantaged_group
        ):
            selected.setdefault(error_test.key, (side, error_test))
    return list(selected.values())


def _build_group_pair_data(
    disadvantaged: GroupMetrics, advantaged: GroupMetrics, stays: Stays, analysis_set_rows: IndexArray
) -> _GroupPairData:
    pair = disadvantaged.predictions, advantaged.predictions

    def concatenate_pair(get_values: Callable[[GroupPredictions], np.ndarray]) -> np.ndarray:
        return np.concatenate([get_values(predictions)[:_MAX_STAYS_PER_GROUP] for predictions in pair])

    rows = analysis_set_rows[concatenate_pair(lambda predictions: predictions.group.row_indices)]
    return _GroupPairData(
        is_disadvantaged=concatenate_pair(
            lambda predictions: np.full(len(predictions), predictions is disadvantaged.predictions)
        ),
        y_true=concatenate_pair(lambda predictions: predictions.group.y_true),
        y_pred=concatenate_pair(lambda predictions: predictions.y_pred),
        risk=concatenate_pair(lambda predictions: predictions.risk),
        patient_indices=stays.patient_index[rows],
        features=stays.features.iloc[rows],
    )


def _compute_attribution_shares(gap_name: str, pair_data: _GroupPairData) -> tuple[Estimate | None, list[ExactFactor]]:
    """Return the unexplained share of the gap, and the largest factors whose contribution is significant."""
    stay_counts = np.bincount(2 * pair_data.is_disadvantaged + pair_data.y_true, minlength=4)
    if stay_counts.min() < _MIN_STAYS_PER_GROUP_AND_OUTCOME:
        return None, []
    decompositions = _DECOMPOSERS_BY_GAP[gap_name](pair_data)
    signs = [np.sign(decomposition.contributions.sum()) for decomposition in decompositions]
    signed_decompositions = list(zip(signs, decompositions, strict=True))
    contributions = np.sum(
        [sign * decomposition.contributions for sign, decomposition in signed_decompositions], axis=0
    )
    influence = np.sum([sign * decomposition.influence for sign, decomposition in signed_decompositions], axis=0)
    if not contributions.sum():
        return None, []
    shares = contributions / contributions.sum()
    patient_influence = pd.DataFrame(influence).groupby(pair_data.patient_indices, sort=False).sum().to_numpy()
    standard_errors = np.linalg.norm(patient_influence, axis=0)
    share_influence = patient_influence - patient_influence.sum(axis=1, keepdims=True) * shares  # the delta method
    share_standard_errors = np.linalg.norm(share_influence, axis=0) / contributions.sum()
    terms = pair_data.covariates.terms
    bonferroni_z = -ndtri(0.05 / max(len(terms), 1))  # one-sided
    significant_indices = [
        index
        for index in np.argsort(-shares[:-1], kind="stable")
        if shares[index] >= _MIN_FACTOR_SHARE and contributions[index] > bonferroni_z * standard_errors[index]
    ]
    factors = [
        ExactFactor(
            terms[index],
            _describe_term(terms[index], decompositions[0].mean_differences[index], gap_name, pair_data),
            make_normal_estimate(shares[index], share_standard_errors[index]),
        )
        for index in significant_indices[:_MAX_FACTOR_COUNT]
    ]
    return make_normal_estimate(shares[-1], share_standard_errors[-1]), factors


def _describe_term(term: Term, difference: float, gap_name: str, pair_data: _GroupPairData) -> Message:
    """Describe `term`, in which the disadvantaged group's mean is higher than the other's by `difference`."""
    if term.is_emptiness:
        code = Code.MORE_OFTEN_EMPTY if difference > 0 else Code.LESS_OFTEN_EMPTY
    elif gap_name == "auroc_gap":
        code = Code.TELLS_LESS
    elif pair_data.features[term.feature].dtype != float:
        code = Code.LABELS_DIFFER
    elif gap_name in _GAPS_OVER_ALL_STAYS or _has_overall_difference(term, difference, pair_data):
        code = Code.VALUES_ARE_HIGHER if difference > 0 else Code.VALUES_ARE_LOWER
    else:
        code = Code.VALUES_DIFFER_GIVEN_OUTCOME
    return make_message(code, feature=term.feature)


def _has_overall_difference(term: Term, difference: float, pair_data: _GroupPairData) -> bool:
    """Return whether the feature's means differ in the direction of `difference`, whatever the outcome.

    A group with a higher true risk has milder values among its events, although the feature is recorded alike.
    """
    groups = pair_data.features[term.feature].groupby(pair_data.is_disadvantaged)
    overall_difference = groups.mean().diff().iloc[-1]
    return bool(np.sign(difference) * overall_difference > _MIN_OVERALL_Z * np.linalg.norm(groups.sem()))
