"""Convert tables and numbers to Dagster metadata values."""

from typing import Any

import dagster as dg

from icu_fairness.report.method_tables import build_methods_caption, build_methods_table
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import TableCell, TextTable, escape_markdown
from icu_fairness.types.result import Findings

_ABBREVIATIONS = (
    "DI is disparate impact, and AAOD the average absolute odds difference. TN FP FN TP are the true negatives, false "
    "positives (false alerts), false negatives (missed events) and true positives."
)


def build_table_metadata(rows: list[dict[str, str]]) -> dg.TableMetadataValue:
    """Build a table that the UI shows inline, and does not parse as Markdown. Empty columns are omitted."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    return dg.MetadataValue.table(
        records=[dg.TableRecord({name: row[name] for name in columns}) for row in rows],
        schema=dg.TableSchema([dg.TableColumn(name) for name in columns]),
    )


def render_table_with_legend(text_table: TextTable, legend: str) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"{text_table.to_markdown()}\n\n{escape_markdown(legend)}")


def render_methods_table(findings: Findings) -> dg.MarkdownMetadataValue:
    """Render the comparison of the methods, with its legend. `findings` must have been through `fill_text_fields`."""
    verdict_symbols = ", ".join(
        f"{TableCell('', verdict=name).inline_text} {name}" for name in ("breach", "within", "inconclusive")
    )
    legend_parts = [build_methods_caption(ResultView(findings)), f"{verdict_symbols}.", _ABBREVIATIONS]
    legend_parts += [
        f"{model.name} {model.status}: {model.reason}" for model in findings.models if model.status != "ok"
    ]
    return render_table_with_legend(build_methods_table(findings, omit_reasons=True), " ".join(legend_parts))


def convert_numbers_to_text(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` with its numbers as strings. The UI plots every number, so a repeated one would add a point."""

    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool)

    return {name: str(value) if is_number(value) else value for name, value in metadata.items()}
