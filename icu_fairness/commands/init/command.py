"""Render the draft of study.toml from the template study.toml.jinja."""

import textwrap
from pathlib import Path
from typing import Any

import jinja2
import tomlkit

from icu_fairness.commands.init.column_roles import infer_column_roles
from icu_fairness.commands.init.joins import choose_join_plan
from icu_fairness.commands.init.name_patterns import classify_sex_labels
from icu_fairness.commands.init.redcap import select_primary_rows
from icu_fairness.commands.init.tables import draft_tables
from icu_fairness.errors import InputError
from icu_fairness.study import TODO_PLACEHOLDER
from icu_fairness.types.progress import ProgressCallback, ProgressUpdate

_MAX_LINE_WIDTH = 110


def write_study_draft(study_directory: Path, progress: ProgressCallback) -> list[str]:
    """Write study.toml in `study_directory`, and return a note on each file that could not be read."""
    path = study_directory / "study.toml"
    if path.exists():
        raise InputError(f"{path} exists, and is never overwritten. Rename it to draft another.")
    tables, notes = draft_tables(study_directory / "extracts", progress)
    progress(ProgressUpdate("Drafting the study"))
    primary_rows = {table.name: select_primary_rows(table) for table in tables}
    repeat_markers = {name: rows.repeat_marker for name, rows in primary_rows.items() if rows.repeat_marker}
    primary_tables = [rows.table for rows in primary_rows.values()]
    join = choose_join_plan(primary_tables, repeat_markers)
    roles = infer_column_roles(join)
    sql = join.render_sql(primary_tables, roles.computed_columns)
    text = _load_template().render(
        TODO=TODO_PLACEHOLDER,
        name=study_directory.resolve().name,
        tables=tables,
        base_table_name=join.base_table.name,
        sql=sql and tomlkit.string(f"{sql}\n", multiline=True).as_string(),
        has_ambiguous_rows=primary_rows[join.base_table.name].is_ambiguous,
        roles=roles,
        labels_by_sex=roles.sex and classify_sex_labels(roles.sex.common_labels),
    )
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return notes


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "toml": _format_toml_value,
        "key": _format_toml_key,
        "array": _format_toml_array,
        "comment": _format_toml_comment,
    }
    return environment.get_template("study.toml.jinja")


def _format_toml_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = [f"{_format_toml_value(key)} = {_format_toml_value(item)}" for key, item in value.items()]
        return "{ " + ", ".join(pairs) + " }"
    return tomlkit.item(value).as_string()


def _format_toml_key(name: str) -> str:
    return tomlkit.key(name).as_string()


def _wrap_toml_strings(names: list[str], indent: str) -> str:
    # Spaces inside a name are replaced with NUL while wrapping, so that no line breaks there.
    words = " ".join(_format_toml_value(name).replace(" ", "\0") + "," for name in names)
    lines = textwrap.fill(
        words,
        _MAX_LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace("\0", " ")


def _format_toml_array(names: list[str]) -> str:
    inline_array = _format_toml_value(names)
    return inline_array if len(inline_array) < _MAX_LINE_WIDTH - 12 else f"[\n{_wrap_toml_strings(names, '    ')}\n]"


def _format_toml_comment(names: list[str]) -> str:
    return _wrap_toml_strings(names, "#   ").removesuffix(",")
