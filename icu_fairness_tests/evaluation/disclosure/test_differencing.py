"""No linear combination of published figures isolates fewer than min_cell patients."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from icu_fairness.evaluation.analysis_sets import build_analysis_sets
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.cohort_sizes import compute_publishable_sizes
from icu_fairness.types.messages import Code
from icu_fairness_support.simulations import disclosure
from icu_fairness_support.simulations.hospitals import audit_simulated_rows, build_simulation_study
from icu_fairness_support.studies import SCORE_ONLY, build_cohort_from_rows, build_study, generate_stays, get_metric_row


def publish_with_hidden_patient(y_true, risk):
    """Return the findings and the cohort sizes, where the only patient of unknown sex has `y_true` and `risk`."""
    study = build_simulation_study(by_age=True, min_cell=11)
    rows = disclosure.generate_stays_with_hidden_patient(np.random.default_rng(0), y_true, risk)
    cohort = build_cohort_from_rows(rows, study)
    sizes = compute_publishable_sizes(cohort, stages.make_split(cohort, study), study)
    return audit_simulated_rows(rows, study)[0], sizes


@pytest.fixture(scope="module")
def hidden_patient_outputs():
    return publish_with_hidden_patient(True, 0.004)


@pytest.mark.parametrize(("y_true", "risk"), [(False, 0.004), (True, 0.9)], ids=["outcome", "risk"])
def test_outputs_do_not_depend_on_only_patient_of_unknown_sex(hidden_patient_outputs, y_true, risk):
    assert publish_with_hidden_patient(y_true, risk) == hidden_patient_outputs


def test_only_patient_of_unknown_sex_is_excluded_and_large_groups_are_published(hidden_patient_outputs):
    findings, _ = hidden_patient_outputs
    assert [note.code for note in findings.notes_codes] == [Code.STAYS_NOT_COUNTED]
    assert get_metric_row(findings, "recall", "sex", "male").value
    assert get_metric_row(findings, "stays", "sex", "unknown").withheld


@pytest.mark.slow
def test_differencing_attack_succeeds_without_protection():
    assert (disclosure.simulate_differencing_attack(12, is_protected=False) >= 0.75).all()


@pytest.mark.slow
def test_differencing_attack_fails_with_protection():
    assert (disclosure.simulate_differencing_attack(12) < 0.75).all()


def compute_isolation_lower_bound(row_masks):
    """Return the minimum L1 norm of a linear combination of `row_masks` in which a stay of a small cell has weight 1.

    It is a lower bound on the number of stays that can be isolated: a combination that is zero outside k stays has a
    norm of at most k, once its largest weight is scaled to 1.
    """
    cells, stay_counts = np.unique(np.transpose(row_masks), axis=0, return_counts=True)
    cells, identity = cells.astype(float), np.eye(len(cells))
    cost = np.concatenate([np.zeros(len(row_masks)), stay_counts])
    inequalities = np.block([[cells, -identity], [-cells, -identity]])
    norms = []
    for cell in cells[(stay_counts < 11) & cells.any(axis=1)]:
        equality = [np.concatenate([cell, np.zeros(len(cells))])]
        norms.append(linprog(cost, inequalities, np.zeros(len(inequalities)), equality, [1], bounds=(None, None)).fun)
    return min(norms)


def generate_rows_with_small_cells(seed):
    """Generate a small group, two nearly identical groups, a sparse intersection, and missing scores and dates."""
    rng, rows = np.random.default_rng(seed), generate_stays(1500, seed)
    rows["patient"], rows["day"] = rows["stay"], pd.Timestamp("2024-01-01") + pd.to_timedelta(rows.index // 12, "D")
    rows = rows.drop(rows.index[(rows["sex"] == "M") & (rows["age"] >= 75)][rng.integers(1, 9) :])
    unknown_rows = rng.choice(rows.index, 14, replace=False)
    rows.loc[unknown_rows[: rng.integers(1, 14)], "sex"] = None
    rows.loc[unknown_rows, "age"] = np.nan
    for column in ("risk", "day"):
        rows.loc[rng.choice(rows.index, rng.integers(1, 25)), column] = None
    return rows


@pytest.mark.parametrize(("seed", "has_features"), [(0, True), (1, False), (2, False)])
def test_no_linear_combination_of_groups_isolates_small_cell(seed, has_features):
    cohort_settings = {"date": "day"} | ({} if has_features else {"features": None})
    audit_settings = {"model": "baseline" if has_features else "vendor"}
    study = build_study(scores=SCORE_ONLY["scores"], cohort=cohort_settings, audit=audit_settings)
    rows = generate_rows_with_small_cells(seed)
    findings, cohort = audit_simulated_rows(rows, study)[0], build_cohort_from_rows(rows, study)
    analysis_sets = build_analysis_sets(cohort, stages.make_split(cohort, study), study)
    labels = cohort.labelled.stays.groups

    def get_analysis_set(row):
        if hasattr(row, "period"):
            return analysis_sets.periods[row.period]
        gate_sets = analysis_sets.audited_gate
        if row.metric == "score_coverage":
            return gate_sets.recent_eligible if row.side == "recent" else gate_sets.eligible
        if row.side == "recent":
            return gate_sets.recent
        if row.model == "vendor":
            return (analysis_sets.scores if row.side == "all" else analysis_sets.scores_on_test)["vendor"]
        return analysis_sets.audited if row.side == "all" else analysis_sets.test

    def get_row_mask(analysis_set, row):
        if row.attribute == "all":
            return analysis_set.row_mask
        conditions = zip(row.attribute.split(" \N{MULTIPLICATION SIGN} "), row.group.split(", "), strict=True)
        return analysis_set.row_mask & np.all([labels[attribute] == group for attribute, group in conditions], axis=0)

    metric_rows = findings.metrics + findings.monitoring.recent + findings.monitoring.trends
    published_rows = [row for row in metric_rows if row.metric in ("stays", "score_coverage") and not row.withheld]
    row_masks = [get_row_mask(get_analysis_set(row), row) for row in published_rows]
    row_masks += [get_row_mask(analysis_sets.cohort, row) for row in findings.population if row.deaths is not None]
    assert Code.WOULD_ISOLATE in {row.reason_code.code for row in findings.metrics if row.withheld and row.reason_code}
    assert len(row_masks) > 25
    assert compute_isolation_lower_bound(row_masks) > 10
    for attribute, group in (("sex", "female"), ("sex", "male"), ("age", "<60"), ("age", "60-74"), ("age", "75+")):
        assert get_metric_row(findings, "recall", attribute, group).value, "the large groups must stay published"
