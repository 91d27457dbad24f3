"""Check operation on a server, against real processes. Each part stops at its first failed assertion.

Run with `python -m benchmarks.operations [PART ...]`. `check_full_disk` mounts a small tmpfs, so it needs root.
"""

import itertools
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import duckdb

import icu_fairness
from benchmarks.harness import run_selected_parts
from icu_fairness.commands.demo import write_demo
from icu_fairness.storage import history, ledger
from icu_fairness.storage.workspace import Workspace
from icu_fairness.types.result import Findings, PrivacyFindings
from icu_fairness_support.dagster_server import CLI_COMMAND, run_dagster_server, wait_until
from icu_fairness_support.public_data import create_monthly_stroke_trial, write_deliveries

DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def count_audits(path):
    return len(history.list_summaries(Workspace(path)))


def read_deterministic_fields(path):
    result = json.loads((path / "reports/latest.json").read_text())
    return {key: result[key] for key in [*Findings.model_fields, *PrivacyFindings.model_fields]}


def assert_matches_fresh_audit(path):
    fresh = Path(tempfile.mkdtemp(dir=path.parent))
    shutil.copytree(path / "extracts", fresh / "extracts")
    shutil.copy(path / "study.toml", fresh)
    icu_fairness.audit(fresh)
    assert read_deterministic_fields(path) == read_deterministic_fields(fresh)


def assert_reports_complete(path):
    for page in [path / "reports/latest.html", *path.glob("reports/[0-9]*/report.html")]:
        assert page.read_text().rstrip().endswith("</html>")
    for result in [path / "reports/latest.json", *path.glob("reports/[0-9]*/result.json")]:
        assert json.loads(result.read_text())["metrics"]


def check_unattended_operation(path):
    months = create_monthly_stroke_trial(path)
    write_deliveries(path, months[:60])
    with run_dagster_server(path) as server:

        def assert_audit_count(count, after, skip_reason="Nothing has changed"):
            server.wait_until_idle(skip_reason)
            print(f"  {count_audits(path)} audits after {after}")
            assert count_audits(path) == count

        assert_audit_count(1, "60 months")
        reader = duckdb.connect(path / "store/cohort.duckdb", read_only=True)
        for month in months[60:]:
            write_deliveries(path, [month])
            time.sleep(2)
        assert_audit_count(2, "5 more")
        trial, outcomes = (rows[:20] for rows in months[3].values())
        write_deliveries(path, [{"trial_1996-06.csv": trial}])
        assert_audit_count(2, "half a delivery", "no file yet")
        write_deliveries(path, [{"outcomes_1996-06.csv": outcomes.assign(ID14="1")}])
        assert_audit_count(3, "its other half, a correction")
        assert server.run_backfill() == "COMPLETED_SUCCESS"
        assert_audit_count(3, "a backfill of every asset and partition, with a reader attached")
        write_deliveries(path, [{"trial_1990-12.csv": trial, "outcomes_1990-12.csv": outcomes}])
        wait_until(lambda: any(run.dagster_run.status.value == "STARTED" for run in server.get_run_records()))
        subprocess.run([*CLI_COMMAND, "audit", path], check=True, **DISCARD_OUTPUT)
        assert_audit_count(4, "a late extract, with the command line racing the sensor")
        assert server.run_backfill(["raw_trial", "raw_outcomes"]) == "COMPLETED_SUCCESS"
        with (path / "study.toml").open("a") as study:
            study.write('methods = ["reweighing"]\n')
        assert_audit_count(5, "a study that calls for another graph")
        assert all(run.dagster_run.is_success for run in server.get_run_records())
        assert reader.sql("select count(*) from cohort").fetchall()[0][0] > 0
    assert_matches_fresh_audit(path)
    print("  the last report equals a fresh audit of the same files")


def check_kill_recovery(path, kill_count=20):
    write_demo(path)
    start = time.monotonic()
    subprocess.run([*CLI_COMMAND, "audit", path], check=True, **DISCARD_OUTPUT)
    audit_seconds, rng, completed_kills = time.monotonic() - start, random.Random(0), 0
    for number in itertools.count():
        extract = path / f"extracts/surgeries_2023-{number % 12 + 1:02d}.csv"
        extract.write_text("".join(extract.read_text().splitlines(keepends=True)[:-1]))
        if number % 4 == 0:  # also while Dagster's home and the raw files are first made
            shutil.rmtree(path / "store/dagster")
            shutil.rmtree(path / "store/raw")
        process = subprocess.Popen([*CLI_COMMAND, "audit", path], **DISCARD_OUTPUT)
        if number % 4 == 1:  # publishing is brief, so some kills are aimed at it
            while process.poll() is None and not any(path.glob("reports/.unfinished-*/result.json")):
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.15))
        else:
            time.sleep(rng.uniform(0.05, 0.85) * audit_seconds)
        process.kill()
        killed = process.wait() == -9
        assert_reports_complete(path)
        subprocess.run([*CLI_COMMAND, "audit", path], check=True, **DISCARD_OUTPUT)
        assert count_audits(path) == len(list(path.glob("reports/[0-9]*"))) == number + 2
        if (completed_kills := completed_kills + killed) == kill_count:
            break
    print(f"  recovered from {kill_count} kills; {number + 1 - kill_count} more runs had already finished")
    assert_matches_fresh_audit(path)


def check_full_disk(path):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", path], check=True)
    try:
        write_demo(path)
        icu_fairness.audit(path)
        for number, free_bytes in enumerate(
            [0, 100_000, 1_000_000, 4_000_000, 12_000_000, 20_000_000, 24_000_000, 27_000_000]
        ):
            (path / f"extracts/icu_stays_2024-{number + 1:02d}.csv").write_text("surgery_id,saps3,ventilated\n")
            (path / "ballast").write_bytes(bytes(shutil.disk_usage(path).free - free_bytes))
            process = subprocess.run([*CLI_COMMAND, "audit", path], capture_output=True, text=True)
            assert process.returncode in (0, 1), process.stderr
            assert "Traceback" not in process.stderr, process.stderr
            assert process.returncode == 0 or "disk" in process.stderr, process.stderr
            assert_reports_complete(path)
            (path / "ballast").unlink()
            subprocess.run([*CLI_COMMAND, "audit", path], check=True, **DISCARD_OUTPUT)
            assert count_audits(path) == number + 2
            print(
                f"  {free_bytes:,} bytes free: exit {process.returncode}, then recovered. "
                f"{process.stderr.splitlines()[-1][:90]}"
            )
    finally:
        subprocess.run(["umount", path], check=True)


def check_concurrent_releases(path):
    write_demo(path)
    command = [*CLI_COMMAND, "release", path, "--epsilon", "0.3", "--out"]
    killed_process = subprocess.Popen([*command, path / "killed.json"], **DISCARD_OUTPUT)
    while not ledger.list_charges(Workspace(path)):
        time.sleep(0.002)
    killed_process.kill()
    processes = [subprocess.Popen([*command, path / f"{number}.json"], **DISCARD_OUTPUT) for number in range(10)]
    statuses = sorted(process.wait() for process in processes)
    spent = sum(charge.epsilon for charge in ledger.list_charges(Workspace(path)))
    file_count = len(list(path.glob("*.json")))
    print(f"  exits {statuses}, killed {killed_process.wait() == -9}; {spent} spent of 2; {file_count} files")
    assert statuses == [0] * 5 + [2] * 5
    assert spent <= 2


if __name__ == "__main__":
    run_selected_parts(check_unattended_operation, check_kill_recovery, check_full_disk, check_concurrent_releases)
