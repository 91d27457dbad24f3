"""How often the advice after a failed gate is right, where the truth is known.

Run with `python -m benchmarks.simulations.advice [PART ...]`.
"""

from benchmarks.harness import print_selected_parts
from icu_fairness_support.simulations.advice import BIASES, HospitalNetwork, simulate_fixes, simulate_site_advice

_SEED = 100  # the tests use lower seeds


def measure_fixes(audit_count=20):
    return {
        f"{name}: {result}": share
        for seed, (name, bias) in enumerate(BIASES.items(), _SEED)
        for result, share in simulate_fixes(bias, 60_000, audit_count, seed).items()
    }


def measure_site_advice(audit_count=30):
    networks = {
        "one site of 8 has more deaths": HospitalNetwork(site_effect=1.2),
        "one site of 2,000 has more deaths": HospitalNetwork(2_000, site_effect=1.2),
        "bias by race, 8 sites": HospitalNetwork(race_bias=0.8),
        "bias by race, 2,000 sites": HospitalNetwork(2_000, race_bias=0.8),
        "both, 8 sites": HospitalNetwork(site_effect=0.5, race_bias=0.8),
    }
    return {
        f"{name}: {result}": share
        for seed, (name, network) in enumerate(networks.items(), _SEED)
        for result, share in simulate_site_advice(network, 30_000, audit_count, seed).items()
    }


if __name__ == "__main__":
    print_selected_parts(measure_fixes, measure_site_advice)
