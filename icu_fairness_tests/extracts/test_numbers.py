import pyarrow as pa
import pytest

from icu_fairness.extracts.numbers import parse_numbers
from icu_fairness.extracts.typed_values import format_cell


@pytest.mark.parametrize("decimal", ".,")
def test_typed_float_is_independent_of_decimal_mark(decimal):
    values = [1.125, -1.5, 0.1 + 0.2, 1.5e-7, 1e-7, 3.0]
    text = pa.array([format_cell(value, in_number_column=True) for value in values])
    assert parse_numbers(text, decimal).to_pylist() == values
