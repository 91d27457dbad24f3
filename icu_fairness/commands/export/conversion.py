"""Convert a fitted model to `PredictionRules`: coefficients, thresholds, and the label variants to match."""

import itertools
import math
import re
import string
from collections.abc import Collection, Iterator

import numpy as np
from scipy.special import expit

from icu_fairness.cohort.labels import map_labels_to_groups
from icu_fairness.commands.export.schema import (
    AffineTransform,
    Band,
    CategoricalTerm,
    CategoryLevel,
    GroupRule,
    GroupRuleSet,
    LogisticSpec,
    NumericTerm,
    PredictionRules,
    RiskCorrection,
    RowCondition,
    ScoreSpec,
)
from icu_fairness.errors import InputError
from icu_fairness.mitigations.base import LearnerPredictor
from icu_fairness.mitigations.encoding import FeatureEncoder
from icu_fairness.mitigations.inprocessing.adversarial_debiasing import LogisticPredictor
from icu_fairness.mitigations.inprocessing.prejudice_remover import GroupLogisticPredictor
from icu_fairness.mitigations.postprocessing.group_recalibration import GroupRecalibrationPredictor
from icu_fairness.mitigations.postprocessing.group_thresholds import GroupThresholdPredictor
from icu_fairness.mitigations.postprocessing.reject_option import RejectOptionPredictor
from icu_fairness.mitigations.prediction import (
    OUTPUT_DECIMALS,
    InputEncoder,
    RecalibratedModel,
    ScoreModel,
    TrainedModel,
)
from icu_fairness.study import OTHER_GROUP, Attribute, Study, normalize_label
from icu_fairness.types.arrays import FloatArray
from icu_fairness.types.conditions import StayCondition
from icu_fairness.types.patient_data import Cohort, RawValuesByLabel
from icu_fairness.types.result import ALL

ExportCandidate = TrainedModel | ScoreModel | RecalibratedModel
_HALF_ROUNDING_UNIT = 10.0**-OUTPUT_DECIMALS / 2
_BOOLEAN_DIGITS = {"true": "1", "false": "0"}
_ASCII_TO_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class ModelNotExportableError(InputError):
    """The message is only the reason, as a clause. `export_model` adds the model's name and the alternative."""


def convert_to_rules(model: ExportCandidate, cohort: Cohort, study: Study) -> PredictionRules:
    """Return the rules that reproduce `model`'s predictions, or raise ModelNotExportableError."""
    if isinstance(model, RecalibratedModel):
        return _convert_recalibration(model, cohort, study)
    if isinstance(model, ScoreModel):
        raise ModelNotExportableError("it is a score that the hospital already computes")
    if model.method.is_randomized:
        raise ModelNotExportableError(
            "it decides some alerts at random, and a query cannot repeat the audit's draw for a stay"
        )
    if not model.method.needs_base_prediction:
        return _convert_base_model(model, cohort, study)
    assert model.base_model is not None
    base_rules = _convert_base_model(model.base_model, cohort, study)
    if model.method.uses_correction_terms:
        return _convert_multicalibration(model, base_rules, cohort, study)
    rules_by_group = {
        group: _build_group_rule(group_index, model, cohort)
        for group_index, group in enumerate(model.input_encoder.trainable_groups)
    }
    rule_set = _build_group_rule_set(rules_by_group, base_rules.threshold, model.input_encoder, cohort, study)
    return base_rules.model_copy(update={"groups": rule_set, "gives_risk": model.method.outputs_risk})


def _convert_multicalibration(
    model: TrainedModel, base_rules: PredictionRules, cohort: Cohort, study: Study
) -> PredictionRules:
    assert model.threshold is not None
    corrections = [
        RiskCorrection(
            conditions=[_convert_condition(condition, cohort, study) for condition in correction.conditions],
            adds=AffineTransform(intercept=correction.shift, slope=correction.slope),
        )
        for correction in model.corrections
    ]
    threshold = _adjust_threshold_for_rounding(model.threshold)
    return base_rules.model_copy(update={"corrections": corrections, "threshold": threshold})


def _convert_condition(condition: StayCondition, cohort: Cohort, study: Study) -> RowCondition:
    name, labels, negated = condition.name, condition.labels, condition.is_negated
    if labels is None:
        at_least, below = (limit if math.isfinite(limit) else None for limit in (condition.low, condition.high))
        return RowCondition(column=name, band=Band(at_least=at_least, below=below), negated=negated)
    if not condition.is_attribute:
        raw_values = cohort.raw_feature_values[name]
        return RowCondition(column=name, cells=_expand_label_variants(raw_values[labels[0]], raw_values))
    attribute = study.groups[name]
    if attribute.bands:
        return RowCondition(column=attribute.column, band=_get_bands_by_group(attribute)[labels[0]])
    variants = _collect_group_label_variants(attribute, cohort.raw_group_values[name])
    cells = [cell for group in labels for cell in variants.get(group, [])]
    return RowCondition(column=attribute.column, cells=cells, negated=negated)


