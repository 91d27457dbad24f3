"""Match the files under extracts/ to the study's tables, and determine which extracts are complete."""

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from icu_fairness.errors import InputError
from icu_fairness.storage.filesystem import get_change_time
from icu_fairness.study import Study, normalize_name
from icu_fairness.types.extract_order import explain_ambiguous_order, get_natural_sort_key
from icu_fairness.types.file_formats import EXTENSION_PATTERN, SUPPORTED_EXTENSIONS_TEXT, has_supported_extension
from icu_fairness.types.messages import Code, Message, make_message

_IGNORED_NAME_PATTERN = re.compile(
    r"^(\.|~\$)|\.(part|partial|filepart|crdownload|tmp)$|^(thumbs\.db|desktop\.ini)$", re.I
)
# Tabular formats and archives that have no reader.
_UNSUPPORTED_FORMAT_PATTERN = re.compile(
    r"\.(7z|accdb|arrow|avro|bz2|dat|db|duckdb|feather|gz|jsonl?|mdb|numbers|orc|por|rar|rdata|rds|sqlite3?|tar|tgz"
    r"|xlsb|xml|xz|zst)$",
    re.I,
)
_MIN_NAME_SIMILARITY = 0.7  # difflib's ratio between the letters of two names
_MAX_HINT_COUNT = 10
UNPARTITIONED = ""  # the extract name of a table whose `files` pattern has no "{extract}"


@dataclass(frozen=True)
class ExtractFile:
    """A file that matches the `files` pattern of `table`. `extract` is the part that matched "{extract}"."""

    table: str
    extract: str
    path: Path
    name: str  # the path for messages, relative to the study directory
    modification_time: float
    change_time: float  # unlike `modification_time`, this is also updated when the file is copied


@dataclass(frozen=True)
class FileInventory:
    """The files under extracts/, classified by whether the audit reads them."""

    files: list[ExtractFile]  # the files to read, oldest extract first
    superseded: list[ExtractFile]  # files of snapshot tables that a newer file replaces, oldest first
    incomplete: dict[str, list[str]]  # the missing tables, by extract
    misnamed: list[str]  # unmatched files whose names are similar to a table's pattern
    other_files: list[str]  # all other unmatched files; these names may contain a patient's name

    @property
    def incomplete_extract_notes(self) -> list[Message]:
        return [
            make_message(Code.EXTRACT_INCOMPLETE, extract=extract, tables=missing_tables)
            for extract, missing_tables in self.incomplete.items()
        ]

    @property
    def notes(self) -> list[Message]:
        """The warnings about incomplete extracts and unmatched files. `other_files` are counted, never named."""
        notes = self.incomplete_extract_notes
        if readable := [name for name in self.misnamed if has_supported_extension(name)]:
            notes.append(make_message(Code.FILE_UNMATCHED, files=readable))
        if unreadable := [name for name in self.misnamed if not has_supported_extension(name)]:
            notes.append(make_message(Code.FORMAT_UNREADABLE, files=unreadable))
        if self.other_files:
            notes.append(make_message(Code.OTHER_FILES_UNMATCHED, count=len(self.other_files)))
        return notes

    @property
    def unmatched_data_files(self) -> list[str]:
        """The unmatched files that may contain stays, according to their name or extension."""
        return self.misnamed + [
            name
            for name in self.other_files
            if has_supported_extension(name) or _UNSUPPORTED_FORMAT_PATTERN.search(name)
        ]

    @property
    def extracts(self) -> list[str]:
        """The names of the complete extracts, oldest first."""
        return list(dict.fromkeys(file.extract for file in self.files if file.extract != UNPARTITIONED))


def resolve_extracts_directory(directory: Path) -> Path:
    """Return the extracts/ subdirectory of `directory` if it exists, else `directory` itself."""
    return directory / "extracts" if (directory / "extracts").is_dir() else directory


def list_table_files(study: Study, extracts_directory: Path) -> list[ExtractFile]:
    """List every file that matches a table, including superseded files and those of incomplete extracts."""
    _, paths = _walk_extracts_directory(study, extracts_directory)
    return _match_files(paths, extracts_directory, _compile_table_patterns(study))


def get_last_change_time(study: Study, extracts_directory: Path) -> float:
    """Return the latest time at which a table's file was written, or any file was added or removed."""
    directories, paths = _walk_extracts_directory(study, extracts_directory)
    files = _match_files(paths, extracts_directory, _compile_table_patterns(study))
    directory_times = [get_change_time(directory.stat()) for directory in directories]
    return max(directory_times + [file.change_time for file in files], default=0)


