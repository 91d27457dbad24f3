"""Record an audit in the history, and write its files to reports/."""

import filecmp
import gzip
import shutil
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from icu_fairness.errors import InputError, RunError
from icu_fairness.pipeline.alerts import dispatcher, messages
from icu_fairness.pipeline.audit_diff import (
    compare_breaches,
    list_new_faults,
    list_newly_harmed_groups,
    list_study_edits,
)
from icu_fairness.report.dataframes import build_methods_frame, build_metrics_frame
from icu_fairness.report.i18n import use_locale
from icu_fairness.report.messages import fill_text_fields
from icu_fairness.storage import history
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.migrations import has_equivalence_tests, is_compressible
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study
from icu_fairness.study.decisions import list_committee_decisions
from icu_fairness.types.result import ColumnLabel, Findings, Provenance, Result, StudySummary

if TYPE_CHECKING:
    from icu_fairness.pipeline.privacy_curve import PrivacyCurve


# Each file in an audit's directory, and the name of its copy in reports/.
_LATEST_FILENAMES = {
    "report.html": "latest.html",
    "metrics.csv": "latest.csv",
    "methods.csv": "latest-methods.csv",
    "model-card.xml": "model-card.xml",
    "result.json": "latest.json",
}
_COMPRESSIBLE_FILENAMES = ("result.json", "metrics.csv")
_INDEX_FILENAME = "index.html"
# A report links to the index beside it, so that report.html and its copy latest.html can be the same file.
_INDEX_REDIRECT = f'<!doctype html><meta http-equiv="refresh" content="0; url=../{_INDEX_FILENAME}">\n'
_REFUSAL_MARKER_FILENAME = ".refused"  # in store/, while the index page has the notice of a refusal
_UTF8_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"  # without it, Excel does not decode a CSV as UTF-8


def publish_audit(
    findings: Findings, curve: "PrivacyCurve", provenance: Provenance, study: Study, workspace: Workspace
) -> Result:
    """Record a new audit, enqueue its breach alert and write its files. The caller must hold the workspace lock.

    If the process is killed after the audit is recorded, `restore_reports` writes the remaining files.
    """
    summaries = history.list_summaries(workspace)
    previous_result = history.load_result(workspace, summaries[0].audit_id) if summaries else None
    result = build_result(findings, curve, provenance, study, previous_result, sequence_number=len(summaries) + 1)
    # Render before recording, so that the history never holds an audit that cannot be rendered.
    with write_atomically(workspace.reports_directory / result.audit_id) as temporary_path:
        _write_report_files(result, temporary_path)
        if alert := messages.build_breach_alert(result, previous_result.changes if previous_result else []):
            dispatcher.enqueue_for_destinations(workspace, alert)  # first, so that a kill cannot lose the alert
        history.record_audit(workspace, result)
    _update_latest_files(workspace, result.audit_id)
    return result


def build_result(
    findings: Findings,
    curve: "PrivacyCurve",
    provenance: Provenance,
    study: Study,
    previous_result: Result | None = None,
    sequence_number: int = 1,
) -> Result:
    """Assemble the result, and render its text fields. `sequence_number` is its 1-based index in the history."""
    now, edits = datetime.now(UTC), list_study_edits(provenance, previous_result)
    description = study.model_dump(include={"name", "synthetic", "purpose", "owner", "credit"})
    fields = dict(findings) | dict(curve.findings)
    fields["study"] = StudySummary(
        **dict(findings.study),
        **description,
        event=study.cohort.event,
        language=study.report.language,
        labels=_collect_labels(study),
    )
    if (
        previous_result
        and has_equivalence_tests(previous_result)
        and previous_result.study.audited == findings.study.audited
    ):
        fields["previous_gate"] = previous_result.gate
        fields["newly_harmed_codes"] = list_newly_harmed_groups(findings, previous_result)
    fields["notes_codes"] = [*findings.notes_codes, *curve.notes]
    result = Result(
        **fields,
        audit_id=f"{now:%Y%m%d-%H%M%S}-{sequence_number:04d}",
        created=now.isoformat(timespec="seconds"),
        previous_audit_id=previous_result.audit_id if previous_result else None,
        previous_model=previous_result.study.audited if previous_result else None,
        changes=compare_breaches(findings, previous_result, edits or []),
        new_faults_codes=list_new_faults(findings, previous_result),
        study_edits=edits,
        decisions=list_committee_decisions(study),
        provenance=provenance,
    )
    with use_locale(study.cohort.event):
        return fill_text_fields(result)


def _collect_labels(study: Study) -> dict[str, ColumnLabel]:
    """Return the labels by column, and again by the name of each attribute that is made from such a column."""
    labels = {column: ColumnLabel(**dict(section)) for column, section in study.report.labels.items()}
    return labels | {name: labels[group.column] for name, group in study.groups.items() if group.column in labels}


