"""The tables that compare the mitigation methods with the audited model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from icu_fairness.report.formatting import MISSING_VALUE_TEXT, format_per_100, get_suppressed_label, join_with_and
from icu_fairness.report.i18n import tr
from icu_fairness.report.narrative.harm import find_harmed_groups
from icu_fairness.report.narrative.phrases import format_attribute_gates, quote_group_label
from icu_fairness.report.narrative.recommendation import (
    describe_deployment_requirements,
    format_false_positive_change,
    format_true_positive_change,
)
from icu_fairness.report.result_view import MetricIndex, MetricRowT, ResultView
from icu_fairness.report.tables import CONFUSION_METRICS, build_effect_cell, build_gap_table, build_metric_cells
from icu_fairness.report.text_table import TableCell, TextTable, make_cells
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import ALL, Findings, MitigationReview, ModelDifference, ModelSummary

_PAPER_GAP_LABELS = {
    "disparate_impact": translatable("DI"),
    "average_abs_odds_difference": translatable("AAOD"),
    "recall_gap": translatable("Recall gap"),
}
_PERFORMANCE_METRICS = ("accuracy", "recall", "precision", "f2", "auroc")
_STAGE_LABELS = {
    "score": translatable("score"),
    "baseline": translatable("baseline"),
    "pre": translatable("pre-processing"),
    "in": translatable("in-processing"),
    "post": translatable("post-processing"),
}
_STATUS_LABELS = {"skipped": translatable("skipped"), "failed": translatable("could not be fitted")}


class ComparisonGaps(NamedTuple):
    """The gap metrics, of one group against its reference, by which the methods are compared."""

    attribute: str
    group: str  # the non-reference group of the pair
    metrics: list[str]
    fails_gate: bool  # for the audited model


def select_comparison_gaps(view: ResultView) -> ComparisonGaps | None:
    """Select the failing gaps of the most severely harmed group, preferring a group of the mitigated attribute.

    If no gap fails the gate, select the `error_gap` of `view.focus_group`. Return None if there is no such group.
    """
    mitigated = view.study.mitigated
    # The methods have gaps only against the reference, and none in score coverage.
    method_gaps = [gap.name for gap in view.gap_definitions]
    for harmed in sorted(find_harmed_groups(view), key=lambda harmed: harmed.attribute != mitigated):
        if gaps := [row for row in harmed.gaps if not row.against and row.metric in method_gaps]:
            metrics = [row.metric for row in gaps if row.group == gaps[0].group]
            return ComparisonGaps(harmed.attribute, gaps[0].group, metrics, fails_gate=True)
    return ComparisonGaps(mitigated, view.focus_group, [view.error_gap], fails_gate=False) if view.focus_group else None


def list_compared_models(view: ResultView) -> list[ModelSummary]:
    """Return the audited model, the recommended method and its alternative, and then the other methods."""
    recommendation = view.findings.recommendation
    names = [view.study.audited, recommendation.model, recommendation.group_blind_model or recommendation.model]
    names += [name for name in view.models if name not in view.score_names]
    return [view.models[name] for name in dict.fromkeys(names)]


def build_comparison_table(view: ResultView) -> TextTable:
    """Build the "Fixes compared" table: each method's recall, flag rate and remaining gaps on the test set."""
    gaps = select_comparison_gaps(view)
    effects = view.index_comparisons()
    rows = []
    for model in list_compared_models(view):
        name_cell = TableCell(
            view.get_model_label(model.name),
            note=" ".join(describe_deployment_requirements(view, model.name)),
            badge=_get_model_badge(view, model),
        )
        if model.status != "ok":
            rows.append([name_cell, TableCell(_describe_fit_status(view, model))])
            continue
        row = [name_cell, *_build_recall_and_alert_cells(view, effects, model.name)]
        if gaps:
            row += [_build_gap_cell(view, model.name, metric, gaps) for metric in gaps.metrics]
        rows.append(row)
    columns = [tr("Method"), tr("{Events} caught"), tr("Alerts")]
    gap_labels = [view.definitions[metric].label for metric in gaps.metrics] if gaps else []
    if gaps and gaps.fails_gate:
        gap_labels = [tr("{gap}\n(failed the gate)", gap=label) for label in gap_labels]
    return TextTable(columns + gap_labels, rows, text_column_count=3)


def _build_gap_cell(view: ResultView, model: str, metric: str, gaps: ComparisonGaps) -> TableCell:
    row = view.test_metrics.get_row(model, metric, gaps.attribute, gaps.group)
    reason = view.render_message(row.reason_code) if row and row.reason_code else ""
    return replace(TableCell.from_metric(row, view.definitions[metric]), note=reason)


def build_comparison_caption(view: ResultView) -> str:
    caption = tr("Every method is scored on the same test set, so the figures differ a little from those above.")
    if gaps := select_comparison_gaps(view):
        caption += " " + _describe_compared_groups(view, gaps.attribute, gaps.group)
    if view.findings.fix_gaps:
        caption += " " + tr(
            "The test set is small, so a gap can be inconclusive here and still clear the fix's own gate below."
        )
    if any(harmed.is_recent for harmed in find_harmed_groups(view)):
        caption += " " + tr("They are of the whole test set, and not of the recent months alone.")
    return caption


