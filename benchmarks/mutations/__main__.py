"""Break one guarantee at a time, in a copy of the source, and see whether a test notices.

Run with `python -m benchmarks.mutations [NAME ...]`, where a name is the start of an area or of a mutation.
It exits with 1 if a mutation survives.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit

from icu_fairness_support.public_data import DATA_DIRECTORY, REPOSITORY_ROOT

MUTATION_FILES = sorted(Path(__file__).parent.glob("*.toml"))
_COPIED_DIRECTORIES = ("icu_fairness", "icu_fairness_support", "icu_fairness_tests", "data", "docs")


def find_first_failure(source_copy, tests):
    """The name of the first of these tests that fails, or None if all pass."""
    test_ids = [f"icu_fairness_tests/{test}" for test in tests]
    command = [sys.executable, "-m", "pytest", "--exitfirst", "--quiet", "-p", "no:cacheprovider", *test_ids]
    environment = os.environ | {
        "ICU_FAIRNESS_DATA": str(DATA_DIRECTORY),
        "PYTHONPATH": str(source_copy),
        "COLUMNS": "200",
    }
    process = subprocess.run(command, cwd=source_copy, env=environment, capture_output=True, text=True)
    assert process.returncode in (0, 1), process.stdout[-2000:] + process.stderr[-2000:]
    return re.search(r"(?m)^(?:FAILED|ERROR) \S*::(\w+)", process.stdout)[1] if process.returncode else None


def run_mutation(mutation, source_copy):
    path = source_copy / "icu_fairness" / mutation["file"]
    source = path.read_text()
    assert source.count(mutation["right"]) == 1, f"{mutation['file']} no longer has the text to replace"
    path.write_text(source.replace(mutation["right"], mutation["wrong"]))
    try:
        return find_first_failure(source_copy, mutation["tests"])
    finally:
        path.write_text(source)


def main(names):
    selected = [
        (area, mutation)
        for path in MUTATION_FILES
        for area, mutations in tomlkit.loads(path.read_text()).unwrap().items()
        for mutation in mutations
        if not names or area.startswith(names) or mutation["name"].startswith(names)
    ]
    assert selected, "no mutation has such a name"
    survivor_count = 0
    with tempfile.TemporaryDirectory() as scratch:
        source_copy = Path(scratch)
        for directory in _COPIED_DIRECTORIES:
            shutil.copytree(
                REPOSITORY_ROOT / directory, source_copy / directory, ignore=shutil.ignore_patterns("store", "reports")
            )
        shutil.copy(REPOSITORY_ROOT / "pyproject.toml", source_copy)
        failing = find_first_failure(
            source_copy, sorted({test for _, mutation in selected for test in mutation["tests"]})
        )
        assert failing is None, f"{failing} fails without any mutation"
        for area, mutation in selected:
            test = run_mutation(mutation, source_copy)
            survivor_count += test is None
            print(f"{area}: {mutation['name']}: {test or 'SURVIVED'}", flush=True)
    return 1 if survivor_count else 0


if __name__ == "__main__":
    sys.exit(main(tuple(sys.argv[1:])))
