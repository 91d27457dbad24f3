"""The memory that loading one large synthetic CSV takes.

python -m benchmarks.speed.load_memory [MEBIBYTES ...]
"""

import sys
import tempfile
from pathlib import Path

from icu_fairness_support.load_memory import measure_load_memory, write_large_csv


def main(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "stays.csv")
        for mebibytes in sizes:
            write_large_csv(path, mebibytes * 2**20)
            memory, size = measure_load_memory(path), path.stat().st_size
            print(f"{size / 2**20:,.0f} MiB: {memory / 2**20:,.0f} MiB, {memory / size:.1f} times its size", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [128, 1024])
