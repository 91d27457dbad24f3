import pytest

from icu_fairness import InputError
from icu_fairness.extracts.discovery import discover_extracts
from icu_fairness.report.messages import render_messages
from icu_fairness_support.studies import SCORE_ONLY, build_study, invoke_cli

UNSUPPORTED_FILE_NAME = "stays_2024-03.xlsb"


def discover_files(directory, file_names, **tables):
    for name in file_names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    return discover_extracts(build_study(tables=tables, cohort={"sql": "select 1"}), directory)


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    """Two complete extracts, one incomplete extract, four ignored files and one unmatched file."""
    matching = ["STAYS_w9.CSV", "stays_icu_w9.xlsx", "stays_w10.tsv.gz", "stays_icu_w10.parquet", "stays_w11.csv"]
    ignored = ["~$stays_w9.xlsx", ".~lock.stays_w9.csv#", "stays_icu_w11.csv.part", "Thumbs.db"]
    file_names = [*matching, *ignored, "notes.docx"]
    return discover_files(tmp_path_factory.mktemp("extracts"), file_names, icu={"files": "stays_icu_{extract}"})


def test_only_complete_extracts_are_selected(inventory):
    assert inventory.extracts == ["w9", "w10"]


def test_incomplete_extract_note_names_missing_table(inventory):
    notes = render_messages(inventory.incomplete_extract_notes)
    assert notes == ['The extract "w11" was left out: it has no file yet for icu.']


def test_unmatched_file_count_excludes_ignored_files(inventory):
    notes = render_messages(inventory.notes)
    assert notes[1:] == ["Files under extracts/ that belong to no table, and were not read: 1."]


def test_file_that_may_contain_patient_name_is_counted_but_not_named(tmp_path):
    inventory = discover_files(tmp_path, ["stays_1.csv", "stays_2.pdf", "stays Mary.pdf", "stays Al.docx"])
    format_note, count_note = render_messages(inventory.notes)
    assert format_note.endswith(": extracts/stays_2.pdf. Save them as CSV.")
    assert count_note.endswith(": 2.")


def test_extract_can_be_a_directory(tmp_path):
    assert discover_files(tmp_path, ["2024-01/stays.csv"], stays={"files": "{extract}/stays"}).extracts == ["2024-01"]


def test_only_snapshot_of_newest_complete_extract_is_required_and_selected(tmp_path):
    file_names = ["stays_1.csv", "stays_2.csv", "wards_2.csv", "stays_3.csv", "wards_3.csv", "wards_4.csv"]
    inventory = discover_files(tmp_path, file_names, wards={"files": "wards_{extract}", "snapshot": True})
    selected_names = sorted(file.path.name for file in inventory.files)
    assert selected_names == ["stays_1.csv", "stays_2.csv", "stays_3.csv", "wards_3.csv"]


@pytest.mark.parametrize(
    ("file_names", "table", "message"),
    [
        (["stays_1.csv", "stays_1.xlsx"], {}, "Remove one"),
        (["stay_1.csv"], {}, "extracts/stay_1.csv matches no table"),
        (["stays_03-2024.csv", "stays_01-2025.csv"], {"snapshot": True}, "do not say which is later"),
    ],
    ids=["duplicate", "no match", "ambiguous snapshot order"],
)
def test_invalid_file_set_is_rejected(tmp_path, file_names, table, message):
    with pytest.raises(InputError, match=message):
        discover_files(tmp_path, file_names, stays=table)


def test_check_warns_about_unsupported_format(study_directory):
    (study_directory.workspace.extracts_directory / UNSUPPORTED_FILE_NAME).touch()
    output = invoke_cli("check", study_directory.update_settings(**SCORE_ONLY).path).output
    assert f"the format is not supported: extracts/{UNSUPPORTED_FILE_NAME}" in output


@pytest.mark.parametrize("command", ["check", "init"])
def test_error_names_unsupported_format_when_no_file_is_readable(study_directory, command):
    (study_directory.workspace.extracts_directory / UNSUPPORTED_FILE_NAME).touch()
    for extract in ("2024-01", "2024-02"):
        study_directory.get_extract_path(extract).unlink()
    if command == "init":
        (study_directory.path / "study.toml").unlink()
    output = invoke_cli(command, study_directory.path).output
    assert f"extracts/{UNSUPPORTED_FILE_NAME} is in a format that cannot be read" in output
