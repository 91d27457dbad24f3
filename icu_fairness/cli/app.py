"""The Typer commands. Each one imports its dependencies lazily, so that `--help` starts quickly."""

import codecs
import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from icu_fairness.cli.progress_bar import display_progress
from icu_fairness.errors import InputError, UnfamiliarData, format_redacted_error
from icu_fairness.pipeline.garbage_collection import reduce_gc_frequency

EXIT_ERROR, EXIT_INVALID_INPUT, EXIT_GATE_FAILED, EXIT_GATE_UNDECIDED = 1, 2, 3, 4
_ENCODING_ERROR_HANDLER = "icu_fairness_ascii"
_ASCII_REPLACEMENTS = {
    "\N{BLACK UP-POINTING TRIANGLE}": "!",
    "\N{CHECK MARK}": "=",
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{EM DASH}": "-",
    "\N{MULTIPLICATION SIGN}": "x",
    "\N{PLUS-MINUS SIGN}": "+-",
    "\N{LESS-THAN OR EQUAL TO}": "<=",
    "\N{GREATER-THAN OR EQUAL TO}": ">=",
}

# Typer's pretty tracebacks are disabled, because they print local variables, which may hold patient data.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
StudyDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="The study's folder, with study.toml and extracts/.")
]


def main() -> None:
    """Run the command line as the process's entry point.

    Process-wide settings belong here, since a test or another program may call `app` directly.
    """
    reduce_gc_frequency()
    app(prog_name="icu-fairness")


