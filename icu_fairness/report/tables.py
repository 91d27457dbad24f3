"""The tables of the cohort, and of the audited model's performance and gaps."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from icu_fairness.report.formatting import (
    format_count,
    format_general_number,
    format_integer,
    format_number,
    format_percent,
    format_range,
    format_signed_change,
    get_suppressed_label,
)
from icu_fairness.report.i18n import tr
from icu_fairness.report.result_view import MetricIndex, MetricRowT, ResultView
from icu_fairness.report.text_table import TableCell, TextTable, make_cells
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import (
    ALL,
    Attrition,
    GroupPopulation,
    GroupSize,
    Metric,
    ModelDifference,
    PrivacyFindings,
    Site,
    Subgroup,
)

CONFUSION_METRICS = ("true_negatives", "false_positives", "false_negatives", "true_positives")
_ADJUSTED_GAP_TEXTS = {
    "calibrated": translatable("if calibrated: {gap}"),
    "at_equal_score": translatable("at equal score: {gap}"),
}
_ADJUSTED_FIELD_SUFFIXES = {"value": "", "low": "_low", "high": "_high"}
_OVERALL_METRICS = (
    "recall",
    "precision",
    "alerts_per_100",
    "auroc",
    "observed_expected",
    "calibration_slope",
    "net_benefit",
)


def build_attrition_table(attrition: Attrition) -> TextTable:
    """Build a table of how many rows of each input table were read, deduplicated and excluded from the cohort."""
    rows = []
    for table in attrition.tables:
        if table.table == attrition.lead_table:
            excluded_count = format_count(attrition.left_out)
        else:
            excluded_count = format_count(table.unmatched) if table.linked else tr("not traced")
        counts = map(format_count, (table.files, table.read, table.repeated, table.replaced, table.kept))
        rows.append(make_cells(table.table, *counts, excluded_count))
    columns = [tr("Table"), tr("Files"), tr("Rows read"), tr("Repeated"), tr("Replaced by later"), tr("Kept")]
    return TextTable([*columns, tr("Not in the cohort")], rows)


def build_population_table(view: ResultView) -> TextTable:
    """Build a table of each group's counts over the whole cohort. Intersections are excluded."""

    def build_row(group: GroupPopulation) -> list[TableCell]:
        label = view.get_qualified_group_label(group.attribute, group.group)
        if group.withheld:
            return make_cells(label, get_suppressed_label())
        row = make_cells(label, *map(format_count, (group.patients, group.stays, group.deaths, group.pending)))
        if view.study.features:
            row.append(TableCell(format_percent(group.empty_share)))
        return row + [TableCell(format_count(group.without_score[score])) for score in view.score_names]

    columns = [tr("Group"), tr("Patients"), tr("Stays"), tr("{Events}"), tr("Pending")]
    if view.study.features:
        columns.append(tr("Empty cells"))
    columns += [tr("Without {score}", score=score) for score in view.score_names]
    groups = [group for group in view.findings.population if group.attribute in (ALL, *view.attributes)]
    return TextTable(columns, [build_row(group) for group in groups])


def build_group_size_table(groups: list[GroupSize]) -> TextTable:
    """Build the table of group sizes that `check` prints. Terminal output is English, so it is not translated."""
    rows = []
    for group in groups:
        counts = map(format_count, (group.stays, group.deaths, group.judged_deaths))
        margin = f"\N{PLUS-MINUS SIGN}{group.recall_gap_margin:.2f}" if group.recall_gap_margin else ""
        label = "all stays" if group.attribute == ALL else f"{group.attribute}: {group.group}"
        rows.append(make_cells(label, *counts, margin))
    return TextTable(["Group", "Stays", tr("{Events}"), tr("{Events} to judge by"), "Recall gap known to"], rows)


