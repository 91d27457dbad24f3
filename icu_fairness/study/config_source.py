"""Where the study's settings came from, and how an error refers to a setting there.

The arguments of `audit_frame` have the names of the study's keys, so its errors omit the file and the section.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_from_arguments = ContextVar("is_from_arguments", default=False)


@contextmanager
def use_argument_wording() -> Iterator[None]:
    """Within the block, make error messages refer to function arguments instead of study.toml."""
    token = _is_from_arguments.set(True)
    try:
        yield
    finally:
        _is_from_arguments.reset(token)


def select_wording(*, for_file: str, for_arguments: str) -> str:
    return for_arguments if _is_from_arguments.get() else for_file


def format_section(section: str) -> str:
    """Return the suffix " under [section]" for a key's name, or "" for arguments."""
    return select_wording(for_file=f" under [{section}]", for_arguments="")


def format_file_location(section: str | None = None) -> str:
    """Return " under [section] in study.toml", " in study.toml" without `section`, or "" for arguments."""
    return (format_section(section) if section else "") + select_wording(for_file=" in study.toml", for_arguments="")


def prefix_file_name(message: str) -> str:
    return select_wording(for_file=f"study.toml: {message}", for_arguments=message)
