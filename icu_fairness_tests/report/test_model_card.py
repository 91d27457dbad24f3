import json

import pytest
from lxml import etree

from icu_fairness.report.model_card import render_model_card
from icu_fairness_support.public_data import DATA_DIRECTORY
from icu_fairness_support.reports import audit_stays
from icu_fairness_support.studies import generate_stays, get_metric_row

# The card's schema imports the XML Signature schema by URL. A card has no signature, so this stub replaces it.
_SIGNATURE_SCHEMA = """<schema xmlns="http://www.w3.org/2001/XMLSchema"
targetNamespace="http://www.w3.org/2000/09/xmldsig#"><element name="Signature"/></schema>"""


class SignatureSchemaResolver(etree.Resolver):
    def resolve(self, url, public_id, context):
        return self.resolve_string(_SIGNATURE_SCHEMA, context) if "xmldsig" in url else None


@pytest.fixture(scope="module")
def card_schema():
    path = DATA_DIRECTORY / "chai-model-card" / "schema.xsd"
    if not path.exists():
        pytest.skip(f"{path} does not exist; set ICU_FAIRNESS_DATA to the directory that holds chai-model-card")
    parser = etree.XMLParser()
    parser.resolvers.add(SignatureSchemaResolver())
    return etree.XMLSchema(etree.parse(path, parser))


@pytest.fixture(scope="module")
def demo_card(audited_demo):
    demo_directory, _ = audited_demo
    return etree.parse(demo_directory / "reports" / "model-card.xml")


@pytest.fixture(
    scope="module", params=[{"language": "pt-BR"}, {"name": "A \uffff & <b>"}], ids=["pt-BR", "invalid XML"]
)
def tiny_score_card(request):
    return etree.fromstring(render_model_card(audit_stays(generate_stays(30), **request.param).result).encode())


def test_demo_card_matches_schema(demo_card, card_schema):
    card_schema.assertValid(demo_card)


def test_demo_card_has_result_metrics(demo_card, demo_result):
    metrics = {
        element.findtext("{*}Label"): json.loads(element.findtext("{*}ValueJson"))
        for element in demo_card.iter("{*}MetricResult")
    }
    gap = get_metric_row(demo_result, "recall_gap", "sex", "male")
    expected_gap = {"kind": "estimate_ci", "estimate": gap.value, "lower": gap.low, "upper": gap.high}
    expected_gap |= gap.model_dump(include={"verdict", "fails_gate", "worse_off"})
    assert metrics["Recall, all stays"]["estimate"] == get_metric_row(demo_result, "recall").value
    assert metrics["Recall gap, sex: male, against female"] == expected_gap
    assert metrics["Recall gap, sex: unknown, against female"] == {"kind": "single", "value": None, "withheld": True}


def test_bibliography_is_bibtex_with_escaped_credit(undecided_audit):
    result = undecided_audit.result
    study = result.study.model_copy(update={"credit": "100% of {A} & B"})
    card = etree.fromstring(render_model_card(result.model_copy(update={"study": study})).encode())
    methods_entry, data_entry = card.findtext("{*}Bibliography").splitlines()
    assert methods_entry.startswith("@misc{methods, author = {B. A. Osti and F. F. Brolesi}, title = ")
    assert data_entry == r"@misc{data, title = {Data}, note = {100\% of \textbraceleft{}A\textbraceright{} \& B}}"


def test_demo_card_has_synthetic_notice_and_purpose(demo_card, demo_result):
    assert demo_card.findtext(".//{*}Summary").startswith("Synthetic data")
    assert demo_card.findtext(".//{*}IntendedUseAndWorkflow") == demo_result.study.purpose


@pytest.mark.parametrize("tag", ["FundingSource", "ClinicalRiskLevel"])
def test_unknown_field_is_not_stated(demo_card, tag):
    assert demo_card.findtext(f".//{{*}}{tag}") == "Not stated."


def test_tiny_score_card_matches_schema(tiny_score_card, card_schema):
    card_schema.assertValid(tiny_score_card)


def test_score_card_does_not_state_model_type(tiny_score_card):
    not_stated_text = tiny_score_card.findtext(".//{*}FundingSource")
    assert tiny_score_card.findtext(".//{*}ModelType") == not_stated_text
