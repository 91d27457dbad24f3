from icu_fairness.extracts.databases.results import convert_rows_to_text
from icu_fairness.study import Table


def test_float_gets_exponent_only_where_ambiguous():
    rows = convert_rows_to_text(["dose"], [[(1.125,), (None,), (1.5,), (-20.375,)]], Table(files="t", numbers=["dose"]))
    assert rows["dose"].to_pylist() == ["1.125e0", None, "1.5", "-20.375e0"]
