"""A report with many long group labels: on a phone, in dark mode and printed on A4."""

import math
import re
from typing import NamedTuple

import numpy as np
import pypdfium2
import pytest
from lxml import html

from icu_fairness_support.reports import PHONE_VIEWPORT, audit_stays, get_element_text, open_report, save_report
from icu_fairness_support.studies import generate_stays

GROUP_LABELS = [f"Asian or Asian British, of any other background (NHS region R{index:02d})" for index in range(27)]
GROUP_LABELS.append("AsianOrAsianBritishOfAnyOtherBackgroundWithNoSpaceAtAllInItsNameR27")
HARMED_LABELS = GROUP_LABELS[-4:]
POINTS_PER_MILLIMETER = 72 / 25.4
# Each luminance includes WCAG's offset of 0.05, so that a contrast ratio is a plain quotient.
_CONTRAST_SCRIPT = """() => {
    const getLuminance = color => color.match(/[\\d.]+/g).slice(0, 3).map(value => (value / 255) ** 2.2)
        .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
    const getBackground = element => {
        const color = getComputedStyle(element).backgroundColor;
        return color === "rgba(0, 0, 0, 0)" ? getBackground(element.parentElement) : color;
    };
    const hasText = element => [...element.childNodes].some(node => node.nodeType === 3 && node.data.trim());
    const ratios = [...document.querySelectorAll("body *")].filter(hasText).map(element => {
        const style = getComputedStyle(element);
        const foreground = element instanceof SVGElement ? style.fill : style.color;
        const ratio = getLuminance(foreground) / getLuminance(getBackground(element));
        return Math.max(ratio, 1 / ratio);
    });
    return [getLuminance(getBackground(document.body)), ratios.reduce((a, b) => Math.min(a, b))];
}"""
_SCROLL_SCRIPT = """() => [...document.querySelectorAll(".scroll")].map(table => {
    table.scrollLeft = 10000;
    const rowHeader = table.querySelector("tbody th").getBoundingClientRect();
    return [table.scrollLeft, rowHeader.left, rowHeader.right];
})"""


@pytest.fixture(scope="module", params=["en", pytest.param("pt-BR", marks=pytest.mark.slow)])
def report_path(request, tmp_path_factory):
    rows = generate_stays(30_000)
    rows["origin"] = np.random.default_rng(0).choice(GROUP_LABELS, len(rows))
    rows.loc[rows["origin"].isin(HARMED_LABELS), "risk"] /= 4
    groups = {"origin": {"reference": GROUP_LABELS[0]}, "sex": {}}
    audit = audit_stays(rows, groups, ["group_recalibration"], date="day", intersections=[], language=request.param)
    harmed_groups = {row.worse_off for row in audit.result.audited_metrics if row.fails_gate}
    assert harmed_groups == {label.lower() for label in HARMED_LABELS}
    return save_report(audit, tmp_path_factory.mktemp("many_groups"))


@pytest.fixture(scope="module")
def parsed_page(report_path):
    return html.parse(report_path).getroot()


@pytest.fixture(scope="module")
def laptop_page(report_path, browser):
    """Tests may set its color scheme, but must not change its DOM."""
    with open_report(browser, report_path) as page:
        yield page


@pytest.fixture(scope="module")
def phone_page(report_path, browser):
    with open_report(browser, report_path, PHONE_VIEWPORT) as page:
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        yield page


def test_charts_show_every_group_label_in_full_and_in_original_case(parsed_page):
    labels_by_title = {}
    for figure in parsed_page.iter("figure"):
        title = re.sub(r" \(\d+ \w+ \d+\)$", "", get_element_text(figure.find("figcaption")))  # without "(1 of 7)"
        text = get_element_text(figure)
        labels_by_title.setdefault(title, set()).update(label for label in GROUP_LABELS if label in text)
    origin_chart_labels = [labels for labels in labels_by_title.values() if len(labels) > 2]
    assert origin_chart_labels == [set(GROUP_LABELS)] * 13


def test_first_screen_chart_lists_harmed_groups_first(parsed_page):
    harmed_headers = parsed_page.xpath("//header//figure//tr[@class='harmed']/th")
    first_headers = parsed_page.xpath("//header//figure//th[@scope]")[:4]
    assert list(map(get_element_text, harmed_headers)) == list(map(get_element_text, first_headers))


def test_page_is_below_size_limit(report_path):
    assert report_path.stat().st_size < 2_000_000


def test_phone_page_has_no_horizontal_overflow(phone_page):
    assert phone_page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_phone_table_keeps_row_header_visible_when_scrolled(phone_page):
    scroll_states = phone_page.evaluate(_SCROLL_SCRIPT)
    assert sum(distance > 100 for distance, _, _ in scroll_states) > 20
    assert all(0 <= left < right < PHONE_VIEWPORT["width"] / 2 for _, left, right in scroll_states)


@pytest.mark.parametrize("color_scheme", ["dark", "light"])
def test_page_follows_color_scheme_with_sufficient_contrast(laptop_page, color_scheme):
    laptop_page.emulate_media(color_scheme=color_scheme)
    background_luminance, min_contrast = laptop_page.evaluate(_CONTRAST_SCRIPT)
    assert (background_luminance < 0.1) == (color_scheme == "dark")
    assert min_contrast >= 4.5


class Printout(NamedTuple):
    text: str  # without whitespace
    page_size_millimeters: list[int]
    min_font_size_points: float
    max_right_edge_points: float


def print_to_pdf(page):
    page.emulate_media(color_scheme="dark")
    document = pypdfium2.PdfDocument(page.pdf(prefer_css_page_size=True))
    pdf_pages = list(document)
    text_objects = [
        text_object
        for pdf_page in pdf_pages
        for text_object in pdf_page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_TEXT], max_depth=0)
    ]
    return Printout(
        "".join("".join(pdf_page.get_textpage().get_text_range() for pdf_page in pdf_pages).split()),
        [round(length / POINTS_PER_MILLIMETER) for length in pdf_pages[0].get_size()],
        min(item.get_font_size() * math.hypot(*item.get_matrix().get()[:2]) for item in text_objects),
        max(item.get_bounds()[2] for item in text_objects),
    )


def assert_fits_a4(printout):
    assert printout.page_size_millimeters == [210, 297]
    assert printout.min_font_size_points >= 8
    assert printout.max_right_edge_points <= (210 - 11) * POINTS_PER_MILLIMETER


@pytest.fixture(scope="module")
def printout(laptop_page):
    return print_to_pdf(laptop_page)


def test_printout_fits_a4_at_8_points(printout):
    assert_fits_a4(printout)


def test_printout_has_every_group_label(printout, parsed_page):
    page_text = "".join(get_element_text(parsed_page).split())
    for index in range(1, len(GROUP_LABELS) - 1):
        label_suffix = f"R{index:02d})"
        assert printout.text.count(label_suffix) >= page_text.count(label_suffix) > 15


def test_demo_printout_fits_a4_at_8_points(demo_audit, browser):
    assert_fits_a4(print_to_pdf(open_report(browser, demo_audit.report)))
