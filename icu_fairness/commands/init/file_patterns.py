"""Group files into tables by their names and headers, and infer each table's `files` pattern."""

import itertools
import re

from icu_fairness.commands.init.name_patterns import to_ascii
from icu_fairness.errors import InputError

_MONTH_PATTERN = (  # in English and in Portuguese, full or abbreviated
    r"(?:jan(?:uary|eiro)?|feb(?:ruary)?|fev(?:ereiro)?|mar(?:ch|[c\u00e7]o)?|a[pb]r(?:il)?|may|maio?|jun(?:e|ho)?"
    r"|jul(?:y|ho)?|aug(?:ust)?|ago(?:sto)?|sep(?:t|tember)?|set(?:embro)?|oct(?:ober)?|out(?:ubro)?"
    r"|nov(?:ember|embro)?|dec(?:ember)?|dez(?:embro)?)"
)
_PERIOD_PART_PATTERN = rf"(?:[qst]?\d+|{_MONTH_PATTERN}\d*)(?![a-z0-9])"
_PERIOD_PATTERN = (
    rf"(?:(?<![a-z0-9])(?:{_MONTH_PATTERN}[-_. ]?|[qst])?\d+|(?<=[a-z])\d{{4,}})"
    rf"(?:[-_. ]?{_PERIOD_PART_PATTERN})*(?![a-z0-9])"
)
_TOKEN_PATTERN = re.compile(rf"{_PERIOD_PATTERN}|[^\W\d_]+|\d+|.")
_MIN_COLUMN_SIMILARITY = 0.9


def group_files_by_table(headers: dict[str, set[str]]) -> dict[str, list[str]]:
    """Return each table's file names, keyed by its `files` pattern. `headers` maps a file name to its columns."""
    names_by_mask: dict[str, list[str]] = {}
    for name in headers:
        names_by_mask.setdefault(re.sub(_PERIOD_PATTERN, "#", name), []).append(name)
    groups: list[list[str]] = []
    for similar_names in names_by_mask.values():
        for names in _split_by_columns(similar_names, headers):
            columns = headers[names[0]]
            matching_group = next((group for group in groups if _is_same_table(headers[group[0]], columns)), None)
            if matching_group:
                matching_group.extend(names)
            else:
                groups.append(names)
    names_by_pattern = {_infer_file_pattern(names): names for names in groups}
    # A single file with a period in its name starts a series, unless some series has another period.
    extract_sets = [
        {_parse_extract_name(pattern, name) for name in names}
        for pattern, names in names_by_pattern.items()
        if "{" in pattern
    ]
    has_single_period = bool(extract_sets) and len(set.union(*extract_sets)) == 1
    return {
        pattern if len(names) > 1 or has_single_period else names[0]: names
        for pattern, names in names_by_pattern.items()
    }


def derive_table_name(pattern: str, existing_names: list[str]) -> str:
    """Return a SQL-safe table name for `pattern` that is neither in `existing_names` nor "cohort"."""
    words = re.findall(r"[a-z][a-z0-9]*", to_ascii(pattern.replace("{extract}", " ")))
    name = "_".join(words) if words and words != ["cohort"] else "stays"
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in existing_names)


def _is_same_table(table_columns: set[str], columns: set[str]) -> bool:
    """Return whether differently named files, such as "set-a" and "set-b", are one table, judging by their columns.

    At least six columns are required, since narrow tables can match by chance.
    """
    return len(columns) > 5 and _compute_jaccard_similarity(table_columns, columns) >= _MIN_COLUMN_SIMILARITY


def _split_by_columns(names: list[str], headers: dict[str, set[str]]) -> list[list[str]]:
    """Split similarly named files whose columns differ, since "table_1" and "table_2" may be two tables."""
    have_similar_columns = all(_compute_jaccard_similarity(headers[names[0]], headers[name]) >= 0.5 for name in names)
    return [names] if have_similar_columns or len(names) > 5 else [[name] for name in names]


def _compute_jaccard_similarity(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second)


def _infer_file_pattern(names: list[str]) -> str:
    if len(names) == 1:
        return re.sub(_PERIOD_PATTERN, "{extract}", names[0], count=1)
    tokens = [_TOKEN_PATTERN.findall(name) for name in names]
    prefix = _find_common_prefix(tokens)
    suffix = _find_common_prefix([name_tokens[len(prefix) :][::-1] for name_tokens in tokens])[::-1]
    # Move a shared period, such as the month, into {extract}: otherwise the next delivery would not match.
    prefix, suffix = _truncate_at_period_token(prefix), _truncate_at_period_token(suffix[::-1])[::-1]
    pattern = "".join([*prefix, "{extract}", *suffix])
    if mismatches := [name for name in names if not (extract := _parse_extract_name(pattern, name)) or "/" in extract]:
        other_name = min(set(names) - {mismatches[0]})
        raise InputError(
            f"extracts/{mismatches[0]} looks like the same table as extracts/{other_name}, but no single pattern "
            'matches both names. Name them as in "surgeries_2024-01.csv" or "2024-01/surgeries.csv".'
        )
    return pattern


def _truncate_at_period_token(tokens: list[str]) -> list[str]:
    """Cut `tokens`, which run from one end of a name toward {extract}, at the first period after the last "/".

    An earlier period is kept, since {extract} cannot span directories.
    """
    start = max((index + 1 for index, token in enumerate(tokens) if token == "/"), default=0)
    return tokens[:start] + list(itertools.takewhile(lambda token: not _is_period_token(token), tokens[start:]))


def _is_period_token(token: str) -> bool:
    """Return whether `token` is a period. A single digit, as in "ward_1", is more likely part of the table's name."""
    return len(token) > 1 and bool(re.fullmatch(_PERIOD_PATTERN, token))


def _find_common_prefix(tokens: list[list[str]]) -> list[str]:
    aligned_tokens = zip(*tokens, strict=False)
    return [aligned[0] for aligned in itertools.takewhile(lambda aligned: len(set(aligned)) == 1, aligned_tokens)]


def _parse_extract_name(pattern: str, name: str) -> str:
    prefix, _, suffix = pattern.partition("{extract}")
    return name.removeprefix(prefix).removesuffix(suffix) if len(name) > len(prefix + suffix) else ""
