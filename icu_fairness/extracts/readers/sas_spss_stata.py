"""Read SAS, SPSS and Stata data files with pyreadstat."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from icu_fairness.errors import InputError
from icu_fairness.extracts.limits import check_byte_size, check_cell_count, check_column_count
from icu_fairness.extracts.raw_table import RawTable
from icu_fairness.extracts.readers.optional_dependencies import import_optional_dependency
from icu_fairness.extracts.readers.source import ByteSource
from icu_fairness.extracts.typed_values import convert_arrow_table, format_cell, normalize_typed_column
from icu_fairness.study import Table, normalize_name

_PYREADSTAT_FUNCTIONS = {
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".dta": "read_dta",
}
_TRANSPORT_RECORD_BYTES = 80
# Stata and SAS both count from 1960. SAS's formats for seconds come first, since they start like those for days.
_UNITS_BY_DATE_FORMAT = {
    r"%-?t?d": "D",
    r"%-?t[cC]": "ms",
    r"%-?tm": "M",
    r"DATETIME|DATEAMPM|DTDATE|DTMONYY|MDYAMPM|NLDATM|EURDFDT|[BE]8601D[TNZX]|IS8601D[TNZ]": "s",
    r"DATE|DDMMYY|MMDDYY|YYMM|MMYY|MONYY|YYMON|WEEKDAT|WORDDAT|JULIAN|NLDATE|EURDFD[DE]|[BE]8601DA|IS8601DA": "D",
}


def read_sas_spss_stata(source: ByteSource, table: Table) -> RawTable:
    header_metadata = _call_pyreadstat(source, table, metadataonly=True)[1]
    check_column_count(header_metadata.number_columns)
    check_cell_count(header_metadata.number_rows or 0, header_metadata.number_columns)
    frame, metadata = _call_pyreadstat(source, table)
    data = pa.table({name: _convert_column(frame.pop(name), metadata, table) for name in list(frame)})
    check_byte_size(data.nbytes)
    return convert_arrow_table(data, table)


def _call_pyreadstat(source: ByteSource, table: Table, **options: bool) -> tuple[pd.DataFrame, Any]:
    """Return the rows and the metadata. The library's errors are replaced by InputError."""
    pyreadstat = import_optional_dependency("pyreadstat", "statistics")
    corrupt_file_error = InputError(
        f"it is truncated, is encrypted, is not a {source.suffix} file, or has text in another encoding than it "
        "declares. Deliver it again, or set the table's encoding."
    )
    try:
        with source.open() as stream, warnings.catch_warnings(action="ignore"):
            # A SAS transport file has no row count, so only its length can reveal truncation.
            if source.suffix == ".xpt" and stream.seek(0, 2) % _TRANSPORT_RECORD_BYTES:
                raise corrupt_file_error
            stream.seek(0)
            return getattr(pyreadstat, _PYREADSTAT_FUNCTIONS[source.suffix])(stream, encoding=table.encoding, **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError):
        raise corrupt_file_error from None


def _convert_epoch_offsets(numbers: pa.Array, display_format: str) -> pa.Array:
    """Convert `numbers` to timestamps if `display_format` is of a date. pyreadstat knows only some of those formats."""
    for pattern, unit in _UNITS_BY_DATE_FORMAT.items():
        if re.match(pattern, display_format):
            offsets = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
            offsets = np.floor(offsets).astype(f"m8[{unit}]")
            return pa.array((np.datetime64("1960-01") + offsets).astype("M8[us]"), from_pandas=True)
    return numbers


def _convert_column(cells: pd.Series, metadata: Any, table: Table) -> pa.Array:
    """Convert `cells` to Arrow. Value labels replace their codes, because the codes can differ between files."""
    column = pa.array(cells, from_pandas=True)
    if metadata.readstat_variable_types[cells.name] == "float" and pa.types.is_floating(column.type):
        column = column.cast(pa.float32())  # pyreadstat widened it to float64, turning 0.35 into 0.34999999
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        display_format = metadata.original_variable_types.get(cells.name) or ""
        if normalize_name(cells.name) not in table.numbers:
            column = _convert_epoch_offsets(column, display_format)
    labels = metadata.variable_value_labels.get(cells.name)
    if not (labels and table.value_labels) or normalize_name(cells.name) in [*table.numbers, *table.dates]:
        return column
    codes = normalize_typed_column(column, is_number=False)
    label_indices = pc.index_in(codes, pa.array(map(format_cell, labels), pa.string()))
    return pc.coalesce(pa.array(labels.values(), pa.string()).take(label_indices), codes)
