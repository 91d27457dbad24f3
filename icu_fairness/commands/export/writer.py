"""Validate the output path and the dialect of `export`, and write the SQL or JSON file."""

import json
import re
import textwrap
from pathlib import Path

from sqlglot import Dialects

from icu_fairness.commands.export.schema import ExportedModel
from icu_fairness.commands.export.sql_builder import SQL_SERVER_DIALECTS, QueryBuilder
from icu_fairness.errors import InputError, format_spelling_hint
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import Workspace, check_output_writable

_FILE_SIGNATURE = "Exported by icu-fairness."
EXPORT_NOTICE = [
    _FILE_SIGNATURE,
    "This model is not differentially private. It can reveal something of the patients that it was fitted on, and it "
    "names their categories. Keep it inside the hospital.",
    "Its input is the study's cohort: the rows after cohort.sql, with null for each cell that is listed as missing.",
]
_DIALECTS = sorted(dialect.value for dialect in Dialects if dialect.value)
_DIALECT_ALIASES = {"postgresql": "postgres", "mssql": "tsql", "sqlserver": "tsql", "mariadb": "mysql"}


def _is_sql_path(output_path: Path) -> bool:
    return output_path.suffix.lower() == ".sql"


def validate_export_path(output_path: Path, dialect: str | None, workspace: Workspace) -> None:
    """Raise InputError unless `output_path` is a writable .sql or .json that is new, empty or an earlier export."""
    if output_path.suffix.lower() not in (".sql", ".json"):
        raise InputError(f"{output_path} must end in .sql or .json. Give another --out.")
    if dialect and not _is_sql_path(output_path):
        raise InputError(
            f"--dialect applies only to SQL, and {output_path} is JSON. Remove it, or give --out a .sql path."
        )
    check_output_writable(output_path, workspace)
    if output_path.exists() and output_path.stat().st_size:
        with output_path.open("rb") as file:
            if _FILE_SIGNATURE.encode() not in file.read(200):
                raise InputError(
                    f"{output_path} exists, and is not an exported model. Give another --out, or delete it first."
                )


def resolve_dialect(name: str) -> str:
    """Return SQLGlot's name for the dialect `name`, ignoring case and punctuation, or raise InputError."""
    normalized_name = re.sub(r"[\W_]", "", name.lower())
    dialect = _DIALECT_ALIASES.get(normalized_name, normalized_name)
    if dialect not in _DIALECTS:
        hint = format_spelling_hint(dialect, _DIALECTS) or f" The dialects are: {', '.join(_DIALECTS)}."
        raise InputError(f'"{name}" is not a supported SQL dialect.{hint}')
    return dialect


def write_exported_model(model: ExportedModel, output_path: Path, dialect: str) -> None:
    text = _render_sql(model, dialect) if _is_sql_path(output_path) else _render_json(model)
    # Without a byte-order mark, sqlcmd reads the labels in the machine's code page.
    needs_mark = _is_sql_path(output_path) and dialect in SQL_SERVER_DIALECTS
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8-sig" if needs_mark else "utf-8")


def _render_json(model: ExportedModel) -> str:
    fields = model.model_dump()
    return json.dumps({"notice": fields.pop("notice"), **fields}, indent=1, ensure_ascii=False) + "\n"


def _render_sql(model: ExportedModel, dialect: str) -> str:
    """Render the header and the query. Each header line is commented out, even if a name contains a line break."""
    builder = QueryBuilder(model, model.stay, dialect)
    expected_results = [
        f"  test {number}: risk {json.dumps(row.risk)}, flagged {json.dumps(row.flagged)}"
        for number, row in enumerate([*model.test_rows, model.test_rows[-1]], 1)
    ]
    header = [
        *(line for paragraph in model.notice for line in textwrap.wrap(paragraph, 110)),
        f"Study: {model.study}",
        f"Model: {model.model}. Audit: {model.audit_id}. Dialect: {dialect}.",
        "",
        "To test it, remove the dashes from the WITH clause below. Its rows are made up, and should give:",
        *expected_results,
        "",
        builder.render_example_cte(model),
    ]
    comments = [f"-- {line}".rstrip() for line in "\n".join(header).splitlines()]
    return "\n".join([*comments, builder.render_select()]) + "\n"
