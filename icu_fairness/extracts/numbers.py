"""Parse a column of text as numbers, with either decimal mark."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
_DIGIT_GROUP_CHARACTERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_SIMPLE_NUMBER_PATTERNS = {".": r"^-?\d+(\.\d+)?$", ",": r"^-?\d+(,\d+)?$"}  # the common case, which has a fast path
_SCIENTIFIC_NOTATION_PATTERN = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)[eE][+-]?\d+$"


def parse_numbers(text: pa.Array, decimal: str) -> pa.Array:
    """Parse `text` as float64 with the decimal mark `decimal`. A cell that does not parse gives null."""
    if pc.all(pc.match_substring_regex(text, _SIMPLE_NUMBER_PATTERNS[decimal])).as_py():
        return pc.replace_substring(text, ",", ".").cast(pa.float64())
    decimal_pattern = re.escape(decimal)
    separator_pattern = f"[{_THOUSANDS_SEPARATORS[decimal]}{_DIGIT_GROUP_CHARACTERS}]"
    integer_pattern = rf"(\d+|[1-9]\d{{0,2}}({separator_pattern}\d{{3}})+)"
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    fixed_point_pattern = rf"^[+-]?({integer_pattern}({decimal_pattern}\d*)?|{decimal_pattern}\d+)$"
    is_fixed_point = pc.match_substring_regex(text, fixed_point_pattern)
    scientific_text = pc.if_else(pc.match_substring_regex(text, _SCIENTIFIC_NOTATION_PATTERN), text, None)
    ungrouped_text = pc.replace_substring_regex(text, separator_pattern, "")
    number_text = pc.if_else(is_fixed_point, ungrouped_text, scientific_text)
    return pc.replace_substring(number_text, ",", ".").cast(pa.float64())


def add_exponent(float_text: str) -> str:
    """Append "e0" to a typed float's text, so that `parse_numbers` never reads its point as a thousands separator."""
    return f"{float_text}e0" if "." in float_text and "e" not in float_text else float_text