def _get_bands_by_group(attribute: Attribute) -> dict[str, Band]:
    limits = itertools.pairwise([None, *attribute.bands, None])
    return {
        group: Band(at_least=low, below=high)
        for group, (low, high) in zip(attribute.declared_groups, limits, strict=True)
    }


def _convert_recalibration(model: RecalibratedModel, cohort: Cohort, study: Study) -> PredictionRules:
    """Express the correction as the `otherwise` of a rule set with no rules, so that it applies to every stay."""
    base = model.base_model
    if isinstance(base, TrainedModel) and base.method.needs_base_prediction:
        raise ModelNotExportableError("the audited model already adjusts each group")
    rules = _convert_base_model(base, cohort, study)
    transform = AffineTransform(intercept=model.recalibration.intercept, slope=model.recalibration.slope)
    rule = GroupRule(group=ALL, recalibration=transform, threshold=float(model.correct_risk(rules.threshold)))
    column = [*rules.number_columns, *rules.text_columns][0]
    rule_set = GroupRuleSet(column=column, is_number=column in rules.number_columns, rules=[], otherwise=rule)
    return rules.model_copy(update={"groups": rule_set})


def _convert_base_model(model: TrainedModel | ScoreModel, cohort: Cohort, study: Study) -> PredictionRules:
    """Convert a model that does not read the group: a logistic model, or a score that a method post-processes."""
    assert model.threshold is not None
    if isinstance(model, TrainedModel):
        return PredictionRules(
            logistic=_build_logistic_spec(_extract_coefficients(model), model, cohort),
            threshold=_adjust_threshold_for_rounding(model.threshold),
        )
    score, curve = study.scores[model.name], model.points_to_risk
    sign = -1 if score.higher_is == "safer" else 1
    if curve:
        transform = AffineTransform(intercept=curve.intercept, slope=sign * curve.slope)
        threshold = float(curve.predict_risk(model.threshold))
    else:
        scale_factor = 0.01 if score.scale == "percent" else 1
        transform = AffineTransform(intercept=float(sign < 0), slope=sign * scale_factor)
        threshold = model.threshold
    return PredictionRules(
        score=ScoreSpec(column=score.column, line=transform, is_log_odds=bool(curve)),
        threshold=_make_threshold_inclusive(threshold),
    )


def _extract_coefficients(model: TrainedModel) -> FloatArray:
    """Return the intercept, followed by one coefficient per encoded column."""
    predictor = model.predictor
    if isinstance(predictor, LogisticPredictor):
        return predictor.weights
    if not isinstance(predictor, LearnerPredictor):
        raise ModelNotExportableError("its method has no SQL implementation")
    if not predictor.learner.is_logistic:
        raise ModelNotExportableError('it is, or builds on, boosted trees. Only learner = "logistic" can be exported')
    slopes = np.zeros(len(predictor.learner.column_mask))
    slopes[predictor.learner.column_mask] = predictor.learner.estimator.coef_[0]
    return np.append(float(predictor.learner.estimator.intercept_[0]) + predictor.log_odds_shift, slopes)


def _build_logistic_spec(coefficients: FloatArray, model: TrainedModel, cohort: Cohort) -> LogisticSpec:
    """Express `coefficients` over the raw columns, by folding in the encoder's scaling. Omit all-zero features."""
    encoder, intercept, slopes = model.input_encoder.feature_encoder, coefficients[0], coefficients[1:]
    assert isinstance(encoder, FeatureEncoder)
    numeric_terms, categorical_terms = [], []
    for encoding in encoder.iter_numeric_encodings():
        weight = slopes[encoding.column_index] / encoding.scale
        missing_weight = slopes[encoding.missing_indicator_columns].sum()
        intercept -= weight * encoding.centre
        if weight or missing_weight:
            numeric_terms.append(
                NumericTerm(
                    column=encoding.feature,
                    low=encoding.lower_bound,
                    high=encoding.upper_bound,
                    weight=weight,
                    if_empty=weight * encoding.median + missing_weight,
                )
            )
    for category in encoder.iter_categorical_encodings():
        raw_values, rare_weight = cohort.raw_feature_values[category.feature], slopes[category.rare_columns].sum()
        levels = [
            CategoryLevel(cells=_expand_label_variants(raw_values[label], raw_values), adds=slopes[column])
            for label, column in category.column_by_label.items()
        ]
        if rare_weight or any(level.adds for level in levels):
            categorical_terms.append(CategoricalTerm(column=category.feature, levels=levels, otherwise=rare_weight))
    return LogisticSpec(intercept=intercept, numbers=numeric_terms, categories=categorical_terms)


