"""A stay's hash decides its side of the split, so every code path must give DuckDB's result on the DataFrame."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from icu_fairness.cohort import hashing

TEXTS = ["S1", "", None, "São João", "a\x1fb", "0042"]
ROWS = pd.DataFrame(
    {
        "text": pd.array(TEXTS, dtype="str"),
        "label": pd.Categorical(TEXTS),
        "float": [0.1, np.nan, 1e300, 4.0, -np.inf, 1 / 3],
        "hash": np.array([0, 1, 2, 3, 2**63, 2**64 - 1], dtype=np.uint64),
        "integer": pd.array([1, None, -3, 4, 5, 6], dtype="Int64"),
    },
    index=[5, 5, 3, 2, 1, 0],
)


@pytest.mark.parametrize("names", [*([name] for name in ROWS), ["text", "label", "float", "hash"], list(ROWS)], ids=str)
def test_hash_equals_duckdb_hash_of_dataframe(names):
    cells_sql = ", ".join(f"""coalesce("{name}"::text, '')""" for name in sorted(names))
    with duckdb.connect() as database:
        database.register("input_rows", ROWS)
        expected = database.sql(f"select md5_number_lower(concat_ws(chr(31), {cells_sql})) from input_rows").fetchall()
    assert hashing.hash_rows(ROWS[names]).tolist() == [value for (value,) in expected]


def test_text_hash_is_independent_of_row_count(monkeypatch):
    expected = hashing.hash_rows(ROWS[["text"]])
    monkeypatch.setattr(hashing, "_MAX_HASHLIB_ROWS", 0)
    assert np.array_equal(hashing.hash_rows(ROWS[["text"]]), expected)


def test_row_order_is_independent_of_row_count(monkeypatch):
    rng = np.random.default_rng(0)
    columns = {
        "patient": rng.choice(ROWS["hash"].to_numpy(), 500),
        "has_event": rng.random(500) < 0.5,
        "draw": rng.random(500).round(1),
    }
    expected = hashing.sort_row_indices(**columns)
    monkeypatch.setattr(hashing, "_MAX_LEXSORT_ROWS", 0)
    assert np.array_equal(hashing.sort_row_indices(**columns), expected)
