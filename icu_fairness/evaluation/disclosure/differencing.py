"""Secondary suppression: find the groups whose figures, combined with others of the audit, would disclose a small cell.

stats/leverage.py has the criterion.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from icu_fairness.evaluation.analysis_sets import AnalysisSet, AnalysisSets, CohortGrouping
from icu_fairness.evaluation.groups import iter_group_combinations
from icu_fairness.stats.cells import assign_cells
from icu_fairness.stats.leverage import (
    build_membership_matrix,
    compute_regression_weights,
    count_patients_per_cell,
    select_publishable_sets,
    select_publishable_strata,
)
from icu_fairness.types.arrays import FloatArray, IndexArray
from icu_fairness.types.result import ALL, format_intersection_name

PublishedGroupKey = tuple[str, str, str]  # (analysis set, attribute, group)


class _CellTable(NamedTuple):
    """A partition of the labelled stays into cells, such that each published group is a union of cells."""

    stay_cells: IndexArray
    patient_counts: FloatArray  # by cell
    regression_weights: FloatArray
    cells_by_group: dict[PublishedGroupKey, IndexArray]  # in order of priority


def find_differencing_risks(
    grouping: CohortGrouping, published: list[AnalysisSet], subgroups: Sequence[AnalysisSet] = ()
) -> frozenset[PublishedGroupKey]:
    """Return the groups to suppress, so that no linear combination of the rest isolates fewer than min_cell patients.

    Where groups conflict, the order of suppression is: one of `subgroups`, an intersection, a group of an analysis set
    that is later in `published`, and a smaller group. The result includes the groups that are themselves too small.
    """
    min_patient_count = grouping.min_patient_count
    if min_patient_count < 2:
        return frozenset()
    _, patient_counts, regression_weights, cells_by_group = _build_cell_table(grouping, published, subgroups)
    candidates = {
        key: cells for key, cells in cells_by_group.items() if patient_counts[cells].sum() > min_patient_count - 1
    }
    if not candidates:
        return frozenset(cells_by_group)
    membership = build_membership_matrix(list(candidates.values()), len(patient_counts))
    accepted_mask = select_publishable_sets(membership, patient_counts, regression_weights, min_patient_count)
    accepted_keys = {key for key, is_accepted in zip(candidates, accepted_mask, strict=True) if is_accepted}
    return frozenset(cells_by_group) - accepted_keys


def select_publishable_sites(
    analysis_sets: AnalysisSets,
    subgroups: Sequence[AnalysisSet],
    suppressed_groups: frozenset[PublishedGroupKey],
    candidates: list[int],
) -> set[int]:
    """Return those of the `candidates`, as site indices, whose totals can be published beside the groups' totals."""
    grouping, stays = analysis_sets.grouping, analysis_sets.grouping.labelled_stays.stays
    if grouping.min_patient_count < 2 or not candidates:
        return set(candidates)
    assert stays.site is not None
    table = _build_cell_table(grouping, analysis_sets.published, subgroups)
    published_groups = [cells for key, cells in table.cells_by_group.items() if key not in suppressed_groups]
    # Stratum 0 has the stays that no site's figures count, and stratum 1 those of the sites that are withheld.
    stratum_by_site = np.ones(len(stays.site.cat.categories), dtype=np.intp)
    stratum_by_site[candidates] = 2 + np.arange(len(candidates))
    stay_strata = np.where(analysis_sets.audited.row_mask, stratum_by_site[stays.site.cat.codes], 0)
    stay_weights = 1 / np.bincount(stays.patient_index)[stays.patient_index]
    shape = len(table.patient_counts), len(candidates) + 2
    is_accepted = select_publishable_strata(
        build_membership_matrix(published_groups, shape[0]),
        sparse.csr_array((stay_weights, (table.stay_cells, stay_strata)), shape=shape),
        table.regression_weights,
        grouping.min_patient_count,
    )
    return set(compress(candidates, is_accepted))


def _build_cell_table(
    grouping: CohortGrouping, published: list[AnalysisSet], subgroups: Sequence[AnalysisSet]
) -> _CellTable:
    stays = grouping.labelled_stays.stays
    row_masks = [analysis_set.row_mask for analysis_set in [*published, *subgroups]]
    membership_bits = pd.DataFrame(np.packbits(row_masks, axis=0).T)
    stay_cells, representative_rows = assign_cells(
        pd.concat([stays.groups, membership_bits], axis=1, ignore_index=True)
    )
    cell_count, labels = len(representative_rows), stays.groups.iloc[representative_rows]
    patient_counts = count_patients_per_cell(stay_cells, stays.patient_index, cell_count)

    def find_cells(analysis_set: AnalysisSet) -> IndexArray:
        return np.flatnonzero(analysis_set.row_mask[representative_rows])

    def iter_group_cells(
        analysis_set: AnalysisSet, attributes: list[str]
    ) -> Iterator[tuple[PublishedGroupKey, IndexArray]]:
        set_cells = find_cells(analysis_set)
        groups = [
            (name, set_cells[cells]) for name, cells in iter_group_combinations(labels.iloc[set_cells], attributes)
        ]
        for name, cells in sorted(groups, key=lambda group: -patient_counts[group[1]].sum()):
            yield (analysis_set.name, format_intersection_name(attributes), name), cells

    cells_by_group: dict[PublishedGroupKey, IndexArray] = {}
    for analysis_set in published:
        cells_by_group[analysis_set.name, ALL, ALL] = find_cells(analysis_set)
        for attribute in labels:
            cells_by_group.update(iter_group_cells(analysis_set, [attribute]))
    for analysis_set in published:
        for attributes in analysis_set.intersections:
            cells_by_group.update(iter_group_cells(analysis_set, attributes))
    cells_by_group |= {(analysis_set.name, ALL, ALL): find_cells(analysis_set) for analysis_set in subgroups}
    cohort_groups = [cells for attribute in labels for _, cells in iter_group_combinations(labels, [attribute])]
    regression_weights = compute_regression_weights(build_membership_matrix(cohort_groups, cell_count), patient_counts)
    return _CellTable(stay_cells, patient_counts, regression_weights, cells_by_group)
