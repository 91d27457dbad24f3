import numpy as np
import pandas as pd
import pyreadstat
import pytest

from icu_fairness_support.extract_files import WRITERS, read_rows

UNTYPED_SETTINGS = {"key": [], "numbers": [], "dates": []}


@pytest.mark.parametrize(
    ("column", "settings", "expected"),
    [
        pytest.param("sex", {}, ["F", "M", "3", None], id="default"),
        pytest.param("sex", {"value_labels": False}, ["1", "2", "3", None], id="labels disabled"),
        pytest.param("grade", {"numbers": ["grade"]}, [1, 2, 1, 2], id="number column"),
    ],
)
def test_value_labels_replace_codes_unless_disabled_or_numeric(tmp_path, column, settings, expected):
    path, codes = tmp_path / "t.sav", pd.DataFrame({"sex": [1, 2, 3, 9], "grade": [1, 2, 1, 2]})
    labels = {"sex": {1: "F", 2: "M", 9: "refused"}, "grade": {1: "mild", 2: "severe"}}
    pyreadstat.write_sav(codes, path, variable_value_labels=labels, missing_ranges={"sex": [9]})
    assert [row[column] for row in read_rows(path, **UNTYPED_SETTINGS | settings)] == expected


@pytest.mark.parametrize("categories", [["death", "home"], ["home", "death"]])
def test_stata_labels_are_independent_of_their_codes(tmp_path, categories):
    WRITERS["dta"](pd.DataFrame({"outcome": pd.Categorical(["home", "death"], categories)}), tmp_path / "t.dta")
    assert [row["outcome"] for row in read_rows(tmp_path / "t.dta", **UNTYPED_SETTINGS)] == ["home", "death"]


def test_stata_float32_values_equal_their_csv_values(tmp_path):
    WRITERS["dta"](pd.DataFrame({"id": ["a", "b"], "weight": np.float32([0.35, 0.7])}), tmp_path / "t.dta")
    assert [row["weight"] for row in read_rows(tmp_path / "t.dta", dates=[])] == [0.35, 0.7]
