"""Markup in a study's name or a group's label stays literal text in every output format."""

import csv

import pytest
from lxml import etree
from markdown_it import MarkdownIt

from icu_fairness.report.method_tables import build_methods_table
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.storage.history import load_latest_result
from icu_fairness_support.reports import open_report
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays, invoke_cli

SCRIPT_TAG = "<script>alert(1)</script>"
MARKUP_LABELS = [SCRIPT_TAG, "=1+1", "$\\bad{$ [red]x[/red]", "![a](http://localhost:9/a)|\x1b[2j"]


@pytest.fixture(scope="module")
def markup_study(tmp_path_factory):
    """A study named SCRIPT_TAG, in which four fifths of the stays are in harmed groups with MARKUP_LABELS."""
    rows = generate_stays(4000)
    has_markup = rows.index % 5 > 0
    rows["sex"] = rows["sex"].mask(has_markup, [MARKUP_LABELS[index % 5 - 1] for index in rows.index])
    rows.loc[has_markup, "risk"] /= 20
    study_directory = StudyDirectory(tmp_path_factory.mktemp("markup"))
    study_directory.write_extract("2024-01", rows)
    return study_directory.update_settings(**SCORE_ONLY, name=SCRIPT_TAG, audit={"methods": ["group_thresholds"]})


@pytest.fixture(scope="module")
def terminal_output(markup_study):
    return "".join(invoke_cli(command, markup_study.path).output for command in ("audit", "history"))


@pytest.fixture(scope="module")
def workspace(markup_study, terminal_output):
    """The study's workspace, after `terminal_output` has run the audit."""
    return markup_study.workspace


def test_terminal_prints_markup_literally_and_strips_escape_sequences(terminal_output):
    assert SCRIPT_TAG in terminal_output
    assert "[red]x[/red]" in terminal_output
    assert "\x1b[2j" not in terminal_output


def test_page_escapes_group_labels(workspace, browser):
    page = open_report(browser, workspace.reports_directory / "latest.html")
    assert page.locator("script").count() == 0
    text = page.inner_text("body")
    assert [label for label in MARKUP_LABELS[:3] if label not in text] == []


def test_index_page_escapes_study_name(workspace, browser):
    assert open_report(browser, workspace.reports_directory / "index.html").inner_text("h1") == SCRIPT_TAG


def test_model_card_escapes_markdown(workspace):
    card = etree.parse(workspace.reports_directory / "model-card.xml")
    rendered_html = MarkdownIt().render(card.findtext(".//{*}ModelName") + card.findtext(".//{*}Summary"))
    assert rendered_html.startswith("<p>&lt;script&gt;alert(1)&lt;/script&gt;")
    assert "<img" not in rendered_html


def test_csv_files_escape_formulas(workspace):
    cells = set()
    for path in workspace.reports_directory.glob("latest*.csv"):
        with path.open(newline="") as file:
            cells |= {cell for row in csv.reader(file) for cell in row}
    assert "'=1+1" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_markdown_escapes_tags_and_images(workspace):
    result = load_latest_result(workspace)
    markdown = build_english_summary(result).to_markdown() + "\n\n" + build_methods_table(result).to_markdown()
    rendered_html = MarkdownIt().enable("table").render(markdown)
    assert "&lt;script&gt;" in rendered_html
    assert "<script" not in rendered_html
    assert "<img" not in rendered_html
