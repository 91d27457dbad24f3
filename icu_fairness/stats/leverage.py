"""Bound the risk of disclosure by differencing (adding and subtracting published totals) with regression leverage.

A published figure is a total over a set of stays, such as the men in the test set. The stays are partitioned into cells
such that each set is a union of cells, and each cell is weighted by its patient count. If a linear combination of the
sets is zero outside k patients, then one of those patients has a leverage of at least 1/k in a regression on the sets'
indicators. So if every leverage is below 1 / (`min_patient_count` - 1), no linear combination isolates fewer than
`min_patient_count` patients. A cell whose leverage reaches that limit is "exposed".

The bound also holds for a weighted regression. Small groups get a lower regression weight, so that their leverage comes
from their own totals alone, and the bound rejects few sets that are safe.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from icu_fairness.stats.intervals import ClusterIndex
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray

_ROUNDING_TOLERANCE = 1e-6
_NEGLIGIBLE_LEVERAGE_SHARE = 0.01  # of the leverage limit
_FULL_WEIGHT_GROUP_SIZE = 300  # in patients
_MIN_REGRESSION_WEIGHT = 0.001
_PAIRS_PER_CHUNK = 4_096


def count_patients_per_cell(
    stay_cells: IndexArray, patient_indices: NDArray[np.integer], cell_count: int
) -> FloatArray:
    """Return each cell's patient count. A patient's weight of 1 is divided equally among their stays.

    `stay_cells` and `patient_indices` have one item per stay, and a patient's stays must be contiguous.
    """
    clusters = ClusterIndex(patient_indices).row_clusters
    return np.bincount(stay_cells, (1 / np.bincount(clusters))[clusters], minlength=cell_count).astype(float)


def build_membership_matrix(sets: list[IndexArray], cell_count: int) -> sparse.csc_array:
    """Return the cells-by-sets indicator matrix. Each item of `sets` holds the cell indices of one set."""
    ends = np.cumsum([0, *map(len, sets)])
    return sparse.csc_array((np.ones(ends[-1]), np.concatenate(sets), ends), shape=(cell_count, len(sets)))


def compute_regression_weights(group_membership: sparse.csc_array, patient_counts: FloatArray) -> FloatArray:
    """Return each cell's regression weight, which rises with the size of the smallest group that contains it."""
    group_sizes = patient_counts @ group_membership
    group_weights = np.clip((group_sizes / _FULL_WEIGHT_GROUP_SIZE) ** 2, _MIN_REGRESSION_WEIGHT, 1)
    return 1 / group_membership.multiply(1 / group_weights).max(axis=1).toarray().ravel()


def _is_exposed(leverage: FloatArray, min_patient_count: float) -> BoolArray:
    return leverage * (min_patient_count - 1) > 1 - _ROUNDING_TOLERANCE


def find_cells_exposed_by_differencing(
    membership: sparse.csc_array, patient_counts: FloatArray, min_patient_count: int
) -> BoolArray:
    """Return the mask of cells to exclude, so that all sets of `min_patient_count` or more can be published.

    `membership` is the cells-by-sets indicator matrix, and `patient_counts` has one item per cell.
    """
    included, regression_weight = np.flatnonzero(patient_counts), compute_regression_weights(membership, patient_counts)
    while len(included):
        design = membership[included]
        design = design[:, patient_counts[included] @ design > min_patient_count - 1 + _ROUNDING_TOLERANCE]
        gram = (design.T @ design.multiply((regression_weight * patient_counts)[included, None])).toarray()
        inverse = np.linalg.pinv(gram, 1e-12, hermitian=True)
        leverage = regression_weight[included] * design.multiply(design @ inverse).sum(axis=1)
        if not _is_exposed(leverage, min_patient_count).any():
            break
        # Exclude only the cells of maximum leverage, which may be the cause of the other cells' high leverage.
        included = included[leverage < leverage.max() * (1 - _ROUNDING_TOLERANCE)]
    is_exposed = patient_counts > 0
    is_exposed[included] = False
    return is_exposed


