import functools
import stat
import warnings

import numpy as np
import pandas as pd
import pytest

import icu_fairness
from icu_fairness import InputError, UnfamiliarData
from icu_fairness.commands.prediction_input import load_prediction_input
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays, invoke_cli


@pytest.mark.slow
def test_predict_reproduces_test_set_predictions_for_any_batch_size(study_directory, tmp_path):
    # The offset makes each severity unique, so that it identifies the row in the test set.
    rows = generate_stays(2000, severity_gap=1).assign(severity=lambda rows: rows["severity"] + rows.index * 1e-7)
    rows.loc[::50, "sex"] = None
    study_directory.update_settings(audit={"methods": None}).get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", rows)
    model_names = icu_fairness.audit(study_directory.path).models["name"]
    test_stays = study_directory.load_artifact("split").test.stays
    rows_by_severity = rows.set_index(rows["severity"].round(9)).drop(columns="outcome")
    test_rows = rows_by_severity.loc[test_stays.features["severity"].round(9)]

    input_directory, single_stays = StudyDirectory(tmp_path / "input"), []
    for index in range(12):
        input_directory.write_extract("batch", test_rows[index : index + 1])
        batch = load_prediction_input(input_directory.path, set(test_rows), study_directory.get_state(), test_stays)
        single_stays.append(batch.stays)
    input_directory.write_extract("batch", test_rows)

    for name in model_names:
        model_output = study_directory.load_artifact(name)
        expected, model = model_output.run.test, model_output.fit_result.model
        predictions = icu_fairness.predict(study_directory.path, name, extracts=input_directory.path)
        predictions = predictions.set_index("stay").loc[test_rows["stay"]]
        assert list(predictions["flagged"]) == list(expected.y_pred), name
        if expected.risk is None:
            assert predictions["risk"].isna().all(), name
        else:
            assert np.array_equal(predictions["risk"], expected.risk), name
        assert [model.predict(stay).y_pred[0] for stay in single_stays] == list(expected.y_pred[:12]), name


@pytest.fixture(scope="module")
def pending_study(tmp_path_factory):
    """A score's study with 20 pending stays, 5 of them unscored, and the CSV file that `predict` wrote for them."""
    directory = tmp_path_factory.mktemp("pending")
    rows = generate_stays(1200)
    rows.loc[:19, "outcome"], rows.loc[:4, "risk"], rows.loc[7, "stay"] = None, np.nan, "=cmd()"
    study_directory = StudyDirectory(directory / "study")
    study_directory.update_settings(**SCORE_ONLY, audit={"methods": ["group_thresholds"]})
    study_directory.write_extract("2024-01", rows)
    result = invoke_cli("predict", study_directory.path, "--model", "group_thresholds", "--out", directory / "out.csv")
    assert result.exit_code == 0, result.output
    return study_directory, directory / "out.csv"


def test_output_has_every_pending_stay_and_no_flag_for_unscored_ones(pending_study):
    _, output_path = pending_study
    predictions = pd.read_csv(output_path)
    assert len(predictions) == 20
    assert predictions["flagged"].isna().sum() == 5


def test_output_escapes_spreadsheet_formulas(pending_study):
    _, output_path = pending_study
    assert "'=cmd()" in set(pd.read_csv(output_path)["stay"])


def test_output_file_is_owner_only(pending_study):
    _, output_path = pending_study
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


def test_store_has_prediction_per_pending_stay_and_model(pending_study):
    study_directory, _ = pending_study
    assert len(pd.read_parquet(study_directory.workspace.prepare_path("predictions.parquet"))) == 40


@pytest.mark.parametrize("relative_path", ["reports/out.csv", "extracts/stays_2024-01.csv", "../missing/out.csv"])
def test_output_path_among_study_files_or_in_missing_directory_is_rejected(pending_study, relative_path):
    study_directory, _ = pending_study
    output_path = (study_directory.path / relative_path).resolve()
    assert invoke_cli("predict", study_directory.path, "--out", output_path).exit_code == 2


def test_output_path_through_symlink_to_reports_is_rejected(pending_study, tmp_path):
    study_directory, _ = pending_study
    (tmp_path / "link").symlink_to(study_directory.workspace.reports_directory)
    assert invoke_cli("predict", study_directory.path, "--out", tmp_path / "link/out.csv").exit_code == 2


