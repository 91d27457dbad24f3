"""Measure a process's time and memory, and run the parts of a benchmark that the command line names."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float  # the peak of the process and its children together, with shared pages counted once
    output: str

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measure_command(*command, **options):
    peak, done = 0, threading.Event()

    def track_peak_memory(root):
        nonlocal peak
        while not done.wait(0.25):
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)]))

    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    threading.Thread(target=track_peak_memory, args=[psutil.Process(process.pid)], daemon=True).start()
    output, errors = process.communicate()
    seconds = time.perf_counter() - start
    done.set()
    assert process.returncode == 0, errors[-2000:]
    return Measurement(seconds, peak / 1e9, output)


def select_median_pair(pairs):
    """Of paired measurements, the pair with the median ratio of times, and that ratio with its range as text."""
    pairs = sorted(pairs, key=lambda pair: pair[0].seconds / pair[1].seconds)
    ratios, middle = [first.seconds / second.seconds for first, second in pairs], len(pairs) // 2
    return *pairs[middle], f"{ratios[middle]:.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def clear_workspace(path):
    for name in ("store", "reports"):
        shutil.rmtree(path / name, ignore_errors=True)
    return path


def run_selected_parts(*parts):
    """Run the parts that the command line names, or else all, each in its own temporary directory."""
    part_by_name = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or part_by_name:
        print(name)
        with tempfile.TemporaryDirectory() as scratch:
            part_by_name[name](Path(scratch, "study"))


def print_selected_parts(*parts):
    """Run the parts that the command line names, or all of them, and print each one's figures."""
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{part.__name__}")
            for label, figure in part().items():
                print(f"  {figure:7.3f}  {label}", flush=True)
