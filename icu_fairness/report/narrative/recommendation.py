"""Write the first screen's sections on the recommended action and the mitigation's trade-offs."""

from collections.abc import Iterator

from icu_fairness.report.formatting import format_change, format_threshold_value, join_with_and
from icu_fairness.report.i18n import tr, trn
from icu_fairness.report.narrative.gap_attribution import list_suspect_features
from icu_fairness.report.narrative.harm import find_harmed_groups
from icu_fairness.report.narrative.patients import (
    describe_patients,
    list_patients,
    list_patients_from_messages,
)
from icu_fairness.report.narrative.phrases import format_required_sample_size
from icu_fairness.report.result_view import MetricIndex, ResultView
from icu_fairness.types.messages import Message, translatable
from icu_fairness.types.result import ALL, GroupKey, ModelDifference

# How many groups get a sentence on the method's effects: harmed ones, and ones whose true positives it reduces.
_MAX_HARMED_GROUPS, _MAX_REDUCED_GROUPS = 2, 3
_MITIGATED_GATE_TEXTS = {
    "passed": translatable("With the fix, the model passes."),
    "failed": translatable("With the fix, the model still fails."),
    "undecided": translatable("With the fix, harm is no longer shown, but there are too few data to rule it out."),
}


def describe_recommended_actions(view: ResultView) -> list[str]:
    """Return the sentences of "What to do"."""
    recommendation = view.findings.recommendation
    if recommendation.advice == "keep":
        return [tr("Keep using it, and repeat the audit as new stays arrive.")]
    if recommendation.advice == "too_early":
        return list(_describe_undecided_actions(view))
    if recommendation.advice == "recalibrate":
        undecided_actions = _describe_undecided_actions(view) if view.findings.gate == "undecided" else []
        return [*_describe_recalibration(view), *undecided_actions]
    if recommendation.advice is None:  # version 0.1.0 recorded only the reason
        return [view.render_message(recommendation.reason_code)]
    unreliable_groups = list_patients(view, [harmed.key for harmed in find_harmed_groups(view)])
    if recommendation.advice == "do_not_rely":
        return [
            *_describe_unfixable_actions(view, unreliable_groups),
            *_describe_input_check(view),
        ]
    return [*_describe_input_check(view), *_describe_adoption(view, unreliable_groups)]


def _describe_input_check(view: ResultView) -> Iterator[str]:
    if features := list_suspect_features(view):
        yield tr("First have the data team check the recording of {features}.", features=join_with_and(features))


def _describe_adoption(view: ResultView, unreliable_groups: str) -> Iterator[str]:
    recommendation = view.findings.recommendation
    yield tr('Have the data team deploy the fix "{fix}".', fix=view.get_model_label(recommendation.model))
    yield tr("Until then, do not rely on the model for {groups}.", groups=unreliable_groups)
    if recommendation.still_harmed_codes:
        groups = list_patients_from_messages(view, recommendation.still_harmed_codes)
        yield tr("Even with the fix, do not rely on it for {groups}.", groups=groups)
    yield from describe_deployment_requirements(view, recommendation.model)
    if view.models[recommendation.model].uses_attributes:
        yield tr("Using a protected attribute first needs legal and ethical review.")
        yield _describe_group_blind_alternative(view)


def _describe_group_blind_alternative(view: ResultView) -> str:
    if alternative := view.findings.recommendation.group_blind_model:
        return tr(
            'The best fix that ignores the groups, "{fix}", does less well.', fix=view.get_model_label(alternative)
        )
    tried_methods = [view.models[review.model] for review in view.findings.reviews]
    if any(not method.uses_attributes for method in tried_methods):
        return tr("No fix that ignores the groups worked.")
    return tr("No fix that ignores the groups was tried.")


