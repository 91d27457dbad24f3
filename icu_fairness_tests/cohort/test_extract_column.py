"""The column _extract gives cohort.sql and the study the name of each row's extract."""

import pytest

import icu_fairness
from icu_fairness import InputError
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays, load_cohort_from_files

STAY_COUNTS = {"north": 700, "south": 500}
GROUP_BY_EXTRACT = {"hospital": {"column": "_extract"}}


@pytest.fixture
def multi_hospital_study(tmp_path):
    """A study with one directory of extracts per hospital."""
    study_directory = StudyDirectory(tmp_path / "study").update_settings(tables={"stays": {"files": "{extract}/stays"}})
    for seed, (name, stay_count) in enumerate(STAY_COUNTS.items()):
        directory = study_directory.workspace.extracts_directory / name.title()
        directory.mkdir()
        generate_stays(stay_count, seed).to_csv(directory / "stays.csv", index=False)
    return study_directory


def count_stays_by_hospital(study_directory):
    cohort, _ = load_cohort_from_files(study_directory.path)
    return cohort.labelled.stays.groups["hospital"].value_counts().to_dict()


def test_extract_column_is_absent_unless_used(multi_hospital_study):
    _, merged = load_cohort_from_files(multi_hospital_study.path)
    assert "_extract" not in merged.all_columns


def test_extract_column_can_be_an_attribute(multi_hospital_study):
    assert count_stays_by_hospital(multi_hospital_study.update_settings(groups=GROUP_BY_EXTRACT)) == STAY_COUNTS


@pytest.fixture
def colliding_keys_study(multi_hospital_study):
    """Both hospitals use the same stay numbers."""
    for path in multi_hospital_study.workspace.extracts_directory.glob("*/stays.csv"):
        path.write_text(path.read_text().replace("S1-", "S0-"))
    sql = "select *, _extract as hospital, _extract || ' ' || stay as unique_stay from stays"
    return multi_hospital_study.update_settings(
        cohort={"sql": sql, "stay": "unique_stay"}, groups={"hospital": {"column": "hospital"}}
    )


def test_key_collision_error_suggests_extract_column(colliding_keys_study):
    with pytest.raises(InputError, match=r'different rows for one key.*add "_extract" to the key'):
        load_cohort_from_files(colliding_keys_study.path)


def test_extract_column_in_key_resolves_collision(colliding_keys_study):
    colliding_keys_study.update_settings(tables={"stays": {"key": ["_extract", "stay"]}})
    assert count_stays_by_hospital(colliding_keys_study) == STAY_COUNTS


@pytest.fixture
def repeated_rows_study(study_directory):
    """Extract 2024-03 repeats 100 rows of 2024-01."""
    study_directory.write_extract("2024-03", study_directory.read_extract("2024-01")[:100])
    return study_directory.update_settings(groups=GROUP_BY_EXTRACT)


def test_replaced_row_has_the_replacing_extract(repeated_rows_study):
    assert count_stays_by_hospital(repeated_rows_study) == {"2024-01": 500, "2024-02": 600, "2024-03": 100}


def test_copy_detection_ignores_extract_column(repeated_rows_study):
    with pytest.raises(InputError, match="repeats many rows"):
        load_cohort_from_files(repeated_rows_study.update_settings(tables={"stays": {"key": None}}).path)


@pytest.mark.slow
def test_extract_column_works_in_audit_and_predict(multi_hospital_study, tmp_path):
    multi_hospital_study.update_settings(
        scores=SCORE_ONLY["scores"], cohort={"features": ["severity", "_extract"]}, groups=GROUP_BY_EXTRACT
    )
    audit = icu_fairness.audit(multi_hospital_study.path)
    assert {row.group for row in audit.result.metrics if row.attribute == "hospital"} == set(STAY_COUNTS)
    assert not audit.notes
    (tmp_path / "new/south").mkdir(parents=True)
    generate_stays(500, seed=1)[:30].to_csv(tmp_path / "new/south/stays.csv", index=False)
    assert len(icu_fairness.predict(multi_hospital_study.path, extracts=tmp_path / "new")) == 30
