"""Order extracts by name, and detect names whose chronological order is ambiguous."""

import re

_YEAR_PATTERN = r"(19|20)\d\d"
_YEAR_FIRST_PATTERN = re.compile(rf"{_YEAR_PATTERN}((0[1-9]|1[0-2])\d*)?")
_YEAR_LAST_PATTERN = re.compile(rf"\d\d(\d\d)?{_YEAR_PATTERN}")
# The suffixes that users, Windows, macOS and browsers add to a copy's name, in English and Portuguese.
_BACKUP_NAME_PATTERN = re.compile(
    r"(?<![^\W\d_])(old|older|copy|backup|bak|bkp|orig|original|prev|previous|draft|test|temp|wrong"
    r"|antig[oa]|anterior|velh[oa]|c[oó]pia|errad[oa]|teste)(?![^\W\d_])|\(\d+\)$"
)


def is_backup_name(name: str) -> bool:
    """Return whether `name` has a backup suffix, such as "old" or "(1)", after a digit. "test" alone is no backup."""
    suffix_match = _BACKUP_NAME_PATTERN.search(name)
    return bool(suffix_match and re.search(r"\d", name[: suffix_match.start()]))


def _tokenize_name(name: str) -> list[str]:
    return re.findall(r"[0-9]+|[^\W0-9_]+", name)


def get_natural_sort_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """Return a sort key that compares runs of digits as numbers, so that "week9" comes before "week10"."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in _tokenize_name(name)], name


def explain_ambiguous_order(first: str, second: str) -> str | None:
    """Return an error message if the natural order of two extract names may not be chronological, else None."""
    if first == second or _is_order_unambiguous(_tokenize_name(first), _tokenize_name(second)):
        return None
    return (
        f'The names of the extracts "{first}" and "{second}" do not say which is later. '
        'Rename the files with the year first, as in "2024-03", or number them.'
    )


def _is_order_unambiguous(first_tokens: list[str], second_tokens: list[str]) -> bool:
    pairs = list(zip(first_tokens, second_tokens, strict=False))
    differing_indices = [index for index, (a, b) in enumerate(pairs) if a.lstrip("0") != b.lstrip("0")]
    if not differing_indices:  # one name extends the other, as "2024-03-fix" does
        return len(first_tokens) != len(second_tokens)
    a, b = pairs[differing_indices[0]]
    if not (a.isdecimal() and b.isdecimal()):  # "a" and "b" are a sequence; "feb" and "jan" are not
        return len(a) == len(b) == 1 and a.isalpha() and b.isalpha()
    year_pairs = [pair for pair in pairs[: differing_indices[0] + 1] if all(map(_YEAR_FIRST_PATTERN.fullmatch, pair))]
    if year_pairs:
        return len(a) == len(b) or max(len(a), len(b)) < 4
    if _YEAR_LAST_PATTERN.fullmatch(a) or _YEAR_LAST_PATTERN.fullmatch(b):
        return False
    # Without a leading year, any token may be the most significant, so all must give the same order.
    differing_pairs = [pairs[index] for index in differing_indices]
    return all(x.isdecimal() and y.isdecimal() and (int(x) < int(y)) == (int(a) < int(b)) for x, y in differing_pairs)