def _describe_recalibration(view: ResultView) -> Iterator[str]:
    if view.findings.gate == "passed":
        yield tr("Its alerts may still be used.")
    yield tr("Do not quote its risks until they are corrected.")
    if recalibration := view.findings.recommendation.recalibration:
        yield tr(
            "Have the data team recalibrate it, with one correction for everyone. The same stays are then flagged at a "
            "risk of {threshold}, so review whether that is the threshold that you intend.",
            threshold=format_threshold_value(round(recalibration.threshold, 3)),
        )
    else:
        yield tr("Have the data team find what changed, and recalibrate it on recent stays.")


def _describe_unfixable_actions(view: ResultView, unreliable_groups: str) -> Iterator[str]:
    if view.has_general_failure:
        yield tr("Do not rely on it for any patient. Assess them without it.")
    elif unreliable_groups:
        yield tr("Do not rely on it for {groups}. Assess them without it.", groups=unreliable_groups)
    else:
        yield tr("Do not take a missing score for a low risk.")
    if any(
        check.is_recent and check.gate == "failed" and check.name.endswith("drop")
        for check in view.findings.performance
    ):
        yield tr("Have the data team find what changed: the score, its feed or the patients.")
    elif "coverage_shortfall" in view.failed_checks or any(
        row.metric == "score_coverage_gap" for row in view.gate_failures
    ):
        yield tr("Have the data team find why scores are missing.")
    elif view.failed_checks & {"recall", "false_positive_rate"}:
        yield tr("Have the data team check the threshold, and the score's scale.")


def _describe_undecided_actions(view: ResultView) -> Iterator[str]:
    yield tr("Do not take this for a pass. If the model is in use, do not let it decide alone.")
    if view.findings.performance_faults:
        yield tr("Have the data team find what changed: the score, its feed or the patients.")
    elif view.has_doubtful_outcomes:
        yield tr("Have the data team settle the pending outcomes, and then repeat the audit.")
    elif view.findings.more_deaths:
        yield tr("The earliest answer needs {needed}.", needed=format_required_sample_size(view.findings))
        slowest_gate = max(view.findings.gates, key=lambda gate: gate.more_deaths or 0)
        if (slowest_gate.more_deaths or 0) > view.findings.more_deaths:
            yield tr(
                "An answer for {attribute} needs {needed}.",
                attribute=slowest_gate.attribute,
                needed=format_required_sample_size(slowest_gate),
            )
    elif any(gate.reason_code for gate in view.findings.gates if gate.attribute != ALL):
        yield tr("Ask the data team to remove the obstacle that is named above.")
    else:
        yield tr("Repeat the audit when there are more stays.")


def describe_deployment_requirements(view: ResultView, model: str) -> Iterator[str]:
    """Yield a sentence if `model` needs attributes at prediction time, and one if it is randomized."""
    method = view.models[model]
    if method.uses_attributes:
        yield tr(
            "The fix needs each patient's {attributes} at the bedside.",
            attributes=join_with_and(method.uses_attributes),
        )
    if method.random:
        yield tr("It decides some alerts at random.")


def describe_mitigation_tradeoffs(view: ResultView) -> list[str]:
    """Describe the recommended method's effects or, if the gate failed and none is recommended, the reason."""
    recommendation = view.findings.recommendation
    if recommendation.advice == "do_not_rely":
        cause = recommendation.reason_code.parameters["cause"]
        assert isinstance(cause, Message)
        return [view.render_message(cause)]
    if recommendation.model == view.study.audited:
        return []
    sentences = [tr(_MITIGATED_GATE_TEXTS[recommendation.gate_with_fix])] if recommendation.gate_with_fix else []
    if any(review.levels_down for review in view.findings.reviews if review.model == recommendation.model):
        sentences.append(
            tr("It only levels down: no group has fewer false alerts.")
            if view.is_punitive
            else tr("It only levels down: no group has more {events} caught.")
        )
    if effect_sentences := list(_describe_mitigation_effects(view, recommendation.model)):
        sentences += [*effect_sentences, tr("These counts come from the test set.")]
    if recommendation.harm_not_excluded_codes:
        groups = list_patients_from_messages(view, recommendation.harm_not_excluded_codes)
        sentences.append(tr("For {groups}, it is not certain that the gain outweighs the cost.", groups=groups))
    return sentences