def test_misspelled_model_name_gets_suggestion(pending_study):
    study_directory, _ = pending_study
    with pytest.raises(InputError, match='Did you mean "vendor"'):
        icu_fairness.predict(study_directory.path, "vender")


@pytest.mark.slow
def test_new_stays_need_no_source_column_of_computed_outcome(study_directory, tmp_path):
    sql = "select * exclude (outcome), outcome = 'death' as dead from stays"
    study_directory.update_settings(**SCORE_ONLY)
    study_directory.update_settings(cohort={"sql": sql, "outcome": "dead", "positive": ["true"], "negative": ["false"]})
    input_directory, rows = StudyDirectory(tmp_path / "input"), generate_stays(30, seed=2)
    input_directory.write_extract("today", rows.drop(columns="outcome"))
    predictions = icu_fairness.predict(study_directory.path, extracts=input_directory.workspace.extracts_directory)
    assert list(predictions.sort_values("stay")["flagged"]) == list(rows["risk"] >= 0.2)


@pytest.mark.slow
def test_sql_filter_that_drops_every_pending_stay_is_rejected(study_directory):
    study_directory.write_extract("2024-03", generate_stays(40, seed=1).assign(outcome=None))
    study_directory.update_settings(**SCORE_ONLY)
    study_directory.update_settings(cohort={"sql": "from stays where outcome != 'transfer'"})
    with pytest.raises(InputError, match="leaves out every stay that is waiting"):
        icu_fairness.predict(study_directory.path)


@pytest.mark.slow
def test_age_in_months_is_rejected_when_model_reads_only_its_band(study_directory, tmp_path):
    study_directory.update_settings(**SCORE_ONLY, audit={"mitigate": "age", "methods": ["group_thresholds"]})
    input_directory, rows = StudyDirectory(tmp_path / "input"), generate_stays(9, seed=2)
    input_directory.write_extract("today", rows[["stay", "risk"]].assign(age=rows["age"] * 12))
    with pytest.raises(InputError, match=r'"age" of .*another unit'):
        icu_fairness.predict(study_directory.path, "group_thresholds", extracts=input_directory.path)


def add_clinical_columns(rows):
    rng = np.random.default_rng(5)
    return rows.assign(
        creatinine=np.exp(0.3 * rows["severity"] + rng.normal(0, 0.3, len(rows))).round(2),
        asa=(2.5 + rows["severity"]).round().clip(1, 4).astype(int),
        gcs=(11 - 3 * rows["severity"]).round().clip(3, 15),
        race=rng.choice(["branca", "indígena"], len(rows)),
    )


# Extreme but valid values, which the serving skew check must not mistake for another unit.
HIGH_RISK_STAYS = add_clinical_columns(generate_stays(600, seed=4)).drop(columns="outcome").nlargest(9, "creatinine")
TYPICAL_STAYS = add_clinical_columns(generate_stays(9, seed=6)).drop(columns="outcome")
COLUMNS_BY_MODEL = {
    "gcs": ["gcs"],
    "unaware": ["creatinine", "asa", "severity"],
    "baseline": ["age", "creatinine", "asa", "severity"],
    "group_recalibration": ["age", "creatinine", "asa", "severity", "race"],
}


@pytest.fixture(scope="module")
def audited_study(tmp_path_factory):
    """An audited study of three tables: stays, laboratory values and outcomes. Tests must not modify it."""
    study_directory = StudyDirectory(tmp_path_factory.mktemp("predict") / "study")
    rows = add_clinical_columns(generate_stays(3000))
    study_directory.write_extract("1", rows.drop(columns=["creatinine", "outcome"]))
    study_directory.write_extract("1", rows[["stay", "creatinine"]], "labs")
    study_directory.write_extract("1", rows[["stay", "outcome"]], "outcomes")
    study_directory.update_settings(
        tables={
            "stays": {"numbers": ["age", "severity", "risk", "gcs"]},
            "labs": {"files": "labs_{extract}", "numbers": "creatinine"},
            "outcomes": {"files": "outcomes_{extract}"},
        },
        cohort={
            "sql": "from stays left join labs using (stay) left join outcomes using (stay) where ward != 'closed'",
            "date": "day",
            "features": ["age", "creatinine", "asa", "severity"],
        },
        groups={"race": {"column": "race"}},
        scores={"gcs": {"column": "gcs", "scale": "points", "threshold": 8, "higher_is": "safer"}},
        audit={"model": "baseline", "mitigate": "race", "methods": ["group_recalibration", "unaware"]},
    )
    icu_fairness.audit(study_directory.path)
    return study_directory


