import numpy as np
import pytest
from scipy import sparse

from icu_fairness.stats.leverage import build_membership_matrix, select_publishable_sets, select_publishable_strata

# The cells are young women, old women, young men and old men.
SETS = {"women": [0, 1], "men": [2, 3], "young": [0, 2], "old": [1, 3], "young women": [0], "old men": [3]}


@pytest.mark.parametrize(("young_men_count", "expected_rejected"), [(3, ["young women", "old men"]), (11, [])])
def test_set_is_rejected_if_differencing_would_expose_small_cell(young_men_count, expected_rejected):
    membership = build_membership_matrix([np.array(cells) for cells in SETS.values()], 4)
    patient_counts = np.array([200.0, 200, young_men_count, 200])
    is_accepted = select_publishable_sets(membership, patient_counts, np.ones(4), min_patient_count=11)
    assert np.array(list(SETS))[~is_accepted].tolist() == expected_rejected


def select_strata(patient_counts):
    """The rows are the cells of SETS. The columns are: no stratum, the withheld strata, and the candidates."""
    membership = build_membership_matrix([np.array(SETS[name]) for name in ("women", "men", "young", "old")], 4)
    return membership, select_publishable_strata(membership, sparse.csr_array(patient_counts), np.ones(4), 11)


@pytest.mark.parametrize(("other_women_count", "expected"), [(2, [False, True]), (40, [True, True])])
def test_stratum_is_rejected_if_it_nearly_equals_published_set(other_women_count, expected):
    counts = np.array([[0, other_women_count, 90, 0], [0, 0, 90, 0], [0, 50, 0, 200], [0, 50, 0, 200.0]])
    assert select_strata(counts)[1].tolist() == expected


@pytest.mark.parametrize("seed", range(30))
def test_accepted_strata_leave_every_leverage_below_limit(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 25, (4, 9)) * (rng.random((4, 9)) < 0.5) + 0.0
    counts[:, 0], counts[:, -1] = 0, 30
    membership, is_accepted = select_strata(counts)
    cells, strata = np.nonzero(counts)
    design = np.column_stack([membership.toarray()[cells], strata[:, None] == 2 + np.flatnonzero(is_accepted)])
    design = design.repeat(counts[cells, strata].astype(int), axis=0)
    assert is_accepted.any()
    assert np.diag(design @ np.linalg.pinv(design)).max() < 1 / 10
