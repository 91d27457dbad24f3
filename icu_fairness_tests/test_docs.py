"""Execute the docs' examples, and check their references against the code."""

import json
import os
import re
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import tomlkit
from pydantic import BaseModel

from icu_fairness.commands.demo import write_demo
from icu_fairness.study import Study
from icu_fairness.types.result import Result
from icu_fairness_support.dagster_server import run_dagster_server
from icu_fairness_support.public_data import DATA_DIRECTORY, REPOSITORY_ROOT
from icu_fairness_support.studies import merge_settings

ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def read_code_blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (REPOSITORY_ROOT / page).read_text())


def run_page(page, directory, study):
    """Run the page's commands, apply its TOML blocks to the study, and return latest.json.

    Install commands are not run: .ci/run must contain them.
    """
    for language, text in read_code_blocks(page):
        if language == "toml":
            path = directory / study / "study.toml"
            path.write_text(
                tomlkit.dumps(merge_settings(tomlkit.loads(path.read_text()).unwrap(), tomlkit.loads(text).unwrap()))
            )
        elif language == "python":
            subprocess.run([sys.executable, "-c", text], cwd=directory, check=True)
        else:
            for command in (line.split("  #")[0].strip() for line in text.splitlines()):
                if command.startswith(("make ", "pip ", "python3 -m venv ", "source ")):
                    assert f"{command}\n" in (REPOSITORY_ROOT / ".ci/run").read_text()
                elif command == f"icu-fairness serve {study}":
                    with run_dagster_server(directory / study) as server:
                        server.wait_until_idle()
                else:
                    subprocess.run(command, shell=True, cwd=directory, env=ENVIRONMENT, check=True)
    return json.loads((directory / study / "reports/latest.json").read_text())


@pytest.mark.slow
def test_readme_and_python_page_run(tmp_path):
    write_demo(tmp_path / "my-study", stay_count=3_000)
    (tmp_path / "my-study/study.toml").unlink()
    assert len(run_page("README.md", tmp_path, "my-study")["models"]) == 15
    assert run_page("docs/python.md", tmp_path, "my-study")["previous_audit_id"] is None


@pytest.mark.slow
def test_tutorial_runs(tmp_path, public_study_factory):
    public_study_factory("eicu-demo")
    shutil.copytree(DATA_DIRECTORY / "eicu-demo", tmp_path / "eicu-demo", copy_function=shutil.copyfile)
    result = run_page("docs/tutorial.md", tmp_path, "eicu")
    apache = {r["metric"]: r["value"] for r in result["metrics"] if (r["side"], r["group"]) == ("all", "all")}
    assert apache["stays"] == 1670
    assert apache["observed_expected"] == pytest.approx(0.8, abs=0.01)


@pytest.mark.slow
def test_export_page_confirms_fix(tmp_path):
    result = run_page("docs/export.md", tmp_path, "hospital")
    assert [(score["model"], score["gate"]) for score in result["scores"]] == [
        ("fixed", "passed"),
        ("vendor", "failed"),
    ]
    assert result["scores"][1]["switching"] == "harms"


def test_study_reference_lists_every_key_with_its_default():
    def get_section_model(field):
        return next(
            (
                kind
                for kind in (field.annotation, *typing.get_args(field.annotation))
                if isinstance(kind, type(BaseModel))
            ),
            None,
        )

    expected_fields = {
        name: section.model_fields
        for name, field in Study.model_fields.items()
        if (section := get_section_model(field))
    }
    expected_fields["Top"] = {name: field for name, field in Study.model_fields.items() if name not in expected_fields}
    for text in (REPOSITORY_ROOT / "docs/study.md").read_text().split("\n## ")[1:]:
        fields = expected_fields.pop(re.search(r"\w+", text)[0])
        defaults = dict(re.findall(r"(?m)^\| `(\w+)` \|(.*?)\|", text))
        assert set(defaults) == set(fields)
        for key, default in defaults.items():
            assert (default.strip() == "required") == fields[key].is_required(), key
            if (literal := re.fullmatch(r" `([^`]+)` ", default)) and key not in ("time", "event"):
                assert tomlkit.loads(f"x = {literal[1]}")["x"] == json.loads(json.dumps(fields[key].default)), key
    assert not expected_fields


def test_result_schema_is_current():
    assert json.loads((REPOSITORY_ROOT / "docs/latest.schema.json").read_text()) == Result.model_json_schema(), (
        "run make docs"
    )


def test_links_resolve():
    for page in [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")]:
        for target, heading in re.findall(r"\]\((?!https)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), target
            title = rf"(?im)^#+ \W*{heading.replace('-', ',?[ -]')}\W*$"
            assert not heading or re.search(title, (page.parent / target).read_text()), heading


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/extending.md"])
def test_developer_page_names_existing_paths(page):
    paths = set(re.findall(r"`([\w/]+(?:\.py|\.toml|\.html|/))`", (REPOSITORY_ROOT / page).read_text()))
    paths -= {"store/", "store/work/", "reports/", "icu_fairness/mitigations/preprocessing/balanced.py"}
    packages = ("benchmarks", "icu_fairness", "icu_fairness_support", "icu_fairness_tests")
    source_paths = [path for package in packages for path in (REPOSITORY_ROOT / package).glob("**/*")]
    assert paths
    assert not {
        path
        for path in paths
        if not (REPOSITORY_ROOT / path).exists() and not any(source.match(path) for source in source_paths)
    }


@pytest.mark.slow
def test_extension_examples_need_one_registry_line(tmp_path, study_directory):
    for package in ("icu_fairness", "icu_fairness_support", "icu_fairness_tests"):
        shutil.copytree(REPOSITORY_ROOT / package, tmp_path / package)
    (_, method), (_, metric) = read_code_blocks("docs/extending.md")
    (tmp_path / "icu_fairness/mitigations/preprocessing/balanced.py").write_text(method)
    for file, anchor, line in (
        ("mitigations/registry.py", '    "preprocessing.unaware",\n', '"preprocessing.balanced",'),
        ("evaluation/metrics.py", "\nMETRICS = [\n", f"{metric.strip()},"),
    ):
        path = tmp_path / "icu_fairness" / file
        path.write_text(path.read_text().replace(anchor, f"{anchor}    {line}\n"))

    def run_python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, capture_output=True, text=True)

    study_directory.update_settings(audit={"methods": None})
    assert "\nbalanced " in run_python("-m", "icu_fairness", "audit", study_directory.path).stdout
    page = (study_directory.workspace.reports_directory / "latest.html").read_text()
    assert "up to three times the weight" in page
    assert "<th>NPV" in page
    suite = run_python("-m", "pytest", "icu_fairness_tests/mitigations/test_contract.py", "-k", "balanced")
    assert re.search(r"\b17 passed", suite.stdout)
