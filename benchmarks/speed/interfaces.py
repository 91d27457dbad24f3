"""Every command and interface, timed. Run with `python -m benchmarks.speed.interfaces [PART ...]`.

A run that Dagster launches is timed from when it leaves the queue, so its process's start-up counts, and the
daemon's polling does not.
"""

import shutil
import sys
import time

import dagster as dg

from benchmarks.harness import clear_workspace, measure_command, run_selected_parts, select_median_pair
from benchmarks.speed.scale import write_synthetic_study
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.storage.workspace import Workspace
from icu_fairness_support.dagster_server import CLI_COMMAND, run_dagster_server, wait_until
from icu_fairness_support.public_data import create_monthly_stroke_trial, write_deliveries

ROUND_COUNT = 3
# The command line's own start-up and load, stopped where the audit would begin.
_LOAD_ONLY_SCRIPT = """
import os, sys, icu_fairness
def exit_before_cohort(step):
    if step.task == "Building the cohort":
        __import__("loky").get_reusable_executor(reuse=True).shutdown(kill_workers=True)
        os._exit(0)
icu_fairness.audit(sys.argv[1], progress=exit_before_cohort)
"""
_AUDIT_FRAME_SCRIPT = """
import sys, pathlib, pandas, icu_fairness
rows = pandas.concat(map(pandas.read_csv, pathlib.Path(sys.argv[1]).glob("extracts/*")))
icu_fairness.audit_frame(rows, outcome="outcome", score="risk", threshold=0.1, groups=["sex"], patient="patient")
"""


def time_launched_runs(server, action):
    """The seconds of the runs that `action` leads to, by the assets that they begin with: "load" or "audit"."""
    before = {run.dagster_run.run_id for run in server.get_run_records()}
    action()
    spans = {"load": [], "audit": []}
    with open_instance(server.workspace) as instance:
        for record in server.get_run_records():
            if (run := record.dagster_run).run_id not in before:
                assert run.is_success
                (start,) = instance.all_logs(run.run_id, dg.DagsterEventType.RUN_STARTING)
                is_load = all(key.path[0].startswith("raw_") for key in run.asset_selection or [dg.AssetKey("all")])
                spans["load" if is_load else "audit"].append((start.timestamp, record.end_time))
    return {kind: max(end for _, end in runs) - min(start for start, _ in runs) for kind, runs in spans.items() if runs}


def _launch_audit_from_ui(server):
    server.set_sensor_status(running=False)  # it would make the deleted values again by itself
    shutil.rmtree(server.workspace.prepare_path("work"))  # or every stored value would be reused
    server.launch_job("audit")
    wait_until(lambda: all(run.dagster_run.is_finished for run in server.get_run_records()), 900)
    server.set_sensor_status(running=True)


def _update_seed(server):
    """A change that needs an audit, and no loading."""
    path = server.workspace.study_directory / "study.toml"
    lines = [line for line in path.read_text().splitlines() if not line.startswith("seed")]
    path.write_text("\n".join(lines).replace("[audit]", f"[audit]\nseed = {time.time_ns() % 10_000}"))
    server.wait_until_idle()


def _time_backfill(server, assets):
    server.set_sensor_status(running=False)
    shutil.rmtree(server.workspace.prepare_path("raw"))
    seconds = time_launched_runs(server, lambda: server.run_backfill(assets))["load"]
    server.set_sensor_status(running=True)
    return seconds