def _build_group_rule(group_index: int, model: TrainedModel, cohort: Cohort) -> GroupRule:
    predictor, group = model.predictor, model.input_encoder.trainable_groups[group_index]
    if isinstance(predictor, GroupThresholdPredictor):
        threshold = float(expit(predictor.threshold_log_odds[group_index]))
        return GroupRule(group=group, threshold=_make_threshold_inclusive(threshold))
    if isinstance(predictor, RejectOptionPredictor):
        margin = -predictor.margin if group_index == predictor.under_flagged_group else predictor.margin
        # The method compares with >, and the exported rule with >=.
        return GroupRule(group=group, threshold=predictor.threshold + margin + _HALF_ROUNDING_UNIT)
    if isinstance(predictor, GroupLogisticPredictor) and model.threshold is not None:
        logistic = _build_logistic_spec(predictor.weights[group_index], model, cohort)
        return GroupRule(group=group, logistic=logistic, threshold=_adjust_threshold_for_rounding(model.threshold))
    if isinstance(predictor, GroupRecalibrationPredictor) and model.threshold is not None:
        slope = predictor.slopes[group_index]
        intercept = predictor.centre * (1 - slope) + predictor.shifts[group_index]
        return GroupRule(
            group=group,
            recalibration=AffineTransform(intercept=intercept, slope=slope),
            threshold=_adjust_threshold_for_rounding(model.threshold),
        )
    raise ModelNotExportableError("its method has no SQL implementation")


def _build_group_rule_set(
    rules_by_group: dict[str, GroupRule],
    base_threshold: float,
    input_encoder: InputEncoder,
    cohort: Cohort,
    study: Study,
) -> GroupRuleSet:
    """Give each rule the `cells` or `band` that selects its group.

    A group that the method was not trained on gets a no-op rule with `base_threshold`.
    """
    attribute = study.groups[input_encoder.attribute]

    def iter_group_conditions() -> Iterator[tuple[str, dict[str, object]]]:
        if not attribute.bands:
            raw_values = cohort.raw_group_values[input_encoder.attribute]
            for group, cells in _collect_group_label_variants(attribute, raw_values).items():
                if group in input_encoder.known_groups:
                    yield group, {"cells": cells}
            return
        for group, band in _get_bands_by_group(attribute).items():
            yield group, {"band": band}

    group_rules = [
        rules_by_group.get(group, GroupRule(group=group, threshold=base_threshold)).model_copy(update=condition)
        for group, condition in iter_group_conditions()
        if group in rules_by_group or OTHER_GROUP in rules_by_group or attribute.bands
    ]
    fallback_rule = rules_by_group.get(OTHER_GROUP)
    return GroupRuleSet(
        column=attribute.column, is_number=bool(attribute.bands), rules=group_rules, otherwise=fallback_rule
    )


def _make_threshold_inclusive(threshold: float) -> float:
    """Lower `threshold` by half a rounding unit, so that an equal score is flagged despite floating-point error."""
    return threshold - _HALF_ROUNDING_UNIT


def _adjust_threshold_for_rounding(threshold: float) -> float:
    """Return the lowest risk that reaches `threshold` once `predict` has rounded it to `OUTPUT_DECIMALS`."""
    return math.ceil(round(threshold * 10**OUTPUT_DECIMALS, 3)) / 10**OUTPUT_DECIMALS - _HALF_ROUNDING_UNIT


def _expand_label_variants(spellings: list[str], other_labels: Collection[str]) -> list[str]:
    """Return the trimmed, lower-case strings that a database may produce for one label's `spellings`.

    They include "1" for true, "4.0" for 4, and the result of a LOWER() that handles only ASCII. A boolean's digit is
    omitted if it is among `other_labels`.
    """
    variants = []
    for spelling in spellings:
        label = normalize_label(spelling)
        variants += [label, spelling.lower()]
        number = _BOOLEAN_DIGITS.get(label, label)
        if re.fullmatch(r"-?\d+", number) and (number == label or number not in other_labels):
            variants += [number, f"{number}.0"]
        case_variants = (spelling, label.upper(), label.capitalize(), label.title())
        variants += [case.translate(_ASCII_TO_LOWER) for case in case_variants if normalize_label(case) == label]
    return list(dict.fromkeys(variants))


def _collect_group_label_variants(attribute: Attribute, raw_values: RawValuesByLabel) -> RawValuesByLabel:
    """Return the label variants of each observed or declared group, except "other", which is the fallback."""
    spellings = {group: list(cells) for group, cells in raw_values.items()}
    observed_labels = [normalize_label(cell) for cells in raw_values.values() for cell in cells]
    for label, group in map_labels_to_groups(attribute, observed_labels).items():
        spellings.setdefault(group, []).append(label)
    labels = {normalize_label(cell) for group_spellings in spellings.values() for cell in group_spellings}
    return {
        group: _expand_label_variants(group_spellings, labels)
        for group, group_spellings in spellings.items()
        if group != OTHER_GROUP
    }
