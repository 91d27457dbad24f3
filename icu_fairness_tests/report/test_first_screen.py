"""The part of the page that a laptop's browser shows without scrolling."""

import re

import pytest

from icu_fairness.report.formatting import format_per_100
from icu_fairness_support.reports import (
    PHONE_VIEWPORT,
    add_score_bias,
    audit_stays,
    get_first_screen_text,
    open_report,
    save_report,
)
from icu_fairness_support.studies import generate_stays, get_metric_row

JARGON_PATTERN = r"training|out of fold|intersection|recall|breach|toleran|calibrat|AUROC|net benefit|\w_\w"


@pytest.fixture(scope="module")
def open_audit(browser, tmp_path_factory):
    """A function that opens an audit's report in the browser."""
    return lambda audit: open_report(browser, save_report(audit, tmp_path_factory.mktemp("report")))


@pytest.fixture(scope="module")
def demo_text(demo_audit, browser):
    return get_first_screen_text(open_report(browser, demo_audit.report))


@pytest.fixture(scope="module")
def harmed_reference_page(harmed_reference_audit, open_audit):
    return open_audit(harmed_reference_audit)


@pytest.fixture(scope="module")
def harmed_reference_text(harmed_reference_page):
    return get_first_screen_text(harmed_reference_page)


def get_miss_percentage(result, sex):
    return format_per_100(1 - get_metric_row(result, "recall", "sex", sex).value)


@pytest.mark.parametrize(
    "expected_text",
    [
        "Synthetic data",
        "Failed: this model harms men.",
        "sex failed",
        "age passed",
        "do not rely on the model for men.",
        "First have the data team check the recording of saps3.",
        "Their recorded saps3 is lower, which goes with the gap in missed deaths but need not be its cause.",
        'Patients with procedure "spinal fusion" and urgency "emergency" had',
        "With the fix, the model passes.",
    ],
)
def test_demo_has_statement(demo_text, expected_text):
    assert expected_text in demo_text


def test_demo_gives_miss_rates(demo_text, demo_result):
    male, female = (get_miss_percentage(demo_result, sex) for sex in ("male", "female"))
    assert f"misses {male} of 100 deaths among them, against {female} among women" in demo_text


def test_demo_gives_alert_rate(demo_text, demo_result):
    assert f"an alert for {round(get_metric_row(demo_result, 'alerts_per_100').value)} of 100 stays" in demo_text


def test_demo_chart_lists_miss_rates_worst_first(demo_text, demo_result):
    male, female = (get_miss_percentage(demo_result, sex) for sex in ("male", "female"))
    assert f"male harmed {male} (" in demo_text
    assert demo_text.index("male harmed") < demo_text.index(f"female {female} (") < demo_text.rindex("75+")


@pytest.mark.parametrize("text_fixture", ["demo_text", "harmed_reference_text"])
def test_text_has_no_jargon(text_fixture, request):
    assert not re.search(JARGON_PATTERN, request.getfixturevalue(text_fixture))


@pytest.mark.parametrize(("group", "population"), [("male", "stays of men,"), ("all", "stays overall")])
def test_recommended_method_effects_are_given(harmed_reference_text, harmed_reference_audit, group, population):
    result = harmed_reference_audit.result
    effects = {
        row.metric: row.value
        for row in result.comparisons
        if (row.model, row.group, row.equal_load) == (result.recommendation.model, group, False)
    }
    true_positives, false_positives = round(effects["deaths_caught_per_1000"]), round(effects["false_alerts_per_1000"])
    expected = (
        f"In 1,000 {population} it catches {true_positives} more deaths, with {false_positives} more false alerts."
    )
    assert expected in harmed_reference_text


def test_recommended_method_requirements_are_given(harmed_reference_text):
    expected = "The fix needs each patient's sex at the bedside. Using a protected attribute first needs legal"
    assert expected in harmed_reference_text