def _get_model_badge(view: ResultView, model: ModelSummary) -> str:
    if model.name == view.study.audited:
        return tr("Audited")
    if model.name == view.findings.recommendation.model:
        return tr("Recommended")
    return tr("Best without a group") if model.name == view.findings.recommendation.group_blind_model else ""


def _describe_fit_status(view: ResultView, model: ModelSummary) -> str:
    reason = view.render_message(model.reason_code) if model.reason_code else ""
    return f"{tr(_STATUS_LABELS[model.status])}: {reason}"


def _build_recall_and_alert_cells(
    view: ResultView, effects: MetricIndex[ModelDifference], model: str
) -> list[TableCell]:
    """Return the recall and flag rate cells of `model`, with its changes from the audited model as notes."""

    def build_cell(metric: str, template: str, note: str) -> TableCell:
        row = view.test_metrics.get_row(model, metric)
        if row is None or row.value is None:
            return TableCell.from_metric(row)
        return TableCell(tr(template, share=format_per_100(row.value)), note=note)

    recall_note = alert_note = ""
    if (change := effects.get_value(model, "deaths_caught_per_1000")) is not None:
        recall_note = tr("{change} caught in 1,000 stays", change=format_true_positive_change(change))
    if (change := effects.get_value(model, "false_alerts_per_1000")) is not None:
        alert_note = tr("{change} in 1,000 stays", change=format_false_positive_change(change))
    return [
        build_cell("recall", translatable("Catches {share} of 100"), recall_note),
        build_cell("flag_rate", translatable("Flags {share} of 100 stays"), alert_note),
    ]


def build_fix_gap_tables(view: ResultView) -> Iterator[TextTable]:
    """Yield the gaps that decide the recommended method's own gate, for each entry of either model's gate."""
    recommendation, metric_index = view.findings.recommendation, MetricIndex(view.findings.fix_gaps)
    harmed_attributes = [harmed.attribute for harmed in find_harmed_groups(view)]
    for attribute in dict.fromkeys([*recommendation.gates_with_fix, *harmed_attributes]):
        if attribute != ALL:
            yield build_gap_table(view, metric_index, recommendation.model, attribute)


def describe_corrections(view: ResultView) -> Iterator[str]:
    for model in view.models.values():
        if sets := "; ".join(map(view.render_message, model.corrected_codes)):
            yield tr('"{fix}" corrects the risks of: {sets}.', fix=view.get_model_label(model.name), sets=sets)


def describe_fix_gates(view: ResultView) -> str:
    return format_attribute_gates(view.findings.recommendation.gates_with_fix) + "."


def build_methods_table(findings: Findings, omit_reasons: bool = False) -> TextTable:
    """Build the paper's Table I, with the methods' names in study.toml instead of their labels."""
    return build_paper_table(ResultView(findings), omit_reasons, format_model_name=str)


def build_compact_methods_table(view: ResultView) -> TextTable:
    """Build `build_methods_table`'s table for a terminal: without accuracy, F2 and the confusion matrix."""
    table = build_paper_table(view, omit_reasons=True, format_model_name=str, metrics=("recall", "precision", "auroc"))
    columns = table.columns[:-1]
    return TextTable(columns, [row[: len(columns)] for row in table.rows])


def build_paper_table(
    view: ResultView,
    omit_reasons: bool = False,
    format_model_name: Callable[[str], str] | None = None,
    metrics: Sequence[str] = _PERFORMANCE_METRICS,
) -> TextTable:
    """Build the paper's Table I: each model's `metrics` on the test set, and its gaps for `view.focus_group`.

    With `omit_reasons`, a model that was not fitted shows only its status. `format_model_name` defaults to
    `view.get_model_label`.
    """
    has_fitted_model = any(model.stage != "score" and model.status == "ok" for model in view.models.values())
    rows = []
    for model in view.models.values():
        name = (format_model_name or view.get_model_label)(model.name)
        if model.status != "ok":
            rows.append(make_cells(name, model.status if omit_reasons else _describe_fit_status(view, model)))
        elif has_fitted_model and view.test_metrics.get_row(model.name, "stays"):
            rows.append(_build_method_row(view, view.test_metrics, model, name, metrics))
        else:
            name = tr("{model} (all stays)", model=name) if has_fitted_model else name
            rows.append(_build_method_row(view, view.primary_metrics, model, name, metrics))
    return TextTable(_build_method_headers(view, metrics), rows)


def build_paper_threshold_table(view: ResultView) -> TextTable:
    """Build Table I at the paper's threshold of 0.5, for the models that output risks.

    The AUROC is omitted, because it does not depend on the threshold.
    """
    metric_index = MetricIndex(view.findings.paper_view)
    metrics = [name for name in _PERFORMANCE_METRICS if name != "auroc"]
    models = [model for model in view.models.values() if metric_index.get_row(model.name, "stays")]
    rows = [_build_method_row(view, metric_index, model, view.get_model_label(model.name), metrics) for model in models]
    return TextTable(_build_method_headers(view, metrics), rows)


