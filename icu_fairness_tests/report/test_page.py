"""The page's tables, charts, glossary and size limit."""

import re

import pytest
from lxml import html

from icu_fairness.report import page as page_module
from icu_fairness.report.formatting import format_per_100
from icu_fairness_support.audits import audit_without_dagster
from icu_fairness_support.reports import audit_stays, get_element_text, open_report
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays

TECHNICAL_TERMS = (
    "attribute|baseline|bedside|breach|calibrated|case mix|cohort|differential privacy|epsilon|feature|fingerprint|"
    "fold|gate|inconclusive|intersection|learner|log-loss|net benefit|parity|pending|post-processing|reference|"
    "sensitivity|test set|threshold|tolerance|training set|undefined|withheld"
)


@pytest.fixture(scope="module")
def comparison_rows(harmed_reference_audit):
    """The cell texts of the comparison table: the header, the audited model and the recommended method."""
    table = html.fromstring(harmed_reference_audit.to_html()).get_element_by_id("comparison")
    header, audited, recommended, _ = ([get_element_text(cell) for cell in row] for row in table.iter("tr"))
    return header, audited, recommended


@pytest.fixture(scope="module")
def demo_page(demo_audit):
    return html.parse(demo_audit.report).getroot()


@pytest.fixture(scope="module")
def chart_titles(demo_page):
    return {get_element_text(caption) for caption in demo_page.iter("figcaption")}


def test_comparison_marks_audited_and_recommended_models(comparison_rows):
    _, audited, recommended = comparison_rows
    assert audited[0].startswith("Audited")
    assert recommended[0].startswith("Recommended Risks corrected")


def test_comparison_has_column_for_failing_gap(comparison_rows):
    header, _, _ = comparison_rows
    assert header[1:4] == ["Deaths caught", "Alerts", "Recall gap (failed the gate)"]


def test_comparison_has_test_set_metrics(comparison_rows, harmed_reference_audit):
    _, _, recommended = comparison_rows
    expected = {
        (row.metric, row.group): row.value
        for row in harmed_reference_audit.result.metrics
        if (row.model, row.side) == ("group_recalibration", "test")
    }
    assert recommended[1].startswith(f"Catches {format_per_100(expected['recall', 'all'])} of 100")
    assert recommended[2].startswith(f"Flags {format_per_100(expected['flag_rate', 'all'])} of 100 stays")
    assert float(recommended[3].split()[0].replace("\N{MINUS SIGN}", "-")) == round(expected["recall_gap", "female"], 2)


def test_demo_has_paper_figures(chart_titles):
    intersection = "sex \N{MULTIPLICATION SIGN} age"
    assert {f"Patients by {intersection}", f"Deaths by {intersection}", "Accuracy against epsilon"} < chart_titles


@pytest.mark.parametrize("attribute", ["sex", "age"])
def test_demo_has_trend_and_threshold_charts(chart_titles, attribute):
    expected = {f"Deaths caught by {attribute}, over time", f"Sensitivity by {attribute}", f"Alerts by {attribute}"}
    assert expected < chart_titles


def test_demo_has_paper_table_with_row_per_model(demo_page, demo_result):
    table = demo_page.get_element_by_id("papers-table")
    assert "DI AAOD" in get_element_text(table)
    assert len(table.findall(".//tbody/tr")) == len(demo_result.models)


def test_paper_table_is_absent_without_methods(undecided_audit):
    assert "papers-table" not in undecided_audit.to_html()


def test_group_has_one_color_in_every_chart(demo_page):
    colors = {(item.text_content(), item[0].get("class")) for item in demo_page.xpath("//ul[@class='legend']/li")}
    assert {"male", "female", "75+"} <= set(dict(colors))
    assert len(colors) == len(dict(colors))


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ({"threshold": 0.125}, "flagged at 0.125 risk or above"),
        ({"threshold": 12.5, "scale": "percent"}, "flagged at 12.5% risk or above"),
        ({"threshold": 92.7, "scale": "percent", "higher_is": "safer"}, "flagged at a score of 92.7% or below"),
    ],
)
def test_threshold_is_exact_and_on_scale_of_score(score, expected):
    rows = generate_stays(300)
    rows["risk"] = (1 - rows["risk"] if "higher_is" in score else rows["risk"]) * (100 if "scale" in score else 1)
    assert expected in audit_stays(rows, **score).to_html()


def test_chart_omits_count_that_rounding_distorts():
    """The model misses 2 of the 11 deaths of each sex, which would be rounded to 5 of 10."""
    rows = generate_stays(200).assign(sex=["F", "M"] * 100, outcome=["death"] * 22 + ["home"] * 178)
    rows["risk"] = [0.1] * 4 + [0.5] * 60 + [0.05] * 136
    chart_text = get_element_text(html.fromstring(audit_stays(rows).to_html()).find(".//header//figure"))
    assert " 18 (" in chart_text
    assert "5 of 10" not in chart_text


def test_glossary_defines_technical_terms_and_column_headers(demo_page):
    terms = set(TECHNICAL_TERMS.split("|"))
    assert set(re.findall(TECHNICAL_TERMS, get_element_text(demo_page).lower())) == terms
    headers = demo_page.xpath("//*[@id='papers-table' or @id='comparison']//thead//th")
    header_words = {word for cell in headers for word in re.findall(r"\w+", get_element_text(cell).lower())}
    glossary = "; ".join(map(get_element_text, demo_page.xpath("//h2[@id='glossary']/following::dl[1]/dt"))).lower()
    assert [term for term in terms | (header_words - {"caught", "the"}) if term not in glossary] == []


def test_demo_is_below_size_limit(demo_audit):
    assert demo_audit.report.stat().st_size < 2_000_000


def test_oversized_page_omits_sections_with_notice(demo_audit, monkeypatch):
    full_html = demo_audit.to_html()
    monkeypatch.setattr(page_module, "MAX_PAGE_BYTES", len(full_html.encode()) - 1)
    reduced_html = demo_audit.to_html()
    assert len(reduced_html) < len(full_html)
    assert "left out here" in reduced_html
    assert "left out here" not in full_html


def test_fully_suppressed_study_gets_page(tmp_path, browser):
    study_directory = StudyDirectory(tmp_path).update_settings(**SCORE_ONLY)
    study_directory.update_settings(cohort={"date": "day"}, audit={"methods": None})
    study_directory.write_extract("2024-01", generate_stays(30))
    page = open_report(browser, audit_without_dagster(tmp_path).report)
    assert "Undecided" in page.inner_text(".gate")
    assert "Deaths: withheld" in page.inner_text(".meta")
