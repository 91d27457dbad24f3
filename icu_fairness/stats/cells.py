"""Partition rows into cells, so that later arithmetic costs one operation per cell instead of one per row."""

import numpy as np
import pandas as pd

from icu_fairness.types.arrays import IndexArray

_MAX_CELL_COUNT, _CELL_COUNT_HINT = 2**62, 1_024


def assign_cells(labels: pd.DataFrame) -> tuple[IndexArray, IndexArray]:
    """Return each row's cell index, and one representative row per cell. A cell is a distinct row of `labels`.

    The columns of `labels` are categorical, boolean or small non-negative integers.
    """
    row_cells, cell_count = np.zeros(len(labels), dtype=np.intp), 1
    for _, column in labels.items():
        codes = (column.cat.codes if column.dtype == "category" else column).to_numpy()
        level_count = int(codes.max(initial=0)) + 1
        if cell_count * level_count > _MAX_CELL_COUNT:  # renumber the cells before the index overflows
            row_cells, cell_count = pd.factorize(row_cells)[0], len(row_cells)
        row_cells, cell_count = row_cells * level_count + codes, cell_count * level_count
    row_cells = pd.factorize(row_cells, size_hint=_CELL_COUNT_HINT)[0]
    representative_rows = np.empty(row_cells.max(initial=-1) + 1, dtype=np.intp)
    representative_rows[row_cells] = np.arange(len(row_cells))
    return row_cells, representative_rows
