"""The `export` command: convert a model, verify its query against `predict`, and add synthetic example rows."""

from pathlib import Path

import numpy as np
import pandas as pd

from icu_fairness.cohort.build import build_stays
from icu_fairness.cohort.database import connect_duckdb, open_in_memory_cursor
from icu_fairness.commands.audit import refresh_models
from icu_fairness.commands.export.conversion import ExportCandidate, ModelNotExportableError, convert_to_rules
from icu_fairness.commands.export.example_rows import generate_example_rows
from icu_fairness.commands.export.schema import ExampleRow, ExportedModel, PredictionRules
from icu_fairness.commands.export.sql_builder import QueryBuilder
from icu_fairness.commands.export.writer import (
    EXPORT_NOTICE,
    resolve_dialect,
    validate_export_path,
    write_exported_model,
)
from icu_fairness.commands.model_lookup import load_fitted_model, validate_model_name
from icu_fairness.errors import InputError
from icu_fairness.mitigations.prediction import RecalibratedModel
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.artifact_cache import ArtifactCache
from icu_fairness.pipeline.predictions import build_prediction_table
from icu_fairness.storage import history
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study, normalize_name
from icu_fairness.types.patient_data import Cohort
from icu_fairness.types.progress import ProgressCallback, ProgressUpdate
from icu_fairness.types.result import RECALIBRATION, Recommendation

_VERIFICATION_ROW_COUNT = 50_000
_RISK_TOLERANCE = 1e-6
_ROWS_PER_ALLOWED_FLAG_MISMATCH = 10_000


def export_model(
    study: Study,
    workspace: Workspace,
    model_name: str | None,
    output_path: Path,
    dialect: str | None,
    progress: ProgressCallback,
) -> str:
    """Write the model `model_name`, by default the recommended one, to `output_path`, and return its name.

    The caller must hold the workspace lock.
    """
    validate_export_path(output_path, dialect, workspace)
    dialect = resolve_dialect(dialect or "duckdb")
    if model_name and model_name != RECALIBRATION:
        validate_model_name(model_name, study)
    artifact_cache = refresh_models(study, workspace, progress)
    latest_audit = history.load_latest_summary(workspace)
    assert latest_audit is not None
    recommendation = latest_audit.recommendation
    model_name = model_name or (RECALIBRATION if recommendation.recalibration else recommendation.model)
    progress(ProgressUpdate("Exporting the model"))
    model, cohort = (
        _load_export_candidate(model_name, recommendation, artifact_cache),
        artifact_cache.load_value("cohort"),
    )
    try:
        rules = convert_to_rules(model, cohort, study)
        examples = generate_example_rows(rules)
        for rows in (examples, _sample_cohort_rows(workspace)):
            _verify_query_predictions(rules, rows, _predict_rows(model, rows, cohort, study))
    except ModelNotExportableError as error:
        alternative = "`icu-fairness predict` can still apply it."
        if isinstance(model, RecalibratedModel):
            alternative = "Its intercept and slope are under recommendation.recalibration in latest.json."
        raise InputError(f'"{model_name}" cannot be exported: {error}. {alternative}') from None
    exported_model = ExportedModel(
        **dict(rules),
        format=2 if rules.corrections else 1,
        notice=EXPORT_NOTICE + (["It was fitted on synthetic data."] if study.synthetic else []),
        study=study.name,
        synthetic=study.synthetic,
        model=model_name,
        audit_id=latest_audit.audit_id,
        stay=study.cohort.stay,
        test_rows=_build_example_records(examples, _predict_rows(model, examples, cohort, study)),
    )
    write_exported_model(exported_model, output_path, dialect)
    return model_name


def _load_export_candidate(name: str, recommendation: Recommendation, artifact_cache: ArtifactCache) -> ExportCandidate:
    if name != RECALIBRATION or name in artifact_cache.state.study.scores:
        return load_fitted_model(name, artifact_cache)
    if recommendation.recalibration is None:
        raise InputError(
            f'There is no "{RECALIBRATION}" to export: the latest audit does not recommend one for the whole period. '
            "Omit --model to export what it recommends."
        )
    return RecalibratedModel(load_fitted_model(recommendation.model, artifact_cache), recommendation.recalibration)


def _sample_cohort_rows(workspace: Workspace) -> pd.DataFrame:
    with connect_duckdb(workspace.prepare_path(str(dag.COHORT.published_filename)), read_only=True) as connection:
        rows = connection.sql(f"from cohort using sample {_VERIFICATION_ROW_COUNT} rows (reservoir, 0)").df()
    return rows.rename(columns=normalize_name)


def _predict_rows(model: ExportCandidate, rows: pd.DataFrame, cohort: Cohort, study: Study) -> pd.DataFrame:
    """Return the risk and flag that `predict` gives `rows`, which need only the columns that `model` reads."""
    audited_stays = cohort.labelled.stays
    placeholder_columns = {
        name: "" if name in cohort.raw_feature_values else np.nan for name in study.required_columns if name not in rows
    }
    undated_study = study.model_copy(update={"cohort": study.cohort.model_copy(update={"date": None})})
    groups = {name: list(labels.cat.categories) for name, labels in audited_stays.groups.items()}
    stays = build_stays(rows.join(pd.DataFrame(placeholder_columns, index=rows.index)), undated_study, groups)[0]
    predictions = build_prediction_table(rows[[]], model.predict(stays), model.get_unscored_mask(stays), "riskier")
    return predictions.astype(float)


def _verify_query_predictions(rules: PredictionRules, rows: pd.DataFrame, expected_predictions: pd.DataFrame) -> None:
    """Run the query on `rows` in DuckDB, and raise ModelNotExportableError if it differs from `expected_predictions`.

    A few flags may differ, since a risk within rounding error of its threshold can fall on either side.
    """
    with open_in_memory_cursor() as connection:
        connection.register("cohort", rows)
        query = QueryBuilder(rules, None, "duckdb").render_select()
        predictions = connection.sql(query).df()[["risk", "flagged"]].astype(float)
    is_close = np.isclose(predictions, expected_predictions, rtol=0, atol=_RISK_TOLERANCE, equal_nan=True)
    risk_matches, flag_matches = is_close.T
    if not risk_matches.all() or (~flag_matches).sum() > len(rows) / _ROWS_PER_ALLOWED_FLAG_MISMATCH:
        raise ModelNotExportableError(
            "its query does not give the audit's own predictions. Cast each feature and group column to a number or "
            "to text in cohort.sql"
        )


def _build_example_records(examples: pd.DataFrame, predictions: pd.DataFrame) -> list[ExampleRow]:
    inputs, outputs = (
        table.astype(object).where(table.notna(), None).to_dict("records") for table in (examples, predictions)
    )
    return [ExampleRow(inputs=row, **output) for row, output in zip(inputs, outputs, strict=True)]
