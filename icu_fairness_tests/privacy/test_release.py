"""The `release` command, the file that it writes, and the budget that it charges."""

import json
import math
import shutil
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import icu_fairness
from icu_fairness.storage import ledger
from icu_fairness_support.studies import PRIVACY_SETTINGS, StudyDirectory, generate_stays, invoke_cli, invoke_release

EPSILON = 0.4
PENDING_STAY_COUNT = 30
# Charges 0.3 of a budget of 1 once stdin closes. It exits with 2 if the budget refuses, and with 1 on any other error.
CHARGE_PROGRAM = """
import os, pathlib, signal, sys
from icu_fairness.errors import InputError
from icu_fairness.storage import ledger
from icu_fairness.storage.workspace import Workspace

if sys.argv[2] == "kill":  # `charge_budget` calls this inside its transaction
    ledger.check_remaining_budget = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
sys.stdin.read()
try:
    ledger.charge_budget(Workspace(pathlib.Path(sys.argv[1])), 0.3, 1.0, pathlib.Path("model.json"))
except InputError as error:
    sys.exit(2 if "Nothing was charged" in str(error) else 1)
"""


class Release(NamedTuple):
    study_directory: StudyDirectory
    rows: pd.DataFrame
    model_path: Path
    model: dict
    mechanisms: list


@pytest.fixture(scope="module")
def release(tmp_path_factory, record_mechanisms):
    """One release, from a study whose pending stays have an extreme number, a missing one and an unlisted category."""
    rows = generate_stays(1200)
    rows.loc[: PENDING_STAY_COUNT - 1, "outcome"] = None
    rows.loc[0, "age"] = 500
    rows.loc[1, "severity"] = np.nan
    rows.loc[2, "ward"] = "new"
    directory = tmp_path_factory.mktemp("release")
    study_directory = StudyDirectory(directory / "study").update_settings(privacy=PRIVACY_SETTINGS)
    study_directory.write_extract("2024-01", rows)
    model_path = directory / "model.json"
    with record_mechanisms() as mechanisms:
        result = invoke_release(study_directory, EPSILON, model_path)
    assert result.exit_code == 0, result.output
    return Release(study_directory, rows, model_path, json.loads(model_path.read_text()), mechanisms)


def score_stay(model, stay):
    """Follow the `how_to_score` instructions of a released model."""
    row = []
    for feature in model["features"]:
        value = stay[feature["name"]]
        if "bounds" in feature:
            low, high = feature["bounds"]
            row += [0 if math.isnan(value) else 2 * (min(max(value, low), high) - low) / (high - low) - 1]
        else:
            row += feature["categories"].get(value.lower(), [0] * (len(feature["categories"]) - 1))
    return 1 / (1 + math.exp(-model["intercept"] - np.dot(row, model["coefficients"]) / math.hypot(*row)))


def test_predict_matches_scoring_instructions_of_released_file(release):
    predictions = icu_fairness.predict(release.study_directory.path, str(release.model_path)).sort_values("stay")
    expected_risks = [score_stay(release.model, stay) for _, stay in release.rows[:PENDING_STAY_COUNT].iterrows()]
    assert list(predictions["risk"]) == pytest.approx(expected_risks)
    assert release.study_directory.count_audits() == 0


def test_released_file_states_patient_count(release):
    assert release.model["patients"] == release.rows["patient"].nunique()


def test_spent_stated_and_charged_epsilons_are_equal(release):
    (charge,) = ledger.list_charges(release.study_directory.workspace)
    assert sum(mechanism.epsilon for mechanism in release.mechanisms) == pytest.approx(EPSILON)
    assert release.model["epsilon"] == EPSILON
    assert float(charge.epsilon) == EPSILON


def test_second_release_draws_different_noise(release, tmp_path):
    study_directory = release.study_directory.copy_to(tmp_path / "study")
    assert invoke_release(study_directory, EPSILON, tmp_path / "second.json").exit_code == 0
    assert json.loads((tmp_path / "second.json").read_text())["coefficients"] != release.model["coefficients"]


@pytest.mark.slow
def test_budget_persists_across_new_extracts_audits_and_cache_rebuild(study_directory, tmp_path):
    study_directory.update_settings(privacy=PRIVACY_SETTINGS)
    for epsilon in (0.1, 0.2):
        assert invoke_release(study_directory, epsilon, tmp_path / f"{epsilon}.json").exit_code == 0
    study_directory.write_extract("2024-03", generate_stays(300, seed=1))
    for cache_name in ("raw", "work", "dagster"):
        shutil.rmtree(study_directory.workspace.store_directory / cache_name)
    assert not icu_fairness.audit(study_directory.path).result.privacy.illustrative

    result = invoke_release(study_directory, 0.71, tmp_path / "over_budget.json")
    assert result.exit_code == 2
    assert "0.7 that is left" in result.output
    assert not (tmp_path / "over_budget.json").exists()
    assert invoke_release(study_directory, 0.7, tmp_path / "remainder.json").exit_code == 0
    assert "1 spent of 1" in invoke_cli("history", study_directory.path).output


@pytest.mark.parametrize(
    ("epsilon", "output_name", "privacy", "expected_message"),
    [
        *((epsilon, "m.json", PRIVACY_SETTINGS, "Epsilon must be") for epsilon in ("0", "-1", "inf", "nan")),
        ("0.5", "absent/m.json", PRIVACY_SETTINGS, "cannot be written"),
        ("0.5", "study", PRIVACY_SETTINGS, "not an ordinary file"),
        (
            "0.5",
            "m.json",
            {"budget": 1, "bounds": {"age": [0, 99]}},
            "no bounds or categories for: sex, severity, ward",
        ),
        ("0.5", "m.json", None, "needs"),
    ],
)
def test_invalid_release_charges_nothing(study_directory, tmp_path, epsilon, output_name, privacy, expected_message):
    result = invoke_release(study_directory.update_settings(privacy=privacy), epsilon, tmp_path / output_name)
    assert result.exit_code == 2
    assert expected_message in result.output
    assert not ledger.list_charges(study_directory.workspace)


def test_deleting_store_of_unaudited_study_does_not_reset_budget(study_directory, tmp_path):
    study_directory.update_settings(privacy=PRIVACY_SETTINGS)
    ledger.charge_budget(study_directory.workspace, 1, 1, tmp_path / "first.json")
    shutil.rmtree(study_directory.workspace.store_directory)
    result = invoke_release(study_directory, 1, tmp_path / "second.json")
    assert result.exit_code == 2
    assert "ledger.sqlite is missing" in result.output


def test_concurrent_charges_and_killed_transaction_do_not_exceed_budget(study_directory):
    processes = [
        subprocess.Popen([sys.executable, "-c", CHARGE_PROGRAM, study_directory.path, mode], stdin=subprocess.PIPE)
        for mode in ["kill", *["complete"] * 10]
    ]
    for process in processes:
        process.stdin.close()
    exit_codes = [process.wait() for process in processes]
    assert exit_codes[0] == -signal.SIGKILL
    assert sorted(exit_codes[1:]) == [0] * 3 + [2] * 7
    assert sum(charge.epsilon for charge in ledger.list_charges(study_directory.workspace)) == Decimal("0.9")


@pytest.mark.slow
def test_curve_without_public_bounds_is_illustrative_and_charges_nothing(study_directory):
    result = icu_fairness.audit(study_directory.path).result
    assert result.privacy.illustrative
    assert result.privacy.smallest_useful_epsilon is None
    assert result.privacy_curve[-1].auroc > result.privacy_curve[0].auroc
    assert not ledger.list_charges(study_directory.workspace)
