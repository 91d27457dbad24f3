"""The registry of methods, and the selection of those that a study runs."""

import importlib
from collections.abc import Sequence

from icu_fairness.errors import InputError, format_spelling_hint
from icu_fairness.mitigations.base import Method
from icu_fairness.study import Study
from icu_fairness.study.config_source import format_section, prefix_file_name

# In the order of the report. Each module defines METHOD, whose `name` is the module's last component.
_METHOD_MODULES = [
    "baseline",
    "preprocessing.undersampling",
    "preprocessing.smote",
    "preprocessing.counterfactual_augmentation",
    "preprocessing.reweighing",
    "preprocessing.unaware",
    "inprocessing.prejudice_remover",
    "inprocessing.adversarial_debiasing",
    "inprocessing.exponentiated_gradient",
    "postprocessing.equalized_odds",
    "postprocessing.threshold_optimizer",
    "postprocessing.reject_option",
    "postprocessing.group_recalibration",
    "postprocessing.group_thresholds",
    "postprocessing.multicalibration",
]
_MODULE_BY_METHOD = {module.rpartition(".")[2]: module for module in _METHOD_MODULES}


def load_method(name: str, other_names: Sequence[str] = ()) -> Method:
    """Import and return the method `name`. The import is lazy, so that a study loads only the libraries that it uses.

    Raise InputError for an unknown `name`. Its spelling hint also considers `other_names`.
    """
    if name not in _MODULE_BY_METHOD:
        spelling_hint = format_spelling_hint(name, [*_MODULE_BY_METHOD, *other_names])
        hint = spelling_hint or f" The methods are: {', '.join(_MODULE_BY_METHOD)}."
        raise InputError(prefix_file_name(f'"{name}"{format_section("audit")} is not a method.{hint}'))
    return importlib.import_module(f".{_MODULE_BY_METHOD[name]}", __package__).METHOD


def load_all_methods() -> list[Method]:
    return [load_method(name) for name in _MODULE_BY_METHOD]


def select_methods(study: Study) -> list[Method]:
    """Return the methods in `audit.methods`, the audited method and their base models, in registry order.

    `audit.methods` defaults to every method, or to the post-processing ones if the study has no features.
    """
    if conflicting_names := [name for name in study.scores if name.lower() in _MODULE_BY_METHOD]:
        name = conflicting_names[0]
        raise InputError(prefix_file_name(f'"{name}" is the name of a method. Rename [scores.{name}].'))
    names = study.audit.methods
    if names is None:
        names = [method.name for method in load_all_methods() if study.cohort.features or method.stage == "post"]
    methods = [load_method(name) for name in names]
    if study.audited_model_name not in study.scores:
        methods.append(load_method(study.audited_model_name, list(study.scores)))
        if not methods[-1].outputs_risk:
            raise InputError(
                prefix_file_name(
                    f'audit.model is "{study.audited_model_name}", which gives no risks. Audit the baseline or a '
                    "score: the report gives this method's gaps beside it."
                )
            )
    training_method_names = [method.name for method in methods if method.stage != "post"]
    if training_method_names and not study.cohort.features:
        name = training_method_names[0]
        raise InputError(
            prefix_file_name(f'"{name}" trains a model. Add features{format_section("cohort")}, or remove it.')
        )
    required_names = {name for method in methods for name in (method.name, get_base_model_name(method, study))}
    return [load_method(name) for name in _MODULE_BY_METHOD if name in required_names]


def get_base_model_name(method: Method, study: Study) -> str | None:
    """Return the name of the unmitigated model or score that `method` builds on, or None for the baseline."""
    if method.stage == "post" and study.audited_model_name in study.scores:
        return study.audited_model_name
    return None if method.stage == "baseline" else "baseline"


def is_fitted_before_gate(method: Method, study: Study) -> bool:
    """Return whether the gate needs the fit of `method`. The others are fitted afterwards, for the gate's attribute."""
    return method.name in ("baseline", study.audited_model_name)


def should_gate_choose_corrections(methods: list[Method], study: Study) -> bool:
    """Return whether the gate chooses the correction targets. An audited method has to be fitted without them."""
    return any(method.uses_correction_terms and not is_fitted_before_gate(method, study) for method in methods)


def should_gate_choose_attribute(methods: list[Method], study: Study) -> bool:
    """Return whether the gate chooses the mitigated attribute. It cannot if the audited model is fitted on groups."""
    group_aware_names = [method.name for method in methods if method.fits_on_groups]
    return (
        not study.audit.mitigate
        and len(study.groups) > 1
        and bool(group_aware_names)
        and study.audited_model_name not in group_aware_names
    )
