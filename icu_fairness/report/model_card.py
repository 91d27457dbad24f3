"""Render the audit as a CHAI applied model card (XML, version 0.2). Unknown fields are marked as not stated."""

import json
import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from icu_fairness.report.formatting import format_count, format_date, join_with_and
from icu_fairness.report.i18n import tr, use_locale
from icu_fairness.report.narrative import facts
from icu_fairness.report.narrative.phrases import format_recent_window
from icu_fairness.report.narrative.summary import ReportSummary, build_summary
from icu_fairness.report.result_view import ResultView
from icu_fairness.types.result import ALL, Metric, Result

_XML_NAMESPACE = "https://mc.chai.org/v0.2/schema.xsd"
_PAPER_CITATION = {"author": "B. A. Osti and F. F. Brolesi", "title": "Imparcialidade", "howpublished": "UNICAMP"}
_NON_MARKDOWN_TAGS = ("ValueJson", "Bibliography")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>&|~]|^[#+=-]")  # once the text is on one line
_BIBTEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "{": r"\textbraceleft{}", "}": r"\textbraceright{}", "~": r"\~{}", "^": r"\^{}"}
    | {character: f"\\{character}" for character in "#$%&_"}
)
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_USEFULNESS_METRICS = ("recall", "precision", "alerts_per_100", "auroc", "net_benefit")
_RELIABILITY_METRICS = ("observed_expected", "calibration_slope", "brier")
_METRIC_JSON_FIELDS = {"withheld", "verdict", "worse_off", "fails_gate"}

# By tag, in the schema's order. A value is text, nested elements, a list of either, or None for "Not stated."
XmlElements = dict[str, Any]


def render_model_card(result: Result) -> str:
    with use_locale(result.study.event, result.study.language):
        view = ResultView(result)
        card = ElementTree.Element("AppliedModelCard", xmlns=_XML_NAMESPACE)
        _append_elements(card, _build_card_elements(result, view, build_summary(result, view)))
    ElementTree.indent(card)
    return ElementTree.tostring(card, encoding="utf-8", xml_declaration=True).decode() + "\n"


def _append_elements(parent: ElementTree.Element, elements: XmlElements) -> None:
    for tag, contents in elements.items():
        for content in contents if isinstance(contents, list) else [contents]:
            child = ElementTree.SubElement(parent, tag)
            if isinstance(content, dict):
                _append_elements(child, content)
            else:
                text = _INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", content or tr("Not stated."))
                child.text = text if tag in _NON_MARKDOWN_TAGS else _escape_markdown_syntax(text)


