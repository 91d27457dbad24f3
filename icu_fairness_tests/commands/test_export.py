"""An exported model reproduces `predict`: as SQL in real databases, and as JSON by the steps in docs/export.md."""

import functools
import json
import math
import re
import sqlite3
import warnings
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlglot
from scipy.special import expit, logit

import icu_fairness
from icu_fairness.commands.export.schema import ExportedModel
from icu_fairness.commands.export.writer import resolve_dialect, write_exported_model
from icu_fairness_support.databases import run_postgres
from icu_fairness_support.reports import add_score_bias
from icu_fairness_support.studies import SCORE_ONLY, SPECIAL_CHARACTER_NAME, StudyDirectory, generate_stays, invoke_cli

WARDS = ["St Mary's", 'The "Annex"', "ÓBITO ward", "x'); drop table cohort; --", "back\\slash", "4", "two  spaces"]
QUOTED_COLUMN = 'O\'Neil "sign"; select'
LOGISTIC_METHODS = ["undersampling", "smote", "unaware", "adversarial_debiasing"]
POSTPROCESSING_METHODS = ["reject_option", "group_recalibration", "group_thresholds", "multicalibration"]


def generate_edge_case_stays(stay_count, seed):
    """Generate stays with nulls, untrimmed labels, and labels and a column name that need escaping in SQL."""
    rows, rng = generate_stays(stay_count, seed), np.random.default_rng(seed)
    true_log_odds, rows = logit(rows["risk"]), add_score_bias(rows)
    rows["ward"] = rng.choice([*WARDS, None], stay_count)
    replacements = pd.Series(rng.choice(["Other", None, " m ", "keep"], stay_count, p=[0.1, 0.1, 0.05, 0.75]))
    rows["sex"] = replacements.mask(replacements == "keep", rows["sex"])
    rows["ventilated"] = rows["severity"] + rng.normal(size=stay_count) > 1  # text in the CSV, and 1 or 0 in SQLite
    rows[QUOTED_COLUMN] = rows["severity"] * 1000 + rng.normal(0, 900, stay_count).round()
    rows["points"] = (15 - 2 * rows["severity"]).round().clip(3, 20) + 2 * (rows["sex"] == "M")
    is_understated = (rows["ward"] == WARDS[0]) | (rows["age"] >= 75) | (rows["sex"] == "Other")
    rows["subgroup_risk"] = expit(true_log_odds - 2 * is_understated - 2 * (rows.index % 17 == 0))
    rows["risk"] = rows["risk"].round(2)  # so that many stays are exactly at a threshold
    rows["percent"] = (100 - 100 * rows["risk"]).round()
    for step, column in enumerate(["severity", "age", "risk", "points", "percent"], 17):
        rows.loc[::step, column] = None
    return rows


def generate_new_stays():
    """Generate stays to predict, with labels and numbers that the audit did not see."""
    rows = generate_edge_case_stays(1500, seed=1).assign(outcome=None)
    rows.loc[::50, "ward"], rows.loc[1::50, "sex"], rows.loc[2::50, "ward"] = "never seen", "O'ther", "4.0"
    rows.loc[3::100, "severity"], rows.loc[4::50, "sex"] = 500, "NULL"
    return rows


def to_cohort_table(rows):
    boolean_casts = {name: float for name, values in rows.items() if values.dtype == bool}
    return rows.drop(columns=["day", "outcome"]).astype(boolean_casts).rename(columns=str.lower)


def build_trained_settings(methods):
    features = ["age", "sex", "severity", "ward", "ventilated", QUOTED_COLUMN]
    return {"cohort": {"features": features}, "audit": {"methods": methods, "mitigate": "sex"}}


def build_score_settings(score, **audit):
    return {
        "cohort": {"features": None},
        "scores": {"vendor": score},
        "audit": {"methods": POSTPROCESSING_METHODS} | audit,
    }


