"""Terminal output. Text from a study or an extract is never interpreted as Rich markup or as control codes."""

import re
import shlex
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from icu_fairness.report.formatting import format_count
from icu_fairness.report.i18n import tr, use_locale
from icu_fairness.report.method_tables import build_compact_methods_table, build_methods_caption
from icu_fairness.report.narrative.summary import ReportSummary, build_english_summary
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.tables import build_attrition_table, build_group_size_table
from icu_fairness.report.text_table import TextTable, make_cells
from icu_fairness.storage.history import AuditSummary
from icu_fairness.storage.ledger import Charge
from icu_fairness.storage.migrations import normalize_gate_state
from icu_fairness.storage.outbox import PendingDelivery
from icu_fairness.study import Study
from icu_fairness.types.result import RECALIBRATION, BreachChange, Result

if TYPE_CHECKING:
    from icu_fairness.pipeline.cohort_sizes import CohortSizes


_UNLIMITED_WIDTH, _MAX_HEADER_WIDTH = 1_000, 11  # in characters
_MAX_SUMMARY_LINES = 18  # with the title and the closing lines, `audit` prints 25 besides its table
_SECTION_PRIORITIES = {"What to do": 0, "Who is harmed": 3, "Other scores": 4}


def _sanitize_text(text: str, style: str = "") -> Text:
    """Replace every control character but the newline, and return `Text`, which Rich does not parse as markup."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text), style)


def print_text(text: str, style: str = "", *, to_stderr: bool = False) -> None:
    """Print `text` without wrapping, so that a path or a line for study.toml can be copied."""
    Console(stderr=to_stderr).print(_sanitize_text(text, style), soft_wrap=True)


def print_wrapped(text: str, style: str = "", indent: str = "") -> None:
    """Print `text` word-wrapped to the terminal's width, with `indent` before each continuation line."""
    print_text(_wrap_text(text, indent), style)


def _wrap_text(text: str, indent: str) -> str:
    wrapper = textwrap.TextWrapper(
        Console().width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, text.split("\n")))


def quote_shell_argument(path: Path) -> str:
    """Quote `path` for this platform's shell."""
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))


def print_table(table: TextTable) -> None:
    """Print `table`, split by columns if it is wider than the terminal, so that no figure is truncated."""
    console = Console(width=_UNLIMITED_WIDTH)
    for max_columns in range(len(table.columns), 1, -1):
        parts = [_to_rich_table(part) for part in _split_table(table, max_columns)]
        if all(console.measure(part).maximum <= Console().width for part in parts):
            break
    for index, part in enumerate(parts):
        if index:
            console.line()
        console.print(part)


def _split_table(table: TextTable, max_columns: int) -> list[TextTable]:
    first_part, *remaining_parts = table.split_columns(max_columns)
    return [first_part, *(replace(part, text_column_count=1) for part in remaining_parts)]


def _to_rich_table(table: TextTable) -> Table:
    rich_table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for index, column in enumerate(table.columns):
        heading = textwrap.fill(column, _MAX_HEADER_WIDTH, break_long_words=False)
        rich_table.add_column(_sanitize_text(heading), justify="left" if index < table.text_column_count else "right")
    for row in table.rows:
        rich_table.add_row(
            *(_sanitize_text(cell.inline_text, "bold red" if cell.verdict == "breach" else "") for cell in row)
        )
    return rich_table


class _Paragraph(NamedTuple):
    text: str
    priority: int  # 0 is always printed; higher values are omitted first
    style: str = ""
    indent: str = ""
    is_note: bool = False


def print_audit(result: Result, notes: list[str]) -> None:
    """Print the audit's table, and then its verdict and `notes`, as far as they fit in `_MAX_SUMMARY_LINES`."""
    summary = build_english_summary(result)
    print_wrapped(f"{result.study.name}\n{summary.synthetic_notice}".strip(), "bold")
    with use_locale(result.study.event):
        print_table(build_compact_methods_table(ResultView(result)))
        legend = "\N{BLACK UP-POINTING TRIANGLE} breach, \N{CHECK MARK} within, ? inconclusive."
        print_wrapped(f"{build_methods_caption(ResultView(result))} {legend}", "dim")
    sections = summary.sections | summary.secondary_sections
    paragraphs = [
        *_list_verdict_paragraphs(result, summary),
        *(
            _Paragraph(f"{title}: {' '.join(text)}", _SECTION_PRIORITIES.get(title, 5))
            for title, text in sections.items()
        ),
        *(_Paragraph(f"Note: {note}", 2, "yellow", "  ", is_note=True) for note in [*summary.overdue_reviews, *notes]),
    ]
    selected = _select_paragraphs(paragraphs, _MAX_SUMMARY_LINES - 1)
    _print_paragraphs(selected)
    if omitted_count := sum(paragraph.is_note and paragraph not in selected for paragraph in paragraphs):
        print_text(f"More notes: {omitted_count}. See the report, and `icu-fairness check`.", "yellow")