def _escape_markdown_syntax(text: str) -> str:
    """Unlike `escape_markdown`, leave ordinary punctuation alone, since the XML is also read as it is."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _build_bibliography(data_credit: str | None) -> str:
    entries = {"methods": _PAPER_CITATION | {"note": tr("The audit's methods")}}
    if data_credit:
        entries["data"] = {"title": tr("Data"), "note": data_credit}
    return "\n".join(_format_bibtex_entry(key, fields) for key, fields in entries.items())


def _format_bibtex_entry(key: str, fields: dict[str, str]) -> str:
    assignments = [f"{name} = {{{text.translate(_BIBTEX_ESCAPES)}}}" for name, text in fields.items()]
    return f"@misc{{{key}, {', '.join(assignments)}}}"


def _make_unstated_elements(*tags: str) -> XmlElements:
    return dict.fromkeys(tags)


def _build_card_elements(result: Result, view: ResultView, summary: ReportSummary) -> XmlElements:
    study = result.study
    audit_sentence = tr("Fairness audit {audit} of {date}.", audit=result.audit_id, date=format_date(result.created))
    advice = " ".join(summary.sections[tr("What to do")])
    harm_title = tr("Who is harmed")
    summary_sentences = [summary.synthetic_notice, audit_sentence, summary.conclusion, advice]
    if study.owner:
        summary_sentences.append(tr("Owner: {owner}.", owner=study.owner))
    limitations = [*map(view.render_message, result.notes_codes), *summary.open_questions, facts.describe_limitations()]
    return {
        "BasicInfo": {
            "ModelName": f"{study.name}: {view.get_model_label(study.audited)}",
            **_make_unstated_elements("ModelDeveloper", "DeveloperContact"),
        },
        "ReleaseInfo": _make_unstated_elements("ReleaseStage", "ReleaseDate", "ReleaseVersion", "GlobalAvailability"),
        "ModelSummary": {"Summary": " ".join(summary_sentences).strip(), "Keywords": {"Keyword": [tr("{event}")]}},
        "UsesAndDirections": {
            "IntendedUseAndWorkflow": study.purpose,
            "PrimaryIntendedUsers": None,
            "HowToUse": facts.describe_threshold_rule(view),
            "TargetedPatientPopulation": None,
            "CautionedOutOfScopeSettings": None if result.recommendation.advice == "keep" else advice,
        },
        "Warnings": {
            "KnownRisksAndLimitations": " ".join(limitations),
            "KnownBiasesOrEthicalConsiderations": f"{harm_title}: {' '.join(summary.sections[harm_title])}",
            "ClinicalRiskLevel": None,
        },
        "TrustIngredients": {
            "AISystemFacts": _build_system_facts(result, view, summary),
            "TransparencyInformation": _make_unstated_elements("FundingSource", "StakeholdersConsulted"),
        },
        "KeyMetrics": _build_key_metrics(view, summary),
        "Resources": _make_unstated_elements("PeerReviewedPublications", "PatientConsentOrDisclosure"),
        "Bibliography": _build_bibliography(study.credit),
    }


def _build_system_facts(result: Result, view: ResultView, summary: ReportSummary) -> XmlElements:
    training_size = tr("The training set has {stays} stays.", stays=format_count(result.cohort.train))
    training_elements: XmlElements = {
        "ModelType": facts.describe_model_type(view),
        "InputDataSource": ", ".join(table.table for table in result.flow.tables),
        "OutputAndInputDataTypes": tr("Features: {features}.", features=", ".join(result.study.features)),
        "DevelopmentDataCharacterization": f"{summary.synthetic_notice} {training_size}".strip(),
    }
    if result.study.audited in view.score_names:  # a score is computed elsewhere, so its training is unknown
        training_elements = _make_unstated_elements(*training_elements)
    mitigation_text = None
    if method_labels := [view.get_model_label(review.model) for review in result.reviews]:
        mitigation_text = tr(
            "The audit compared these fixes, and applied none: {fixes}.", fixes=join_with_and(method_labels)
        )
    decisions = [f"{format_date(decision.date)}, {decision.by}: {decision.text}" for decision in result.decisions]
    return {
        "OutcomesAndOutputs": tr("The outcome is {event}. The output is a score for each stay, and an alert."),
        **training_elements,
        "BiasMitigationApproaches": mitigation_text,
        "OngoingMaintenance": " ".join([*decisions, *summary.overdue_reviews]),
    }


def _build_key_metrics(view: ResultView, summary: ReportSummary) -> XmlElements:
    test_elements = {
        "TestType": tr("A retrospective audit of the hospital's own records."),
        "TestingDataDescription": f"{summary.synthetic_notice} {facts.describe_evaluated_counts(view)}".strip(),
        "ValidationProcessAndJustification": facts.describe_evaluation_set(view),
    }

    def build_key_metric(goal: str | None, rows: list[Metric], interpretation: str) -> XmlElements:
        results = {
            "MetricResult": list(_iter_metric_results(view, rows))
            or [{"Label": None, "ValueJson": json.dumps(_build_value_json(None))}]
        }
        return {"MetricGoal": goal, "Results": results, "Interpretation": interpretation, **test_elements}

    def build_overall_metric(metrics: tuple[str, ...]) -> XmlElements:
        rows = [row for row in view.audited_rows if row.attribute == ALL and row.metric in metrics]
        meanings = [f"{view.definitions[name].label}: {view.definitions[name].meaning}" for name in metrics]
        return build_key_metric(None, rows, " ".join(meanings))

    gap_rows = [
        row for row in view.audited_rows if row.attribute in view.attributes and view.definitions[row.metric].is_gap
    ]
    gap_rows += [row for row in view.gate_failures if row not in gap_rows]
    return {
        "UsefulnessUsabilityEfficacy": build_overall_metric(_USEFULNESS_METRICS),
        "FairnessEquity": build_key_metric(
            facts.describe_tolerances(view), gap_rows, " ".join([summary.verdict, *summary.findings])
        ),
        "SafetyReliability": build_overall_metric(_RELIABILITY_METRICS),
    }


def _iter_metric_results(view: ResultView, rows: list[Metric]) -> Iterator[XmlElements]:
    for row in rows:
        label = f"{view.definitions[row.metric].label}, {view.get_qualified_group_label(row.attribute, row.group)}"
        if row.attribute != ALL:
            compared_group = view.get_group_label(row.attribute, view.get_compared_group(row.key))
            label = tr("{attribute}, against {reference}", attribute=label, reference=compared_group)
        if row.side == "recent":
            label = tr("{attribute}, recent months ({months})", attribute=label, months=format_recent_window(view))
        json_fields = _build_value_json(row) | row.model_dump(include=_METRIC_JSON_FIELDS, exclude_defaults=True)
        yield {"Label": label, "ValueJson": json.dumps(json_fields, ensure_ascii=False)}


def _build_value_json(row: Metric | None) -> dict[str, str | float | None]:
    """Return the figure of `row` in the form of CHAI's examples."""
    if row is None or row.low is None:
        return {"kind": "single", "value": row.value if row else None}
    return {"kind": "estimate_ci", "estimate": row.value, "lower": row.low, "upper": row.high}