# "trained" is separate from "other methods", so that the quick tests fit only the models that they export.
SETTINGS_BY_STUDY = {
    "trained": build_trained_settings(["prejudice_remover"]),
    "other methods": build_trained_settings([*LOGISTIC_METHODS, *POSTPROCESSING_METHODS, "equalized_odds"]),
    "risk": build_score_settings({"column": "risk", "threshold": 0.2}, mitigate="sex"),
    "points": build_score_settings({"column": "points", "scale": "points", "higher_is": "safer", "threshold": 13}),
    "subgroups": {
        "cohort": {"features": ["severity", "ward", "ventilated"]},
        "scores": {"vendor": {"column": "subgroup_risk", "threshold": 0.2}},
        "audit": {"methods": ["multicalibration"]},
    },
    "percent by age": build_score_settings(
        {"column": "percent", "scale": "percent", "higher_is": "safer", "threshold": 80}, mitigate="age"
    ),
}
MODELS_BY_STUDY = {
    "trained": ["baseline", "prejudice_remover"],
    "other methods": LOGISTIC_METHODS + POSTPROCESSING_METHODS,
    "risk": POSTPROCESSING_METHODS,
    "points": POSTPROCESSING_METHODS,
    "subgroups": ["multicalibration"],
    "percent by age": POSTPROCESSING_METHODS[1:],
}
QUICK_CASES = [
    ("trained", "baseline"),
    ("trained", "prejudice_remover"),
    ("risk", "group_recalibration"),
    ("subgroups", "multicalibration"),
]
CASES = [
    pytest.param(study, model, marks=() if (study, model) in QUICK_CASES else pytest.mark.slow)
    for study, models in MODELS_BY_STUDY.items()
    for model in models
]
NEW_STAYS = generate_new_stays()
NEW_COHORT = to_cohort_table(NEW_STAYS)


@pytest.fixture(scope="module")
def get_audited_study(tmp_path_factory):
    """A function that returns the path of a study in SETTINGS_BY_STUDY, and audits it on first use."""

    @functools.cache
    def create_audited_study(study):
        study_directory = StudyDirectory(tmp_path_factory.mktemp("export") / SPECIAL_CHARACTER_NAME)
        study_directory.write_extract("2024-01", generate_edge_case_stays(6000, seed=0))
        study_directory.update_settings(
            name="Two\nlines */ select 1; --",
            tables={
                "stays": {"numbers": ["age", "severity", "risk", "subgroup_risk", "points", "percent", QUOTED_COLUMN]}
            },
            **SETTINGS_BY_STUDY[study],
        )
        icu_fairness.audit(study_directory.path)
        return study_directory.path

    return create_audited_study


@pytest.fixture(scope="module")
def get_export(get_audited_study, tmp_path_factory):
    """A cached function that exports a study's model, and returns the file's text."""

    @functools.cache
    def export_model(study, model, suffix, dialect):
        path = tmp_path_factory.mktemp("model") / f"model{suffix}"
        assert icu_fairness.export(get_audited_study(study), model, out=path, dialect=dialect) == model
        return path.read_text(encoding="utf-8")

    return export_model


@pytest.fixture(scope="module")
def get_predictions(get_audited_study, tmp_path_factory):
    """A cached function that returns what `predict` gives for NEW_STAYS with a study's model."""
    extracts_directory = tmp_path_factory.mktemp("new_stays")
    NEW_STAYS.to_csv(extracts_directory / "stays_2024-02.csv", index=False)

    @functools.cache
    def predict_new_stays(study, model):
        path = get_audited_study(study)
        with warnings.catch_warnings(action="ignore", category=icu_fairness.UnfamiliarData):
            predictions = icu_fairness.predict(path, model, extracts=extracts_directory)
        return predictions.set_index("stay").sort_index()[["risk", "flagged"]].astype(float)

    return predict_new_stays


def query_duckdb(sql, rows):
    with duckdb.connect() as connection:
        connection.register("cohort", rows)
        return connection.execute(sql).fetchall()


def query_sqlite(sql, rows):
    with closing(sqlite3.connect(":memory:")) as connection:
        rows.to_sql("cohort", connection, index=False)
        return connection.execute(sql).fetchall()


def query_postgres(connection, sql, rows):
    names = [name.replace('"', '""') for name in rows]
    types = ["double precision" if values.dtype == float else "text" for _, values in rows.items()]
    connection.execute("drop table if exists cohort")
    connection.execute("create table cohort ({})".format(", ".join(map('"{}" {}'.format, names, types))))
    with connection.cursor().copy("copy cohort from stdin") as copy:
        for row in rows.astype(object).where(rows.notna(), None).itertuples(index=False):
            copy.write_row(row)
    return connection.execute(sql).fetchall()


