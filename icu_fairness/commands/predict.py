"""The `predict` command: one model's risks and flags for the pending stays, or for another directory's stays."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import ValidationError

from icu_fairness.cohort.validation.blocking_issues import BlockingIssue, raise_unless_accepted
from icu_fairness.cohort.validation.serving_skew import detect_serving_skew
from icu_fairness.commands.audit import refresh_cohort, refresh_models
from icu_fairness.commands.model_lookup import load_fitted_model, validate_model_name
from icu_fairness.commands.prediction_input import load_prediction_input
from icu_fairness.errors import InputError, UnfamiliarData
from icu_fairness.extracts.discovery import FileInventory, discover_extracts
from icu_fairness.mitigations.prediction import ScoreModel, TrainedModel
from icu_fairness.pipeline.alerts.command_failures import notify_on_failure
from icu_fairness.pipeline.artifact_cache import ArtifactCache
from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.pipeline.predictions import build_prediction_table
from icu_fairness.privacy.artifact import ReleasedModel, encode_unit_norm_rows
from icu_fairness.report.messages import render_message
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.calibration import normalize_score
from icu_fairness.types.extract_order import get_natural_sort_key
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Cohort, Prediction, Stays, StaysToPredict
from icu_fairness.types.progress import ProgressCallback

_NamedColumns = list[tuple[str, pd.Series]]  # not a dict: a column can be both a feature and an attribute


@dataclass(frozen=True)
class _ReleasedModelFile:
    """Adapts a file that `release` wrote to the `predict` and `get_unscored_mask` interface of the audit's models."""

    path: Path
    model: ReleasedModel

    @classmethod
    def from_path(cls, path: Path, study: Study) -> Self:
        try:
            model = ReleasedModel.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{path} cannot be read as a model that `icu-fairness release` wrote.") from None
        missing_names = [feature.name for feature in model.features if feature.name not in study.cohort.features]
        if missing_names:
            raise InputError(
                f"{path} needs features that the study lacks: {', '.join(missing_names)}. Add them to cohort.features."
            )
        return cls(path, model)

    def predict(self, stays: Stays) -> Prediction:
        rows = encode_unit_norm_rows(self.model.features, stays.features)
        if rows.shape[1] != len(self.model.coefficients):
            raise InputError(f"{self.path} has been edited: its coefficients do not match its features.")
        return self.model.predict(rows)

    def get_unscored_mask(self, stays: Stays) -> BoolArray:
        return np.zeros(len(stays), dtype=bool)


@dataclass(frozen=True)
class _ModelInputs:
    """The names of the study's features, attributes and scores that a model reads."""

    features: Sequence[str] = ()
    groups: Sequence[str] = ()
    scores: Sequence[str] = ()

    def extract_columns(self, stays: Stays, banded_values: pd.DataFrame, study: Study) -> _NamedColumns:
        """Return each input's cohort column name and values. A score is restored to its original direction."""
        columns = [(name, stays.features[name]) for name in self.features]
        for name in self.groups:
            column = study.groups[name].column
            columns.append((column, banded_values[column] if study.groups[name].bands else stays.groups[name]))
        for name in self.scores:
            score = study.scores[name]
            scale = "points" if score.scale == "points" else "probability"
            original_values = normalize_score(stays.scores[name].to_numpy(), scale, score.higher_is)
            columns.append((score.column, pd.Series(original_values)))
        return columns


_Model = TrainedModel | ScoreModel | _ReleasedModelFile


