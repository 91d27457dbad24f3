"""Describe the audit's model, settings and provenance, for both the page and the model card."""

from icu_fairness.report.formatting import (
    format_count,
    format_general_number,
    format_range,
    format_threshold_value,
    join_with_and,
)
from icu_fairness.report.i18n import tr
from icu_fairness.report.result_view import ResultView
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import GlossaryEntry, ModelSummary, Result

_LEARNER_LABELS = {"logistic": translatable("logistic regression"), "boosting": translatable("boosted trees")}
_THRESHOLD_TEXTS = {  # by the model's `higher_is` and its scale
    ("riskier", "points"): translatable("{threshold} points or above"),
    ("riskier", "probability"): translatable("{threshold} risk or above"),
    ("riskier", "percent"): translatable("{threshold}% risk or above"),
    ("safer", "points"): translatable("{threshold} points or below"),
    ("safer", "probability"): translatable("a score of {threshold} or below (its risk is 1 less the score)"),
    ("safer", "percent"): translatable("a score of {threshold}% or below (its risk is 100% less the score)"),
}


def collect_audit_facts(result: Result, view: ResultView) -> dict[str, str]:
    """Return the entries of "What was audited", by label."""
    study, model = result.study, view.models[result.study.audited]
    references = [f"{attribute}: {view.get_reference_label(attribute)}" for attribute in view.attributes]
    return {
        tr("Model"): f"{view.get_model_label(model.name)}. {describe_model_type(view)}",
        tr("Purpose"): study.purpose or tr("Not stated in the study."),
        tr("Owner"): study.owner or tr("Not stated in the study."),
        tr("Threshold"): describe_threshold_rule(view),
        tr("An alert"): _describe_intervention(view),
        tr("Attributes that it uses"): _describe_used_attributes(model),
        tr("Reference groups"): "; ".join(references),
        tr("Tolerances"): describe_tolerances(view),
        tr("Judged on"): describe_evaluation_set(view),
    }


def collect_provenance_facts(result: Result) -> dict[str, str]:
    """Return the entries of "Provenance", by label."""
    provenance, audit_text = result.provenance, result.audit_id
    if result.previous_audit_id:
        audit_text = tr("{audit}, after {previous}", audit=audit_text, previous=result.previous_audit_id)
    return ({tr("Data"): result.study.credit} if result.study.credit else {}) | {
        tr("Audit"): audit_text,
        tr("Fingerprints"): tr(
            "data {data}; study {study}; program {code}",
            data=provenance.data,
            study=provenance.study,
            code=provenance.code,
        ),
        tr("Seed"): str(result.study.seed),
    }


def describe_model_type(view: ResultView) -> str:
    model = view.models[view.study.audited]
    if model.stage == "score":
        return model.description
    learner = tr(_LEARNER_LABELS[view.study.learner]) if view.study.learner in _LEARNER_LABELS else view.study.learner
    return model.description + " " + tr("Learner: {learner}.", learner=learner)


def describe_threshold_rule(view: ResultView) -> str:
    return tr(
        "A stay is flagged at {threshold}, {rule}.",
        threshold=format_threshold(view.models[view.study.audited]),
        rule=view.render_message(view.study.threshold_rule_code),
    )


def format_threshold(model: ModelSummary) -> str:
    """Format the threshold of `model` on the score's own scale, with the direction in which it flags."""
    assert model.threshold is not None
    scale = "points" if model.in_points else "percent" if model.in_percent else "probability"
    threshold = format_threshold_value(model.to_score_scale(model.threshold))
    return tr(_THRESHOLD_TEXTS[model.higher_is, scale], threshold=threshold)


def describe_evaluated_counts(view: ResultView) -> str:
    """Give the numbers of stays and events that the audited model's figures rest on."""
    stays, events = (view.primary_metrics.get_value(view.study.audited, metric) for metric in ("stays", "deaths"))
    return tr("Stays: {stays}. {Events}: {count}.", stays=format_count(stays), count=format_count(events))


def _describe_intervention(view: ResultView) -> str:
    if view.is_punitive:
        return tr("It burdens the patient, so the group with more false alerts is the one that is served worse.")
    return tr("It brings help, so the group with more missed {events} is the one that is served worse.")


def _describe_used_attributes(model: ModelSummary) -> str:
    if model.uses_attributes is None:
        return tr("Not known: the score was computed elsewhere.")
    return ", ".join(model.uses_attributes) or tr("None directly.")


def describe_tolerances(view: ResultView) -> str:
    items = [
        f"{gap.label} {_format_tolerance(gap, gap.tolerance)}" for gap in view.audited_gap_definitions if gap.tolerance
    ]
    text = "; ".join(items) + "."
    if view.study.strict:
        text += " " + tr("Strict parity is required by {attributes}.", attributes=join_with_and(view.study.strict))
    return text


def _format_tolerance(gap: GlossaryEntry, tolerance: tuple[float, float]) -> str:
    """Format a ratio's `tolerance` as a range, and a difference's as its upper limit."""
    low, high = map(format_general_number, tolerance)
    return format_range(low, high) if gap.parity else tr("up to {limit}", limit=high)


def describe_evaluation_set(view: ResultView) -> str:
    if view.study.audited in view.score_names:
        return tr("Every stay that has the score.")
    if view.audited_rows[0].side == "all":
        return tr("Every stay, each predicted by a fit that did not see its patient.")
    return tr("The test stays, which took no part in fitting.")


def describe_limitations() -> str:
    return tr(
        "A gap may come from age, illness and other case mix, and need not be unfairness. A verdict within tolerance "
        "does not make a model fair: the audit cannot see bias in who is admitted, in how outcomes are recorded, or in "
        "groups that the study does not name. Pending outcomes are left out, unless they could overturn the verdict."
    )
