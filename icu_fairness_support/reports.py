"""Make small reports, and read them in a browser."""

import os
import shutil
from contextlib import contextmanager

import pytest

import icu_fairness

LAPTOP_VIEWPORT = {"width": 1366, "height": 650}  # what a browser's window leaves of a screen of 1366 by 768
PHONE_VIEWPORT = {"width": 360, "height": 740}


def add_score_bias(rows, row_mask=True, divisor=4):
    """Divide the risk of the men in `row_mask` by `divisor`."""
    return rows.assign(risk=rows["risk"].mask((rows["sex"] == "M") & row_mask, rows["risk"] / divisor))


def audit_stays(rows, groups=("sex",), methods=(), **settings):
    columns = {"outcome": "outcome", "positive": "death", "negative": "home", "score": "risk", "stay": "stay"}
    settings = columns | {"threshold": 0.2, "synthetic": True, "methods": list(methods)} | settings
    return icu_fairness.audit_frame(rows, groups=groups, **settings)


def save_report(audit, output_directory):
    path = output_directory / "report.html"
    path.write_text(audit.to_html(), encoding="utf-8")
    return path


@contextmanager
def launch_browser():
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("ICU_FAIRNESS_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on PATH; install it, or set ICU_FAIRNESS_CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


def open_report(browser, path, viewport=LAPTOP_VIEWPORT, **options):
    """Open the report, and assert that it loads no other resource and runs no script."""
    page, violations = browser.new_page(viewport=viewport, **options), []
    page.on("console", lambda message: violations.append(message.text))
    page.on("dialog", lambda dialog: violations.append("a script ran"))
    page.on(
        "request", lambda request: request.url.startswith(("data:", path.as_uri())) or violations.append(request.url)
    )
    page.goto(path.as_uri())
    assert not violations
    return page


def get_first_screen_text(page):
    """Return the summary's text, and assert that it is visible without scrolling."""
    summary = page.locator("header")
    box = summary.bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"]
    return " ".join(summary.inner_text().split())


def get_element_text(element):
    """An element's text, without its styles."""
    return " ".join(" ".join(element.xpath(".//text()[not(ancestor::style)]")).split())