def write_input_files(rows, directory):
    rows.drop(columns="creatinine", errors="ignore").to_csv(directory / "stays_now.csv", index=False)
    if "creatinine" in rows:
        rows[["stay", "creatinine"]].to_csv(directory / "labs_now.csv", index=False)


def predict_from_files(study_directory, input_directory, rows, model=None):
    """Write `rows` to `input_directory`, and return their predictions, with the warnings in attrs["warnings"]."""
    write_input_files(rows, input_directory)
    with warnings.catch_warnings(record=True, action="always", category=UnfamiliarData) as caught_warnings:
        predictions = icu_fairness.predict(study_directory.path, model, extracts=input_directory).sort_values("stay")
    predictions.attrs["warnings"] = " ".join(str(warning.message) for warning in caught_warnings)
    return predictions


@pytest.fixture
def predict_rows(audited_study, tmp_path):
    return functools.partial(predict_from_files, audited_study, tmp_path)


@pytest.fixture(scope="module")
def get_reference_predictions(audited_study, tmp_path_factory):
    """A cached function that returns a model's predictions for the unmodified HIGH_RISK_STAYS."""
    input_directory = tmp_path_factory.mktemp("reference")
    return functools.cache(functools.partial(predict_from_files, audited_study, input_directory, HIGH_RISK_STAYS))


def test_extreme_valid_values_get_high_risks(get_reference_predictions):
    predictions = get_reference_predictions("group_recalibration")
    assert len(predictions) == 9
    assert predictions["risk"].mean() > 0.3


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({"asa": HIGH_RISK_STAYS["asa"].astype(float)}, id="integers as floats"),
        pytest.param({"race": HIGH_RISK_STAYS["race"].str.replace("í", "i")}, id="no accents"),
        pytest.param({"day": "03/04/2024"}, id="ambiguous unused date"),
    ],
)
def test_risks_do_not_depend_on_value_formatting(predict_rows, get_reference_predictions, columns):
    predictions = predict_rows(HIGH_RISK_STAYS.assign(**columns), "group_recalibration")
    assert list(predictions["risk"]) == list(get_reference_predictions("group_recalibration")["risk"])


@pytest.mark.parametrize(
    ("column", "values", "model"),
    [
        ("creatinine", HIGH_RISK_STAYS["creatinine"] * 88.4, None),
        ("creatinine", HIGH_RISK_STAYS["creatinine"] / 100, None),
        ("creatinine", HIGH_RISK_STAYS["creatinine"] * np.resize([88.4, 1, 1], 9), None),
        ("age", HIGH_RISK_STAYS["age"] * 12, None),
        ("asa", "IV", None),
        ("race", "05", "group_recalibration"),
        ("gcs", HIGH_RISK_STAYS["gcs"] * 100, "gcs"),
    ],
)
def test_small_batch_in_another_unit_or_coding_is_rejected(predict_rows, column, values, model):
    with pytest.raises(InputError, match=rf'"{column}" of .*_now.csv .*another (unit|coding)'):
        predict_rows(HIGH_RISK_STAYS.assign(**{column: values}), model)


def test_single_stay_in_another_unit_is_rejected(predict_rows):
    with pytest.raises(InputError, match="another unit"):
        predict_rows(HIGH_RISK_STAYS[:1].assign(creatinine=120))


def test_typical_stays_emit_no_warning(predict_rows):
    assert not predict_rows(TYPICAL_STAYS).attrs["warnings"]


def test_empty_column_unseen_label_and_filtered_row_emit_warnings(predict_rows):
    rows = TYPICAL_STAYS.assign(
        severity=None, asa=["9", *TYPICAL_STAYS["asa"][1:]], ward=[*TYPICAL_STAYS["ward"][:0:-1], "closed"]
    )
    warning_text = predict_rows(rows).attrs["warnings"]
    assert '"severity" is empty' in warning_text
    assert '"asa" has values' in warning_text
    assert "no prediction, and number 1." in warning_text