def _select_paragraphs(paragraphs: list[_Paragraph], max_line_count: int) -> list[_Paragraph]:
    """Return the paragraphs of the highest priority that fit in `max_line_count` lines, in their original order."""
    selected, line_count = set(), 0
    for paragraph in sorted(paragraphs, key=lambda paragraph: paragraph.priority):
        length = _wrap_text(paragraph.text, paragraph.indent).count("\n") + 1
        if paragraph.priority == 0 or line_count + length <= max_line_count:
            selected.add(paragraph)
            line_count += length
    return [paragraph for paragraph in paragraphs if paragraph in selected]


def _print_paragraphs(paragraphs: list[_Paragraph]) -> None:
    for paragraph in paragraphs:
        print_wrapped(paragraph.text, paragraph.style, paragraph.indent)


def _list_verdict_paragraphs(result: Result, summary: ReportSummary) -> list[_Paragraph]:
    return [
        _Paragraph(f"\nAudited model: {_format_model_name_and_label(result, result.study.audited)}", 0),
        _Paragraph(summary.conclusion, 0, "bold"),
        *(
            _Paragraph(f"  {row.inline_text}", 3 if row.state == "passed" else 1, indent="    ")
            for row in summary.gate_rows
        ),
    ]


def _format_model_name_and_label(result: Result, model: str) -> str:
    """Return the name that `--model` takes, followed by the report's label if that differs."""
    with use_locale(result.study.event):
        label = ResultView(result).get_model_label(model)
    return model if label == model else f'{model} ("{label}")'


def _format_recommended_fix(result: Result) -> str | None:
    recommendation = result.recommendation
    if recommendation.advice == "adopt":
        return _format_model_name_and_label(result, recommendation.model)
    return RECALIBRATION if recommendation.recalibration else None


def print_export_hint(result: Result, study_directory: Path) -> None:
    """Print the `export` command for the recommended fix, if there is one."""
    if fix := _format_recommended_fix(result):
        print_wrapped(f"To export the fix, {fix}, run:")
        print_text(f"icu-fairness export {quote_shell_argument(study_directory)} --out fix.sql")


def print_export_summary(result: Result, model: str, output_path: Path) -> None:
    """Print the verdict and the recommendation too: `export` may have run the audit, and `model` may be no fix."""
    _print_paragraphs(_list_verdict_paragraphs(result, build_english_summary(result)))
    if fix := _format_recommended_fix(result):
        print_wrapped(f"The recommended fix is {fix}.")
    else:
        print_text("No fix is recommended.")
    print_wrapped(
        f'\nWrote "{model}" to {output_path}. It is not differentially private, so keep it inside the hospital.'
    )


def print_audited_model(study: Study) -> None:
    """Print which model the audit will evaluate, and how to select a declared score if that is not the one."""
    kind = "score" if study.audited_model_name in study.scores else "newly trained model"
    print_wrapped(f'\nThe audit will judge the {kind} "{study.audited_model_name}".', "bold")
    if study.scores and study.audited_model_name not in study.scores:
        score = next(iter(study.scores))
        print_wrapped(f'To judge the score instead, set model = "{score}" under [audit] in study.toml.', "yellow")


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print_wrapped(f"Note: {note}", "yellow", indent="  ")


