"""The committee's decisions, their overdue reviews, and the index page that lists every audit."""

from datetime import date, datetime, timedelta
from types import SimpleNamespace

import pytest
from lxml import html

import icu_fairness
from icu_fairness.study import decisions
from icu_fairness_support.reports import add_score_bias, get_element_text
from icu_fairness_support.studies import (
    SCORE_ONLY,
    StudyDirectory,
    build_study,
    generate_stays,
    get_deterministic_fields,
)


def get_relative_date(day_offset):
    return date.today() + timedelta(day_offset)


def make_decision(day_offset, review_offset=None):
    """Return an entry of `decisions`. The offsets are in days from today."""
    decision = {"date": get_relative_date(day_offset), "by": "AI committee", "text": "Keep it."}
    return decision if review_offset is None else decision | {"review_by": get_relative_date(review_offset)}


@pytest.mark.parametrize(
    ("entries", "expected_overdue"),
    [
        pytest.param([make_decision(-100)], [False], id="no review date"),
        pytest.param([make_decision(-100, 5)], [False], id="future review date"),
        pytest.param([make_decision(-100, -5)], [True], id="past review date"),
        pytest.param([make_decision(-100, -5), make_decision(-50)], [False, True], id="unrelated decision"),
        pytest.param([make_decision(-100, -5), make_decision(-3)], [False, False], id="late review"),
        pytest.param([make_decision(-100, -5), make_decision(-20, 90)], [False, False], id="early review"),
        pytest.param([make_decision(-100, -5), make_decision(10, 90)], [False, True], id="future decision"),
    ],
)
def test_review_is_overdue_until_later_decision_supersedes_it(entries, expected_overdue):
    study = build_study(decisions=entries)
    assert [decision.overdue for decision in decisions.list_committee_decisions(study)] == expected_overdue


class NextWeekDatetime(datetime):
    @classmethod
    def now(cls, timezone):
        return datetime.now(timezone) + timedelta(7)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Three audits: `first`; `overdue`, after the review date has passed; and `last`, with a new extract and purpose.

    `repeated` is a call between the first two. The last two run with the clock one week ahead.
    """
    study_directory = StudyDirectory(tmp_path_factory.mktemp("history"))
    study_directory.write_extract("2024-01", generate_stays(1200))
    path = study_directory.update_settings(**SCORE_ONLY, decisions=[make_decision(-100, 2)]).path
    history = SimpleNamespace(path=path, index_path=study_directory.workspace.reports_directory / "index.html")
    history.first = icu_fairness.audit(path)
    history.first_page = html.parse(history.first.report).getroot()
    history.repeated = icu_fairness.audit(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decisions, "datetime", NextWeekDatetime)
        history.overdue = icu_fairness.audit(path)
        history.overdue_page = html.parse(history.overdue.report).getroot()
        history.overdue_index = history.index_path.read_text()
        study_directory.write_extract("2024-03", add_score_bias(generate_stays(9000, seed=1), divisor=3))
        history.last = icu_fairness.audit(study_directory.update_settings(purpose="Triage").path)
    return history


@pytest.fixture(scope="module")
def index_page(history):
    return html.parse(history.index_path).getroot()


@pytest.mark.slow
def test_page_lists_decision_that_is_not_overdue(history):
    text = get_element_text(history.first_page)
    assert "AI committee Keep it." in text
    assert "verdue" not in text


@pytest.mark.slow
def test_future_review_date_adds_no_audit(history):
    assert not history.repeated.is_new


@pytest.mark.slow
def test_overdue_review_adds_audit_with_same_findings(history):
    assert history.overdue.is_new
    expected = get_deterministic_fields(history.first) | {"study": None}
    assert get_deterministic_fields(history.overdue) | {"study": None} == expected


@pytest.mark.slow
def test_first_screen_reports_overdue_review(history):
    text = get_element_text(history.overdue_page.find(".//header"))
    assert f"was due on {get_relative_date(2)}, and is overdue" in text


@pytest.mark.slow
def test_index_marks_only_audit_with_overdue_review(history):
    assert history.overdue_index.count("A review by the committee was overdue.") == 1


@pytest.mark.slow
def test_index_links_to_audits_newest_first(history, index_page):
    links = [row.find(".//a").get("href") for row in index_page.findall(".//tbody/tr")]
    assert links == [f"{audit.result.audit_id}/report.html" for audit in (history.last, history.overdue, history.first)]


@pytest.mark.slow
def test_index_has_no_broken_link(history, index_page):
    assert all((history.index_path.parent / link).exists() for link in index_page.xpath("//a/@href"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_index", "expected_text"),
    [
        (0, "from undecided to failed"),
        (0, "extracts/stays_2024-03.csv"),
        (0, "These keys of study.toml changed: purpose"),
        (0, "New breaches"),
        (1, "Only the warnings changed"),
        (2, "first audit"),
    ],
)
def test_index_describes_change_from_previous_audit(index_page, row_index, expected_text):
    assert expected_text in get_element_text(index_page.findall(".//tbody/tr")[row_index])


@pytest.mark.slow
def test_deleted_index_is_restored_without_new_audit(history, monkeypatch):
    monkeypatch.setattr(decisions, "datetime", NextWeekDatetime)
    expected_html = history.index_path.read_text()
    history.index_path.unlink()
    assert not icu_fairness.audit(history.path).is_new
    assert history.index_path.read_text() == expected_html
