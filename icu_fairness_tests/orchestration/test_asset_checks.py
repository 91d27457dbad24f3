"""The results of the asset checks, and the assets' metadata, on a real Dagster instance."""

import re

import dagster as dg
import pytest

from icu_fairness.mitigations import runner
from icu_fairness.orchestration.asset_checks import build_check_results
from icu_fairness.orchestration.definitions import build_definitions
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.pipeline import stages
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import TableCell
from icu_fairness.storage.workspace import Workspace
from icu_fairness_support import dagster_status
from icu_fairness_support.dagster_daemon import InProcessDaemon
from icu_fairness_support.studies import StudyDirectory, generate_stays, get_metric_row


@pytest.fixture(scope="module")
def demo_instance(audited_demo):
    with open_instance(Workspace(audited_demo[0])) as instance:
        yield instance


@pytest.fixture(scope="module")
def demo_result(audited_demo):
    return audited_demo[1].result


@pytest.fixture(scope="module")
def recall_check(demo_instance):
    return dagster_status.get_latest_check(demo_instance, "metrics", "recall_gap").evaluation


def get_verdict_rows(check):
    return [record.data for record in check.metadata["verdicts"].records]


def test_gap_check_row_has_group_value_and_tolerance(recall_check, demo_result):
    metric = get_metric_row(demo_result, "recall_gap", "sex", "male")
    expected_cell = TableCell.from_metric(metric, ResultView(demo_result).definitions["recall_gap"])
    assert get_verdict_rows(recall_check)[0].items() >= {
        ("Verdict", "breach"),
        ("Group", "sex: male"),
        ("Against", "female"),
        ("Worse off", "male"),
        ("Value", expected_cell.text),
        ("95% interval", expected_cell.interval),
        ("Tolerance", "\N{MINUS SIGN}0.1 to 0.1"),
        ("Period", "whole record"),
    }


def test_gap_check_lists_every_row_with_breaches_first(recall_check, demo_result):
    is_breach = [row["Verdict"] == "breach" for row in get_verdict_rows(recall_check)]
    assert is_breach == sorted(is_breach, reverse=True)
    assert len(is_breach) == sum(row.metric == "recall_gap" for row in demo_result.audited_metrics)


def test_gap_check_names_attribute_that_fails_gate(recall_check):
    assert "a breach fails the gate, by sex" in recall_check.metadata["finding"].text


def test_gap_check_withholds_small_group(recall_check):
    rows = [row for row in get_verdict_rows(recall_check) if row["Group"] == "sex: unknown"]
    assert {(row["Value"], row["95% interval"]) for row in rows} == {("withheld", "")}


def build_recall_check(result, whole_record_fields, recent_fields):
    """Build the check with every gap within tolerance, and then the given fields set on the rows of the male group."""

    def update_rows(rows, fields):
        within = {"verdict": "within", "gate": "passed", "fails_gate": False}
        return [row.model_copy(update=within | fields if row.group == "male" else within) for row in rows]

    monitoring = result.monitoring.model_copy(update={"recent": update_rows(result.monitoring.recent, recent_fields)})
    metrics = update_rows(result.metrics, whole_record_fields)
    findings = result.model_copy(update={"metrics": metrics, "monitoring": monitoring})
    return next(check for check in build_check_results(findings) if check.check_name == "recall_gap")


def test_gap_check_passes_if_only_recent_months_are_inconclusive(demo_result):
    assert build_recall_check(demo_result, {}, {"verdict": "inconclusive", "gate": None}).passed


@pytest.mark.parametrize(
    "fields",
    [{"verdict": "inconclusive", "gate": "undecided"}, {"verdict": None, "gate": None, "withheld": True}],
    ids=["inconclusive", "withheld"],
)
def test_gap_check_does_not_pass_unless_gap_is_shown_within_tolerance(demo_result, fields):
    assert not build_recall_check(demo_result, fields, {}).passed


def test_gap_check_is_error_for_breach_in_recent_months(demo_result):
    check = build_recall_check(demo_result, {}, {"verdict": "breach", "gate": "failed", "fails_gate": True})
    assert (check.passed, check.severity) == (False, dg.AssetCheckSeverity.ERROR)
    assert "sex (recent months only)" in check.metadata["finding"].text
    assert get_verdict_rows(check)[0]["Period"].startswith("recent months")


