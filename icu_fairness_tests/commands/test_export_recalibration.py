"""The recalibration that an audit recommends is exported as a query that gives the true risks and the same flags."""

import duckdb
import numpy as np
import pytest
from scipy.special import expit, logit

import icu_fairness
from icu_fairness.errors import InputError
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays


def understate_risks(rows):
    return rows.assign(true_risk=rows["risk"], risk=(100 * expit(logit(rows["risk"]) - 1)).round())


def export_and_run(study_directory, rows, output_path):
    assert icu_fairness.export(study_directory.path, out=output_path) == "recalibration"
    with duckdb.connect() as connection:
        connection.register("cohort", rows)
        return connection.sql(output_path.read_text()).df()


def test_exported_recalibration_corrects_risks_and_keeps_flags(tmp_path):
    study_directory = StudyDirectory(tmp_path / "study").update_settings(**SCORE_ONLY)
    study_directory.update_settings(scores={"vendor": {"scale": "percent", "threshold": 10}})
    study_directory.write_extract("2024", understate_risks(generate_stays(4_000)))
    new_rows = understate_risks(generate_stays(2_000, seed=1))
    predictions = export_and_run(study_directory, new_rows, tmp_path / "fix.sql")
    assert predictions["risk"].sum() == pytest.approx(new_rows["true_risk"].sum(), rel=0.1)
    np.testing.assert_array_equal(predictions["flagged"], new_rows["risk"] >= 10)


@pytest.mark.slow
def test_recalibration_of_trained_model_is_exported(tmp_path):
    """Under the paper's protocol, undersampling leaves the risks far too high."""
    study_directory = StudyDirectory(tmp_path / "study")
    study_directory.update_settings(audit={"model": "undersampling", "threshold": 0.5})
    study_directory.write_extract("2024", generate_stays(6_000))
    new_rows = generate_stays(2_000, seed=1)
    predictions = export_and_run(study_directory, new_rows, tmp_path / "fix.sql")
    assert predictions["risk"].sum() == pytest.approx(new_rows["risk"].sum(), rel=0.1)


@pytest.mark.slow
def test_recalibration_that_is_not_recommended_is_refused(tmp_path):
    study_directory = StudyDirectory(tmp_path / "study").update_settings(**SCORE_ONLY)
    study_directory.write_extract("2024", generate_stays(2_000))
    with pytest.raises(InputError, match="does not recommend one"):
        icu_fairness.export(study_directory.path, "recalibration", out=tmp_path / "fix.sql")