def predict_stays(
    study: Study, workspace: Workspace, model_name: str, extracts_directory: Path | None, progress: ProgressCallback
) -> pd.DataFrame:
    """Return the prediction table, which is patient data, for the stays in `extracts_directory` or the pending ones.

    `model_name` is one of the audit's models, or the path of a released model. The caller must hold the workspace lock.
    """
    notes = []
    if not extracts_directory:
        notes = _check_latest_extract_complete(discover_extracts(study, workspace.extracts_directory))
    if study.query_tables and not extracts_directory:
        with notify_on_failure(workspace):
            refresh_query_results(study, workspace, progress)  # so that the pending stays are current
    model, artifact_cache = _load_model(model_name, study, workspace, progress)
    cohort: Cohort = artifact_cache.load_value("cohort")
    inputs = _get_model_inputs(model, study)
    audited_columns = inputs.extract_columns(cohort.labelled.stays, cohort.banded_values, study)
    if extracts_directory:
        column_names = {column for column, _ in audited_columns}
        batch = load_prediction_input(extracts_directory, column_names, artifact_cache.state, cohort.labelled.stays)
    else:
        batch = _get_pending_stays(cohort)
    batch_columns = inputs.extract_columns(batch.stays, batch.banded_values, study)
    notes += _check_serving_skew(batch_columns, audited_columns, batch.column_locations, study)
    is_unscored = model.get_unscored_mask(batch.stays)
    if batch.excluded_row_count:
        notes.append(make_message(Code.ROWS_NOT_PREDICTED, rows=batch.excluded_row_count))
    if is_unscored.any():
        notes.append(make_message(Code.STAYS_LACK_THE_SCORE, stays=int(is_unscored.sum())))
    for note in dict.fromkeys(map(render_message, notes)):
        warnings.warn(note, UnfamiliarData, stacklevel=3)
    higher_is = study.scores[model_name].higher_is if model_name in study.scores else "riskier"
    return build_prediction_table(batch.ids, model.predict(batch.stays), is_unscored, higher_is)


def _load_model(
    model_name: str, study: Study, workspace: Workspace, progress: ProgressCallback
) -> tuple[_Model, ArtifactCache]:
    """Return the model and the refreshed artifact cache. A released model needs only the cohort to be up to date."""
    if model_name.lower().endswith(".json"):
        return _ReleasedModelFile.from_path(Path(model_name), study), refresh_cohort(study, workspace, progress)
    validate_model_name(model_name, study, error_suffix=", nor a .json file that `release` wrote")
    artifact_cache = refresh_models(study, workspace, progress)
    return load_fitted_model(model_name, artifact_cache), artifact_cache


def _check_serving_skew(
    batch_columns: _NamedColumns, audited_columns: _NamedColumns, column_locations: dict[str, str], study: Study
) -> list[Message]:
    """Compare each input with its audited values. Raise for a blocking issue that is not accepted; return warnings."""
    issues: list[BlockingIssue | Message] = []
    for (column, values), (_, audited_values) in zip(batch_columns, audited_columns, strict=True):
        location = column_locations.get(column, f'The column "{column}"')
        issues += detect_serving_skew(values, audited_values, column, location)
    notes = raise_unless_accepted([issue for issue in issues if isinstance(issue, BlockingIssue)], study.accept)
    return [*notes, *(issue for issue in issues if isinstance(issue, Message))]


def _get_pending_stays(cohort: Cohort) -> StaysToPredict:
    if cohort.excluded_pending_count and not len(cohort.pending):
        raise InputError(
            "cohort.sql leaves out every stay that is waiting for an outcome. A null outcome fails a filter such as "
            "outcome != 'transfer': write outcome is distinct from 'transfer', and join later tables with LEFT."
        )
    excluded_count = cohort.excluded_pending_count
    if excluded_count is None:  # the rows cannot be traced, so count every row that the SQL excludes
        excluded_count = cohort.attrition.left_out or 0
    return StaysToPredict(cohort.pending_ids, cohort.pending, excluded_count, cohort.banded_values[:0], {})


def _check_latest_extract_complete(inventory: FileInventory) -> list[Message]:
    """Raise InputError if the latest extract lacks a table. Otherwise return notes on the files that are not read."""
    latest_extract = max([*inventory.extracts, *inventory.incomplete], key=get_natural_sort_key, default=None)
    if latest_extract in inventory.incomplete:
        raise InputError(
            f"{render_message(inventory.incomplete_extract_notes[0])} Its stays would get no prediction. Add the file, "
            "with its header alone if it has no rows, or remove the extract."
        )
    # A report only counts `other_files`. These notes go to the caller alone, so they name every file.
    return replace(inventory, misnamed=[*inventory.misnamed, *inventory.other_files], other_files=[]).notes


def _get_model_inputs(model: _Model, study: Study) -> _ModelInputs:
    if isinstance(model, _ReleasedModelFile):
        return _ModelInputs(features=[feature.name for feature in model.model.features])
    if isinstance(model, ScoreModel):
        return _ModelInputs(scores=[model.name])
    if model.method.is_randomized and not study.cohort.stay:  # with no stay ID, the random draw is a hash of all inputs
        return _ModelInputs(study.cohort.features, list(study.groups), list(study.scores))
    scores = [model.base_model.name] if isinstance(model.base_model, ScoreModel) else []
    return _ModelInputs(model.list_input_features(study), model.list_input_attributes(), scores)
