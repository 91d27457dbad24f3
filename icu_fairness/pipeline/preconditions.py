"""Preconditions for auditing a valid cohort. `check`, the assets and in-process audits call the same functions."""

from icu_fairness.errors import ErrorCollector, InputError, RunError
from icu_fairness.evaluation.groups import check_intersection_size
from icu_fairness.mitigations.features import EncodedFeatures
from icu_fairness.mitigations.registry import load_method
from icu_fairness.mitigations.runner import ModelOutput
from icu_fairness.mitigations.training import NotApplicableError, require_applicable_method
from icu_fairness.privacy.artifact import check_feature_is_numeric
from icu_fairness.report.messages import render_message
from icu_fairness.study import Study
from icu_fairness.study.config_source import format_section
from icu_fairness.types.messages import Code
from icu_fairness.types.patient_data import Cohort

_INSUFFICIENT_DATA_CODES = (Code.TOO_FEW_PATIENTS, Code.TOO_FEW_GROUPS, Code.GROUP_IN_ONE_FOLD, Code.TOO_FEW_NEIGHBOURS)


def check_study_matches_cohort(cohort: Cohort, study: Study) -> None:
    """Raise InputError, before any fit, if `audit.intersections` or `privacy.bounds` is invalid for `cohort`."""
    stays, errors = cohort.labelled.stays, ErrorCollector()
    for attributes in study.audit.intersections or []:
        with errors.collect_errors():
            check_intersection_size(stays.groups, attributes)
    if study.privacy:
        for name in study.privacy.bounds:
            if name in (study.privacy.features or study.cohort.features):
                with errors.collect_errors():
                    check_feature_is_numeric(name, stays.features[name])
    errors.raise_if_any()


def check_audited_method_applies(features: EncodedFeatures, study: Study) -> None:
    """Raise InputError if the audited model is a method that is not applicable. Other methods are only skipped."""
    if study.audited_model_name in study.scores:
        return
    try:
        require_applicable_method(load_method(study.audited_model_name), features.training, study)
    except NotApplicableError as error:
        if error.reason.code in _INSUFFICIENT_DATA_CODES:
            fix = "Add extracts, or check cohort.sql and the split."
        else:
            fix = f"Change the features, or set another model{format_section('audit')}."
        raise InputError(
            f'"{study.audited_model_name}" cannot be fitted. {render_message(error.reason)} {fix}'
        ) from None


def check_audited_model_fitted(output: ModelOutput, study: Study) -> None:
    """Raise RunError if `output` is a failed fit of the audited model or of its baseline. Other fits may fail."""
    reason = output.run.summary.reason_code
    is_required = study.audited_model_name not in study.scores and output.name in (study.audited_model_name, "baseline")
    if reason and is_required:
        raise RunError(f'Fitting "{output.name}" failed: {render_message(reason).rstrip(".")}.')
