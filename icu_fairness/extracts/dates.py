"""Parse a column of text as dates, in a given order of day, month and year."""

import re
from contextlib import suppress
from functools import cache

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from icu_fairness.study import strip_accents

DATE_ORDERS = {"dmy": "day-first", "mdy": "month-first", "ymd": "year-first"}

_MONTH_LANGUAGES = ("en", "pt", "es", "fr", "de", "it")
_DATETIME_PATTERN = (
    r"^(?P<day>.*?)(?:[t ,:_]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,]\d+)?)?"
    r" ?(?P<meridiem>[ap]m)? ?(?P<offset>z|utc|[+-]\d\d(?::?\d\d)?)?)?$"
)
_ISO_PATTERN = r"^(19|20)\d\d-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?$"
_YEAR_LAST_PATTERN = r"^(\d\d)[/.-](\d\d)[/.-](\d{4})"
_ISO_REPLACEMENTS = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2"}
_ORACLE_TIME_PATTERN = r"(\d) (\d\d?)\.(\d\d)\.(\d\d)"
# pandas would also parse "2024-3" as "%Y%m%d", so each format is keyed by the pattern that it applies to. A month name
# is rewritten as "m3", so that it cannot be parsed as the day.
_UNAMBIGUOUS_FORMATS = {
    r"\d{4}-\d\d?-\d\d?": "%Y-%m-%d",
    r"\d{4}-\d\d?": "%Y-%m",
    r"(19|20)\d{6}": "%Y%m%d",
    r"(19|20)\d{10}": "%Y%m%d%H%M",
    r"(19|20)\d{12}": "%Y%m%d%H%M%S",
    r"\d\d?-m\d+-\d{4}": "%d-m%m-%Y",
    r"\d\d?-m\d+-\d\d": "%d-m%m-%y",
    r"m\d+-\d\d?-\d{4}": "m%m-%d-%Y",
    r"\d{4}-m\d+-\d\d?": "%Y-m%m-%d",
    r"m\d+-\d{4}": "m%m-%Y",
}
_FOUR_DIGIT_YEAR_PATTERN, _TWO_DIGIT_YEAR_PATTERN = r"\d\d?-\d\d?-\d{4}", r"\d\d?-\d\d?-\d\d"
_COMPACT_PATTERN = r"\d{4}(19|20)\d\d"  # as YYYYMMDD, it would have no valid month
_FORMATS_BY_ORDER = {
    "dmy": {_FOUR_DIGIT_YEAR_PATTERN: "%d-%m-%Y", _TWO_DIGIT_YEAR_PATTERN: "%d-%m-%y", _COMPACT_PATTERN: "%d%m%Y"},
    "mdy": {_FOUR_DIGIT_YEAR_PATTERN: "%m-%d-%Y", _TWO_DIGIT_YEAR_PATTERN: "%m-%d-%y", _COMPACT_PATTERN: "%m%d%Y"},
    "ymd": {_TWO_DIGIT_YEAR_PATTERN: "%y-%m-%d"},
}
_EXCEL_EPOCH = pd.Timestamp("1899-12-30")
_BLOCK_CELLS = 50_000
# 69 to 99 are of the 1900s. A year from 40 to 68 could be of either century, and so is invalid.
_MAX_TWO_DIGIT_YEAR = 2039
_CONVERTED_PATTERN = r"^(\d{4}-\d\d-\d\d|\d{5}([.,]\d+)?$)"  # a spreadsheet's own date, as ISO or as a serial
_MAX_MONTH, _MIN_SWAPPED_DATES = 12, 5


def parse_dates(text: pa.Array, order: str) -> pa.Array:
    """Parse `text` in `order`, a key of `DATE_ORDERS`. A cell that does not parse gives null.

    The result is in UTC if most cells have an offset, and otherwise has no zone. A cell of the other kind gives null.
    """
    # Fast path: most exports use ISO 8601 or a four-digit year last, which Arrow can cast directly.
    iso_text = (
        pc.replace_substring_regex(text, _YEAR_LAST_PATTERN, _ISO_REPLACEMENTS[order])
        if order in _ISO_REPLACEMENTS
        else text
    )
    if pc.all(pc.match_substring_regex(iso_text, _ISO_PATTERN)).as_py():
        with suppress(pa.ArrowInvalid):  # the general path gives null for an invalid day or hour
            return iso_text.cast(pa.timestamp("us"))
    block_starts = range(0, max(len(text), 1), _BLOCK_CELLS)
    blocks = [_parse_datetime_block(text.slice(start, _BLOCK_CELLS), order) for start in block_starts]
    local_times, offsets = (pa.concat_arrays(arrays) for arrays in zip(*blocks, strict=True))
    if len(offsets) - offsets.null_count > len(offsets) / 2:
        return pc.subtract(local_times, offsets).cast(pa.timestamp("us", "UTC"))
    return pc.if_else(offsets.is_null(), local_times, None)