def _build_method_headers(view: ResultView, metrics: Sequence[str]) -> list[str]:
    gap_labels = map(tr, _PAPER_GAP_LABELS.values() if view.focus_group else [])
    confusion_label = "\n".join(view.definitions[name].label for name in CONFUSION_METRICS)
    return [tr("Method"), *gap_labels, *(view.definitions[name].label for name in metrics), confusion_label]


def _build_method_row(
    view: ResultView, metric_index: MetricIndex[MetricRowT], model: ModelSummary, name: str, metrics: Sequence[str]
) -> list[TableCell]:
    row = [TableCell(name, note=tr(_STAGE_LABELS[model.stage]), key=model.name if model.label else "")]
    if view.focus_group:
        row += build_metric_cells(
            view, metric_index, model.name, _PAPER_GAP_LABELS, view.study.mitigated, view.focus_group
        )
    row += build_metric_cells(view, metric_index, model.name, metrics)
    confusion_counts = [cell.text for cell in build_metric_cells(view, metric_index, model.name, CONFUSION_METRICS)]
    is_suppressed = get_suppressed_label() in confusion_counts
    return [*row, TableCell(get_suppressed_label() if is_suppressed else "\n".join(confusion_counts))]


def build_methods_caption(view: ResultView) -> str:
    """Return the caption of the paper's Table I."""
    sentences = [
        tr("Every method is scored on the same test stays.") if view.findings.reviews else tr("No fix was tried.")
    ]
    if any(stay_count != 0 for group in view.findings.population for stay_count in group.without_score.values()):
        sentences.append(
            tr("A score, and what is compared with it as the audited model, counts only the stays that have it.")
        )
    if view.focus_group:
        sentences.append(_describe_compared_groups(view, view.study.mitigated, view.focus_group))
    return " ".join(sentences)


def _describe_compared_groups(view: ResultView, attribute: str, group: str) -> str:
    return tr(
        "The gaps are by {attribute}: {group} against {reference}.",
        attribute=attribute,
        group=quote_group_label(view, attribute, group),
        reference=quote_group_label(view, attribute, view.study.references[attribute]),
    )


def build_method_gap_table(view: ResultView, attribute: str, group: str) -> TextTable:
    """Build a table of the gaps of `group` on the test set, with one row per model and one column per gap metric."""
    gap_metrics = [gap.name for gap in view.gap_definitions]
    rows = []
    for model in view.models:
        if view.test_metrics.get_row(model, "stays"):
            cells = build_metric_cells(view, view.test_metrics, model, gap_metrics, attribute, group)
            rows.append([TableCell(view.get_model_label(model)), *cells])
    columns = [view.get_qualified_group_label(attribute, group), *(gap.label for gap in view.gap_definitions)]
    return TextTable(columns, rows)


def build_effects_table(view: ResultView, equal_load: bool) -> TextTable:
    """Build a table of the changes in true and false positives, by method and by group of the mitigated attribute."""
    effects = view.index_comparisons(equal_load)
    attribute = view.study.mitigated
    groups = view.list_groups(attribute)
    rows = [
        [
            TableCell(view.get_model_label(review.model)),
            *(build_effect_cell(effects, review.model, attribute, group) for group in groups),
        ]
        for review in view.findings.reviews
    ]
    return TextTable([tr("Method"), *(view.get_group_label(attribute, group) for group in groups)], rows)


def build_reviews_table(view: ResultView) -> TextTable:
    """Build a table of why each method was not recommended, and of its effects on the test set."""
    rows = []
    for review in view.findings.reviews:
        rejection_reason = view.render_message(review.why_not_code) if review.why_not_code else MISSING_VALUE_TEXT
        badge = _get_model_badge(view, view.models[review.model])
        name_cell = TableCell(view.get_model_label(review.model), badge=badge)
        remarks = " ".join(_iter_review_remarks(view, review)) or MISSING_VALUE_TEXT
        rows.append([name_cell, *make_cells(rejection_reason, remarks)])
    return TextTable([tr("Method"), tr("Why it was not chosen"), tr("On the test set")], rows, text_column_count=3)


def _iter_review_remarks(view: ResultView, review: MitigationReview) -> Iterator[str]:
    if review.gains_codes:
        yield tr("Net benefit rises for {groups}.", groups="; ".join(map(view.render_message, review.gains_codes)))
    if review.loses_codes:
        yield tr("Net benefit falls for {groups}.", groups="; ".join(map(view.render_message, review.loses_codes)))
    if review.levels_down:
        yield tr("It only levels down.")
    if review.harms_calibration:
        yield tr("It harms calibration.")
    if review.harms_attributes:
        yield tr("It does harm by {attributes}.", attributes=join_with_and(review.harms_attributes))
