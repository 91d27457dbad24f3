"""Measure the peak memory of loading a large synthetic CSV file."""

import subprocess
import sys

import numpy as np
import pandas as pd

_LOAD_SCRIPT = """
import sys
from pathlib import Path
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.loading import load_file
from icu_fairness.study import Table

def read_peak_bytes():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024

path, before = Path(sys.argv[1]), read_peak_bytes()
file = ExtractFile("stays", "", path, path.name, 0, path.stat().st_ctime)
load_file(file, Table(files="stays", key="id", numbers="weight", dates="day"), path.with_suffix(".parquet"))
print(read_peak_bytes() - before)
"""
_BLOCK_ROW_COUNT = 100_000


def measure_load_memory(path):
    """Return the peak bytes of a new process that loads `path`, beyond those of its imports.

    The file must have the columns id, weight and day.
    """
    return int(subprocess.run([sys.executable, "-c", _LOAD_SCRIPT, path], capture_output=True, check=True).stdout)


def write_large_csv(path, byte_count):
    rng, row_count = np.random.default_rng(0), _BLOCK_ROW_COUNT
    block = pd.DataFrame(
        {
            "patient": rng.integers(10**7, 10**8, row_count),
            "day": np.datetime64("2024-01-01") + rng.integers(0, 366, row_count),
            "sex": rng.choice(["F", "M"], row_count),
            "weight": rng.normal(75, 15, row_count).round(1),
            "ward": rng.choice(["north", "south", "intensive care"], row_count),
            "risk": rng.random(row_count).round(4),
            "outcome": rng.choice(["death", "discharged home"], row_count),
        }
    ).to_csv(index=False)
    header, *lines = block.splitlines(keepends=True)
    with path.open("w") as file:
        file.write(f"id,{header}")
        first_id = 10**8
        while file.tell() < byte_count:
            file.writelines(f"{number},{line}" for number, line in enumerate(lines, first_id))
            first_id += row_count
