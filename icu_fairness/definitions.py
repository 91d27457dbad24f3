"""The module that Dagster loads. It defines the study that ICU_FAIRNESS_STUDY names, or else the demo."""

import os
from pathlib import Path

from icu_fairness.commands.demo import write_demo
from icu_fairness.orchestration.definitions import build_definitions
from icu_fairness.orchestration.standalone.server import STUDY_ENV_VAR
from icu_fairness.storage.workspace import Workspace


def _resolve_study_directory() -> Path:
    if study_directory := os.environ.get(STUDY_ENV_VAR):
        return Path(study_directory).resolve()
    write_demo(Path("data/demo"))
    return Path("data/demo").resolve()


defs = build_definitions(Workspace(_resolve_study_directory()))
