"""Is ordinary drift ever stopped? Synthetic hospitals with seasons and a changing case mix, and the public data.

python -m benchmarks.simulations.drift [HOSPITALS [FIRST_SEED]]
"""

import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from icu_fairness import api
from icu_fairness.commands.demo import write_demo
from icu_fairness_support.public_data import create_monthly_stroke_trial, create_public_study, write_deliveries
from icu_fairness_support.simulations.drift import check_drifting_hospital


def write_monthly_stroke_trial(study_directory):
    write_deliveries(study_directory, create_monthly_stroke_trial(study_directory))
    return study_directory


def main(hospital_count=200, first_seed=1000):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_demo(root / "demo")
        studies = {"demo": root / "demo", "stroke-trial by month": write_monthly_stroke_trial(root / "by-month")}
        studies |= {
            name: create_public_study(name, root / name) for name in ("stroke-trial", "physionet-2012", "eicu-demo")
        }
        for name, study in studies.items():
            result = api.check(study)
            print(f"{name}: {len(list((study / 'extracts').iterdir()))} files, {len(result.errors)} stops")
            print("".join(f"  {line}\n" for line in result.errors + result.notes), end="", flush=True)
        stopped, warned = 0, Counter()
        for seed in range(first_seed, first_seed + hospital_count):
            errors, notes = check_drifting_hospital(seed, root / "hospital")
            shutil.rmtree(root / "hospital")
            stopped += bool(errors)
            warned.update({" ".join(note.split()[:5]) for note in notes})
            print("".join(f"  hospital {seed}: {error}\n" for error in errors), end="", flush=True)
        print(f"{stopped} of {hospital_count} synthetic hospitals were stopped. Hospitals with each warning:")
        print("".join(f"  {count:4d}  {start} ...\n" for start, count in warned.most_common()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
