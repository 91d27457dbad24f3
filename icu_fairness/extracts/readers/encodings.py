"""Decode text strictly: in the declared encoding, or else in the one that charset-normalizer detects."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import charset_normalizer

from icu_fairness.errors import InputError
from icu_fairness.extracts.readers.source import ByteSource

TEXT_ENCODINGS = ["utf-8", "utf-16", "utf-32", "cp1252"]  # UTF-16 and UTF-32 match only with a byte-order mark
_BLOCK_SIZE = 1 << 22
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"
_MAX_NUL_SHARE = 0.01  # a few can come from a database's free text
_ENCODING_FIX = "set the table's encoding in study.toml"


def detect_encoding(content: bytes, candidates: list[str]) -> str:
    """Return the candidate that decodes all of `content`: that of its byte-order mark, else UTF-8, else single-byte."""
    # An empty sample turns off the scoring for natural language. On a table of codes, that scoring can rank a
    # single-byte encoding above valid UTF-8, or reject every candidate.
    match = charset_normalizer.from_bytes(
        content, cp_isolation=candidates, steps=1, chunk_size=0, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(f"it is not valid in any of {', '.join(candidates)}. Save it as UTF-8, or {_ENCODING_FIX}.")
    return match.encoding.replace("_", "-")


def resolve_encoding(source: ByteSource, declared_encoding: str | None) -> str:
    """Return the declared or detected encoding. Raises InputError unless the whole file decodes to text in it."""
    encoding = declared_encoding or detect_encoding(_read_first_non_ascii_line(source), TEXT_ENCODINGS)
    _check_decodes(source, encoding)
    return encoding


@contextmanager
def open_text(source: ByteSource, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """Open a text stream that starts after any byte-order mark."""
    with io.TextIOWrapper(source.open(), encoding, errors) as stream:
        if stream.read(1) != _BYTE_ORDER_MARK:
            stream.seek(0)
        yield stream


def _read_first_non_ascii_line(source: ByteSource) -> bytes:
    """Return the sample for encoding detection.

    The whole file would cost memory, and one corrupt byte anywhere in UTF-8 would get it detected as Windows-1252.
    """
    with source.open() as stream:
        while block := stream.read(_BLOCK_SIZE) + stream.readline():
            if not block.isascii():
                line = next(line for line in block.splitlines(keepends=True) if not line.isascii())
                return line + bytes(-len(line) % 4)  # complete the line break's code unit in UTF-16 and UTF-32
    return b""


def _check_decodes(source: ByteSource, encoding: str) -> None:
    try:
        with open_text(source, encoding) as text:
            while block := text.read(_BLOCK_SIZE):
                if "\0" in block and block.count("\0") > _MAX_NUL_SHARE * len(block):
                    raise InputError(f"it is not text in a known encoding. Save it as UTF-8, or {_ENCODING_FIX}.")
    except UnicodeError:
        raise InputError(
            f"line {_find_invalid_line(source, encoding)} has a character that is not valid in the file's encoding, "
            f"{encoding}. Fix the line or, if the file is in another encoding, {_ENCODING_FIX}."
        ) from None


def _find_invalid_line(source: ByteSource, encoding: str) -> int:
    try:
        with open_text(source, encoding, "replace") as text:
            return next((number for number, line in enumerate(text, 1) if "\N{REPLACEMENT CHARACTER}" in line), 1)
    except UnicodeError:  # UTF-16 without a byte-order mark cannot be read at all
        return 1