def build_group_performance_table(view: ResultView, attribute: str) -> TextTable:
    """Build a table of the audited model's non-gap metrics, with one row per group of `attribute`.

    The columns come from `view.definitions`, so a new metric needs no change here.
    """
    model, groups = view.study.audited, view.list_groups(attribute)
    metrics = [
        metric
        for metric in view.definitions.values()
        if not metric.is_gap and (attribute == ALL or metric.name not in CONFUSION_METRICS)
    ]
    metric_names = [metric.name for metric in metrics]
    rows = []
    for group in groups:
        stay_count = view.primary_metrics.get_value(model, "stays", attribute, group)
        cells = build_metric_cells(view, view.primary_metrics, model, metric_names, attribute, group)
        if not stay_count:
            cells = make_cells(get_suppressed_label() if stay_count is None else tr("no stays among those judged here"))
        rows.append([TableCell(view.get_group_label(attribute, group)), *cells])
    return TextTable([tr("Group"), *(metric.label for metric in metrics)], rows)


def build_overall_performance_table(view: ResultView) -> TextTable:
    """Build a table of the main metrics over all stays, for the audited model and each score."""
    models = dict.fromkeys([view.study.audited, *view.score_names])
    rows = []
    for model in models:
        cells = build_metric_cells(view, view.primary_metrics, model, _OVERALL_METRICS)
        rows.append([TableCell(view.get_model_label(model)), *cells])
    return TextTable([tr("Model"), *(view.definitions[name].label for name in _OVERALL_METRICS)], rows)


def build_gap_table(view: ResultView, metric_index: MetricIndex[Metric], model: str, attribute: str) -> TextTable:
    """Build a table of the gaps of `model`, with one row per non-reference group and one column per gap metric."""
    rows, gaps = [], view.audited_gap_definitions if model == view.study.audited else view.gap_definitions
    for group in view.list_groups(attribute):
        label = view.get_group_label(attribute, group)
        gap_rows = [metric_index.get_row(model, gap.name, attribute, group) for gap in gaps]
        if not any(gap_rows):
            continue
        if all(row and row.withheld and not row.verdict for row in gap_rows):
            reason = next((view.render_message(row.reason_code) for row in gap_rows if row and row.reason_code), None)
            rows.append(make_cells(label, f"{get_suppressed_label()}. {reason}" if reason else get_suppressed_label()))
        elif metric_index.get_value(model, "stays", attribute, group) == 0 and not any(
            row and row.fails_gate for row in gap_rows
        ):
            rows.append(make_cells(label, tr("no stays among those judged here")))
        else:
            cells = (
                replace(TableCell.from_metric(row, gap), note="\n".join(_iter_gap_notes(view, row)))
                for row, gap in zip(gap_rows, gaps, strict=True)
            )
            rows.append([TableCell(label), *cells])
    header = tr("Against {reference}", reference=view.get_reference_label(attribute))
    return TextTable([header, *(gap.label for gap in gaps)], rows)


def build_pair_gap_table(view: ResultView) -> TextTable:
    """Build a table of the gaps against a group other than the reference. Intersections come last."""
    rows = []
    for row in sorted(view.findings.pair_gaps, key=lambda row: row.attribute not in view.attributes):
        gap, period = view.definitions[row.metric], tr("Recent months") if row.side == "recent" else ""
        rows.append(
            [
                TableCell(view.get_qualified_group_label(row.attribute, row.group), note=period),
                *make_cells(view.get_group_label(row.attribute, view.get_compared_group(row.key)), gap.label),
                replace(TableCell.from_metric(row, gap), note="\n".join(_iter_gap_notes(view, row))),
            ]
        )
    return TextTable([tr("Group"), tr("Against"), tr("Gap"), tr("Result")], rows, text_column_count=3)


def _iter_gap_notes(view: ResultView, row: Metric | None) -> Iterator[str]:
    if row is None:
        return
    if row.worse_off and (row.verdict != "within" or row.fails_gate):
        other_group_text = tr("worse for the other group") if row.against else tr("worse for the reference")
        yield tr("worse for this group") if row.worse_off == row.group else other_group_text
    if row.fails_gate:
        yield tr("fails the gate")
    elif row.gate == "passed" and row.verdict != "within":
        yield tr("excused by calibration") if row.at_equal_score is None else tr("cleared at equal score")
    for field, template in _ADJUSTED_GAP_TEXTS.items():
        figures = {name: getattr(row, field + suffix) for name, suffix in _ADJUSTED_FIELD_SUFFIXES.items()}
        is_repeated = field == "at_equal_score" and view.models[row.model].in_points
        if figures["value"] is not None and not is_repeated:
            cell = TableCell.from_metric(row.model_copy(update=figures), view.definitions[row.metric])
            yield tr(template, gap=cell.text)
            if cell.interval:
                yield f"({cell.interval})"
    if row.verdict == "inconclusive" and row.more_deaths and row.gate != "passed":
        yield tr("{events} still needed: about {count}", count=format_integer(row.more_deaths))
    if row.reason_code:
        yield view.render_message(row.reason_code)


