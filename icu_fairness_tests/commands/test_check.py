import math

import pytest

from icu_fairness_support.studies import StudyDirectory, generate_stays, invoke_cli

ROWS = generate_stays(1200)  # the rows of the `study_directory` fixture


def write_extracts(study_directory, rows):
    study_directory.write_extract("2024-01", rows[:600])
    study_directory.write_extract("2024-02", rows[600:])


@pytest.fixture(scope="module")
def checked_study(tmp_path_factory):
    """A valid study of one attribute, without suppression, and the result of its `check`."""
    study_directory = StudyDirectory(tmp_path_factory.mktemp("check") / "study")
    write_extracts(study_directory, ROWS)
    study_directory.update_settings(audit={"min_cell": 0}, groups={"age": None})
    return study_directory, invoke_cli("check", study_directory.path)


def test_check_prints_stay_and_event_counts_by_group(checked_study):
    _, result = checked_study
    female_rows = ROWS[ROWS["sex"] == "F"]
    line = next(line for line in result.output.splitlines() if "female" in line)
    assert result.exit_code == 0
    assert line.split()[2:4] == [str(len(female_rows)), str((female_rows["outcome"] == "death").sum())]


def test_check_writes_no_reports_or_raw_tables(checked_study):
    study_directory, _ = checked_study
    assert not study_directory.workspace.reports_directory.exists()
    assert not list(study_directory.workspace.prepare_path().rglob("*.parquet"))


def test_sample_size_warning_states_required_and_available_event_counts(checked_study):
    _, result = checked_study
    event_count = ROWS[ROWS["outcome"] == "death"]["sex"].value_counts().min()
    assert result.exit_code == 0
    assert "too few deaths for a verdict" in result.output
    assert f"about 300 deaths in each group, and the best pair of groups has about {event_count} in" in result.output
    assert f"about {math.ceil(300 / event_count)} times as many stays" in result.output
    assert "No problem" not in result.output


def test_sample_size_warning_names_custom_event_and_omits_suppressed_counts(study_directory):
    study_directory.update_settings(audit={"min_cell": 200}, cohort={"event": "readmission"}, groups={"age": None})
    output = invoke_cli("check", study_directory.path).output
    assert "too few readmissions" in output
    assert "no two groups have enough even to be counted" in output


def test_large_cohort_gets_no_sample_size_warning(study_directory):
    study_directory.write_extract("2024-03", generate_stays(4000, seed=1))
    result = invoke_cli("check", study_directory.update_settings(groups={"age": None}).path)
    assert result.exit_code == 0
    assert "too few" not in result.output


def test_check_reports_all_errors_in_one_run_without_patient_values(study_directory):
    rows = ROWS.assign(leak=ROWS["outcome"])
    rows.loc[3, "outcome"], rows.loc[700, "sex"] = "zqunlisted", "zqname"
    write_extracts(study_directory, rows)
    study_directory.write_extract("2024-03", generate_stays(30, seed=1).assign(age="zqold", day="zqsoon", leak=""))
    study_directory.update_settings(
        cohort={"features": ["age", "sevrity", "leak"]},
        groups={"sex": {"reference": "femal"}, "ward": {"column": "ward", "bands": [1]}},
        audit={"methods": ["smoet"]},
    )
    result = invoke_cli("check", study_directory.path)
    assert result.exit_code == 2
    assert "zq" not in result.output
    for message in (
        'Did you mean "smote"?',
        'stays_2024-03.csv: line 2, column "age"',
        'stays_2024-03.csv: line 2, column "day"',
        'Did you mean "severity"?',
        '"ward" is not a number',
        "a value that the study does not list",
        'Did you mean "female"?',
        '"leak" leaks the outcome',
    ):
        assert message in result.output


def test_too_few_events_to_fit_is_error_and_group_sizes_are_still_printed(study_directory):
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", generate_stays(50))
    result = invoke_cli("check", study_directory.path)
    assert result.exit_code == 2
    assert "cannot be fitted" in result.output
    assert "withheld" in result.output


def test_check_prints_cohort_and_group_warnings(study_directory):
    rows = ROWS.assign(sex="F")
    rows.loc[::30, "age"] = 999
    write_extracts(study_directory, rows)
    output = invoke_cli("check", study_directory.path).output
    assert '"age" is all nines' in output
    assert "groups.sex has fewer than two groups" in output
