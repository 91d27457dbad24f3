"""Look up one of the audit's models by name, for `predict` and `export`."""

from icu_fairness.errors import InputError, format_spelling_hint
from icu_fairness.mitigations.prediction import ScoreModel, TrainedModel
from icu_fairness.mitigations.runner import ModelOutput
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.artifact_cache import ArtifactCache
from icu_fairness.report.messages import render_message
from icu_fairness.study import Study


def validate_model_name(name: str, study: Study, error_suffix: str = "") -> None:
    """Raise InputError unless the study has a model called `name`. `error_suffix` names other accepted values."""
    model_names = dag.list_model_names(study)
    if name not in model_names:
        hint = format_spelling_hint(name, model_names) or f" The models are: {', '.join(model_names)}."
        raise InputError(f'"{name}" is not a model of this study{error_suffix}.{hint}')


def load_fitted_model(name: str, artifact_cache: ArtifactCache) -> TrainedModel | ScoreModel:
    """Load the model called `name`. Raise InputError if its fit was skipped or failed."""
    output: ModelOutput = artifact_cache.load_value(dag.get_model_node_name(name, artifact_cache.state.study))
    if output.fit_result is None:
        summary = output.run.summary
        assert summary.reason_code is not None
        raise InputError(f'"{name}" has no fitted model ({summary.status}): {render_message(summary.reason_code)}')
    return output.fit_result.model