def publish_refusal(workspace: Workspace) -> None:
    """Say on the index page that the present data was refused. The caller must hold the workspace lock.

    The notice stays until an audit is published or restored. It never raises, so that it cannot hide the refusal.
    """
    from icu_fairness.report.index_page import render_index

    with suppress(OSError, InputError, RunError):
        if summaries := history.list_summaries(workspace):
            workspace.prepare_path(_REFUSAL_MARKER_FILENAME).touch()
            with write_atomically(workspace.reports_directory / _INDEX_FILENAME) as index_path:
                index_path.write_text(render_index(summaries, refused_on=datetime.now(UTC).date()), encoding="utf-8")


def is_published_as_latest(workspace: Workspace, audit_id: str) -> bool:
    """Return whether reports/ has a current index page, and its latest files are identical to those of `audit_id`."""
    if (workspace.store_directory / _REFUSAL_MARKER_FILENAME).exists():
        return False
    filecmp.clear_cache()
    directory = workspace.reports_directory
    path_pairs = [(directory / audit_id / name, directory / copy_name) for name, copy_name in _LATEST_FILENAMES.items()]
    return (directory / _INDEX_FILENAME).exists() and all(
        original.exists() and copy.exists() and filecmp.cmp(original, copy, shallow=False)
        for original, copy in path_pairs
    )


def restore_reports(workspace: Workspace, audit_id: str) -> Result:
    """Publish `audit_id` as the latest, rendering any missing file again. The caller must hold the workspace lock."""
    result = history.load_result(workspace, audit_id)
    if not is_published_as_latest(workspace, audit_id):
        audit_directory = workspace.reports_directory / audit_id
        if missing_names := [name for name in _LATEST_FILENAMES if not (audit_directory / name).exists()]:
            missing_names.append(_INDEX_FILENAME)
            audit_directory.mkdir(parents=True, exist_ok=True)
            with workspace.create_temporary_directory() as render_directory:
                _write_report_files(result, render_directory)
                for name in missing_names:
                    _copy_atomically(render_directory / name, audit_directory / name)
        _update_latest_files(workspace, audit_id)
    return result


def restore_latest_reports(workspace: Workspace) -> Result:
    """Call `restore_reports` for the latest audit, which must exist."""
    latest_summary = history.load_latest_summary(workspace)
    assert latest_summary is not None
    return restore_reports(workspace, latest_summary.audit_id)


def compress_old_audits(workspace: Workspace, cutoff_time: datetime) -> None:
    """Gzip the two large files of each audit created before `cutoff_time`, except for the latest audit."""
    for audit in history.list_summaries(workspace)[1:]:
        if datetime.fromisoformat(audit.created) < cutoff_time and is_compressible(audit.provenance):
            paths = [workspace.reports_directory / audit.audit_id / name for name in _COMPRESSIBLE_FILENAMES]
            for path in filter(Path.exists, paths):
                with suppress(OSError, RunError):  # compression is optional, and the next audit retries
                    with write_atomically(path.with_name(f"{path.name}.gz")) as temporary_path:
                        temporary_path.write_bytes(gzip.compress(path.read_bytes()))
                    path.unlink()


def _write_report_files(result: Result, output_directory: Path) -> None:
    # Imported lazily: they are slow to import, and an audit of an unchanged study does not need them.
    from icu_fairness.report.model_card import render_model_card
    from icu_fairness.report.page import render_page
    from icu_fairness.storage.csv_escaping import to_escaped_csv

    audit_columns = {"audit_id": result.audit_id, "synthetic": result.study.synthetic}
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, text in (
        ("metrics.csv", _UTF8_BOM + to_escaped_csv(build_metrics_frame(result).assign(**audit_columns))),
        ("methods.csv", _UTF8_BOM + to_escaped_csv(build_methods_frame(result).assign(**audit_columns))),
        ("model-card.xml", render_model_card(result)),
        ("result.json", result.model_dump_json()),
        ("report.html", render_page(result, index_url=_INDEX_FILENAME)),
        (_INDEX_FILENAME, _INDEX_REDIRECT),
    ):
        (output_directory / name).write_text(text, encoding="utf-8")


def _update_latest_files(workspace: Workspace, audit_id: str) -> None:
    from icu_fairness.report.index_page import render_index

    # Write every temporary file before renaming any, so that a full disk leaves the old set intact. ExitStack renames
    # them in reverse order of entry, so latest.json is replaced last.
    with ExitStack() as pending_renames:
        for name, copy_name in reversed(_LATEST_FILENAMES.items()):
            temporary_path = pending_renames.enter_context(write_atomically(workspace.reports_directory / copy_name))
            shutil.copyfile(workspace.reports_directory / audit_id / name, temporary_path)
        index_path = pending_renames.enter_context(write_atomically(workspace.reports_directory / _INDEX_FILENAME))
        index_path.write_text(render_index(history.list_summaries(workspace)), encoding="utf-8")
    (workspace.store_directory / _REFUSAL_MARKER_FILENAME).unlink(missing_ok=True)


def _copy_atomically(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
