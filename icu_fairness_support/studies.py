"""Small synthetic studies, and the steps that tests run on them without Dagster."""

import copy
import hashlib
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import tomlkit
from scipy.special import expit
from typer.testing import CliRunner

from icu_fairness.cli.app import app
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.errors import ErrorCollector
from icu_fairness.extracts.discovery import discover_extracts
from icu_fairness.extracts.loading import describe_raw_file, load_files
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.artifact_cache import ArtifactCache
from icu_fairness.pipeline.cache_keys import compute_fingerprint
from icu_fairness.pipeline.ingestion.queries import list_query_result_files
from icu_fairness.pipeline.ingestion.scratch import open_scratch_loader
from icu_fairness.pipeline.staleness import read_study_state
from icu_fairness.storage import history
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study, load_study
from icu_fairness.types.progress import discard_progress
from icu_fairness.types.result import Findings, PrivacyFindings

BASE_SETTINGS = {
    "name": "Test hospital",
    "synthetic": True,
    "tables": {
        "stays": {"files": "stays_{extract}", "key": ["stay"], "numbers": ["age", "severity", "risk"], "dates": ["day"]}
    },
    "cohort": {
        "stay": "stay",
        "patient": "patient",
        "outcome": "outcome",
        "positive": ["death"],
        "negative": ["home"],
        "features": ["age", "sex", "severity", "ward"],
    },
    "groups": {
        "sex": {"column": "sex", "values": {"female": ["F"], "male": ["M"]}, "reference": "female"},
        "age": {"column": "age", "bands": [60, 75]},
    },
    "audit": {"methods": []},
    "schedule": {"settle_seconds": 0},
}
SPECIAL_CHARACTER_NAME = """São João [v2] a?b%20c #1 *'x' "y" {z} $HOME"""
SCORE_ONLY = {"cohort": {"features": None}, "scores": {"vendor": {"column": "risk", "threshold": 0.2}}}

PRIVACY_SETTINGS = {
    "budget": 1.0,
    "bounds": {"age": [18, 100], "severity": [-3, 3]},
    "categories": {"sex": ["F", "M"], "ward": ["north", "south", "east"]},
}


def generate_stays(stay_count, seed=0, severity_gap=0.0):
    """Generate synthetic stays. `severity_gap` raises women's severity, and so their event rate."""
    rng = np.random.default_rng(seed)
    patient = rng.integers(0, stay_count, stay_count)
    is_female = (rng.random(stay_count) < 0.5)[patient]
    age = rng.integers(30, 95, stay_count)
    severity = (rng.normal(size=stay_count) + severity_gap * (is_female - 0.5)).round(2)
    risk = expit(-2.1 + 1.3 * severity + 0.02 * (age - 60))
    return pd.DataFrame(
        {
            "stay": _format_identifiers(f"S{seed}-", np.arange(stay_count)),
            "patient": _format_identifiers(f"P{seed}-", patient),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(rng.integers(0, 360, stay_count)), unit="D"),
            "sex": _select_labels(["M", "F"], is_female),
            "age": age.astype(float),
            "severity": severity,
            "ward": _select_labels(["north", "south", "east"], rng.choice(3, stay_count)),
            "risk": risk.round(4),
            "outcome": _select_labels(["home", "death"], rng.random(stay_count) < risk),
        }
    )


def _format_identifiers(prefix, numbers):
    return prefix + pd.array(pc.utf8_lpad(pc.cast(numbers, "large_string"), 6, "0"), dtype="str")


def _select_labels(labels, codes):
    """Index `labels` in Arrow, since pandas converts a NumPy string array one cell at a time."""
    return pd.array(labels, dtype="str").take(codes.astype(np.intp))


def merge_settings(base, changes):
    """Apply the nested `changes` to a copy of `base`. A value of None removes its key."""
    result = copy.deepcopy(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge_settings(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def build_study(**changes):
    return Study.model_validate(merge_settings(BASE_SETTINGS, changes))


def build_cohort_from_rows(rows, study):
    return stages.make_cohort(MergedRows.from_frame(rows[list(study.required_columns)].reset_index(drop=True)), study)


def build_training_set(rows, study):
    split = stages.make_split(build_cohort_from_rows(rows, study), study)
    return split, stages.encode_features(split, study).training


def load_cohort_from_files(path):
    """Read, merge and validate, without Dagster. Returns the merged rows too."""
    study = load_study(path)
    files = [*list_query_result_files(study, Workspace(path)), *discover_extracts(study, path / "extracts").files]
    raw_files = _load_raw_files(files, study)
    with open_scratch_loader(Workspace(path)) as loader:
        merged_rows = loader.merge_tables(raw_files, study)
    return stages.make_cohort(merged_rows, study), merged_rows


@cache
def _get_raw_cache_directory():
    return tempfile.TemporaryDirectory()


def _load_raw_files(extract_files, study):
    """Parse each distinct file once per process, as store/raw/ does per study. Most tests change only one file."""
    parquet_paths = {}
    for file in extract_files:
        digest = hashlib.sha256(file.path.read_bytes()).hexdigest()
        key = compute_fingerprint(file.name, study.tables[file.table].model_dump_json(), digest)
        parquet_paths[file] = Path(_get_raw_cache_directory().name, f"{key}.parquet")
    missing_paths = {file: path for file, path in parquet_paths.items() if not path.exists()}
    ErrorCollector(load_files(missing_paths, study.tables, discard_progress).values()).raise_if_any()
    return [describe_raw_file(file, study.tables[file.table], path) for file, path in parquet_paths.items()]


def invoke_cli(*arguments, terminal_width=10_000):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], env={"COLUMNS": str(terminal_width)})


class StudyDirectory:
    """A study on disk, whose settings start as BASE_SETTINGS."""

    def __init__(self, path):
        self.path, self.workspace, self.settings = path, Workspace(path), BASE_SETTINGS
        self.workspace.extracts_directory.mkdir(parents=True)
        self.update_settings()

    def update_settings(self, **changes):
        self.settings = merge_settings(self.settings, changes)
        (self.path / "study.toml").write_text(tomlkit.dumps(self.settings))
        return self

    def copy_to(self, path):
        shutil.copytree(self.path, path)
        clone = copy.copy(self)
        clone.path, clone.workspace = path, Workspace(path)
        return clone

    def get_extract_path(self, extract, table="stays"):
        return self.workspace.extracts_directory / f"{table}_{extract}.csv"

    def write_extract(self, extract, rows, table="stays"):
        rows.to_csv(self.get_extract_path(extract, table), index=False)

    def read_extract(self, extract):
        return pd.read_csv(self.get_extract_path(extract), dtype=str, keep_default_na=False)

    def get_state(self):
        return read_study_state(load_study(self.path), self.workspace)

    def load_artifact(self, name):
        return ArtifactCache(self.get_state()).load_value(name)

    def count_audits(self):
        return len(history.list_summaries(self.workspace))


def get_deterministic_fields(audit):
    """Return the fields of the result that depend on the data, the study and the code alone."""
    return audit.result.model_dump(include={*Findings.model_fields, *PrivacyFindings.model_fields})


def get_metric_row(result, metric, attribute="all", group="all", model=None):
    model = model or result.study.audited
    return next(
        r for r in result.metrics if (r.model, r.metric, r.attribute, r.group) == (model, metric, attribute, group)
    )


def invoke_release(study_directory, epsilon, output_path):
    return invoke_cli("release", study_directory.path, "--epsilon", epsilon, "--out", output_path)
