"""A warning reaches every output, and lasts exactly as long as its cause."""

import json
import os
import time
from typing import NamedTuple

import dagster as dg
import pytest

import icu_fairness
from icu_fairness import api
from icu_fairness.commands.audit_result import Audit
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.report.messages import render_messages
from icu_fairness.types.messages import Code, make_message
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays

SECONDS_PER_DAY = 86_400


class AuditOutputs(NamedTuple):
    audit: Audit
    json_notes: list[str]
    report_html: str
    check_notes: list[str]
    failed_asset_checks: set[str]


def find_failed_asset_checks(study_directory):
    with open_instance(study_directory.workspace) as instance:
        keys = [dg.AssetCheckKey(dg.AssetKey("cohort"), name) for name in ("death_rate_steady", "files_all_read")]
        records = instance.event_log_storage.get_latest_asset_check_execution_by_key(keys)
        return {key.name for key, record in records.items() if not record.evaluation.passed}


def audit_and_collect_outputs(study_directory):
    audit = icu_fairness.audit(study_directory.path)
    return AuditOutputs(
        audit,
        json.loads((study_directory.workspace.reports_directory / "latest.json").read_text())["notes"],
        audit.report.read_text(),
        api.check(study_directory.path).notes,
        find_failed_asset_checks(study_directory),
    )


@pytest.fixture(scope="module")
def outputs_by_step(tmp_path_factory):
    """The outputs of one study, audited after each of a sequence of changes."""
    study_directory = StudyDirectory(tmp_path_factory.mktemp("warnings") / "study").update_settings(**SCORE_ONLY)
    extracts_directory, rows = study_directory.workspace.extracts_directory, generate_stays(1200)
    study_directory.write_extract("2024-01", rows[:600])
    study_directory.write_extract("2024-02", rows[600:])
    study_directory.write_extract("2024-03", generate_stays(600, seed=1).assign(outcome="home"))
    outputs = {"drift": audit_and_collect_outputs(study_directory)}

    unread_paths = [extracts_directory / name for name in ("stay_2024-04.xls", "Mary Secret.pdf")]
    for path in unread_paths:
        path.touch()
    outputs["unread files"] = audit_and_collect_outputs(study_directory)
    outputs["unchanged"] = audit_and_collect_outputs(study_directory)

    for path in [*unread_paths, study_directory.get_extract_path("2024-03")]:
        path.unlink()
    outputs["causes removed"] = audit_and_collect_outputs(study_directory)

    for path in extracts_directory.iterdir():
        os.utime(path, (time.time() - 60 * SECONDS_PER_DAY,) * 2)
    outputs["old extracts"] = audit_and_collect_outputs(study_directory)
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "expected_fragments"),
    [
        ("drift", ["death rate is far lower than usual in extracts/stays_2024-03.csv"]),
        ("unread files", ["stays_2024-03.csv", "stay_2024-04.xls", "not read: 1."]),
    ],
)
def test_warning_is_in_json_report_audit_and_check(outputs_by_step, step, expected_fragments):
    outputs = outputs_by_step[step]
    for fragment in expected_fragments:
        assert fragment in " ".join(outputs.json_notes)
    for note in outputs.json_notes:
        assert note in outputs.audit.notes
        assert note.replace('"', "&#34;") in outputs.report_html
        assert note in outputs.check_notes


@pytest.mark.slow
def test_name_of_unrecognized_file_is_shown_but_not_published(outputs_by_step):
    outputs = outputs_by_step["unread files"]
    assert "Secret" in " ".join(outputs.audit.notes)
    assert "Secret" not in outputs.report_html
    assert "Secret" not in outputs.audit.result.model_dump_json()


@pytest.mark.slow
def test_warnings_fail_their_asset_checks(outputs_by_step):
    assert outputs_by_step["unread files"].failed_asset_checks == {"death_rate_steady", "files_all_read"}


@pytest.mark.slow
def test_unchanged_warnings_cause_no_new_audit(outputs_by_step):
    assert not outputs_by_step["unchanged"].audit.is_new


@pytest.mark.slow
def test_warnings_are_cleared_when_their_causes_are_removed(outputs_by_step):
    outputs = outputs_by_step["causes removed"]
    assert not outputs.json_notes
    assert not outputs.failed_asset_checks


@pytest.mark.slow
def test_old_extracts_give_warning_without_new_audit(outputs_by_step):
    outputs = outputs_by_step["old extracts"]
    assert not outputs.audit.is_new
    assert "No extract has arrived" in outputs.audit.notes[0]
    assert outputs.audit.notes == outputs.check_notes


def test_warning_truncates_long_list_of_files():
    (text,) = render_messages([make_message(Code.FAR_FEWER_ROWS, files=[f"file {number}" for number in range(500)])])
    assert text.endswith("file 7, and 492 more.")
