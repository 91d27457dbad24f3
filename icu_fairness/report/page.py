"""Render the report as one self-contained HTML file."""

from functools import cache
from typing import Any

import jinja2

from icu_fairness.report import formatting, method_tables, tables
from icu_fairness.report.charts import funnel_chart, line_charts, row_charts, verdict_charts
from icu_fairness.report.i18n import tr, trn, use_locale
from icu_fairness.report.narrative import facts, gap_attribution, performance, score_comparison, sites, subgroups
from icu_fairness.report.narrative.glossary import build_glossary
from icu_fairness.report.narrative.phrases import format_recent_window, get_state_label
from icu_fairness.report.narrative.summary import build_summary
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import VERDICT_SYMBOLS
from icu_fairness.types.result import Result

MAX_PAGE_BYTES = 2_000_000
# Omitted cumulatively, in this order, until the page is smaller than MAX_PAGE_BYTES.
_OPTIONAL_SECTIONS = ("methods", "intersections", "groups")
TEMPLATE_GLOBALS: dict[str, Any] = {
    "facts": facts,
    "formatting": formatting,
    "method_tables": method_tables,
    "funnel_chart": funnel_chart,
    "line_charts": line_charts,
    "performance": performance,
    "row_charts": row_charts,
    "score_comparison": score_comparison,
    "sites": sites,
    "subgroups": subgroups,
    "tables": tables,
    "verdict_charts": verdict_charts,
    "gap_attribution": gap_attribution,
    "build_glossary": build_glossary,
    "format_recent_window": format_recent_window,
    "get_state_label": get_state_label,
    "tr": tr,
    "trn": trn,
    "verdict_symbols": VERDICT_SYMBOLS,
}


def render_page(result: Result, index_url: str | None = None) -> str:
    """Return the report's HTML, in the study's language. `index_url` locates the list of all audits, if there is one.

    If it reaches `MAX_PAGE_BYTES`, optional sections are replaced by a notice that refers to result.json.
    """
    with use_locale(result.study.event, result.study.language):
        view = ResultView(result)
        for omitted_count in range(len(_OPTIONAL_SECTIONS) + 1):
            page = _render_report(result, view, _OPTIONAL_SECTIONS[:omitted_count], index_url)
            if len(page.encode()) < MAX_PAGE_BYTES:
                break
        return page


def _render_report(result: Result, view: ResultView, omitted_sections: tuple[str, ...], index_url: str | None) -> str:
    warnings = [*result.provenance.left_out_codes, *result.notes_codes]
    return render_template(
        "page.html",
        result=result,
        study=result.study,
        view=view,
        summary=build_summary(result, view),
        warnings=list(dict.fromkeys(map(view.render_message, warnings))),
        omitted_sections=omitted_sections,
        index_url=index_url,
    )


def render_template(template_name: str, **context: Any) -> str:
    return _get_jinja_environment().get_template(template_name).render(**context)


@cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= TEMPLATE_GLOBALS
    return environment
