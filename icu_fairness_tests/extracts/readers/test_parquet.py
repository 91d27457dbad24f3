from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icu_fairness_support.extract_files import read_rows


@pytest.mark.parametrize("arrow_type", [pa.float32(), pa.decimal128(5, 2), pa.decimal128(30, 10)], ids=str)
def test_float32_and_decimal_values_equal_their_csv_values(tmp_path, arrow_type):
    cells = [f"0.{number:02d}" for number in range(1, 100)]
    values = [float(cell) if arrow_type == pa.float32() else Decimal(cell) for cell in cells]
    pq.write_table(pa.table({"id": range(99), "weight": pa.array(values, arrow_type)}), tmp_path / "t.parquet")
    assert [row["weight"] for row in read_rows(tmp_path / "t.parquet", dates=[])] == [float(cell) for cell in cells]