@pytest.fixture(scope="module", params=["duckdb", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request):
    """The `dialect` argument for a database, and a function that runs a query there with rows as `cohort`."""
    if request.param == "postgres":
        with run_postgres() as server, server.connect() as connection:
            yield "postgres", functools.partial(query_postgres, connection)
    else:
        yield {"duckdb": (None, query_duckdb), "sqlite": ("SQLite", query_sqlite)}[request.param]


def to_prediction_frame(records):
    return pd.DataFrame(records, columns=["stay", "risk", "flagged"]).set_index("stay").astype(float)


def assert_predictions_equal(records, expected):
    actual = to_prediction_frame(records).loc[expected.index]
    assert len(records) == len(expected)
    assert 0 < expected["flagged"].mean() < 1
    np.testing.assert_array_equal(actual["flagged"], expected["flagged"])
    np.testing.assert_allclose(actual["risk"], expected["risk"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("study", "model"), CASES)
def test_query_reproduces_predict(get_export, get_predictions, database, study, model):
    dialect, run_query = database
    sql = get_export(study, model, ".sql", dialect)
    assert_predictions_equal(run_query(sql, NEW_COHORT), get_predictions(study, model))


@pytest.mark.parametrize(("study", "model"), CASES)
def test_query_reproduces_test_rows_in_its_header(get_export, database, study, model):
    dialect, run_query = database
    sql = get_export(study, model, ".sql", dialect)
    expected = [
        (stay, json.loads(risk), json.loads(flag))
        for stay, risk, flag in re.findall(r"(test \d+): risk (.*), flagged (.*)", sql)
    ]
    header, commented_query = sql.split("-- WITH")
    uncommented_sql = header + "WITH" + re.sub(r"(?m)^-- ", "", commented_query)
    assert_predictions_equal(run_query(uncommented_sql, NEW_COHORT), to_prediction_frame(expected))


@pytest.mark.parametrize(("dialect", "missing_cell"), [("duckdb", "CAST('NaN' AS DOUBLE)"), ("sqlite", "'' AS")])
def test_last_test_row_has_other_missing_values(get_export, dialect, missing_cell):
    header = get_export("risk", "group_recalibration", ".sql", dialect).split("-- )")[0]
    assert missing_cell in header.splitlines()[-1]


@pytest.mark.parametrize(("dialect", "has_mark"), [("tsql", True), ("postgres", False)])
def test_only_sql_server_gets_byte_order_mark(get_export, dialect, has_mark):
    assert get_export("risk", "group_recalibration", ".sql", dialect).startswith("\N{BYTE ORDER MARK}") == has_mark


def apply_json_model(model, row):
    """Return the risk and flag of `row` by the steps in docs/export.md, independently of the product's code."""

    def get_cell(column):
        return "" if pd.isna(row[column]) else str(row[column]).strip(" ").lower()

    def compute_logistic_risk(logistic):
        log_odds = logistic["intercept"]
        for term in logistic["numbers"]:
            value = row[term["column"]]
            clipped_value = min(max(value, term["low"]), term["high"])
            log_odds += term["if_empty"] if pd.isna(value) else term["weight"] * clipped_value
        for term in logistic["categories"]:
            weights = [level["adds"] for level in term["levels"] if get_cell(term["column"]) in level["cells"]]
            log_odds += weights[0] if weights else term["otherwise"]
        return expit(log_odds)

    def matches_rule(rule, column):
        if rule["band"] is None:
            return get_cell(column) in rule["cells"]
        low, high = rule["band"]["at_least"], rule["band"]["below"]
        return not pd.isna(row[column]) and (low is None or row[column] >= low) and (high is None or row[column] < high)

    if score := model["score"]:
        risk = score["line"]["intercept"] + score["line"]["slope"] * row[score["column"]]
        risk = expit(risk) if score["is_log_odds"] else risk
    else:
        risk = compute_logistic_risk(model["logistic"])
    threshold, rule = model["threshold"], None
    if groups := model["groups"]:
        rule = next((rule for rule in groups["rules"] if matches_rule(rule, groups["column"])), groups["otherwise"])
    if rule:
        threshold = rule["threshold"]
        if rule["logistic"]:
            risk = compute_logistic_risk(rule["logistic"])
        if recalibration := rule["recalibration"]:
            risk = expit(recalibration["intercept"] + recalibration["slope"] * logit(np.clip(risk, 1e-6, 1 - 1e-6)))
    if corrections := model.get("corrections"):
        log_odds = logit(np.clip(risk, 1e-6, 1 - 1e-6))
        additions = [
            correction["adds"]["intercept"] + correction["adds"]["slope"] * log_odds
            for correction in corrections
            if all(matches_rule(item, item["column"]) != item["negated"] for item in correction["conditions"])
        ]
        risk = expit(log_odds + sum(additions))
    return risk if model["gives_risk"] else None, None if math.isnan(risk) else int(risk >= threshold)


@pytest.mark.parametrize(("study", "model"), CASES)
def test_json_reproduces_predict(get_export, get_predictions, study, model):
    exported_model = json.loads(get_export(study, model, ".json", None))
    records = [(row["stay"], *apply_json_model(exported_model, row)) for row in NEW_COHORT.to_dict("records")]
    assert_predictions_equal(records, get_predictions(study, model))


@pytest.mark.parametrize(("study", "model"), CASES)
def test_json_reproduces_its_test_rows(get_export, study, model):
    exported_model = json.loads(get_export(study, model, ".json", None))
    assert exported_model["test_rows"]
    for test_row in exported_model["test_rows"]:
        inputs = {name: math.nan if value is None else value for name, value in test_row["inputs"].items()}
        risk, y_pred = apply_json_model(exported_model, inputs)
        assert y_pred == test_row["flagged"]
        assert test_row["risk"] is None or abs(risk - test_row["risk"]) < 1e-6


@pytest.mark.parametrize(("study", "model"), CASES)
def test_json_has_privacy_notice_and_synthetic_flag(get_export, study, model):
    exported_model = json.loads(get_export(study, model, ".json", None))
    assert "not differentially private" in exported_model["notice"][1]
    assert exported_model["synthetic"]


def test_exported_corrections_have_each_kind_of_condition(get_export):
    exported_model = json.loads(get_export("subgroups", "multicalibration", ".json", None))
    conditions = [item for correction in exported_model["corrections"] for item in correction["conditions"]]
    kinds = {(condition["column"], condition["negated"]) for condition in conditions}
    assert kinds >= {("sex", True), ("age", False), ("ward", False), ("severity", True)}
    assert exported_model["format"] == 2


def test_model_without_corrections_keeps_format_1(get_export):
    exported_model = json.loads(get_export("risk", "group_recalibration", ".json", None))
    assert (exported_model["format"], "corrections" in exported_model) == (1, False)


@pytest.mark.parametrize("dialect", ["duckdb", "tsql", "oracle", "mysql", "bigquery", "snowflake", "spark"])
def test_each_dialect_is_single_select_with_labels_as_literals(get_export, tmp_path, dialect):
    exported_model = ExportedModel.model_validate_json(get_export("trained", "prejudice_remover", ".json", None))
    write_exported_model(exported_model, tmp_path / "model.sql", resolve_dialect(dialect))
    sql = (tmp_path / "model.sql").read_text(encoding="utf-8-sig")
    (statement,) = sqlglot.parse(sql, dialect)
    literals = {literal.name for literal in statement.find_all(sqlglot.exp.Literal, sqlglot.exp.National)}
    assert isinstance(statement, sqlglot.exp.Select)
    assert {ward.lower() for ward in WARDS} < literals
    assert {table.name for table in statement.find_all(sqlglot.exp.Table)} == {"cohort"}
    assert "not differentially private" in sql.partition("SELECT")[0]


@pytest.mark.slow
def test_no_rare_label_and_no_exact_value_is_exported(study_directory, tmp_path):
    rows = generate_stays(3000).assign(severity=lambda rows: rows["severity"] + 0.000777)
    rows.loc[:2, "ward"], rows.loc[3:4, "sex"] = "Zqname", "Zqother"
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", rows)
    study_directory.update_settings(audit={"methods": ["group_recalibration"]})
    icu_fairness.export(study_directory.path, "group_recalibration", out=tmp_path / "model.json")
    text = (tmp_path / "model.json").read_text(encoding="utf-8")
    term = next(term for term in json.loads(text)["logistic"]["numbers"] if term["column"] == "severity")
    assert "zq" not in text.lower()
    assert not rows["severity"].isin([term["low"], term["high"]]).any()


def assert_export_rejected(study_path, model, output_path, message):
    result = invoke_cli("export", study_path, "--model", model, "--out", output_path)
    assert result.exit_code == 2
    assert message in result.output
    assert not output_path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "model", "message"),
    [
        ("other methods", "equalized_odds", "at random"),
        ("risk", "vendor", "already computes"),
        ("percent by age", "reject_option", "two groups only"),
        ("risk", "group_treshold", 'Did you mean "group_thresholds"'),
    ],
)
def test_unexportable_model_is_rejected_with_reason(get_audited_study, tmp_path, study, model, message):
    assert_export_rejected(get_audited_study(study), model, tmp_path / "model.sql", message)


