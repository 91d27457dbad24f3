"""The gate depends on the flags and the ranking. The score's scale and the choice of reference do not move it."""

import numpy as np
import pytest
from scipy.special import expit, logit

from icu_fairness_support.simulations.gate import build_simulated_cohort, decide_score_gate
from icu_fairness_support.simulations.gate_cases import HOSPITAL


def generate_borderline_rows(seed):
    """Generate a miscalibrated score whose bias by race is near the tolerance, so that any dependence would show."""
    rng = np.random.default_rng(seed)
    rows = HOSPITAL.generate_stays(7_000, rng)
    bias = rows["race"].map(dict(zip("abc", rng.uniform(-0.45, 0.45, 3), strict=True)))
    return rows.assign(score=expit(rng.uniform(0.6, 1.6) * (rows["log_odds"] + 1.4 + bias) + rng.uniform(-2, -0.5)))


def decide_gate(rows, attributes, **sections):
    study = HOSPITAL.build_study(attributes, **sections)
    return decide_score_gate(build_simulated_cohort(rows, study), study)


@pytest.mark.parametrize("seed", range(3))
def test_every_scale_gives_same_gap_states(seed):
    rows = generate_borderline_rows(seed)
    risk, flag_rate = rows["score"], (rows["score"] >= 0.2).mean()
    scores = [
        (risk, {"threshold": 0.2}),
        (100 - 100 * risk, {"scale": "percent", "higher_is": "safer", "threshold": 80}),
        (logit(risk) ** 3, {"scale": "points", "threshold": logit(0.2) ** 3}),
        (risk.rank(pct=True), {"scale": "points", "threshold": 1 - flag_rate + 1e-9}),
    ]
    gates = [decide_gate(rows.assign(score=values), ["age", "race"], scores={"score": keys}) for values, keys in scores]
    states = [{key: status.state for key, status in gate.cumulative_statuses.items()} for gate in gates]
    assert len(set(states[0].values())) > 1
    assert states[1:] == [states[0]] * 3


@pytest.mark.parametrize("seed", range(3, 7))
def test_every_reference_gives_same_harmed_groups(seed):
    rows = generate_borderline_rows(seed)
    gates = [decide_gate(rows, ["race"], groups={"race": {"reference": reference}}) for reference in "abc"]
    harmed_groups = [gate.build_summary().harmed_groups for gate in gates]
    assert harmed_groups[1:] == [harmed_groups[0]] * 2


@pytest.mark.parametrize("reference", "ab")
def test_group_without_flags_fails_whether_or_not_it_is_reference(reference):
    rows = HOSPITAL.generate_stays(5_000, np.random.default_rng(0))
    rows["score"] = rows["score"].mask(rows["race"] == "b", rows["score"] / 6)
    gate = decide_gate(rows, ["race"], groups={"race": {"reference": reference}})
    failed_gaps = {(decision.worse_off_group, decision.disparity_test.key.metric) for decision in gate.failures}
    assert (("race", "b"), "disparate_impact") in failed_gaps
