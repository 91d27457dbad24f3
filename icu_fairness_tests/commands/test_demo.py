import icu_fairness
from icu_fairness.commands import demo


def test_synthetic_hospital_is_exported_by_package():
    assert icu_fairness.synthetic_hospital is demo.synthetic_hospital


def test_synthetic_hospital_returns_surgeries_and_icu_stays_of_some_of_them():
    surgeries, icu_stays = icu_fairness.synthetic_hospital(stays=500, seed=1)
    assert len(surgeries) == 500
    assert set() < set(icu_stays["surgery_id"]) < set(surgeries["surgery_id"])
    assert set(surgeries["outcome"]) == {"death", "discharge", "transfer", ""}
