"""Deleting an extract file deletes its patient data from store/."""

from pathlib import Path

import duckdb
import pandas as pd
import pytest

import icu_fairness
from icu_fairness_support.sample_data import generate_extract_with_pending_stays
from icu_fairness_support.studies import invoke_cli

PATIENT_DATA_LOCATIONS = {"cohort.duckdb", "predictions.parquet", "raw", "work"}
INPUT_ERRORS = {
    "invalid cell": lambda study: study.write_extract(
        "2024-03", generate_extract_with_pending_stays(seed=3).assign(age="old")
    ),
    "invalid study": lambda study: study.update_settings(audit={"sede": 1}),
    "no extracts": lambda study: study.get_extract_path("2024-01").unlink(),
}


def read_decoded_content(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path).to_csv().encode()
    if path.suffix == ".duckdb":
        with duckdb.connect(path, read_only=True) as database:
            return database.sql("from cohort").df().to_csv().encode()
    return path.read_bytes()


def find_stay_locations(study_directory, seed):
    """Return the top-level entries of store/ that contain a stay of `generate_extract_with_pending_stays(seed)`."""
    store_directory = study_directory.workspace.store_directory
    return {
        path.relative_to(store_directory).parts[0]
        for path in filter(Path.is_file, store_directory.rglob("*"))
        if f"S{seed}-".encode() in read_decoded_content(path)
    }


@pytest.mark.slow
@pytest.mark.parametrize("extract", ["2024-03", "2024-02"], ids=["added", "overwritten"])
def test_rows_of_failed_audit_are_deleted_when_extracts_are_reverted(audited_study, monkeypatch, extract):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    audited_study.write_extract(extract, generate_extract_with_pending_stays(seed=3))
    with monkeypatch.context() as patch, pytest.raises(icu_fairness.RunError):
        patch.setattr("icu_fairness.pipeline.publishing.publish_audit", raise_disk_full)
        icu_fairness.audit(audited_study.path)
    assert find_stay_locations(audited_study, seed=3) == PATIENT_DATA_LOCATIONS
    audited_study.get_extract_path("2024-03").unlink(missing_ok=True)
    audited_study.write_extract("2024-02", generate_extract_with_pending_stays(seed=2))
    assert not icu_fairness.audit(audited_study.path).is_new
    assert not find_stay_locations(audited_study, seed=3)
    assert find_stay_locations(audited_study, seed=2) == PATIENT_DATA_LOCATIONS


@pytest.mark.parametrize("input_error", INPUT_ERRORS)
def test_rows_of_deleted_extract_are_deleted_even_if_audit_is_rejected(audited_study, input_error):
    audited_study.get_extract_path("2024-02").unlink()
    INPUT_ERRORS[input_error](audited_study)
    assert invoke_cli("audit", audited_study.path).exit_code == 2
    assert not find_stay_locations(audited_study, seed=2)
    assert (audited_study.workspace.reports_directory / "latest.html").exists()