@pytest.mark.slow
def test_method_on_boosted_trees_is_rejected(study_directory, tmp_path):
    study_directory.update_settings(audit={"learner": "boosting", "methods": ["group_thresholds"]})
    assert_export_rejected(study_directory.path, "group_thresholds", tmp_path / "model.sql", "boosted trees")


def test_query_that_disagrees_with_predict_is_not_written(get_audited_study, tmp_path, monkeypatch):
    monkeypatch.setattr("icu_fairness.commands.export.conversion._expand_label_variants", lambda *_: ["no match"])
    assert_export_rejected(
        get_audited_study("trained"), "baseline", tmp_path / "model.sql", "does not give the audit's own predictions"
    )


@pytest.mark.parametrize(
    ("filename", "options", "message"),
    [
        ("model.csv", [], "must end in .sql or .json"),
        ("model.sql", ["--dialect", "postgers"], 'Did you mean "postgres"'),
        ("model.json", ["--dialect", "postgres"], "is JSON"),
    ],
)
def test_invalid_suffix_or_dialect_is_rejected(get_audited_study, tmp_path, filename, options, message):
    result = invoke_cli("export", get_audited_study("risk"), "--out", tmp_path / filename, *options)
    assert result.exit_code == 2
    assert message in result.output


def test_output_path_in_reports_directory_is_rejected(get_audited_study):
    path = get_audited_study("risk")
    assert_export_rejected(path, "group_thresholds", path / "reports" / "model.sql", "study's own files")


