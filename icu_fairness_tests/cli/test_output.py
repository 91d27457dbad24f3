import re

import pytest

from icu_fairness.cli.output import print_audit
from icu_fairness_support.studies import invoke_cli

AGE_SCORE = {"age_score": {"column": "age", "scale": "points", "threshold": 70}}


@pytest.mark.parametrize("command", ["audit", "check", "history"])
def test_output_fits_80_columns_without_truncation(audited_demo, command):
    path, _ = audited_demo
    narrow_output, wide_output = (invoke_cli(command, path, terminal_width=width).stdout for width in (80, 500))
    assert max(len(line) for line in narrow_output.splitlines() if str(path) not in line) <= 80
    if command == "audit":  # a wider terminal has room for more sections after the verdict
        wide_output = wide_output.partition("Who is harmed")[0]
    words = {word for word in wide_output.split() if "\N{BOX DRAWINGS LIGHT HORIZONTAL}" not in word}
    assert words <= set(narrow_output.split())


@pytest.mark.parametrize("note_count", [0, 1, 30])
def test_audit_prints_verdict_once_in_few_lines(audited_demo, note_count, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    notes = [f"Warning number {number}." for number in range(note_count)]
    print_audit(audited_demo[1].result, notes)
    _, _, summary = capsys.readouterr().out.partition("inconclusive.\n")
    assert len(summary.splitlines()) <= 18
    assert summary.count("Failed") == 1
    assert "What to do" in summary
    omitted_counts = re.findall(r"More notes: (\d+)", summary)
    assert summary.count("Note: ") + sum(map(int, omitted_counts)) == note_count


def test_audit_output_ends_with_verdict_export_hint_and_report_path(audited_demo):
    path, audit = audited_demo
    *_, verdict, closing_lines = invoke_cli("audit", path).stdout.strip().split("\n\n")
    export_hint, _, report_line = closing_lines.rpartition("\n")
    assert verdict.startswith(f"Audited model: {audit.result.study.audited}\nFailed: this model harms")
    assert "sex: failed" in verdict
    assert 'group_recalibration ("Risks corrected for each group")' in export_hint
    assert f"export {path} --out" in export_hint
    assert report_line == f"Report: {audit.report}"


def test_check_explains_how_to_select_score_that_is_not_audited(study_directory):
    output = invoke_cli(
        "check", study_directory.update_settings(scores=AGE_SCORE, audit={"model": "baseline"}).path
    ).stdout
    assert 'the newly trained model "baseline"' in output
    assert 'set model = "age_score" under [audit]' in output


def test_check_names_audited_score_without_hint(study_directory):
    study_directory.update_settings(scores=AGE_SCORE)
    output = invoke_cli("check", study_directory.path).stdout
    assert 'will judge the score "age_score"' in output
    assert "instead" not in output


def test_export_of_unaudited_study_prints_verdict_and_that_no_fix_is_recommended(study_directory, tmp_path):
    output = invoke_cli("export", study_directory.path, "--out", tmp_path / "model.sql").stdout
    assert 'Audited model: baseline ("Newly trained model")\nUndecided' in output
    assert "No fix is recommended." in output
