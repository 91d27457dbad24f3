"""Widen numbers to float64 without moving them across a threshold, and round numbers for display."""

import math

import numpy as np
import pyarrow as pa

from icu_fairness.types.arrays import FloatArray


def cast_to_float64_via_text(numbers: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the float64 that a CSV of `numbers` would give. A direct cast turns a float32 of 0.35 into 0.34999999."""
    if pa.types.is_float32(numbers.type) or pa.types.is_decimal(numbers.type):
        numbers = numbers.cast(pa.string())
    return numbers.cast(pa.float64(), safe=False)


def round_to_spread(values: FloatArray, spread: float) -> FloatArray:
    """Round `values` to a power of ten that is at most `spread` / 5, if `spread` is positive and finite."""
    if not 0 < spread < math.inf:
        return values
    decimals = -math.floor(math.log10(spread / 5))
    return np.array([round(value, decimals) + 0.0 for value in values.tolist()])
