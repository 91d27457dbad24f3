"""A table of formatted text, independent of the output format (HTML, terminal or Markdown)."""

import math
import re
from dataclasses import dataclass, replace
from typing import TypeVar

from icu_fairness.report.formatting import MISSING_VALUE_TEXT, format_number, format_range, get_suppressed_label
from icu_fairness.types.result import GlossaryEntry, Metric, MetricEstimate, PerformanceCheck

T = TypeVar("T")
VERDICT_SYMBOLS = {"breach": "\N{BLACK UP-POINTING TRIANGLE}", "within": "\N{CHECK MARK}", "inconclusive": "?"}


@dataclass(frozen=True)
class TableCell:
    text: str
    interval: str = ""
    verdict: str = ""
    note: str = ""
    key: str = ""  # a method's name in study.toml, rendered as code
    badge: str = ""  # a label that highlights the row, such as "Recommended"

    @classmethod
    def from_metric(
        cls, row: MetricEstimate | PerformanceCheck | None, definition: GlossaryEntry | None = None
    ) -> "TableCell":
        """Format the value, interval and verdict of `row`. `definition` selects the number of decimals."""
        verdict = (row.verdict or "") if isinstance(row, Metric | PerformanceCheck) else ""
        if row is None or row.withheld:
            return cls(get_suppressed_label() if row else MISSING_VALUE_TEXT, verdict=verdict)
        high = "\N{INFINITY}" if row.high is None else format_number(row.high, definition)
        interval = "" if row.low is None else format_range(format_number(row.low, definition), high)
        return cls(format_number(row.value, definition), interval, verdict)

    @property
    def inline_text(self) -> str:
        """The cell's text on one line, followed by its verdict's symbol."""
        return " ".join([*self.text.split(), VERDICT_SYMBOLS.get(self.verdict, "")]).strip()


@dataclass(frozen=True)
class TextTable:
    columns: list[str]
    rows: list[list[TableCell]]  # in a short row, the last cell spans the remaining columns
    text_column_count: int = 1  # the number of leading text columns; the others are numeric

    def split_columns(self, max_columns: int) -> list["TextTable"]:
        """Split into tables of similar width, with at most `max_columns` each. All repeat the first column."""
        data_column_count = len(self.columns) - 1
        if data_column_count < max_columns:
            return [self]
        part_count = math.ceil(data_column_count / (max_columns - 1))
        part_width = math.ceil(data_column_count / part_count)

        def slice_row(row: list[T], start: int) -> list[T]:
            # A short row's last cell spans the remaining columns, so it is repeated in each later part.
            return [row[0], *(row[start : start + part_width] or row[-1:])]

        return [
            replace(self, columns=slice_row(self.columns, start), rows=[slice_row(row, start) for row in self.rows])
            for start in range(1, len(self.columns), part_width)
        ]

    def to_markdown(self) -> str:
        lines = [[escape_markdown(column) for column in self.columns], ["---"] * len(self.columns)]
        lines += [[escape_markdown(cell.inline_text) for cell in row] for row in self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def make_cells(*texts: str) -> list[TableCell]:
    return [TableCell(text) for text in texts]


def escape_markdown(text: str) -> str:
    """Collapse whitespace and escape ASCII punctuation, so that `text` cannot inject a link, image, tag or cell."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))
