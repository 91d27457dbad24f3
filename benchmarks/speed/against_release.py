"""Our time against the last release's, in the same run.

Run with `python -m benchmarks.speed.against_release [PART ...]`.
"""

import os
import subprocess

from benchmarks.harness import clear_workspace, measure_command, run_selected_parts, select_median_pair
from benchmarks.speed.scale import split_into_daily_files, write_synthetic_study
from icu_fairness_support.dagster_server import CLI_COMMAND
from icu_fairness_support.public_data import REPOSITORY_ROOT, create_public_study

RELEASE_COMMIT = "63efe8e"  # 0.1.0


def _compare_with_release(study_directory, round_count):
    source = study_directory.parent / "released"
    source.mkdir(exist_ok=True)
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT], cwd=REPOSITORY_ROOT, check=True, capture_output=True
    ).stdout
    subprocess.run(["tar", "-x"], cwd=source, input=archive, check=True)
    measure_command(
        CLI_COMMAND[0], "-m", "pip", "install", "--upgrade", "--target", source, "beautifulsoup4"
    )  # only it needs this
    release_options = {"cwd": source, "env": os.environ | {"PYTHONPATH": str(source)}}
    measure_command(CLI_COMMAND[0], "-m", "compileall", "-q", source)
    pairs = [
        (
            measure_command(*CLI_COMMAND, "audit", clear_workspace(study_directory), **release_options),
            measure_command(*CLI_COMMAND, "audit", clear_workspace(study_directory)),
        )
        for _ in range(round_count)
    ]
    release_run, our_run, ratios = select_median_pair(pairs)
    print(f"  {study_directory.name}: {ratios}; the release {release_run}; ours {our_run}", flush=True)


def time_public_data(path):
    for name in ("stroke-trial", "physionet-2012"):
        _compare_with_release(create_public_study(name, path / name), round_count=5)


def time_models(path):
    _compare_with_release(write_synthetic_study(path / "100,000 stays", 100_000), round_count=5)
    _compare_with_release(write_synthetic_study(path / "1,000,000 stays", 1_000_000), round_count=1)


def time_biased_score(path):
    _compare_with_release(
        write_synthetic_study(path / "10,000,000 stays", 10_000_000, with_features=False, bias=1.0), round_count=1
    )


def time_daily_files(path):
    stays = write_synthetic_study(path / "72,000 stays in 2,400 files", 72_000, with_features=False, methods=[])
    _compare_with_release(split_into_daily_files(stays), round_count=1)


if __name__ == "__main__":
    run_selected_parts(time_public_data, time_models, time_biased_score, time_daily_files)
