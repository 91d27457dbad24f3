"""Prediction tables for stays without an outcome, and checks on the CSV file that `predict` writes.

Predictions are patient data, and are never written under reports/.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from icu_fairness.errors import InputError
from icu_fairness.extracts.discovery import list_table_files, resolve_extracts_directory
from icu_fairness.mitigations.prediction import TrainedModel
from icu_fairness.mitigations.runner import ModelOutput
from icu_fairness.storage.workspace import Workspace, check_output_writable
from icu_fairness.study import load_study
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.calibration import normalize_score
from icu_fairness.types.file_formats import BINARY_EXTENSIONS
from icu_fairness.types.patient_data import Cohort, Prediction

_HEADER_PATTERN = re.compile(rb"[^\n]*\b(risk|points)\W+flagged\W*(\n|$)")
_NON_CSV_SUFFIXES = (*BINARY_EXTENSIONS, ".json", ".gz")
_MAX_HEADER_BYTES = 1 << 20


def is_prediction_file(path: Path) -> bool:
    """Return whether `path` starts with the header row of a prediction table."""
    with path.open("rb") as file:
        return bool(_HEADER_PATTERN.fullmatch(file.readline(_MAX_HEADER_BYTES)))


def check_prediction_output_path(output_path: Path, study_directory: Path, extracts_directory: Path | None) -> None:
    """Raise InputError unless `output_path` is a writable CSV path that is new, empty or holds earlier predictions."""
    workspace = Workspace(study_directory)
    check_output_writable(output_path, workspace)
    if output_path.suffix.lower() in _NON_CSV_SUFFIXES:
        raise InputError(
            f"The predictions are a CSV file, and {output_path} has another format's extension. Give another --out."
        )
    if not output_path.exists():
        return
    # Earlier predictions can also be an input, as a table of scores, and an extract can be a symlink.
    input_directories = [workspace.extracts_directory]
    if extracts_directory:
        input_directories.append(resolve_extracts_directory(extracts_directory))
    study = load_study(study_directory)
    input_paths = (file.path for directory in input_directories for file in list_table_files(study, directory))
    if any(map(output_path.samefile, input_paths)):
        raise InputError(f"{output_path} is one of the extracts that are read. Give another --out.")
    if output_path.stat().st_size and not is_prediction_file(output_path):
        raise InputError(
            f"{output_path} exists, and is not a file of predictions. Give another --out, or delete it first."
        )


def build_prediction_table(
    ids: pd.DataFrame, prediction: Prediction, unscored_mask: BoolArray, higher_is: str
) -> pd.DataFrame:
    """Return `ids` with the columns `risk` (or `points`) and `flagged`.

    `risk` is empty for a method that outputs only a flag, and `flagged` is empty where `unscored_mask` is set. A column
    of `ids` with one of these names gets the prefix `input_`.
    """
    name, values = "risk", np.nan if prediction.risk is None else prediction.risk
    if prediction.points_to_risk:  # normalize_score is its own inverse for points: this restores the original scale
        name, values = "points", normalize_score(values, "points", higher_is)
    columns = {
        name: values,
        "flagged": pd.Series(prediction.y_pred, dtype="Int8").mask(unscored_mask),
    }
    return ids.rename(columns={name: f"input_{name}" for name in columns}).assign(**columns)


def predict_pending(cohort: Cohort, outputs: Sequence[ModelOutput]) -> pd.DataFrame:
    """Return one row for each pair of a pending stay and a fitted model in `outputs`."""
    stays, feature_matrix, tables = cohort.pending, None, {}
    for output in outputs:
        if output.fit_result:
            model = output.fit_result.model
            if feature_matrix is None and isinstance(model, TrainedModel):  # all models share one feature encoding
                feature_matrix = model.input_encoder.feature_encoder.transform(stays.features)
            tables[output.name] = build_prediction_table(
                cohort.pending_ids,
                model.predict(stays, feature_matrix),
                model.get_unscored_mask(stays),
                output.run.summary.higher_is,
            )
    return pd.concat(tables, names=["predicted_by", None]).reset_index(level=0)
