import pandas as pd
import pytest

from icu_fairness_support.studies import get_metric_row


@pytest.fixture(scope="module")
def methods_table(audited_demo):
    demo_directory, _ = audited_demo
    return pd.read_csv(demo_directory / "reports" / "latest-methods.csv", index_col="model")


def test_methods_csv_has_row_per_model(methods_table, demo_result):
    assert set(methods_table.index) == {model.name for model in demo_result.models}


@pytest.mark.parametrize(("column", "expected_model"), [("audited", "vendor"), ("recommended", "group_recalibration")])
def test_methods_csv_marks_model(methods_table, column, expected_model):
    assert list(methods_table.index[methods_table[column]]) == [expected_model]


def test_methods_csv_identifies_failing_gap(methods_table):
    row = methods_table.loc["reweighing"]
    assert (row["gap_group"], row["gap_reference"]) == ("male", "female")
    assert row["audited_model_fails"].startswith("recall_gap;")


def test_methods_csv_shows_breach_for_audited_model_but_not_recommended_one(methods_table):
    assert list(methods_table["observed_expected_ratio_verdict"][:2] == "breach") == [True, False]


def test_methods_csv_has_result_metrics(methods_table, demo_result):
    row = methods_table.loc["reweighing"]
    assert row["auroc_gap_low"] == get_metric_row(demo_result, "auroc_gap", "sex", "male", "reweighing").low
    assert row["recall"] == get_metric_row(demo_result, "recall", model="reweighing").value


def test_methods_csv_has_effect_at_own_threshold(methods_table, demo_result):
    effects = {(row.model, row.group, row.metric): row.value for row in demo_result.comparisons if not row.equal_load}
    expected = effects["reweighing", "all", "deaths_caught_per_1000"]
    assert methods_table.loc["reweighing", "more_caught_per_1000"] == expected