def has_swapped_days_and_months(text: pa.Array, dates: pa.Array) -> bool:
    """Return whether a spreadsheet converted only the cells of `text` whose day could be a month.

    Under a locale with the other order, it swaps those, and leaves the days from 13 as text.
    """
    is_converted = pc.match_substring_regex(text, _CONVERTED_PATTERN)
    if pc.all(is_converted).as_py() or not pc.any(is_converted).as_py():
        return False
    converted, others = (
        pc.floor_temporal(dates.filter(mask), unit="day").unique() for mask in (is_converted, pc.invert(is_converted))
    )
    return bool(
        min(len(converted), len(others)) >= _MIN_SWAPPED_DATES
        and pc.max(pc.day(converted)).as_py() <= _MAX_MONTH < pc.min(pc.day(others)).as_py()
        and len(pc.month(converted).unique()) > 1
    )


def _parse_datetime_block(text: pa.Array, order: str) -> tuple[pa.Array, pa.Array]:
    """Return the local times and their offsets from UTC, if any. Each distinct date is parsed once."""
    text = pc.replace_substring_regex(pc.utf8_lower(text), _ORACLE_TIME_PATTERN, r"\1 \2:\3:\4")
    parts = pc.extract_regex(text, f"(?s){_DATETIME_PATTERN}")
    encoded_days = parts.field("day").dictionary_encode()  # there are far fewer distinct days than timestamps
    days = _parse_date_parts(encoded_days.dictionary.to_pandas(), order).take(encoded_days.indices)
    hour, minute, second = (
        pc.utf8_lpad(parts.field(unit), 1, "0").cast(pa.int64()).to_numpy() for unit in ("hour", "minute", "second")
    )
    meridiem = parts.field("meridiem").to_pandas()
    hour = pd.Series(hour).where(meridiem == "", hour % 12 + 12 * (meridiem == "pm"))
    encoded_offsets = parts.field("offset").dictionary_encode()
    offsets = pa.array(map(_parse_offset_seconds, encoded_offsets.dictionary.to_pylist()), pa.duration("s"))
    local_times = pc.add(days, pa.array(hour * 3600 + minute * 60 + second).cast(pa.duration("s")))
    return local_times, offsets.take(encoded_offsets.indices)


def _parse_offset_seconds(offset: str) -> int | None:
    digits = re.sub(r"\D", "", offset).ljust(4, "0")
    seconds = 3600 * int(digits[:2]) + 60 * int(digits[2:])
    return (-seconds if offset.startswith("-") else seconds) if offset else None


def _parse_date_parts(text: pd.Series, order: str) -> pa.Array:
    """Parse dates that have no time of day, and Excel's serial day numbers."""
    has_letters = text.str.contains(r"[^\d/., -]")
    date_text = text.mask(has_letters, text[has_letters].map(_replace_month_name)) if has_letters.any() else text
    date_text = date_text.str.replace(r"[/., -]+", "-", regex=True).str.strip("-")
    date_text = date_text.str.replace(r"^(\d{7})$", r"0\1", regex=True)  # DDMMYYYY that was stored as a number
    dates = pd.Series(pd.NaT, index=date_text.index, dtype="datetime64[us]")
    date_cells = pa.array(date_text)  # matched in Arrow: pandas adds more time per pattern than the match takes
    for pattern, date_format in (_UNAMBIGUOUS_FORMATS | _FORMATS_BY_ORDER[order]).items():
        is_match = pc.match_substring_regex(date_cells, f"^(?:{pattern})$")
        if pc.any(is_match).as_py():
            parsed = pd.to_datetime(date_text[is_match.to_pandas()], format=date_format, errors="coerce")
            dates = dates.fillna(parsed[parsed.dt.year <= _MAX_TWO_DIGIT_YEAR] if "%y" in date_format else parsed)
    if (is_excel_serial := text.str.fullmatch(r"[1-7]\d{4}([.,]\d+)?")).any():
        excel_serials = text[is_excel_serial].str.replace(",", ".").astype(float)
        dates = dates.fillna(_EXCEL_EPOCH + pd.to_timedelta((excel_serials * 86_400).round(), unit="s"))
    return pa.array(dates, pa.timestamp("us"))


def _replace_month_name(date_text: str) -> str:
    """Rewrite "15mar2024" or "15 de março de 2024" as "15-m3-2024". Any other word makes the result unparsable."""
    date_text = re.sub(r"(?<=\d)(st|nd|rd|th)\b| de ", " ", strip_accents(date_text))
    return re.sub(r"[a-z]+", lambda word: f"-m{_load_month_numbers().get(word[0], '?')}-", date_text)


@cache
def _load_month_numbers() -> dict[str, int]:
    from babel.dates import get_month_names  # imported lazily, since most files have no month names

    return {
        strip_accents(name).lower().rstrip("."): number
        for language in _MONTH_LANGUAGES
        for width in ("wide", "abbreviated")
        for number, name in get_month_names(width, locale=language).items()
    }
