"""End-to-end audits, through the command line and the Python interface."""

import json
import random
import shutil
import stat
import subprocess
import sys
from types import SimpleNamespace

import duckdb
import pandas as pd
import pytest

import icu_fairness
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.storage import history
from icu_fairness.storage.workspace import Workspace
from icu_fairness_support.audits import audit_without_dagster
from icu_fairness_support.studies import (
    SCORE_ONLY,
    StudyDirectory,
    generate_stays,
    get_deterministic_fields,
    get_metric_row,
    invoke_cli,
)

# Every marked patient value starts with "zq". The other two are a severity and the prefix of the patient IDs.
PATIENT_VALUES = ["zqstay", "zqpatient", "zqward", "zqsex", "zqage", "zqday", "zqoutcome", "7.7319", "P0-0"]
GLOBAL_STATE_PROGRAM = """
import logging, sys, warnings
sys.addaudithook(lambda event, arguments: event in ("socket.connect", "socket.getaddrinfo") and print("network"))
warning_filters = list(warnings.filters)
import icu_fairness, icu_fairness.cli.app
assert not {"pandas", "dagster", "sklearn"} & set(sys.modules)
assert warnings.filters == warning_filters
import gc, numpy
random_state, gc_thresholds = numpy.random.get_state()[1].tolist(), {gc.get_threshold()}
icu_fairness.audit(sys.argv[1], progress=lambda update: gc_thresholds.add(gc.get_threshold()))
assert len(gc_thresholds) == 1
assert random_state == numpy.random.get_state()[1].tolist()
assert not logging.getLogger().handlers
"""


@pytest.fixture(scope="module")
def demo_path(audited_demo):
    return audited_demo[0]


@pytest.fixture(scope="module")
def demo_result(audited_demo):
    return audited_demo[1].result


def test_demo_cohort_has_size_and_event_rate_of_paper(demo_path, demo_result):
    cohort = demo_result.cohort
    assert len(list((demo_path / "extracts").iterdir())) == 48
    assert cohort.stays + cohort.pending == 16_000
    assert cohort.pending > 50
    assert cohort.deaths / cohort.stays == pytest.approx(0.08, abs=0.005)


def test_demo_fits_every_model_and_tests_all_on_same_stays(demo_result):
    assert [model.status for model in demo_result.models] == ["ok"] * 16
    rows = [row for row in demo_result.metrics if (row.side, row.group, row.metric) == ("test", "all", "stays")]
    assert len({row.value for row in rows}) == 1


def test_demo_detects_injected_gaps(demo_result):
    assert get_metric_row(demo_result, "observed_expected_ratio", "sex", "male", "vendor").fails_gate
    assert demo_result.explanations[0].factors[0].description == "their recorded saps3 is lower"
    assert demo_result.subgroups[-1].conditions == ['procedure "spinal fusion"', 'urgency "emergency"']


def test_demo_recommends_fix_that_passes_gate(demo_result):
    recommendation = demo_result.recommendation
    assert (recommendation.model, recommendation.gate_with_fix) == ("group_recalibration", "passed")


def test_method_without_risks_has_no_auroc(demo_result):
    assert get_metric_row(demo_result, "auroc", model="reject_option").value is None


def test_latest_json_is_strict_json_and_equals_python_result(audited_demo):
    path, audit = audited_demo
    document = json.loads((path / "reports/latest.json").read_text(), parse_constant=pytest.fail)
    assert document == audit.result.model_dump(mode="json")
    assert document["format"] == 1
    assert {"epsilon", "accuracy", "auroc"} <= set(document["privacy_curve"][0])
    assert list(audit.models["name"]) == [model["name"] for model in document["models"]]


def test_latest_csv_equals_python_metrics(audited_demo):
    path, audit = audited_demo
    table = pd.read_csv(path / "reports/latest.csv")
    assert table["value"].equals(audit.metrics["value"])
    assert table["synthetic"].all()


@pytest.fixture(scope="module")
def demo_dagster_history(demo_path):
    """The demo's runs, newest first, and the events of the newest."""
    with open_instance(Workspace(demo_path)) as instance:
        runs = instance.get_runs()
        events = [entry.dagster_event for entry in instance.all_logs(runs[0].run_id) if entry.dagster_event]
    return SimpleNamespace(runs=runs, events=events)


