"""Write the "Why" section: the features and sites that are associated with a failing gap."""

from icu_fairness.report.formatting import format_percent, format_range, get_suppressed_label, join_with_and
from icu_fairness.report.i18n import capitalize_first_letter, tr
from icu_fairness.report.narrative.harm import find_harmed_groups
from icu_fairness.report.narrative.patients import describe_patients
from icu_fairness.report.narrative.phrases import format_recent_window
from icu_fairness.report.narrative.sites import describe_site_finding, find_site_finding
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import TableCell, TextTable
from icu_fairness.types.messages import Code, translatable
from icu_fairness.types.result import GapExplanation, GapFactor, GapKey

_MAX_NAMED_FACTORS, _MAX_DESCRIBED_SITE_FINDINGS = 2, 2  # on the first screen
_LOW_RESIDUAL_SHARE, _HIGH_RESIDUAL_SHARE = 0.1, 0.9  # fractions of the gap
_GAP_PHRASES = {
    "recall_gap": translatable("the gap in missed {events}"),
    "false_positive_rate_gap": translatable("the gap in false alerts"),
    "disparate_impact": translatable("the gap in alerts"),
    "average_abs_odds_difference": translatable("the gap in mistakes"),
    "auroc_gap": translatable("the gap in telling who is at risk"),
    "observed_expected_ratio": translatable("the gap in the risks"),
}
_OPPOSITE_CODES = {
    Code.VALUES_ARE_HIGHER: Code.VALUES_ARE_LOWER,
    Code.VALUES_ARE_LOWER: Code.VALUES_ARE_HIGHER,
    Code.MORE_OFTEN_EMPTY: Code.LESS_OFTEN_EMPTY,
    Code.LESS_OFTEN_EMPTY: Code.MORE_OFTEN_EMPTY,
}


def describe_gap_attribution(view: ResultView) -> list[str]:
    """Say what the sites account for, and what the features do for the most severely harmed group."""
    findings = [finding for harmed in find_harmed_groups(view) if (finding := find_site_finding(view, harmed.key))]
    described_findings = [finding for finding in findings if finding.gap != "within_sites"] or findings[:1]
    site_sentences = [
        sentence
        for finding in described_findings[:_MAX_DESCRIBED_SITE_FINDINGS]
        for sentence in describe_site_finding(view, finding, describe_patients(view, finding.attribute, finding.group))
    ]
    return [*_describe_features(view), *dict.fromkeys(site_sentences)]


def _describe_features(view: ResultView) -> list[str]:
    explanation = _select_explanation(view)
    if explanation is None or explanation.remains is None:
        return []
    harmed_group, gap_phrase = find_harmed_groups(view)[0], tr(_GAP_PHRASES[explanation.metric])
    sentences = [tr("Nothing in the records is shown to account for {gap}.", gap=gap_phrase)]
    if explanation.factors:
        messages = [factor.description_code for factor in explanation.factors[:_MAX_NAMED_FACTORS]]
        if explanation.worse_off != harmed_group.group:  # "their" must refer to the harmed group
            messages = [
                item.model_copy(update={"code": _OPPOSITE_CODES.get(item.code, item.code)}) for item in messages
            ]
        factors = capitalize_first_letter(join_with_and(map(view.render_message, messages)))
        sentences = [tr("{factors}, which goes with {gap} but need not be its cause.", factors=factors, gap=gap_phrase)]
    sentences.append(_describe_residual_share(explanation.remains))
    if (
        explanation.factors
        and _has_residual_miscalibration(view, explanation)
        and not (harmed_group.is_overpredicted or view.is_punitive)
    ):
        sentences.append(tr("They are not simply less ill: even with like records, their risk is understated."))
    return sentences