def select_required_columns(model):
    return HIGH_RISK_STAYS[["stay", "ward", *COLUMNS_BY_MODEL[model]]]  # cohort.sql filters on the ward


@pytest.mark.parametrize("model", COLUMNS_BY_MODEL)
def test_model_needs_only_its_input_columns_and_tables(predict_rows, get_reference_predictions, model):
    predictions = predict_rows(select_required_columns(model), model)
    assert list(predictions["flagged"]) == list(get_reference_predictions(model)["flagged"])


@pytest.mark.parametrize(
    ("model", "column"),
    [
        (model, column)
        for model, columns in COLUMNS_BY_MODEL.items()
        for column in ["ward", *columns]
        if column != "creatinine"  # without it, the whole table "labs" is absent
    ],
)
def test_missing_input_column_is_rejected(predict_rows, model, column):
    with pytest.raises(InputError, match=f'no column "{column}"'):
        predict_rows(select_required_columns(model).drop(columns=column), model)


def test_points_score_with_higher_is_safer_keeps_original_scale(predict_rows):
    rows = HIGH_RISK_STAYS.assign(gcs=[3, 8, 9, 15, None, 7, 8, 12, 14]).sort_values("stay")
    predictions = predict_rows(rows, "gcs")
    assert np.array_equal(predictions["points"], rows["gcs"], equal_nan=True)
    assert "They number 1." in predictions.attrs["warnings"]
    assert list(predictions["flagged"].dropna()) == list(rows["gcs"].dropna() <= 8)


@pytest.mark.parametrize("filename", ["stay_more.csv", "stays_more.xlsb", "ward 7.xlsx"])
def test_input_file_that_matches_no_table_is_rejected(predict_rows, tmp_path, filename):
    HIGH_RISK_STAYS.to_csv(tmp_path / filename, index=False)
    with pytest.raises(InputError, match=f"no prediction.*{filename}"):
        predict_rows(HIGH_RISK_STAYS)


def test_incomplete_input_extract_is_rejected(predict_rows, tmp_path):
    HIGH_RISK_STAYS.to_csv(tmp_path / "labs_more.csv", index=False)
    with pytest.raises(InputError, match="no file yet for stays"):
        predict_rows(HIGH_RISK_STAYS)


def test_input_whose_rows_are_all_filtered_out_is_rejected(predict_rows):
    with pytest.raises(InputError, match="leaves out every row"):
        predict_rows(HIGH_RISK_STAYS.assign(ward="closed"))


def test_incomplete_latest_extract_is_rejected_instead_of_giving_empty_output(audited_study, tmp_path):
    study_directory = audited_study.copy_to(tmp_path / "study")
    study_directory.write_extract("2", HIGH_RISK_STAYS)
    result = invoke_cli("predict", study_directory.path, "--out", tmp_path / "out.csv")
    assert result.exit_code == 2
    assert "no file yet for labs, outcomes" in result.output
    assert not (tmp_path / "out.csv").exists()


@pytest.fixture
def invoke_predict(audited_study, tmp_path):
    """A function that runs `predict` on HIGH_RISK_STAYS in `tmp_path`, with an output file in the same directory."""
    write_input_files(HIGH_RISK_STAYS, tmp_path)
    return lambda name: invoke_cli("predict", audited_study.path, "--extracts", tmp_path, "--out", tmp_path / name)


def test_output_overwrites_earlier_predictions(invoke_predict):
    assert invoke_predict("risks.csv").exit_code == 0
    assert invoke_predict("risks.csv").exit_code == 0


def test_output_with_non_csv_suffix_is_rejected(invoke_predict):
    assert invoke_predict("risks.xlsx").exit_code == 2


@pytest.mark.parametrize("filename", ["stays_now.csv", "labs_now.csv", "released", "link"])
def test_output_does_not_overwrite_other_files(audited_study, invoke_predict, tmp_path, filename):
    (tmp_path / "labs_now.csv").write_text("stay,creatinine,risk,flagged\n")  # an input with a prediction's header
    (tmp_path / "released").write_text('{"epsilon": 1}')
    (tmp_path / "link").symlink_to(audited_study.get_extract_path("1"))
    original_content = (tmp_path / filename).read_bytes()
    result = invoke_predict(filename)
    assert result.exit_code == 2
    assert "Give another --out" in result.output
    assert (tmp_path / filename).read_bytes() == original_content