def test_audit_records_its_runs_in_dagster(demo_dagster_history):
    runs = demo_dagster_history.runs
    assert [(run.job_name, run.is_success) for run in runs] == [("audit", True), ("load_extracts", True)]


def test_audit_records_cohort_schema_in_dagster(demo_dagster_history):
    events = [event for event in demo_dagster_history.events if event.is_step_materialization]
    (event,) = [event for event in events if event.asset_key.path == ["cohort"]]
    cohort = event.event_specific_data.materialization
    columns = {column.name: column for column in cohort.metadata["dagster/column_schema"].schema.columns}
    assert columns["surgery_id"].constraints.unique
    assert "in_range(0, 1)" in columns["vendor_risk"].constraints.other
    assert (columns["saps3"].type, columns["urgency"].type) == ("float64", "text")


def test_audit_records_check_results_in_dagster(demo_dagster_history):
    events = [event for event in demo_dagster_history.events if event.event_type_value == "ASSET_CHECK_EVALUATION"]
    checks = {event.event_specific_data.check_name: event.event_specific_data for event in events}
    assert checks["one_row_a_stay"].passed
    assert (checks["recall_gap"].passed, checks["recall_gap"].severity.value) == (False, "ERROR")
    assert (checks["gate"].passed, checks["gate"].severity.value) == (False, "ERROR")
    assert [row.data["Gate"] for row in checks["gate"].metadata["by_attribute"].records[:2]] == ["failed", "passed"]


@pytest.mark.parametrize(("options", "exit_code"), [([], 0), (["--fail-on-breach"], 3), (["--require-pass"], 3)])
def test_unchanged_audit_with_failed_gate_exits_by_option(demo_path, options, exit_code):
    result = invoke_cli("audit", demo_path, *options)
    assert result.exit_code == exit_code
    assert "Nothing has changed" in result.output
    assert "Synthetic data" in result.output


def test_history_lists_audit_id(demo_path, demo_result):
    assert demo_result.audit_id in invoke_cli("history", demo_path).output


def test_audit_of_missing_directory_exits_with_2(tmp_path):
    assert invoke_cli("audit", tmp_path / "absent").exit_code == 2


def test_demo_in_existing_study_exits_with_2(study_directory):
    assert invoke_cli("demo", study_directory.path).exit_code == 2


@pytest.fixture
def audited_study(study_directory, audit_cache):
    audit_cache.audit_study(study_directory.update_settings(**SCORE_ONLY).path)
    return study_directory


@pytest.mark.slow
def test_only_change_of_rows_or_settings_adds_audit(study_directory):
    extract_path = study_directory.update_settings(**SCORE_ONLY).get_extract_path("2024-02")
    original_content = extract_path.read_bytes()

    def is_new_audit(**options):
        return icu_fairness.audit(study_directory.path, **options).is_new

    assert is_new_audit()
    assert not is_new_audit()
    study_directory.get_extract_path("2024-01").touch()
    study_directory.read_extract("2024-02").to_csv(extract_path, sep=";", index=False)
    assert not is_new_audit(), "the same rows with another delimiter"
    study_directory.write_extract("2024-02", generate_stays(600, seed=1))
    assert is_new_audit()
    extract_path.write_bytes(original_content)
    assert is_new_audit(), "the rows of an audit before the latest"
    study_directory.update_settings(audit={"seed": 1})
    assert is_new_audit()
    assert is_new_audit(force=True)
    assert study_directory.count_audits() == 5
    assert len(list(study_directory.workspace.reports_directory.glob("*/report.html"))) == 5