def test_export_does_not_overwrite_unrelated_file(get_audited_study, tmp_path):
    path = tmp_path / "unrelated.sql"
    path.write_text("select 1")
    result = invoke_cli("export", get_audited_study("risk"), "--model", "group_thresholds", "--out", path)
    assert result.exit_code == 2
    assert "is not an exported model" in result.output
    assert path.read_text() == "select 1"


@pytest.mark.parametrize("suffix", [".sql", ".json"])
def test_export_overwrites_earlier_export(get_audited_study, get_export, tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    path.write_text(get_export("risk", "group_recalibration", suffix, None), encoding="utf-8")
    result = invoke_cli("export", get_audited_study("risk"), "--model", "group_thresholds", "--out", path)
    assert result.exit_code == 0
    assert "group_thresholds" in path.read_text(encoding="utf-8")


@pytest.mark.slow
def test_deployed_fix_of_failed_score_passes_later_audit(study_directory, tmp_path):
    """The fix runs in SQLite, and is evaluated only on stays that it was not fitted on."""
    study_directory.update_settings(**SCORE_ONLY, audit={"methods": None})
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", add_score_bias(generate_stays(16_000)))
    initial_result = icu_fairness.audit(study_directory.path).result
    assert (initial_result.gate, initial_result.recommendation.advice) == ("failed", "adopt")
    sql_path = tmp_path / "fix.sql"
    assert invoke_cli("export", study_directory.path, "--out", sql_path, "--dialect", "sqlite").exit_code == 0

    later_rows = add_score_bias(generate_stays(30_000, seed=1))
    records = query_sqlite(sql_path.read_text(), to_cohort_table(later_rows))
    study_directory.write_extract("2024-02", later_rows.assign(fixed_risk=[risk for _, risk, _ in records]))
    study_directory.update_settings(
        tables={"stays": {"numbers": ["age", "risk", "fixed_risk"], "optional": ["fixed_risk"]}},
        scores={"fixed": {"column": "fixed_risk", "threshold": 0.2}},
    )
    vendor_score, fixed_score = icu_fairness.audit(study_directory.path).result.scores
    assert vendor_score.gate == "failed"
    assert (fixed_score.gate, fixed_score.switching, fixed_score.stays) == ("passed", "helps", 30_000)
    assert 'sex "male"' in fixed_score.helps
    assert 'The score "fixed" passes the gate.' in invoke_cli("audit", study_directory.path).output

    final_audit = icu_fairness.audit(study_directory.update_settings(audit={"model": "fixed"}).path)
    assert (final_audit.gate, final_audit.result.recommendation.advice) == ("passed", "keep")
