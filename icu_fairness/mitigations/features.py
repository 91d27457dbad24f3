"""The training and test sets, encoded once for all methods."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from icu_fairness.mitigations.base import NO_GROUP, Method, PredictorInputs
from icu_fairness.mitigations.correction_terms import AttributeGroups, CorrectionTerms
from icu_fairness.mitigations.matrix import Matrix
from icu_fairness.mitigations.prediction import InputEncoder
from icu_fairness.study import OTHER_GROUP, UNKNOWN_GROUP, Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray, to_indices
from icu_fairness.types.conditions import CorrectionTargets
from icu_fairness.types.patient_data import LabelledStays, Split, Stays

if TYPE_CHECKING:
    from icu_fairness.mitigations.custom_learner import CustomLearner


MIN_PATIENTS_PER_OUTCOME = 10  # with the event, and without it, to train on: two per fold


@dataclass(frozen=True, repr=False)
class TrainingSet:
    """The data that a worker process receives for a fit. It omits `random_draw`, which is a hash of an identifier."""

    input_encoder: InputEncoder
    inputs: PredictorInputs
    y_true: BoolArray
    fold: IndexArray
    has_min_patients: bool
    custom_learner: "CustomLearner | None" = None

    def get_fold_mask(self, folds: list[int]) -> BoolArray:
        mask = np.zeros(len(self.fold), dtype=bool)
        for fold in folds:
            mask |= self.fold == fold
        return mask

    @cached_property
    def stay_counts_by_fold(self) -> IndexArray:
        """Stay counts, with one row per fold and one column per trainable group and outcome."""
        fold_count = int(self.fold.max(initial=0)) + 1
        stratum_count = 2 * (len(self.input_encoder.trainable_groups) + 1)  # the first two are NO_GROUP's
        cell_index = stratum_count * self.fold.astype(np.intp) + 2 * (self.inputs.group_index - NO_GROUP) + self.y_true
        return np.bincount(cell_index, minlength=fold_count * stratum_count).reshape(fold_count, stratum_count)[:, 2:]

    def select_inputs_for_method(self, method: Method) -> Self:
        """Drop the correction terms unless `method` uses them, and "other" if that leaves the two groups it needs."""
        encoder, inputs = self.input_encoder, self.inputs
        if encoder.correction_terms and not method.uses_correction_terms:
            encoder, inputs = replace(encoder, correction_terms=None), replace(inputs, condition_masks=None)
        named_groups = [group for group in encoder.trainable_groups if group != OTHER_GROUP]
        if method.requires_two_groups and len(named_groups) == 2:
            new_indices = np.append(pd.Index(named_groups).get_indexer(encoder.trainable_groups), NO_GROUP)
            inputs = replace(inputs, group_index=new_indices[inputs.group_index])
            encoder = replace(encoder, trainable_groups=named_groups)
        return replace(self, input_encoder=encoder, inputs=inputs)


@dataclass(frozen=True, repr=False)
class EncodedFeatures:
    """The encoded training and test sets. The test outcomes are omitted, so that no fit can read them."""

    training: TrainingSet
    training_random_draw: FloatArray
    training_groups: pd.DataFrame
    input_encoders: dict[str, InputEncoder]  # by attribute
    test_stays: Stays  # with only the features that the correction terms read; all are in `test_matrix`
    test_matrix: Matrix

    def with_mitigated_attribute(self, attribute: str) -> Self:
        """Return a copy whose training `group_index` refers to the groups of `attribute`."""
        correction_terms = self.training.input_encoder.correction_terms
        input_encoder = replace(self.input_encoders[attribute], correction_terms=correction_terms)
        inputs = replace(self.training.inputs, group_index=input_encoder.encode_groups(self.training_groups))
        return replace(self, training=replace(self.training, input_encoder=input_encoder, inputs=inputs))

    def with_correction_targets(self, targets: CorrectionTargets, split: Split) -> Self:
        """Return a copy that has the correction terms of `targets`, and their masks over the training stays."""
        groups = {
            name: AttributeGroups(encoder.trainable_groups, encoder.known_groups)
            for name, encoder in self.input_encoders.items()
        }
        terms, test_stays = CorrectionTerms.from_targets(targets, groups), split.test.stays
        training = replace(
            self.training,
            input_encoder=replace(self.training.input_encoder, correction_terms=terms),
            inputs=replace(self.training.inputs, condition_masks=terms.compute_condition_masks(split.train.stays)),
        )
        test_stays = replace(test_stays, features=test_stays.features[terms.feature_names])
        return replace(self, training=training, test_stays=test_stays)


def encode_split(split: Split, study: Study, custom_learner: "CustomLearner | None" = None) -> EncodedFeatures:
    """Fit the feature encoder on the training set of `split`, and encode both sets with it."""
    from icu_fairness.mitigations.encoding import FeatureEncoder  # scikit-learn is slow to import

    train, test = split.train, split.test.stays
    feature_encoder = custom_learner.encoder if custom_learner and custom_learner.encoder else FeatureEncoder()
    matrix = feature_encoder.fit_transform(train.stays.features)
    input_encoders = {
        name: InputEncoder(
            feature_encoder,
            name,
            _list_trainable_groups(train, name, study),
            study.groups[name].list_named_groups(labels.cat.categories),
        )
        for name, labels in train.stays.groups.items()
    }
    input_encoder = input_encoders[study.mitigated_attribute]
    inputs = input_encoder.encode_stays(train.stays, matrix)
    has_min_patients = _has_min_patients(train, np.ones(len(train.y_true), dtype=bool))
    features = EncodedFeatures(
        training=TrainingSet(input_encoder, inputs, train.y_true, split.fold, has_min_patients, custom_learner),
        training_random_draw=train.stays.random_draw,
        training_groups=train.stays.groups,
        input_encoders=input_encoders,
        test_stays=test,
        test_matrix=feature_encoder.transform(test.features),
    )
    # These serve `multicalibration` where it is itself audited, and so is fitted before the gate has any findings.
    attribute_sets = [list(names) for size in (1, 2) for names in itertools.combinations(study.groups, size)]
    return features.with_correction_targets(CorrectionTargets(attribute_sets), split)


def _has_min_patients(train: LabelledStays, row_mask: BoolArray) -> bool:
    """Return whether the rows in `row_mask` have MIN_PATIENTS_PER_OUTCOME distinct patients with each outcome."""
    for outcome_mask in (train.y_true, ~train.y_true):
        patient_index = train.stays.patient_index[to_indices(row_mask & outcome_mask)]
        # `patient_index` is sorted, so each change in it is a new patient.
        if np.count_nonzero(np.diff(patient_index, prepend=-1)) < MIN_PATIENTS_PER_OUTCOME:
            return False
    return True


def _list_trainable_groups(train: LabelledStays, attribute: str, study: Study) -> list[str]:
    """List the groups that pass `_has_min_patients`. If a score is audited, only the stays that have it count.

    UNKNOWN_GROUP is never listed. Why a value is blank differs between sites and periods, so no fix may rest on it.
    """
    labels = train.stays.groups[attribute]
    if study.audited_model_name in study.scores:
        labels = labels.where(train.stays.scores[study.audited_model_name].notna())
    recorded_groups = [group for group in labels.cat.categories if group != UNKNOWN_GROUP]
    return [group for group in recorded_groups if _has_min_patients(train, (labels == group).to_numpy())]
