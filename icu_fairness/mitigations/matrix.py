"""Operations on the feature matrix, which is dense, or sparse if it has many one-hot columns."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from icu_fairness.types.arrays import BoolArray

# One row per stay, in single precision, which halves the time and memory of a fit.
Matrix: TypeAlias = NDArray[np.floating] | sparse.csr_array
MAX_DENSE_COLUMNS = 300


@dataclass(frozen=True, repr=False)
class MatrixColumns:
    """Metadata of a feature matrix, with one entry per column."""

    source_feature: NDArray[np.str_]  # the name of the feature that the column encodes
    is_indicator: BoolArray  # the column holds only 0 and 1
    is_common: BoolArray  # False for a wide matrix's rare categories, which the dense-only methods drop


def to_dense(matrix: Matrix) -> NDArray[np.floating]:
    return matrix.toarray() if isinstance(matrix, sparse.csr_array) else matrix


def concatenate_rows(upper: Matrix, lower: Matrix) -> Matrix:
    return sparse.vstack([upper, lower], format="csr") if sparse.issparse(upper) else np.vstack([upper, lower])


def mask_columns(matrix: Matrix, column_mask: BoolArray) -> Matrix:
    """Return a copy of `matrix` with the columns outside `column_mask` set to zero."""
    if sparse.issparse(matrix):
        return matrix @ sparse.diags_array(column_mask.astype(matrix.dtype))
    return np.where(column_mask, matrix, 0)
