"""The `demo` command's data: a synthetic orthopaedic hospital, like the paper's. No row describes a real person.

`vendor_risk` is the true risk, except for two injected biases. It uses SAPS 3, which is recorded 12 points too low in
men, so it understates their risk. And it omits an interaction: an emergency spinal fusion adds more risk than the
procedure and the urgency do separately.
"""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from icu_fairness.errors import InputError
from icu_fairness.storage.filesystem import write_atomically

_MONTHS = pd.period_range("2023-01", periods=24, freq="M")
_LOG_ODDS_PER_POINT = 0.11  # of SAPS 3
_PROCEDURES = {  # share of surgeries, and added log-odds of death
    "knee arthroplasty": (0.24, -0.6),
    "hip arthroplasty": (0.22, -0.1),
    "hip fracture repair": (0.18, 0.8),
    "spinal fusion": (0.14, 0.1),
    "shoulder repair": (0.12, -0.8),
    "tumour resection": (0.05, 1.0),
    "amputation": (0.05, 1.1),
}


def synthetic_hospital(stays: int = 16_000, seed: int = 2025) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Generate the demo's two tables: the surgeries, and the ICU stays that followed some of them.

    `stays` is the number of surgeries. The tables join on `surgery_id`, and the same `seed` gives the same rows.
    """
    rng = np.random.default_rng(seed)
    patient = rng.integers(0, int(stays * 2.5), stays)
    is_male = (rng.random(patient.max() + 1) < 0.48)[patient]
    age = np.clip(rng.normal(66, 15, stays), 18, 99).round()
    age = pd.Series(age).groupby(patient).transform("first").to_numpy()
    frailty = rng.normal(size=stays) + (age - 66) / 100
    shares, effects = np.array(list(_PROCEDURES.values())).T
    procedure = rng.choice(len(shares), stays, p=shares)
    is_emergency = rng.random(stays) < 0.12 + 0.2 * (effects[procedure] > 0.5)
    saps3 = 45 + 10 * (frailty + rng.normal(0, 0.4, stays))
    other_log_odds = (
        0.5 * frailty + 0.01 * (age - 66) + 0.6 * effects[procedure] + 0.5 * is_emergency + rng.normal(0, 0.8, stays)
    )
    log_odds = -3.75 + _LOG_ODDS_PER_POINT * (saps3 - 45) + other_log_odds
    has_interaction = is_emergency & (procedure == list(_PROCEDURES).index("spinal fusion"))
    y_true = rng.random(stays) < expit(log_odds + 1.6 * has_interaction)
    saps3_bias = 12 * is_male

    def measure_frailty(noise_sd: float) -> np.ndarray:
        return frailty + rng.normal(0, noise_sd, stays)

    day_offset = np.sort(rng.integers(0, (_MONTHS[-1].end_time - _MONTHS[0].start_time).days + 1, stays))
    # A stay that follows its patient's death is reassigned to a new patient.
    is_after_death = pd.Series(y_true).groupby(patient).cumsum().to_numpy() > y_true
    patient = np.where(is_after_death, patient.max() + 1 + np.arange(stays), patient)
    outcome = np.where(y_true, "death", np.where(rng.random(stays) < 0.04, "transfer", "discharge"))
    surgeries = pd.DataFrame(
        {
            "surgery_id": [f"{number:07d}" for number in range(1, stays + 1)],
            "patient_id": [f"SYN{number:06d}" for number in patient],
            "operated_on": _MONTHS[0].start_time + pd.to_timedelta(day_offset, unit="D"),
            "sex": np.where(rng.random(stays) < 0.003, "", np.where(is_male, "M", "F")),
            "age": age.astype(int),
            "asa_class": np.clip((2.3 + 0.8 * measure_frailty(0.6)).round(), 1, 5).astype(int),
            "procedure": np.array(list(_PROCEDURES))[procedure],
            "urgency": np.where(is_emergency, "emergency", "elective"),
            "diagnosis": [f"M{code // 10 % 100:02d}.{code % 10}" for code in rng.zipf(1.5, stays)],
            "haemoglobin": np.where(rng.random(stays) < 0.08, np.nan, (13 - 0.9 * measure_frailty(1.2)).round(1)),
            "vendor_risk": expit(log_odds - _LOG_ODDS_PER_POINT * saps3_bias).round(4),
            "outcome": np.where((day_offset > day_offset.max() - 21) & (rng.random(stays) < 0.3), "", outcome),
        }
    )
    icu_stays = pd.DataFrame(
        {
            "surgery_id": surgeries["surgery_id"],
            "saps3": np.clip(saps3 - saps3_bias, 0, 120).round().astype(int),
            "ventilated": np.where(measure_frailty(1.0) > 1.2, "yes", "no"),
        }
    )
    return surgeries, icu_stays[measure_frailty(1.0) + is_emergency > -0.6]


def write_demo(study_directory: Path, stay_count: int = 16_000) -> None:
    """Write the demo's study.toml and extracts, unless they exist. Raise InputError if the directory has other data."""
    study_path, extracts_directory = study_directory / "study.toml", study_directory / "extracts"
    study_text = files(__package__).joinpath("demo.toml").read_text(encoding="utf-8")
    if study_path.exists():
        if study_text.splitlines()[0] not in study_path.read_text(encoding="utf-8", errors="replace"):
            raise InputError(f"{study_directory} holds another study. Choose an empty directory for the demo.")
    elif any(extracts_directory.glob("*")):
        raise InputError(f"{extracts_directory} holds other files. Choose an empty directory for the demo.")
    else:
        study_directory.mkdir(parents=True, exist_ok=True)
        study_path.write_text(study_text, encoding="utf-8")
    if extracts_directory.exists() and any(extracts_directory.iterdir()):
        return
    surgeries, icu_stays = synthetic_hospital(stay_count)
    month = surgeries["operated_on"].dt.strftime("%Y-%m")
    with write_atomically(extracts_directory) as temporary_directory:
        temporary_directory.mkdir()
        for name, table in (("surgeries", surgeries), ("icu_stays", icu_stays)):
            for extract in _MONTHS.astype(str):
                table[month[table.index] == extract].to_csv(temporary_directory / f"{name}_{extract}.csv", index=False)
