"""Type aliases for NumPy arrays."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]


def to_indices(rows: BoolArray | IndexArray) -> IndexArray:
    """Convert a boolean mask to indices, which select rows several times as fast. Indices are returned unchanged."""
    return np.flatnonzero(rows) if rows.dtype == bool else cast(IndexArray, rows)