def discover_extracts(
    study: Study,
    extracts_directory: Path,
    required_tables: Collection[str] | None = None,
    directory_label: str = "extracts",
) -> FileInventory:
    """Classify the files under `extracts_directory` by table and extract.

    `required_tables` defaults to all tables that come from files. Raises InputError if one of them has no file in a
    complete extract, or if two files match the same table and extract. Messages call the directory `directory_label`.
    """
    patterns = _compile_table_patterns(study)
    tables = [name for name in study.file_patterns if required_tables is None or name in required_tables]
    files_by_extract: dict[str, dict[str, ExtractFile]] = {}
    misnamed: list[str] = []
    other_files: list[str] = []
    _, paths = _walk_extracts_directory(study, extracts_directory)
    for path in paths:
        relative_path = path.relative_to(extracts_directory).as_posix()
        file = _match_file(path, relative_path, patterns, directory_label)
        if file is None:
            unmatched_files = misnamed if _is_named_like_a_table(relative_path, study) else other_files
            unmatched_files.append(f"{directory_label}/{relative_path}")
        elif (duplicate := files_by_extract.setdefault(file.extract, {}).setdefault(file.table, file)) is not file:
            raise InputError(f'{duplicate.name} and {file.name} are both the table "{file.table}". Remove one.')
    unpartitioned_files = list(files_by_extract.pop(UNPARTITIONED, {}).values())
    complete_files, incomplete = _split_by_completeness(study, tables, files_by_extract)
    files, superseded = _split_superseded_snapshots(unpartitioned_files + complete_files, study)
    for name in tables:
        if not any(file.table == name for file in files):
            hints = [
                f'The extract "{extract}" lacks {", ".join(missing_tables)}.'
                for extract, missing_tables in incomplete.items()
            ]
            hints += [explain_unmatched_file(file_name) for file_name in misnamed + other_files]
            raise InputError(
                f'No complete extract has the table "{name}": it needs {directory_label}/{study.tables[name].files} '
                f"with the extension {SUPPORTED_EXTENSIONS_TEXT}.\n"
                + "".join(f"{hint}\n" for hint in hints[:_MAX_HINT_COUNT])
                + f"Add the files, or fix files under [tables.{name}] in study.toml."
            )
    return FileInventory(files, superseded, incomplete, misnamed, other_files)


def explain_unmatched_file(name: str) -> str:
    if has_supported_extension(name):
        return f"{name} matches no table."
    return f"{name} is in a format that cannot be read. If it holds a table, save it as CSV."


def _is_named_like_a_table(relative_path: str, study: Study) -> bool:
    """Return whether the file's stem, or its first word, is similar to a table's `files` pattern."""

    def extract_letters(name: str) -> str:
        return re.sub(r"[\W\d_]", "", normalize_name(name))

    stem = relative_path.rpartition("/")[2].partition(".")[0]
    expected_stems = [
        extract_letters(files.replace("{extract}", "").rpartition("/")[2]) for files in study.file_patterns.values()
    ]
    if not has_supported_extension(relative_path):
        # A document's name may continue with a patient's name, so allow at most one extra letter.
        expected_stems = [name for name in expected_stems if len(extract_letters(stem)) <= len(name) + 1]
        if _UNSUPPORTED_FORMAT_PATTERN.search(relative_path) and _matches_table_except_format(relative_path, study):
            return True
    first_word = re.split(r"[\W\d_]", stem)[0]
    return any(
        difflib.get_close_matches(extract_letters(name), expected_stems, 1, _MIN_NAME_SIMILARITY)
        for name in (stem, first_word)
    )


def _matches_table_except_format(relative_path: str, study: Study) -> bool:
    """Return whether the file would match a table if it were a CSV.

    The extract name must be mostly digits, because any other may be a patient's name.
    """
    csv_path = normalize_name(re.sub(r"(\.\w+){1,2}$", ".csv", relative_path))
    matches = filter(None, (pattern.fullmatch(csv_path) for pattern in _compile_table_patterns(study).values()))
    return any(all(re.fullmatch(r"[a-z]{0,3}[\d\W_]+", extract) for extract in match.groups()) for match in matches)


def list_readable_files(extracts_directory: Path) -> dict[str, ExtractFile]:
    """Return every file in a supported format, keyed by its path without the extension. Needs no study."""
    catch_all_patterns = {"": re.compile(f"(.+){EXTENSION_PATTERN}")}
    _, paths = _walk_directory(extracts_directory)
    return {file.extract: file for file in _match_files(paths, extracts_directory, catch_all_patterns)}


