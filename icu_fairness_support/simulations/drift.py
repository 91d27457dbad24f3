"""Simulate hospitals with seasons and a drifting case mix, which validation must not block."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from icu_fairness import api

_STUDY_TOML = """name = "Synthetic hospital with drift"
synthetic = true
tables.stays = { files = "stays_{extract}", key = "stay", numbers = ["age", "risk"], dates = "day" }
tables.labs = { files = "labs_{extract}", key = "stay", numbers = ["creatinine", "crp", "troponin", "base_excess"] }
scores.vendor = { column = "risk", threshold = 0.2 }
audit = { model = "vendor", methods = [] }

[cohort]
sql = "select *, month(day) as month from stays left join labs using (stay)"
stay = "stay"
patient = "patient"
date = "day"
outcome = "died"
died = "1"
survived = "0"
features = ["age", "creatinine", "crp", "troponin", "base_excess", "ward", "surgeon", "diagnosis", "month"]

[groups]
sex = { column = "sex" }
race = { column = "race" }
age = { column = "age", bands = [60, 75] }
"""


def generate_drifting_hospital(seed, max_stay_count):
    """Winters bring more and sicker patients. The mix walks at random, and half have a wave like a pandemic's."""
    rng = np.random.default_rng(seed)
    month_count = rng.integers(6, 37)
    per_month = min(np.exp(rng.uniform(np.log(15), np.log(1500))), max_stay_count / month_count)
    winter = np.cos(2 * np.pi * (np.arange(month_count) + rng.integers(12)) / 12)
    wave = (rng.random() < 0.5) * (np.abs(np.arange(month_count) - rng.integers(month_count)) <= 1)
    month = np.repeat(np.arange(month_count), rng.poisson(per_month * (1 + 0.25 * winter) * (1 - 0.3 * wave)))
    stay_count = len(month)

    def draw_random_walk(step, *shape):
        return np.cumsum(rng.normal(0, step, (month_count, *shape)), axis=0)

    def draw_category(shares, step):
        probabilities = softmax(np.log(shares) + draw_random_walk(step, len(shares)), axis=1)[month]
        return (probabilities.cumsum(axis=1) < rng.random((stay_count, 1))).sum(axis=1)

    illness = (0.3 * winter + draw_random_walk(0.06) + 0.8 * wave)[month] + rng.normal(size=stay_count)
    age = (
        (rng.normal(62, 16, stay_count) + (3 * winter + draw_random_walk(0.7) + 5 * wave)[month]).clip(18, 102).round()
    )
    log_odds = rng.uniform(-3.8, -2) + 1.1 * illness + 0.02 * (age - 62)
    y_true = rng.random(stay_count) < expit(log_odds)
    patient = np.where(y_true, stay_count * 3 + np.arange(stay_count), rng.integers(0, stay_count * 3, stay_count))
    stays = pd.DataFrame(
        {
            "stay": [f"{number:07d}" for number in range(stay_count)],
            "patient": patient,
            "day": (np.datetime64("2022-01") + month).astype("datetime64[D]") + rng.integers(0, 28, stay_count),
            "sex": np.array(["F", "M"])[draw_category([0.5, 0.5], 0.04)],
            "race": np.array(["a", "b", "c", "d", ""])[draw_category([0.45, 0.35, 0.1, 0.02, 0.08], 0.08)],
            "age": age,
            "ward": np.where(
                wave[month] * rng.random(stay_count) > 0.6, 9, draw_category([0.3, 0.25, 0.2, 0.15, 0.1], 0.15)
            ),
            # One surgeon in twelve is replaced every two months.
            "surgeon": [f"S{number}" for number in month // 2 + rng.integers(0, 12, stay_count)],
            "diagnosis": [f"D{code}" for code in rng.zipf(1.3, stay_count) % 2000],
            "risk": expit(log_odds + rng.normal(0, 0.7, stay_count)).round(4),
            "died": np.where(
                (month == month_count - 1) & (rng.random(stay_count) < 0.25), "", y_true.astype(int).astype(str)
            ),
        }
    )
    labs = pd.DataFrame(
        {
            "stay": stays["stay"],
            "creatinine": rng.lognormal(0.2 * illness + draw_random_walk(0.01)[month], 0.45).round(2),
            "crp": rng.lognormal(3 + 0.6 * illness + 0.5 * wave[month], 1.1).round(1),
            "troponin": np.where(rng.random(stay_count) < 0.6, 0, rng.lognormal(-3 + 0.5 * illness, 2)).round(3),
            "base_excess": rng.normal(-1.5 * illness, 4).round(1),
        }
    )
    return stays, labs[rng.random(stay_count) < expit(0.5 + 0.5 * illness + draw_random_walk(0.1)[month])]


def check_drifting_hospital(seed, study_directory, max_stay_count=30_000):
    """Write one synthetic hospital's monthly extracts, and return the errors and the warnings of `check`."""
    stays, labs = generate_drifting_hospital(seed, max_stay_count)
    (study_directory / "extracts").mkdir(parents=True)
    (study_directory / "study.toml").write_text(_STUDY_TOML)
    for month, rows in stays.groupby(stays["day"].dt.strftime("%Y-%m")):
        rows.to_csv(study_directory / f"extracts/stays_{month}.csv", index=False)
        labs[labs.index.isin(rows.index)].to_csv(study_directory / f"extracts/labs_{month}.csv", index=False)
    result = api.check(study_directory)
    return result.errors, result.notes