def time_incremental_runs(path):
    months = create_monthly_stroke_trial(path)
    write_deliveries(path, months[:60])
    rounds = []
    for _ in range(ROUND_COUNT):
        load = measure_command(sys.executable, "-c", _LOAD_ONLY_SCRIPT, clear_workspace(path)).seconds
        full = measure_command(*CLI_COMMAND, "audit", clear_workspace(path)).seconds
        unchanged = measure_command(*CLI_COMMAND, "audit", path).seconds
        with run_dagster_server(path) as server:
            server.wait_until_idle()
            cli = measure_command(*CLI_COMMAND, "audit", path, "--force").seconds
            server.wait_until_idle()
            sensor = time_launched_runs(server, lambda: _update_seed(server))["audit"]
            ui = time_launched_runs(server, lambda: _launch_audit_from_ui(server))["audit"]
            backfill = _time_backfill(server, ["raw_trial", "raw_outcomes"])
        rounds.append([(unchanged, full), (backfill, load), (sensor, cli), (ui, cli)])
    names = ["nothing changed / full", "backfill of 60 / CLI's load", "sensor's audit / CLI's", "UI's audit / CLI's"]
    for name, pairs in zip(names, zip(*rounds, strict=True), strict=True):
        seconds, reference_seconds = sorted(pairs, key=lambda pair: pair[0] / pair[1])[ROUND_COUNT // 2]
        print(f"  {name}: {seconds / reference_seconds:.2f} ({seconds:.1f} s / {reference_seconds:.1f} s)")
    loaded = {file: file.stat().st_ino for file in Workspace(path).prepare_path("raw").glob("*/*")}
    write_deliveries(path, months[60:61])
    measure_command(*CLI_COMMAND, "audit", path)
    reloaded = [
        file for file in Workspace(path).prepare_path("raw").glob("*/*") if loaded.get(file) != file.stat().st_ino
    ]
    print(f"  a 61st extract of two files: {len(reloaded)} files read")


def time_tolerance_change(path):
    """An audit after a change of tolerance, against one from an empty store."""
    study = write_synthetic_study(path, 300_000) / "study.toml"
    original, pairs = study.read_text(), []
    for _ in range(ROUND_COUNT):
        study.write_text(original)
        full = measure_command(*CLI_COMMAND, "audit", clear_workspace(path))
        study.write_text(f"{original}\n[tolerances]\nrecall_gap = 0.08\n")
        pairs.append((measure_command(*CLI_COMMAND, "audit", path), full))
    edited, full, ratios = select_median_pair(pairs)
    print(f"  300,000 synthetic stays: {ratios}; after the change {edited}; full {full}")


def _time_commands(path, stay_count):
    write_synthetic_study(path, stay_count)
    shutil.copytree(path / "extracts", path / "draft/extracts")
    python = [sys.executable, "-c"]
    commands = {
        "--help": [*CLI_COMMAND, "--help"],
        "init": [*CLI_COMMAND, "init", path / "draft"],
        "check": [*CLI_COMMAND, "check", path],
        "audit, from an empty store": [*CLI_COMMAND, "audit", path],
        "audit, nothing changed": [*CLI_COMMAND, "audit", path],
        "audit --force": [*CLI_COMMAND, "audit", path, "--force"],
        "Python: audit(force=True)": [*python, "import sys, icu_fairness as f; f.audit(sys.argv[1], force=True)", path],
        "Python: audit_frame, with reading": [*python, _AUDIT_FRAME_SCRIPT, path],
        "history": [*CLI_COMMAND, "history", path],
        "predict": [*CLI_COMMAND, "predict", path, "--out", path / "risks.csv"],
        "export": [*CLI_COMMAND, "export", path, "--out", path / "model.sql"],
        "release": [*CLI_COMMAND, "release", path, "--epsilon", "1", "--out", path / "model.json"],
    }
    seconds = {name: measure_command(*command).seconds for name, command in commands.items()}
    start = time.perf_counter()
    with run_dagster_server(path) as server:
        seconds["serve, until the UI answers"] = time.perf_counter() - start
        server.wait_until_idle()
        seconds["sensor: audit"] = time_launched_runs(server, lambda: _update_seed(server))["audit"]
        seconds["UI: audit"] = time_launched_runs(server, lambda: _launch_audit_from_ui(server))["audit"]
        seconds["UI: backfill of 20 extracts"] = _time_backfill(server, ["raw_stays"])
    return seconds


def print_timing_table(path):
    sizes = (3_000, 300_000)
    columns = [_time_commands(path / str(stays), stays) for stays in sizes]
    print(f"  | Seconds (synthetic data) | {sizes[0]:,} stays | {sizes[1]:,} stays |")
    for name in columns[0]:
        print(f"  | {name} | {columns[0][name]:.1f} | {columns[1][name]:.1f} |")


if __name__ == "__main__":
    run_selected_parts(time_incremental_runs, time_tolerance_change, print_timing_table)
