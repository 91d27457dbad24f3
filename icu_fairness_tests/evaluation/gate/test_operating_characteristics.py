"""Small runs of the simulations in benchmarks/: the false alarm rate and the power of the verdicts and the gate."""

import pytest

from icu_fairness_support.simulations import gate, trained_model, verdicts
from icu_fairness_support.simulations.hospitals import DiverseHospital, Hospital, HospitalByAge, build_simulation_study


def test_true_risk_passes_when_event_rates_differ_by_age():
    assert gate.simulate_gate_states(gate.CALIBRATED_HOSPITAL, 30_000, 6)["passed"] >= 5 / 6


@pytest.mark.parametrize("stay_count", [4_000, 20_000])
def test_excess_gap_of_150_percent_of_tolerance_never_passes(stay_count):
    assert gate.simulate_gate_states(HospitalByAge(bias=0.3), stay_count, 4)["passed"] == 0


@pytest.mark.parametrize("hospital", [Hospital(bias=2), Hospital(noise_for_b=True)], ids=["biased", "uninformative"])
def test_faulty_score_in_one_group_fails_gate(hospital):
    assert gate.simulate_gate_states(hospital, 4_000, 8, study=build_simulation_study())["failed"] >= 7 / 8


def test_true_risk_passes_when_event_rates_differ_steeply():
    assert gate.simulate_gate_states(HospitalByAge(death_rates=(0.03, 0.09, 0.216)), 30_000, 4)["passed"] >= 3 / 4


def test_seasons_and_missing_values_raise_no_false_alarm():
    hospital = DiverseHospital(
        season_amplitude=0.3, drift=0.4, scale="points", missing_score_share=0.2, missing_outcome_share=0.03
    )
    assert max(gate.simulate_monthly_audits(hospital, 500, 9, 1).values()) == 0


@pytest.mark.slow
def test_true_risk_with_rare_events_and_five_races_often_passes():
    hospital = DiverseHospital(death_rates=(0.015, 0.03, 0.052))
    assert gate.simulate_gate_states(hospital, 60_000, 10, 24, study=hospital.build_study())["passed"] >= 0.5


@pytest.mark.slow
def test_fair_score_rarely_has_breach():
    assert verdicts.simulate_verdicts(verdicts.FAIR_HOSPITAL, 1_000, 25)["any breach"] <= 1 / 25


@pytest.mark.slow
def test_groups_of_15_stays_do_not_fail_true_risk():
    assert max(verdicts.measure_small_group_failure_rate(8).values()) == 0


@pytest.mark.slow
def test_trained_model_recall_gap_of_19_points_is_detected():
    power, true_gap = trained_model.simulate_recall_gap(
        trained_model.LOW_MALE_RECALL_HOSPITAL, 16_000, 6, holdout_stay_count=60_000
    )
    assert true_gap == pytest.approx(-0.19, abs=0.03)
    assert power >= 4 / 6