def build_case_mix_table(view: ResultView, attribute: str) -> TextTable:
    """Build a table of each group's event rate and its share of stays in the top band of other attributes."""
    groups = [group for group in view.findings.population if group.attribute == attribute and group.stays]
    banded_attributes = [name for name in groups[0].top_band_shares if name != attribute] if groups else []
    columns = [tr("Case mix, whole cohort"), tr("Stays"), tr("Rate of {event}")]
    for name in banded_attributes:
        top_band = next((band for band in view.list_groups(name) if band.endswith("+")), None)
        columns.append(name + " " + (view.get_group_label(name, top_band) if top_band else tr("highest band")))
    rows = []
    for group in groups:
        shares = [group.death_rate, *(group.top_band_shares[name] for name in banded_attributes)]
        share_texts = (get_suppressed_label() if share is None else format_percent(share) for share in shares)
        rows.append(make_cells(view.get_group_label(attribute, group.group), format_count(group.stays), *share_texts))
    return TextTable(columns, rows)


def build_privacy_table(privacy: PrivacyFindings) -> TextTable:
    """Build a table with one row per epsilon, and a last row for the non-private model."""
    points = [*privacy.privacy_curve, privacy.privacy.non_private] if privacy.privacy else []
    labels_by_metric = {"accuracy": tr("Accuracy"), "auroc": tr("AUROC"), "recall": tr("Recall")}
    rows = []
    for point in points:
        metric_index = MetricIndex(point.figures)
        epsilon = format_general_number(point.epsilon) if point.epsilon else tr("no noise")
        cells = [TableCell.from_metric(metric_index.get_row("private", metric)) for metric in labels_by_metric]
        rows.append([TableCell(epsilon), *cells])
    return TextTable([tr("Epsilon"), *labels_by_metric.values()], rows)


def build_metric_cells(
    view: ResultView,
    metric_index: MetricIndex[MetricRowT],
    model: str,
    metrics: Iterable[str],
    attribute: str = ALL,
    group: str = ALL,
) -> list[TableCell]:
    return [
        TableCell.from_metric(metric_index.get_row(model, name, attribute, group), view.definitions[name])
        for name in metrics
    ]


def build_observed_expected_row(name_cell: TableCell, counts: Subgroup | Site) -> list[TableCell]:
    """Return the name, stays, observed and expected events, and their ratio."""
    if counts.expected is None:
        return [name_cell, TableCell(get_suppressed_label())]
    cells = make_cells(format_count(counts.stays), format_count(counts.observed), format_integer(counts.expected))
    interval = "" if counts.low is None else format_range(format_number(counts.low), format_number(counts.high))
    return [name_cell, *cells, TableCell(format_number(counts.observed_expected), interval)]


def build_effect_cell(
    comparison_index: MetricIndex[ModelDifference], model: str, attribute: str, group: str
) -> TableCell:
    """Return the change in true positives per 1,000 stays, with the change in false positives as its note."""
    true_positives = comparison_index.get_row(model, "deaths_caught_per_1000", attribute, group)
    false_positives = comparison_index.get_row(model, "false_alerts_per_1000", attribute, group)
    if true_positives is None or true_positives.value is None or false_positives is None:
        return TableCell.from_metric(true_positives)
    note = tr("false alerts: {change}", change=_format_effect(false_positives))
    return TableCell(_format_effect(true_positives), note=note)


def _format_effect(row: ModelDifference) -> str:
    value, low, high = (format_signed_change(number or 0) for number in (row.value, row.low, row.high))
    return f"{value} ({format_range(low, high)})"