def read_cohort(study_directory):
    with duckdb.connect(study_directory.workspace.prepare_path("cohort.duckdb"), read_only=True) as connection:
        return connection.sql("from cohort order by stay").df()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_incremental_audit_after_random_file_changes_equals_fresh_audit(tmp_path, seed):
    rng, all_rows = random.Random(seed), generate_stays(900)
    incremental_study = StudyDirectory(tmp_path / "incremental").update_settings(**SCORE_ONLY)
    incremental_study.write_extract("w5", all_rows[:300])
    for step in range(4):
        for extract in rng.sample(["w1", "w2", "w9", "w10", "w11"], 2):
            if incremental_study.get_extract_path(extract).exists() and rng.random() < 0.4:
                incremental_study.get_extract_path(extract).unlink()
            else:  # the extracts share keys but differ in `risk`, so their precedence matters
                rows = all_rows.sample(300, random_state=rng.randrange(999))
                incremental_study.write_extract(extract, rows.assign(risk=rows["risk"] ** (1 + step / 9)))
        incremental_audit = icu_fairness.audit(incremental_study.path)

    fresh_study = StudyDirectory(tmp_path / "fresh").update_settings(**SCORE_ONLY)
    for path in incremental_study.workspace.extracts_directory.iterdir():
        shutil.copyfile(path, fresh_study.workspace.extracts_directory / path.name)
    assert get_deterministic_fields(icu_fairness.audit(fresh_study.path)) == get_deterministic_fields(incremental_audit)
    cohort = read_cohort(incremental_study)
    pd.testing.assert_frame_equal(cohort, read_cohort(fresh_study))
    extracts = [name for name in ("w1", "w2", "w5", "w9", "w10", "w11") if fresh_study.get_extract_path(name).exists()]
    expected_risks = pd.concat(map(fresh_study.read_extract, extracts)).groupby("stay")["risk"].last().astype(float)
    assert list(cohort["risk"]) == list(expected_risks)


@pytest.mark.slow
def test_invalid_extract_keeps_last_report_until_it_is_fixed(audited_study):
    report_path = audited_study.workspace.reports_directory / "latest.html"
    expected_report = report_path.read_bytes()
    audited_study.write_extract("2024-03", generate_stays(100, seed=1).assign(age="old"))
    result = invoke_cli("audit", audited_study.path)
    assert result.exit_code == 2
    assert 'stays_2024-03.csv: line 2, column "age"' in result.output
    assert report_path.read_bytes() == expected_report
    audited_study.write_extract("2024-03", generate_stays(100, seed=1))
    assert icu_fairness.audit(audited_study.path).result.cohort.stays == 1300


@pytest.mark.slow
def test_open_reader_keeps_old_cohort_and_does_not_block_audit(audited_study):
    with duckdb.connect(audited_study.workspace.prepare_path("cohort.duckdb"), read_only=True) as connection:
        audited_study.write_extract("2024-03", generate_stays(100, seed=1))
        assert icu_fairness.audit(audited_study.path).result.cohort.stays == 1300
        assert connection.sql("select count(*) from cohort").fetchall() == [(1200,)]


@pytest.mark.slow
def test_deleted_reports_and_caches_are_rebuilt_without_new_audit(audited_study):
    audit_id = history.load_latest_summary(audited_study.workspace).audit_id
    report_path = audited_study.workspace.reports_directory / "latest.html"
    expected_report = report_path.read_bytes()
    for name in ("reports", "store/raw", "store/work", "store/dagster"):
        shutil.rmtree(audited_study.path / name)
    assert icu_fairness.audit(audited_study.path).result.audit_id == audit_id
    assert report_path.read_bytes() == expected_report
    assert len(icu_fairness.predict(audited_study.path)) == 0
    assert audited_study.count_audits() == 1


@pytest.mark.slow
def test_exit_code_and_history_follow_gate_from_failed_to_passed(study_directory):
    rows = generate_stays(6000)
    biased_rows = rows.assign(risk=rows["risk"].where(rows["sex"] == "F", rows["risk"] / 6))
    study_directory.update_settings(**SCORE_ONLY, groups={"age": None}).get_extract_path("2024-02").unlink()
    exit_codes = []
    for extract_rows in (biased_rows, rows[:600], rows):
        study_directory.write_extract("2024-01", extract_rows)
        options = ("--require-pass", "--fail-on-breach")
        exit_codes.append([invoke_cli("audit", study_directory.path, option).exit_code for option in options])
    assert exit_codes == [[3, 3], [4, 0], [0, 0]]
    audits = history.list_summaries(study_directory.workspace)[::-1]
    assert [audit.gate for audit in audits] == ["failed", "undecided", "passed"]
    assert [{change.state for change in audit.changes} for audit in audits] == [{"new"}, {"unsettled"}, {"resolved"}]
    history_output = " ".join(invoke_cli("history", study_directory.path).output.split())
    for fragment in ("failed do not rely", "undecided too early", "passed keep"):
        assert fragment in history_output