def print_cohort_sizes(sizes: "CohortSizes") -> None:
    """Print the attrition table, the split's sizes and the group sizes, for `check`."""
    counts, study = sizes.counts, sizes.study
    print_table(build_attrition_table(sizes.attrition))
    stays, pending, train, test = map(format_count, (counts.stays, counts.pending, counts.train, counts.test))
    print_wrapped(f"\nOutcome known: {stays}, of which training {train} and test {test}. Pending: {pending}.\n")
    with use_locale(study.cohort.event):
        print_table(build_group_size_table(sizes.groups))
    footnote = (
        "The verdicts rest on the fourth column, which leaves out any stay that the audited model is not evaluated on. "
        "The last column is about half the width of the 95% interval, at a recall of 0.75. A recall gap can be shown "
        f"to be within tolerance only where that is below {study.tolerances.recall_gap:g}."
    )
    if study.audit.min_cell:
        footnote += (
            f" Counts are rounded to 5. One is withheld if it is below {study.audit.min_cell}, or if so small a count "
            "could be worked out from it."
        )
    print_wrapped(footnote, "dim")


def _format_recommendation(audit: AuditSummary) -> str:
    if audit.recommendation.model != audit.study.audited:
        return f"adopt {audit.recommendation.model}"
    return (audit.recommendation.advice or "no change").replace("_", " ")


def _format_gate_state(audit: AuditSummary) -> str:
    return "passed*" if normalize_gate_state(audit) == "not_failed" else audit.gate


def print_history(audits: list[AuditSummary], charges: list[Charge], budget: float | None) -> None:
    """Print `audits`, which are ordered newest first, and then the `charges` against the privacy `budget`."""
    if audits:
        _print_audit_list(audits)
        _print_latest_audit(audits[0])
    else:
        print_text("There are no audits yet.")
    if charges or budget:
        spent_text = f"{float(sum(charge.epsilon for charge in charges)):g} spent"
        print_text(f"\nPrivacy budget: {spent_text} of {budget:g}." if budget else f"\nPrivacy budget: {spent_text}.")
    if charges:
        rows = [make_cells(charge.charged_at, charge.file, f"{charge.epsilon:g}") for charge in charges]
        print_table(TextTable(["Released", "File", "Epsilon"], rows, text_column_count=2))


def print_undelivered_alerts(deliveries: list[PendingDelivery]) -> None:
    if deliveries:
        print_text("\nUndelivered alerts, which `audit` and `serve` send again:", "yellow")
    for delivery in deliveries:
        print_text(f"{delivery.raised_at}  {delivery.alert.text}")
        print_text(f"  For {delivery.recipient.label}. Tries: {delivery.attempt_count}. {delivery.last_error}".rstrip())


def _print_audit_list(audits: list[AuditSummary]) -> None:
    states = ("new", "persisting", "unsettled", "resolved", "not_comparable")
    rows = [
        make_cells(audit.audit_id, _format_gate_state(audit), _format_recommendation(audit))
        + make_cells(format_count(audit.cohort.stays), format_count(audit.cohort.deaths))
        + make_cells(*(str(sum(change.state == state for change in audit.changes)) for state in states))
        for audit in reversed(audits)
    ]
    with use_locale(audits[0].study.event):
        columns = ["Audit", "Gate", "Advice", "Stays", tr("{Events}")]
    columns += [state.replace("_", " ").capitalize() for state in states]
    print_table(TextTable(columns, rows, text_column_count=3))
    if "not_failed" in map(normalize_gate_state, audits):
        print_text("* Under version 0.1.0, the gate passed whenever it did not fail.", "dim")


def _print_latest_audit(audit: AuditSummary) -> None:
    if audit.gates:
        gate_states = "; ".join(f"{decision.attribute} {decision.gate}" for decision in audit.gates)
        print_wrapped(f"\nThe latest audit's gate: {gate_states}.")
    if audit.changes:
        print_text("\nThe latest audit's breaches:")
        for change in sorted(audit.changes, key=lambda change: not change.fails_gate):
            print_wrapped(f"  {_describe_breach_change(change)}", indent="    ")
        if not all(change.fails_gate for change in audit.changes):
            print_wrapped("A breach need not fail the gate: a model with correct risks can have the same gap.", "dim")


def _describe_breach_change(change: BreachChange) -> str:
    remarks = {
        f'worse off: "{change.worse_off}"': change.worse_off,
        "fails the gate": change.fails_gate,
        "recent months only": change.recent_only,
    }
    gap = f'{change.state.replace("_", " ")}: {change.metric} of {change.attribute} "{change.group}"'
    gap += f' against "{change.against}"' if change.against else ""
    return "; ".join([gap, *(remark for remark, applies in remarks.items() if applies), *filter(None, [change.reason])])
