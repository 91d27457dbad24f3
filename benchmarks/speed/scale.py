"""Time and memory against the number of stays, on synthetic data.

Run with `python -m benchmarks.speed.scale [PART ...]`.
"""

import json

import duckdb
import numpy as np
import pandas as pd
import tomlkit
from scipy.special import expit

from benchmarks.harness import measure_command, run_selected_parts
from icu_fairness_support.dagster_server import CLI_COMMAND

NUMERIC_FEATURES = ["age", *(f"lab_{number}" for number in range(29))]
CATEGORICAL_FEATURES = ["sex", *(f"choice_{number}" for number in range(8)), "code"]
CODE_COUNT, EXTRACT_COUNT = 2_000, 20


def _generate_extract(row_count, extract_index, features, bias):
    rng, truth = np.random.default_rng(extract_index), np.random.default_rng(CODE_COUNT)
    patient = extract_index * row_count + rng.integers(0, row_count, row_count)
    male, frailty, age = patient % 2 == 0, rng.normal(size=row_count), 30 + patient % 61
    table = {
        "stay": extract_index * row_count + np.arange(row_count),
        "patient": patient,
        "sex": np.where(male, "M", "F"),
        "age": age,
    }
    table["day"] = np.datetime64("2023-01-01", "s") + np.timedelta64(1, "D") * (
        30 * extract_index + rng.integers(0, 30, row_count)
    )
    log_odds = -3.1 + 1.2 * frailty + 0.02 * (age - 60)
    if features:
        for name in NUMERIC_FEATURES[1:]:
            value = truth.uniform(-0.5, 0.5) * frailty + rng.normal(size=row_count)
            table[name] = np.where(rng.random(row_count) < truth.choice([0, 0.1]), np.nan, (100 + 15 * value).round(1))
        for name, size in zip(CATEGORICAL_FEATURES[1:], [2, 2, 3, 3, 4, 5, 6, 8, CODE_COUNT], strict=True):
            shares = 1 / (np.arange(size) + 10.0)
            level = rng.choice(size, row_count, p=shares / shares.sum())
            table[name] = np.char.add("C", np.arange(size).astype(str))[level]
            log_odds += truth.normal(0, 0.5 if size == CODE_COUNT else 0.15, size)[level]
    table["risk"] = expit(log_odds - bias * male).round(5)
    pending = (extract_index == EXTRACT_COUNT - 1) & (rng.random(row_count) < 0.1)
    return pd.DataFrame(
        table | {"outcome": np.where(pending, "", np.where(rng.random(row_count) < expit(log_odds), "1", "0"))}
    )


def write_synthetic_study(path, stay_count, with_features=True, bias=0.0, **audit):
    """Monthly CSV extracts, with repeat patients. They have 40 features, or else a score alone."""
    (path / "extracts").mkdir(parents=True)
    for number in range(EXTRACT_COUNT):
        rows = _generate_extract(stay_count // EXTRACT_COUNT, number, with_features, bias)
        duckdb.from_df(rows).write_csv(str(path / f"extracts/stays_{2023 + number // 12}-{number % 12 + 1:02d}.csv"))
    numbers = [*(NUMERIC_FEATURES if with_features else ["age"]), "risk"]
    study = {
        "name": "A synthetic health system",
        "synthetic": True,
        "tables": {"stays": {"files": "stays_{extract}", "key": ["stay"], "numbers": numbers, "dates": ["day"]}},
        "cohort": {"stay": "stay", "patient": "patient", "date": "day", "outcome": "outcome", "died": 1, "survived": 0},
        "groups": {"sex": {"column": "sex"}, "age": {"column": "age", "bands": [60, 75]}},
        "schedule": {"settle_seconds": 2},
        "audit": audit,
    }
    if with_features:
        study["cohort"]["features"] = NUMERIC_FEATURES + CATEGORICAL_FEATURES
        study["privacy"] = {
            "budget": 100,
            "features": NUMERIC_FEATURES,
            "bounds": {name: [0, 200] for name in NUMERIC_FEATURES},
        }
    else:
        study["scores"] = {"score": {"column": "risk", "threshold": 0.1}}
    (path / "study.toml").write_text(tomlkit.dumps(study))
    return path


def split_into_daily_files(path, file_count=2_400):
    """The same rows, cut into this many files."""
    monthly = sorted(path.glob("extracts/*.csv"))
    header, *_ = monthly[0].read_text().splitlines(keepends=True)
    lines = [line for file in monthly for line in file.read_text().splitlines(keepends=True)[1:]]
    for file in monthly:
        file.unlink()
    for number, part in enumerate(np.array_split(np.arange(len(lines)), file_count)):
        day = np.datetime64("2018-01-01") + number
        (path / f"extracts/stays_{day}.csv").write_text(header + "".join(lines[line] for line in part))
    return path


def _time_audit(path):
    measured = measure_command(*CLI_COMMAND, "audit", path)
    models = json.loads((path / "reports/latest.json").read_text())["models"]
    unfinished = [f"{model['name']} {model['status']}" for model in models if model["status"] != "ok"]
    print(f"  {path.name}: {measured}; {len(models)} models; {', '.join(unfinished) or 'all ran'}")
    return measured.seconds


def time_models(path):
    small, large = (
        _time_audit(write_synthetic_study(path / f"{stays:,} stays", stays)) for stays in (100_000, 1_000_000)
    )
    print(f"  ten times the rows: {large / small:.1f} times the time")


def time_score(path):
    _time_audit(
        write_synthetic_study(path / "10,000,000 stays, the score alone", 10_000_000, with_features=False, methods=[])
    )
    _time_audit(
        write_synthetic_study(path / "10,000,000 stays, a biased score and its post-processing", 10_000_000, False, 1.0)
    )


def time_daily_files(path):
    _time_audit(
        split_into_daily_files(
            write_synthetic_study(path / "72,000 stays in 2,400 files", 72_000, with_features=False, methods=[])
        )
    )


if __name__ == "__main__":
    run_selected_parts(time_models, time_score, time_daily_files)
