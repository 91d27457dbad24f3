"""Each synthetic study with a known fault gets the expected gate and advice. benchmarks/ runs them on ten seeds."""

import pytest

from icu_fairness_support.simulations.gate_cases import GATE_CASES

CHEAPEST_CASE_BY_KIND = {
    name.partition(":")[0]: name for name in sorted(GATE_CASES, key=lambda name: -GATE_CASES[name].stay_count)
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in CHEAPEST_CASE_BY_KIND.values() else pytest.mark.slow)
        for name in GATE_CASES
    ],
)
def test_gate_gives_expected_result(name, get_gate_case_result):
    assert GATE_CASES[name].list_mismatches(get_gate_case_result(name)) == []
