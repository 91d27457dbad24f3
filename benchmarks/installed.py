"""Try an install, outside the checkout: `python -m benchmarks.installed VIRTUAL_ENVIRONMENT`."""

import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from icu_fairness_support.dagster_server import run_dagster_server

if __name__ == "__main__":
    command = Path(sys.argv[1], "bin/icu-fairness").absolute()
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        subprocess.run([command, "audit", "--help"], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([command, "demo"], check=True, stdout=subprocess.DEVNULL)
        with Path("demo/study.toml").open("a") as study:
            study.write('\n[report]\nlanguage = "pt-BR"\n')
        subprocess.run([command, "audit", "demo"], check=True)
        subprocess.run([command, "export", "demo", "--out", "fix.sql"], check=True)
        Path("demo/study.toml").rename("shipped.toml")
        subprocess.run([command, "init", "demo"], check=True)
        Path("shipped.toml").replace("demo/study.toml")
        with run_dagster_server(Path(scratch, "demo"), [command]) as server:
            server.wait_until_idle()
            with urllib.request.urlopen(f"{server.url}/reports/latest.html") as response:
                page = response.read().decode()
        assert 'lang="pt-BR"' in page
        assert "óbitos" in page
    print("demo, audit, export, init and serve all ran, and the report is in Portuguese")
