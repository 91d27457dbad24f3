"""Size limits for one file. Each is far above real use, and is checked before the expensive work."""

from icu_fairness.errors import InputError

MAX_BYTES = 2 * 1024**3  # after decompression
MAX_COLUMNS = 5_000
MAX_CELL_CHARACTERS = 131_072  # the csv module's own limit
MAX_HEADER_SEARCH_ROWS = 50
BYTES_PER_CELL = 8


def check_byte_size(uncompressed_bytes: int) -> None:
    if uncompressed_bytes > MAX_BYTES:
        raise InputError(
            f"its uncompressed size is more than the limit of {MAX_BYTES:,} bytes. Split it into extracts."
        )


def check_cell_count(row_count: int, column_count: int) -> None:
    """Check the estimated size in memory, for a format whose file size does not bound the size of its table."""
    check_byte_size(row_count * column_count * BYTES_PER_CELL)


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(f"it has {column_count:,} columns; the limit is {MAX_COLUMNS:,}. Export fewer columns.")


def make_long_cell_error(location: str) -> InputError:
    return InputError(
        f"{location} has a cell of more than {MAX_CELL_CHARACTERS:,} characters, which is the limit. "
        "Close its quotation mark, or exclude the column from the export."
    )