def list_suspect_features(view: ResultView) -> list[str]:
    """Return the labels of the features in "Why" that seem to be recorded differently for the harmed group.

    Those are missing more or less often, or else differ although the patients' true risk does not differ with them.
    """
    if (explanation := _select_explanation(view)) is None:
        return []
    codes = {Code.MORE_OFTEN_EMPTY, Code.LESS_OFTEN_EMPTY}
    if _has_residual_miscalibration(view, explanation):
        codes |= {Code.VALUES_ARE_HIGHER, Code.VALUES_ARE_LOWER}
    messages = [factor.description_code for factor in explanation.factors[:_MAX_NAMED_FACTORS]]
    features = dict.fromkeys(str(message.parameters["feature"]) for message in messages if message.code in codes)
    return [view.get_column_label(feature) for feature in features]


def _select_explanation(view: ResultView) -> GapExplanation | None:
    """Select the most harmed group's `error_gap`, or else its worst gap. None if the sites account for it."""
    if not (harmed_groups := find_harmed_groups(view)):
        return None
    if (finding := find_site_finding(view, harmed_groups[0].key)) and finding.gap == "between_sites":
        return None
    key = harmed_groups[0].gaps[0].key
    return _find_explanation(view, key._replace(metric=view.error_gap)) or _find_explanation(view, key)


def _find_explanation(view: ResultView, key: GapKey) -> GapExplanation | None:
    return next((entry for entry in view.findings.explanations if entry.key == key and entry.remains is not None), None)


def _has_residual_miscalibration(view: ResultView, explanation: GapExplanation) -> bool:
    calibration = _find_explanation(view, explanation.key._replace(metric="observed_expected_ratio"))
    return calibration is not None and calibration.worse_off == explanation.worse_off and (calibration.low or 0) > 0


def _describe_residual_share(share: float) -> str:
    if share < _LOW_RESIDUAL_SHARE:
        return tr("Among patients with like records, little or none of the gap remains.")
    if share > _HIGH_RESIDUAL_SHARE:
        return tr("Among patients with like records, nearly all of the gap remains.")
    return tr("Among patients with like records, about {share} of the gap remains.", share=format_percent(share))


def build_attribution_table(view: ResultView) -> TextTable:
    """Build a table with one row per explained gap. Intersections are listed only if no single attribute fails."""
    explanations = [entry for entry in view.findings.explanations if entry.attribute in view.attributes]
    rows = []
    for explanation in explanations or view.findings.explanations:
        gap_cell = TableCell(view.definitions[explanation.metric].label)
        rows.append([_build_group_cell(view, explanation), gap_cell, *_build_attribution_cells(view, explanation)])
    columns = [tr("Served worse"), tr("Gap"), tr("What carries it"), tr("Remains among comparable patients")]
    return TextTable(columns, rows, text_column_count=3)


def _build_group_cell(view: ResultView, explanation: GapExplanation) -> TableCell:
    attribute, worse_group = explanation.attribute, explanation.worse_off
    better_group = view.get_compared_group(explanation.key) if worse_group == explanation.group else explanation.group
    note = tr("against {better}", better=view.get_group_label(attribute, better_group))
    if explanation.side == "recent":
        note += f" ({format_recent_window(view)})"
    return TableCell(view.get_qualified_group_label(attribute, worse_group), note=note)


def _build_attribution_cells(view: ResultView, explanation: GapExplanation) -> list[TableCell]:
    if explanation.remains is None:
        return [TableCell(get_suppressed_label() if explanation.withheld else tr("There are too few stays to tell."))]
    factors = " ".join(_describe_factor(view, factor) for factor in explanation.factors)
    residual_cell = TableCell(format_percent(explanation.remains), _format_share_interval(explanation))
    return [TableCell(factors or tr("No feature is shown to.")), residual_cell]


def _describe_factor(view: ResultView, factor: GapFactor) -> str:
    description = capitalize_first_letter(view.render_message(factor.description_code))
    return f"{description}: {format_percent(factor.share)} ({_format_share_interval(factor)})."


def _format_share_interval(share: GapExplanation | GapFactor) -> str:
    return format_range(format_percent(share.low), format_percent(share.high))
