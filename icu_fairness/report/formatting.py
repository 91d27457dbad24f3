"""Format numbers, dates and lists in the active locale."""

import datetime
import math
import re
from collections.abc import Iterable
from functools import cache

from babel import Locale, dates, numbers

from icu_fairness.report.i18n import get_locale, tr
from icu_fairness.types.result import GlossaryEntry

MISSING_VALUE_TEXT = "\N{EN DASH}"


def get_suppressed_label() -> str:
    return tr("withheld")


def format_number(value: float | None, definition: GlossaryEntry | None = None) -> str:
    """Format a metric's `value`. The number of decimals depends on its magnitude and on `definition`."""
    if value is None:
        return MISSING_VALUE_TEXT
    if definition and definition.unit == "count":
        return format_integer(value)
    is_gap = definition is not None and definition.is_gap
    return _format_decimal(value, _choose_decimal_digits(abs(value), is_gap))


def _format_decimal(value: float, decimal_count: int) -> str:
    """Round `value` to `decimal_count` decimals, or keep one more if it is a tie.

    A published figure is already rounded, so 0.525 may stand for 0.5248 or for 0.5252. Only a tie can round wrongly.
    """
    decimal_count += math.isclose(abs(value) * 10**decimal_count % 1, 0.5, abs_tol=1e-9)
    rounded = round(value, decimal_count) + 0.0  # adding zero turns -0.0 into 0.0
    return _translate_number_symbols(f"{rounded:,.{decimal_count}f}")


def _choose_decimal_digits(magnitude: float, is_gap: bool) -> int:
    if magnitude >= 10:
        return 1
    return 3 if magnitude < 0.0995 and not is_gap else 2


def format_integer(value: float) -> str:
    return _translate_number_symbols(f"{round(value):,}")


def format_count(value: float | None) -> str:
    """Format a count, where None means that it is suppressed."""
    return get_suppressed_label() if value is None else format_integer(value)


def format_change(change: float) -> str:
    """Format the size of a change per 1,000 stays, with a decimal where a whole number would distort it."""
    size = abs(change)
    return _format_decimal(size, int(size < 10 and round(size, 1) != round(size)))


def format_signed_change(change: float) -> str:
    size = format_change(change)
    return size if size == "0" else _translate_number_symbols("-" if change < 0 else "+") + size


def format_general_number(value: float) -> str:
    """Format a setting or an axis tick with the "g" format, which omits trailing zeros."""
    return _translate_number_symbols(f"{value + 0.0:,g}")


def format_threshold_value(threshold: float) -> str:
    return _translate_number_symbols(f"{threshold + 0.0:,.12g}")


def format_per_100(share: float) -> str:
    return _format_decimal(100 * share, 0)


def format_percent(share: float | None) -> str:
    return MISSING_VALUE_TEXT if share is None else f"{format_per_100(share)}%"


def format_range(low: str, high: str) -> str:
    return tr("{low} to {high}", low=low, high=high)


def _translate_number_symbols(english_text: str) -> str:
    """Replace the separators and the minus sign in `english_text` with the locale's.

    Babel supplies only the symbols, because its own formatter is too slow for the thousands of numbers on a page.
    """
    return english_text.translate(_get_number_symbols(get_locale()))


@cache
def _get_number_symbols(locale: Locale) -> dict[int, str]:
    group_symbol, decimal_symbol = numbers.get_group_symbol(locale), numbers.get_decimal_symbol(locale)
    return str.maketrans({",": group_symbol, ".": decimal_symbol, "-": "\N{MINUS SIGN}"})


def format_date(date: datetime.date | str) -> str:
    """Format `date`, which may be an ISO 8601 date or timestamp string."""
    if isinstance(date, str):
        date = datetime.date.fromisoformat(date[:10])
    return dates.format_date(date, tr("yyyy-MM-dd"), get_locale())


def format_period(name: str) -> str:
    """Localize the `name` of a period in a result: "2025-10", "2025 Q4", "2025 H2" or "2025"."""
    if match := re.fullmatch(r"(\d+) ([QH])(\d)", name):
        year, kind, number = match.groups()
        if kind == "Q":
            return tr("{year} Q{quarter}", year=year, quarter=number)
        return tr("{year} H{half}", year=year, half=number)
    if re.fullmatch(r"\d{4}-\d\d", name):
        return dates.format_date(datetime.date.fromisoformat(f"{name}-01"), tr("yyyy-MM"), get_locale())
    return name


def lower_first_letter(label: str) -> str:
    starts_with_acronym = label[:2].isupper()
    return label if starts_with_acronym else label[:1].lower() + label[1:]


def join_with_and(items: Iterable[str]) -> str:
    *leading, last = items
    return tr("{first} and {last}", first=", ".join(leading), last=last) if leading else last


def join_truncated(items: list[str], max_items: int = 6, separator: str = "; ") -> str:
    """Join the first `max_items` items, followed by "and N more". If N would be 1, list that item instead."""
    if len(items) <= max_items + 1:
        return separator.join(items)
    return separator.join([*items[:max_items], tr("and {count} more", count=format_integer(len(items) - max_items))])