def select_publishable_sets(
    membership: sparse.csc_array,
    patient_counts: FloatArray,
    regression_weight: FloatArray,
    min_patient_count: int,
    published_count: int = 0,
) -> BoolArray:
    """Greedily accept each set that, together with the sets accepted before it, exposes no cell. Return the mask.

    `membership` is the cells-by-sets indicator matrix, with the sets in order of priority. `patient_counts` and
    `regression_weight` have one item per cell. The first `published_count` sets are always accepted. A later set may
    add only negligible leverage to a cell that they expose.
    """
    set_count = membership.shape[1]
    is_accepted, leverage = np.ones(set_count, dtype=bool), np.zeros(len(patient_counts))
    gram = (membership.T @ membership.multiply((regression_weight * patient_counts)[:, None])).toarray()
    # Gram-Schmidt: each row is an orthonormal combination of the accepted sets.
    basis, rank = np.zeros((set_count, set_count)), 0
    for set_index in range(set_count):
        orthogonal_component = -(basis[:rank] @ gram[set_index]) @ basis[:rank]
        orthogonal_component[set_index] += 1
        squares = regression_weight * (membership @ orthogonal_component) ** 2
        squared_norm = patient_counts @ squares
        if squared_norm < _ROUNDING_TOLERANCE * _MIN_REGRESSION_WEIGHT:
            continue  # the set is a linear combination of the accepted sets, so it discloses nothing new
        added_leverage = squares / squared_norm
        new_leverage = leverage + added_leverage
        # Keep a margin: every set adds some leverage to every cell, so a cell at the limit would block all later sets.
        is_material = added_leverage > _NEGLIGIBLE_LEVERAGE_SHARE / min_patient_count
        exhausts_margin = _is_exposed(new_leverage, min_patient_count + 0.5) & is_material
        is_newly_exposed = _is_exposed(new_leverage, min_patient_count) & ~_is_exposed(leverage, min_patient_count)
        if set_index >= published_count and (exhausts_margin.any() or is_newly_exposed.any()):
            is_accepted[set_index] = False
        else:
            leverage = new_leverage
            basis[rank] = orthogonal_component / np.sqrt(squared_norm)
            rank += 1
    return is_accepted


def select_publishable_strata(
    membership: sparse.csc_array,
    patient_counts: sparse.csr_array,
    regression_weight: FloatArray,
    min_patient_count: int,
) -> BoolArray:
    """Return which of many disjoint strata, such as hospitals, can be published beside the sets of `membership`.

    `patient_counts` is a cells-by-strata matrix. Its first column has the patients who are in no stratum, and its
    second the rest: those of the withheld strata, whose total is known. The result covers the other columns.
    """
    counts = patient_counts.tocoo()
    sizes = counts.sum(axis=0)
    is_accepted, batch_size = np.arange(counts.shape[1]) >= 2, 1
    while is_accepted.any():
        strata = np.where(is_accepted[counts.col], counts.col, np.minimum(counts.col, 1))
        weights = regression_weight[counts.row]
        leverage = weights * _compute_stratified_leverage(membership, counts.row, strata, weights * counts.data)
        exposed_strata = np.unique(strata[_is_exposed(leverage, min_patient_count)])
        if not len(exposed_strata):
            break
        if not is_accepted[exposed_strata].any():  # the rest is exposed, so it gets ever more of the smallest strata
            accepted = np.flatnonzero(is_accepted)
            exposed_strata, batch_size = (
                accepted[np.argsort(sizes[accepted], kind="stable")[:batch_size]],
                2 * batch_size,
            )
        is_accepted[exposed_strata] = False
    return is_accepted[2:]


def _compute_stratified_leverage(
    membership: sparse.csc_array, cells: NDArray[np.integer], strata: NDArray[np.integer], weights: FloatArray
) -> FloatArray:
    """Return the leverage per unit weight of each (cell, stratum) pair, on the sets and on every stratum but 0.

    Centring the sets within each stratum absorbs the strata, so the matrix to invert does not grow with them.
    """
    table = sparse.csr_array((weights, (strata, cells)), shape=(strata.max() + 1, membership.shape[0]))
    stratum_weights = table.sum(axis=1)
    inverse_weights = 1 / np.where(
        (stratum_weights > 0) & (np.arange(len(stratum_weights)) > 0), stratum_weights, np.inf
    )
    means = (table @ membership).toarray() * inverse_weights[:, None]
    gram = (membership.T @ membership.multiply(table.sum(axis=0)[:, None])).toarray()
    # The tolerance is relative to the uncentred matrix, since the centred one can be rounding error alone.
    eigenvalues, eigenvectors = np.linalg.eigh(gram - means.T @ (means * stratum_weights[:, None]))
    is_nonzero = eigenvalues > 1e-12 * gram.trace()
    whitening = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
    cell_vectors, stratum_vectors = membership @ whitening, means @ whitening
    chunks = np.array_split(np.arange(len(cells)), len(cells) // _PAIRS_PER_CHUNK + 1)
    distances = [np.square(cell_vectors[cells[chunk]] - stratum_vectors[strata[chunk]]).sum(axis=1) for chunk in chunks]
    return inverse_weights[strata] + np.concatenate(distances)
