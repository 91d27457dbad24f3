"""Open the bytes of one table: an uncompressed file, a gzip file, or the single table in a zip archive."""

import gzip
import io
import lzma
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from icu_fairness.errors import InputError
from icu_fairness.extracts.limits import check_byte_size
from icu_fairness.types import file_formats

_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True, repr=False)
class ByteSource:
    """A table's file or in-memory content, which can be opened repeatedly. `suffix` selects the reader."""

    suffix: str  # in lower case
    content: Path | bytes

    def open(self) -> Any:
        """Return a new binary stream at offset 0, decompressed if it is gzip. The caller closes it."""
        raw_content = self.content if isinstance(self.content, Path) else io.BytesIO(self.content)
        if self.suffix == ".gz":
            return gzip.open(raw_content)
        return raw_content.open("rb") if isinstance(raw_content, Path) else raw_content

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


def resolve_source(path: Path) -> ByteSource:
    """Return the source for `path`, or for the table inside it if it is a zip archive. Checks the size limit."""
    check_byte_size(path.stat().st_size)
    source = _extract_zip_member(path) if path.suffix.lower() == ".zip" else ByteSource(path.suffix.lower(), path)
    if source.suffix == ".gz":
        _check_gzip(source)
    return source


def _check_gzip(source: ByteSource) -> None:
    """Decompress block by block, so that an oversized file is rejected before it is held in memory."""
    try:
        with source.open() as stream:
            while stream.read(_BLOCK_BYTES):
                check_byte_size(stream.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError("it is truncated, or is not a gzip file. Deliver it again.") from None


def _extract_zip_member(path: Path) -> ByteSource:
    """Extract the table into memory, so that no patient data is written outside store/."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = _find_table_member(archive)
            check_byte_size(member.file_size)
            with archive.open(member) as stream:
                return ByteSource(PurePosixPath(member.filename).suffix.lower(), stream.read(member.file_size))
    except NotImplementedError:
        raise InputError("its compression method is not supported. Zip it with Deflate, or gzip it.") from None
    except RuntimeError:
        raise InputError("it is encrypted. Deliver it without a password.") from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError):
        raise InputError("it is truncated, or is not a zip file. Deliver it again.") from None


def _find_table_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    table_members = [member for member in archive.infolist() if _is_table_file(PurePosixPath(member.filename))]
    if not table_members:
        raise InputError(
            "it contains no table. It must contain one file that ends in "
            f"{file_formats.SUPPORTED_EXTENSIONS_TEXT}, but no nested zip."
        )
    if len(table_members) > 1:
        raise InputError(
            f"it contains {len(table_members)} files that could be the table. Zip each table separately, or unzip it."
        )
    return table_members[0]


def _is_table_file(name: PurePosixPath) -> bool:
    is_auxiliary = name.name.lower().startswith((".", "~$", "readme", "leiame", "leia-me", "licen"))
    return file_formats.has_supported_extension(name.name) and name.suffix.lower() != ".zip" and not is_auxiliary