def list_unsupported_data_files(extracts_directory: Path) -> list[str]:
    """List the files whose extension is that of a tabular format or archive with no reader."""
    _, paths = _walk_directory(extracts_directory)
    names = (path.relative_to(extracts_directory).as_posix() for path in paths)
    return [
        f"extracts/{name}"
        for name in names
        if _UNSUPPORTED_FORMAT_PATTERN.search(name) and not has_supported_extension(name)
    ]


def _match_files(paths: list[Path], directory: Path, patterns: dict[str, re.Pattern[str]]) -> list[ExtractFile]:
    files = (_match_file(path, path.relative_to(directory).as_posix(), patterns) for path in paths)
    return [file for file in files if file]


def _walk_extracts_directory(study: Study, directory: Path) -> tuple[list[Path], list[Path]]:
    """Like `_walk_directory`, but `directory` may be absent if all tables are queries."""
    return _walk_directory(directory) if study.file_patterns or directory.exists() else ([], [])


def _walk_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the directories and the sorted files under `directory`, without hidden and temporary ones."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}. Put the extracts in a readable directory.")

    directories, files = [], []
    for parent, children, names in os.walk(directory, onerror=raise_input_error, followlinks=True):
        children[:] = [child for child in children if not _IGNORED_NAME_PATTERN.search(child)]
        directories.append(Path(parent))
        files += [Path(parent, name) for name in names if not _IGNORED_NAME_PATTERN.search(name)]
    return directories, sorted(files)


def _compile_table_patterns(study: Study) -> dict[str, re.Pattern[str]]:
    """Return a regular expression per table, in matching order. Group 1, if present, captures the extract name."""
    literal_parts = {name: normalize_name(files).split("{extract}") for name, files in study.file_patterns.items()}
    # Try the longest pattern first, so that "icu_{extract}" does not match "icu_labs_2024".
    names_longest_first = sorted(literal_parts, key=lambda name: -len("".join(literal_parts[name])))
    return {
        name: re.compile("([^/]+?)".join(map(re.escape, literal_parts[name])) + EXTENSION_PATTERN)
        for name in names_longest_first
    }


def _match_file(
    path: Path, relative_path: str, patterns: dict[str, re.Pattern[str]], directory_label: str = "extracts"
) -> ExtractFile | None:
    name = f"{directory_label}/{relative_path}"
    for table, pattern in patterns.items():
        if match := pattern.fullmatch(normalize_name(relative_path)):
            try:
                stat = path.stat()
            except OSError as error:
                raise InputError(f"{name}: {error.strerror}. Make it readable, or remove it.") from None
            extract = match[1] if pattern.groups else UNPARTITIONED
            return ExtractFile(table, extract, path, name, stat.st_mtime, get_change_time(stat))
    return None


def _split_by_completeness(
    study: Study, tables: list[str], files_by_extract: dict[str, dict[str, ExtractFile]]
) -> tuple[list[ExtractFile], dict[str, list[str]]]:
    """Return the files of the complete extracts, oldest first, and the missing tables of each other extract.

    Snapshot tables are required only in the newest complete extract.
    """
    required_tables = [name for name in tables if study.tables[name].is_partitioned]
    snapshot_tables = [name for name in required_tables if study.tables[name].snapshot]
    if snapshot_tables and files_by_extract:
        newest = max(files_by_extract, key=get_natural_sort_key)
        reasons = (explain_ambiguous_order(extract, newest) for extract in files_by_extract)
        if reason := next(filter(None, reasons), None):
            raise InputError(
                f'The table "{snapshot_tables[0]}" is a snapshot, so only its newest file is read. {reason}'
            )
    files: list[ExtractFile] = []
    incomplete = {}
    for extract in sorted(files_by_extract, key=get_natural_sort_key, reverse=True):
        if missing_tables := [name for name in required_tables if name not in files_by_extract[extract]]:
            incomplete[extract] = missing_tables
        else:
            files += [files_by_extract[extract][name] for name in study.tables if name in files_by_extract[extract]]
            required_tables = [name for name in required_tables if name not in snapshot_tables]
    return files[::-1], incomplete


def _split_superseded_snapshots(files: list[ExtractFile], study: Study) -> tuple[list[ExtractFile], list[ExtractFile]]:
    """Split `files`, which are oldest first, into the current ones and those that a newer snapshot replaces."""
    newest_by_table = {file.table: file for file in files}
    superseded = [
        file for file in files if study.tables[file.table].snapshot and file is not newest_by_table[file.table]
    ]
    superseded_set = set(superseded)
    return [file for file in files if file not in superseded_set], superseded