@pytest.mark.parametrize("asset_name", ["metrics", "report"])
def test_methods_table_has_legend(demo_instance, asset_name):
    markdown = dagster_status.get_asset_metadata(demo_instance, asset_name)["table"].value
    legend = markdown.rpartition("|")[2].replace("\\", "")
    for fragment in ("\N{BLACK UP-POINTING TRIANGLE} breach", "TN FP FN TP", '"male"'):
        assert fragment in legend


def test_raw_asset_shows_table_key(demo_instance):
    assert dagster_status.get_asset_metadata(demo_instance, "raw_surgeries")["key"].value == "surgery_id"


def test_report_urls_have_no_host_or_port(demo_instance, demo_result):
    metadata = dagster_status.get_asset_metadata(demo_instance, "report")
    assert metadata["report"] == dg.MetadataValue.url(f"/reports/{demo_result.audit_id}/report.html")
    assert metadata["all_audits"] == dg.MetadataValue.url("/reports/")


def test_check_descriptions_assume_neither_result_nor_outcome(audited_demo):
    assets = build_definitions(Workspace(audited_demo[0])).assets
    descriptions = " ".join(check.description for asset in assets for check in asset.check_specs)
    assert not re.search("has no breach|death|died|surviv|mortal", descriptions)


def test_validation_error_fails_only_its_own_check(in_memory_daemon, study_directory):
    study_directory.write_extract("2024-03", generate_stays(300, seed=1).assign(outcome="zqunlisted"))
    skip_reason = in_memory_daemon.run_until_idle()[1]
    colours = dagster_status.get_check_colours(in_memory_daemon)
    assert {name: colour for name, colour in colours.items() if colour != "grey"} == {"cohort:values_valid": "red"}
    assert 'in column "outcome"' in skip_reason
    assert "zqunlisted" not in skip_reason


@pytest.fixture(scope="module")
def failed_method_daemon(tmp_path_factory):
    """An audited study whose `reweighing` fit raised an exception that quotes a patient value."""

    def predict_with_failure(method, fit, *arguments):
        failure = runner.FitFailure.from_exception(ValueError("zqpatient"))
        return runner.predict_test_set(method, failure if method.name == "reweighing" else fit, *arguments)

    study = StudyDirectory(tmp_path_factory.mktemp("failed_method")).update_settings(audit={"methods": ["reweighing"]})
    study.write_extract("2024-01", generate_stays(1200))
    with open_instance(study.workspace) as instance:
        daemon = InProcessDaemon(study, instance)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stages, "predict_test_set", predict_with_failure)
            daemon.run_until_idle()
        yield daemon


@pytest.mark.slow
def test_fitted_check_is_red_only_for_failed_method(failed_method_daemon):
    colours = dagster_status.get_check_colours(failed_method_daemon)
    assert (colours["reweighing:fitted"], colours["baseline:fitted"]) == ("red", "green")


@pytest.mark.slow
def test_fitted_check_reason_is_redacted(failed_method_daemon):
    check = dagster_status.get_latest_check(failed_method_daemon.instance, "reweighing", "fitted").evaluation
    assert "ValueError" in check.metadata["reason"].text
    assert "zqpatient" not in check.metadata["reason"].text


@pytest.mark.slow
def test_fitted_check_executes_without_its_asset(failed_method_daemon):
    check_keys = {dg.AssetCheckKey(dg.AssetKey("reweighing"), "fitted")}  # what the check's "Execute" button selects
    audit_job = failed_method_daemon.defs.resolve_job_def("audit")
    check_job = audit_job.get_subset(asset_selection=set(), asset_check_selection=check_keys)
    evaluations = check_job.execute_in_process(instance=failed_method_daemon.instance).get_asset_check_evaluations()
    assert [evaluation.passed for evaluation in evaluations] == [False]


@pytest.mark.slow
def test_undecided_gap_check_is_yellow(failed_method_daemon):
    check = dagster_status.get_latest_check(failed_method_daemon.instance, "metrics", "auroc_gap").evaluation
    assert "breach" not in {row["Verdict"] for row in get_verdict_rows(check)}
    assert "undecided by age" in check.metadata["finding"].text
    assert dagster_status.get_check_colour(failed_method_daemon.instance, "metrics", "auroc_gap") == "yellow"