@app.callback()
def _configure_stdout() -> None:
    """Audit a hospital's risk model for gaps between groups.

    Exit status: 0 done, 2 a bad study, bad data or a refused request, 3 a failed gate under --fail-on-breach
    or --require-pass, 4 an undecided gate under --require-pass, 1 anything else.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error(_ENCODING_ERROR_HANDLER, _replace_with_ascii)
        sys.stdout.reconfigure(errors=_ENCODING_ERROR_HANDLER)


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    """Handle a character that stdout's encoding lacks, as is usual with a Windows code page.

    The standard "replace" handler writes "?", which would turn the breach symbol into the inconclusive one.
    """
    assert isinstance(error, UnicodeEncodeError)
    return _ASCII_REPLACEMENTS.get(error.object[error.start], "_"), error.start + 1


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    """Print any exception in redacted form, and exit with 2 for an InputError and 1 for any other."""
    from icu_fairness.cli.output import print_text

    try:
        yield
    except Exception as error:
        print_text(format_redacted_error(error), "red", to_stderr=True)
        raise typer.Exit(EXIT_INVALID_INPUT if isinstance(error, InputError) else EXIT_ERROR) from None


@app.command()
def demo(
    study_directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path("demo"),
) -> None:
    """Write a synthetic hospital, and audit it."""
    from icu_fairness.commands.demo import write_demo

    with _exit_on_error():
        write_demo(study_directory)
    audit(study_directory)


@app.command()
def init(
    study_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with the files in extracts/.")],
) -> None:
    """Draft study.toml from the files in DIR/extracts."""
    from icu_fairness.cli import output
    from icu_fairness.commands.init.command import write_study_draft

    with _exit_on_error():
        with display_progress() as progress:
            notes = write_study_draft(study_directory, progress)
        output.print_notes(notes)
        output.print_text(
            f"Wrote {study_directory / 'study.toml'}.\nFill in each TODO and choose the features. Then run:\n"
            f"icu-fairness check {output.quote_shell_argument(study_directory)}"
        )


@app.command()
def check(study_directory: StudyDirectoryArgument) -> None:
    """Read and validate, name every problem, and count the outcomes by group. Nothing is trained."""
    from icu_fairness import api
    from icu_fairness.cli import output

    with _exit_on_error():
        with display_progress() as progress:
            check_result = api.check(study_directory, progress)
        if check_result.sizes:
            output.print_cohort_sizes(check_result.sizes)
        output.print_notes(check_result.notes)
        if check_result.sample_size_warning:
            output.print_wrapped(f"\n{check_result.sample_size_warning}", "bold yellow")
        if check_result.errors:
            raise InputError("\n\n".join(check_result.errors))
        if check_result.sizes:
            output.print_audited_model(check_result.sizes.study)
        qualifier = "other " if check_result.sample_size_warning or check_result.notes else ""
        next_command = f"icu-fairness audit {output.quote_shell_argument(study_directory)}"
        output.print_text(f"\nNo {qualifier}problem was found. Next: {next_command}")


@app.command()
def audit(
    study_directory: StudyDirectoryArgument,
    force: Annotated[bool, typer.Option("--force", help="Audit even if nothing has changed.")] = False,
    fail_on_breach: Annotated[bool, typer.Option("--fail-on-breach", help="Exit with 3 if the gate fails.")] = False,
    require_pass: Annotated[
        bool, typer.Option("--require-pass", help="Exit with 3 if the gate fails, and 4 if it is undecided.")
    ] = False,
) -> None:
    """Load what is new, audit it, and write the report."""
    from icu_fairness import api
    from icu_fairness.cli import output

    with _exit_on_error():
        with display_progress() as progress:
            latest_audit = api.audit(study_directory, force=force, progress=progress)
        result = latest_audit.result
        output.print_audit(result, latest_audit.notes)
        output.print_text("")
        if not latest_audit.is_new:
            output.print_wrapped(f"Nothing has changed since audit {result.audit_id}, so no audit was added.")
        output.print_export_hint(result, study_directory)
        output.print_text(f"Report: {latest_audit.report}")
    if latest_audit.gate == "failed" and (fail_on_breach or require_pass):
        raise typer.Exit(EXIT_GATE_FAILED)
    if latest_audit.gate == "undecided" and require_pass:
        raise typer.Exit(EXIT_GATE_UNDECIDED)


@app.command()
def serve(
    study_directory: StudyDirectoryArgument,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of the UI and the reports.")] = 3000,
) -> None:
    """Serve the Dagster UI and the reports on loopback, and run the sensor and the nightly schedule."""
    from icu_fairness.cli import output
    from icu_fairness.orchestration.standalone.server import serve_study
    from icu_fairness.storage.workspace import Workspace

    with _exit_on_error():
        serve_study(Workspace(study_directory.resolve()), port, output.print_text)


@app.command()
def history(study_directory: StudyDirectoryArgument) -> None:
    """List the audits, their breaches, what was spent of the privacy budget, and any undelivered alerts."""
    from icu_fairness.cli import output
    from icu_fairness.storage import history, outbox
    from icu_fairness.storage.durable_records import check_records_not_lost
    from icu_fairness.storage.ledger import list_charges
    from icu_fairness.storage.workspace import Workspace
    from icu_fairness.study import load_study

    with _exit_on_error():
        workspace = Workspace(study_directory)
        try:
            privacy = load_study(study_directory).privacy
        except InputError:  # an invalid study.toml must not block access to the history
            if not workspace.reports_directory.exists() and not workspace.store_directory.exists():
                raise
            privacy = None
        check_records_not_lost(workspace)
        budget = privacy.budget if privacy else None
        output.print_history(history.list_summaries(workspace), list_charges(workspace), budget)
        output.print_undelivered_alerts(outbox.list_pending_deliveries(workspace))


@app.command()
def predict(
    study_directory: StudyDirectoryArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV file to write. It holds patient data.")],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A model of the audit, or a released .json file. Default: the audited model."
        ),
    ] = None,
    extracts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Predict for this folder's stays instead.")
    ] = None,
) -> None:
    """Write risk and flag for the stays whose outcome is pending."""
    from icu_fairness import api
    from icu_fairness.cli import output
    from icu_fairness.pipeline.predictions import check_prediction_output_path
    from icu_fairness.storage.csv_escaping import to_escaped_csv
    from icu_fairness.storage.filesystem import write_atomically

    with _exit_on_error():
        check_prediction_output_path(out, study_directory, extracts)
        with display_progress() as progress, warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", UnfamiliarData)
            predictions = api.predict(study_directory, model, extracts=extracts, progress=progress)
        output.print_notes([str(warning.message) for warning in caught_warnings if warning.category is UnfamiliarData])
        with write_atomically(out) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_text(to_escaped_csv(predictions), encoding="utf-8")
        if len(predictions):
            output.print_text(f"Wrote {out}. Stays: {len(predictions):,}.")
        else:
            reason = f"{extracts} has no stays" if extracts else "No stay that was read is waiting for an outcome"
            output.print_text(f"{reason}, so {out} has only its header.")


@app.command()
def export(
    study_directory: StudyDirectoryArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write. It ends in .sql or .json.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A model of the audit. Default: the recommended one.")
    ] = None,
    dialect: Annotated[
        str | None, typer.Option(metavar="NAME", help="duckdb (the default), postgres, sqlite, tsql, oracle, ...")
    ] = None,
) -> None:
    """Write a model as one SQL query or as JSON, with made-up rows to test it. It audits first if that is due."""
    from icu_fairness import api
    from icu_fairness.cli import output
    from icu_fairness.storage.history import load_latest_result
    from icu_fairness.storage.workspace import Workspace

    with _exit_on_error():
        with display_progress() as progress:
            model_name = api.export(study_directory, model, out=out, dialect=dialect, progress=progress)
        output.print_export_summary(load_latest_result(Workspace(study_directory.expanduser())), model_name, out)


@app.command()
def release(
    study_directory: StudyDirectoryArgument,
    epsilon: Annotated[float, typer.Option(metavar="E", help="What to spend of the privacy budget.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON file to write.")],
) -> None:
    """Write a differentially private model, and charge it to the ledger."""
    from icu_fairness import api
    from icu_fairness.cli import output

    with _exit_on_error():
        with display_progress() as progress:
            guarantee, remaining_budget = api.release(study_directory, epsilon, out, progress)
        output.print_wrapped(f"Wrote {out}. {guarantee}\nLeft of the budget: {float(remaining_budget):g}.")