@pytest.fixture(scope="module")
def marked_audit(tmp_path_factory):
    """The first audit of a study with `PATIENT_VALUES` in its rows, by `GLOBAL_STATE_PROGRAM` in a new process."""
    settings = {"audit": {"methods": ["reweighing", "equalized_odds"]}, "compute": {"workers": 1}}
    study = StudyDirectory(tmp_path_factory.mktemp("marked")).update_settings(**settings)
    rows = generate_stays(1200)
    rows.loc[5, ["stay", "patient", "ward", "sex"]] = ["zqstay", "zqpatient", "zqward", "zqsex"]
    rows.loc[6, "severity"] = 7.7319
    study.write_extract("2024-01", rows)
    process = subprocess.run([sys.executable, "-c", GLOBAL_STATE_PROGRAM, study.path], capture_output=True, text=True)
    return SimpleNamespace(study=study, rows=rows, process=process)


def test_import_and_audit_change_no_global_state_and_open_no_connection(marked_audit):
    process = marked_audit.process
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def replace_cells(rows, index, **values):
    text_rows = rows.astype(str)
    text_rows.loc[index, list(values)] = list(values.values())
    return text_rows


@pytest.fixture(scope="module")
def marked_study(marked_audit):
    """That study, and the command line's output, after errors of each stage that could quote a patient value."""
    study, rows = marked_audit.study.update_settings(compute=None), marked_audit.rows
    outputs = []

    def run_audit(expected_exit_code, *expected_fragments):
        result = invoke_cli("audit", study.path)
        assert result.exit_code == expected_exit_code
        assert [fragment for fragment in expected_fragments if fragment not in result.output] == []
        outputs.append(result.output)

    run_audit(0)
    study.write_extract("2024-01", replace_cells(rows, 7, age="zqage"))
    study.write_extract("2024-02", replace_cells(rows, 7, day="zqday"))
    run_audit(2, 'column "age"', 'column "day"')
    study.write_extract("2024-01", replace_cells(rows, 7, outcome="zqoutcome"))
    study.get_extract_path("2024-02").unlink()
    run_audit(2, 'column "outcome"')
    study.write_extract("2024-01", replace_cells(rows, 7, stay="zqstay"))
    run_audit(2)
    study.write_extract("2024-01", rows)
    for sql in ("select * replace (ward::int as ward) from stays", "select * from stays, range(2)"):
        study.update_settings(cohort={"sql": sql})
        run_audit(2)
    return SimpleNamespace(path=study.path, workspace=study.workspace, output="".join(outputs))


def test_terminal_output_has_no_patient_value(marked_study):
    assert [value for value in PATIENT_VALUES if value in marked_study.output] == []


@pytest.mark.parametrize("directory", ["reports", "store/dagster"])
def test_reports_and_dagster_storage_have_no_patient_value(marked_study, directory):
    contents = {path: path.read_bytes() for path in (marked_study.path / directory).rglob("*") if path.is_file()}
    assert contents
    for path, content in contents.items():
        assert [value for value in PATIENT_VALUES if value.encode() in content] == [], path


def test_rejected_rows_are_kept_in_owner_only_store(marked_study):
    assert "zqstay" in marked_study.workspace.prepare_path("rejected", "one_row_a_stay-1.csv").read_text()
    assert stat.S_IMODE(marked_study.workspace.prepare_path().stat().st_mode) == 0o700


def test_breaches_are_not_resolved_by_auditing_another_model(study_directory):
    rows = generate_stays(5000)
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", rows.assign(risk=rows["risk"] / (1 + 7 * (rows["sex"] == "M"))))
    study_directory.update_settings(scores=SCORE_ONLY["scores"], audit={"model": "vendor"})
    assert audit_without_dagster(study_directory.path).result.changes
    audit = audit_without_dagster(study_directory.update_settings(audit={"model": "baseline"}).path)
    assert all(change.state == "new" for change in audit.result.changes)
    assert "another model" in audit.to_html()