def _describe_mitigation_effects(view: ResultView, method: str) -> Iterator[str]:
    """Describe the changes in true and false positives under `method`.

    They are given for the harmed groups, for the groups with an established loss, and for all stays.
    """
    effects = view.index_comparisons()
    harmed_groups = [harmed.key for harmed in find_harmed_groups(view)][:_MAX_HARMED_GROUPS]
    reduced_groups = [
        (attribute, group)
        for attribute in dict.fromkeys([view.study.mitigated, *view.attributes])
        for group in view.list_groups(attribute)
        if _has_established_loss(view, effects, method, (attribute, group)) and (attribute, group) not in harmed_groups
    ]
    # A loss in another attribute's group is mostly the same patients again, so those groups are only named.
    described_groups = [key for key in reduced_groups if key[0] == view.study.mitigated][:_MAX_REDUCED_GROUPS]
    for key in harmed_groups + described_groups:
        if parameters := _format_group_effects(effects, method, *key):
            patients = describe_patients(view, *key)
            yield tr("In 1,000 stays of {group}, it catches {caught}, with {alerts}.", group=patients, **parameters)
    if named_groups := [key for key in reduced_groups if key not in described_groups]:
        groups = list_patients(view, named_groups)
        yield (
            tr("It also raises more false alerts for {groups}.", groups=groups)
            if view.is_punitive
            else tr("It also catches fewer {events} for {groups}.", groups=groups)
        )
    if parameters := _format_group_effects(effects, method, ALL, ALL):
        yield tr("In 1,000 stays overall it catches {caught}, with {alerts}.", **parameters)
    if gaining_groups := [
        key
        for key in harmed_groups
        if _has_established_loss(view, effects, method, key)
        and (change := effects.get_row(method, "net_benefit", *key))
        and (change.low or 0) > 0
    ]:
        yield tr(
            "With one caught {case} worth {count} false alerts, as the threshold implies, that is a net gain for "
            "{groups}.",
            count=format_change(1 / view.study.exchange_rate),
            groups=list_patients(view, gaining_groups),
        )


def _has_established_loss(view: ResultView, effects: MetricIndex[ModelDifference], method: str, key: GroupKey) -> bool:
    """Return whether `method` lowers the group's true positives or, if flags are punitive, raises its false ones."""
    row = effects.get_row(method, "false_alerts_per_1000" if view.is_punitive else "deaths_caught_per_1000", *key)
    if row is None or row.low is None or row.high is None:
        return False
    return row.low > 0 if view.is_punitive else row.high < 0


def _format_group_effects(
    effects: MetricIndex[ModelDifference], method: str, attribute: str, group: str
) -> dict[str, str]:
    """Return the `caught` and `alerts` parameters of a sentence, or an empty dict if either value is missing."""
    true_positives = effects.get_value(method, "deaths_caught_per_1000", attribute, group)
    false_positives = effects.get_value(method, "false_alerts_per_1000", attribute, group)
    if true_positives is None or false_positives is None:
        return {}
    return {
        "caught": format_true_positive_change(true_positives),
        "alerts": format_false_positive_change(false_positives),
    }


def format_true_positive_change(change: float) -> str:
    count, plural_number = _format_count_change(change)
    if not plural_number:
        return tr("as many {events}")
    if change > 0:
        return trn("{count} more {case}", "{count} more {events}", plural_number, count=count)
    return trn("{count} fewer {case}", "{count} fewer {events}", plural_number, count=count)


def format_false_positive_change(change: float) -> str:
    count, plural_number = _format_count_change(change)
    if not plural_number:
        return tr("as many false alerts")
    if change > 0:
        return trn("{count} more false alert", "{count} more false alerts", plural_number, count=count)
    return trn("{count} fewer false alert", "{count} fewer false alerts", plural_number, count=count)


def _format_count_change(change: float) -> tuple[str, int]:
    """Return the size of `change` as text, and 0, 1 or 2 for its grammatical number. A fraction is plural."""
    text = format_change(change)
    return text, {"0": 0, "1": 1}.get(text, 2)