def test_harmed_reference_is_named_as_worse_off_group(harmed_reference_text, harmed_reference_audit):
    male, female = (get_miss_percentage(harmed_reference_audit.result, sex) for sex in ("male", "female"))
    expected = f"Men. The model misses {male} of 100 deaths among them, against {female} among women"
    assert expected in harmed_reference_text


def test_chart_gives_miss_rate_of_harmed_reference(harmed_reference_text, harmed_reference_audit):
    assert f"male harmed {get_miss_percentage(harmed_reference_audit.result, 'male')} (" in harmed_reference_text


@pytest.fixture(scope="module")
def audits_by_state(harmed_reference_audit, undecided_audit):
    passed_audit = audit_stays(generate_stays(40_000))
    return {"failed": harmed_reference_audit, "passed": passed_audit, "undecided": undecided_audit}


@pytest.fixture(scope="module")
def banners_by_state(audits_by_state, harmed_reference_page, open_audit):
    pages = {state: open_audit(audits_by_state[state]) for state in ("passed", "undecided")}
    return {state: page.locator(".gate") for state, page in (pages | {"failed": harmed_reference_page}).items()}


@pytest.mark.parametrize("state", ["failed", "passed", "undecided"])
def test_banner_starts_with_gate_state(audits_by_state, banners_by_state, state):
    assert audits_by_state[state].gate == state
    assert banners_by_state[state].inner_text().startswith(state.capitalize())


def test_banner_color_differs_by_gate_state(banners_by_state):
    script = "banner => getComputedStyle(banner).backgroundColor"
    assert len({banner.evaluate(script) for banner in banners_by_state.values()}) == 3


def test_recent_breach_is_labeled_in_text_and_chart(open_audit):
    rows = generate_stays(40_000)
    audit = audit_stays(add_score_bias(rows, rows["day"] >= "2024-10-01", divisor=1.8), date="day")
    assert {row.side for row in audit.result.audited_metrics if row.fails_gate} == {"recent"}
    text = get_first_screen_text(open_audit(audit))
    assert "Men, in the recent months (2024-10 to 2024-12)." in text
    assert "sex, recent months (2024-10 to 2024-12) M harmed" in text


def test_warnings_are_counted_and_all_listed_below(open_audit):
    audit = audit_stays(generate_stays(3000).assign(one="a", two="b", three="c"), ["sex", "one", "two", "three"])
    page = open_audit(audit)
    assert len(audit.notes) == 3
    assert f"Data warning 1/3 {audit.notes[0]}" in get_first_screen_text(page)
    assert page.locator("#warnings + ol li").all_inner_texts() == audit.notes


def test_long_attribute_name_leaves_room_for_remark_on_phone(browser, tmp_path):
    audit = audit_stays(
        generate_stays(600).rename(columns={"ward": "index_of_multiple_deprivation"}), ["index_of_multiple_deprivation"]
    )
    page = open_report(browser, save_report(audit, tmp_path), PHONE_VIEWPORT)
    assert page.locator(".gates td:last-child").first.bounding_box()["width"] > 0.8 * PHONE_VIEWPORT["width"]


@pytest.mark.parametrize(("media", "is_visible"), [("screen", False), ("print", True)])
def test_collapsed_table_is_printed_without_being_inside_details(undecided_audit, open_audit, media, is_visible):
    page = open_audit(undecided_audit)
    page.emulate_media(media=media)
    assert page.locator(".collapsible table").first.is_visible() == is_visible
    assert page.locator("details table").count() == 0


def test_link_leads_from_audit_directory_to_index(demo_audit, browser):
    page = browser.new_page()
    page.goto((demo_audit.report.parent / demo_audit.result.audit_id / "report.html").as_uri())
    page.get_by_role("link", name="Every audit").click()
    page.wait_for_url(demo_audit.report.with_name("index.html").as_uri())
    assert "This is the first audit." in page.inner_text("tbody")
