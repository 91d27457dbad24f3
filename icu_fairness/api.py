"""The public Python API. The command line is a thin layer over it."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from icu_fairness.commands.audit import open_study, run_audit
from icu_fairness.commands.audit_result import Audit
from icu_fairness.types.progress import ProgressCallback, discard_progress

if TYPE_CHECKING:
    import pandas as pd

    from icu_fairness.commands.audit_frame import GroupsArgument
    from icu_fairness.commands.check import CheckResult


StrPath = str | PathLike[str]
OutcomeValues = str | float | Sequence[str | float]


def audit(folder: StrPath, *, force: bool = False, progress: ProgressCallback = discard_progress) -> Audit:
    """Audit the study in `folder`, unless nothing has changed since its last audit and `force` is not set.

    Raises InputError for a bad study or bad data, and RunError when the run fails for another reason.
    """
    return run_audit(Path(folder), progress, force=force)


def audit_frame(
    frame: "pd.DataFrame",
    *,
    outcome: str,
    groups: "GroupsArgument",
    score: str | None = None,
    features: Sequence[str] = (),
    learner: Any = "logistic",
    threshold: float | None = None,
    alert_rate: float | None = None,
    scale: Literal["probability", "percent", "points"] = "probability",
    higher_is: Literal["riskier", "safer"] = "riskier",
    event: str | Mapping[str, Any] = "death",
    positive: OutcomeValues | None = None,
    negative: OutcomeValues | None = None,
    died: OutcomeValues | None = None,
    survived: OutcomeValues | None = None,
    stay: str | None = None,
    patient: str | None = None,
    date: str | None = None,
    site: str | None = None,
    name: str = "A model's audit",
    synthetic: bool = False,
    language: str = "en",
    tolerances: Mapping[str, Any] | None = None,
    performance: Mapping[str, Any] | None = None,
    accept: Mapping[str, str] | None = None,
    **settings: Any,
) -> Audit:
    """Audit a model on a DataFrame of one row per stay, without writing files or history.

    The model is the `score` column or, without one, a `learner` that is trained on the `features`: "logistic",
    "boosting", or any scikit-learn classifier or Pipeline.

    The arguments correspond to the keys of study.toml. `groups` lists columns, or maps names to the keys of
    [groups.NAME], as in {"sex": {"reference": "F"}, "age": {"bands": [60, 75]}}. Other keywords are keys of
    [audit], such as methods=[] or min_cell=0. By default, 1 and True are positive, and 0 and False negative.
    """
    from icu_fairness.commands.audit_frame import audit_dataframe

    threshold_settings = {
        key: value for key, value in (("threshold", threshold), ("alert_rate", alert_rate)) if value is not None
    }
    scores = {}
    if score is None:
        settings |= threshold_settings
    else:
        scores["score"] = {"column": score, "scale": scale, "higher_is": higher_is, **threshold_settings}
    result = audit_dataframe(
        frame,
        groups,
        learner,
        {
            "name": name,
            "synthetic": synthetic,
            "cohort": {
                "outcome": outcome,
                "event": event,
                **_resolve_outcome_keys({"positive": positive, "died": died}, default=(1, True)),
                **_resolve_outcome_keys({"negative": negative, "survived": survived}, default=(0, False)),
                "stay": stay,
                "patient": patient,
                "date": date,
                "site": site,
                "features": features if isinstance(features, str) else list(features),
            },
            "scores": scores,
            "accept": accept or {},
            "audit": settings,
            "report": {"language": language},
            "tolerances": tolerances or {},
            "performance": performance or {},
        },
    )
    return Audit(result, report=None, is_new=True, notes=result.notes)


def _resolve_outcome_keys(
    values_by_alias: dict[str, OutcomeValues | None], default: OutcomeValues
) -> dict[str, OutcomeValues]:
    """Return the aliases of one outcome key that the caller passed or, if none, the first alias with `default`."""
    provided_keys = {key: values for key, values in values_by_alias.items() if values is not None}
    return provided_keys or {next(iter(values_by_alias)): default}


def predict(
    folder: StrPath,
    model: str | None = None,
    *,
    extracts: StrPath | None = None,
    progress: ProgressCallback = discard_progress,
) -> "pd.DataFrame":
    """Return the risk and flag of each pending stay, or of every stay in the directory `extracts`.

    The result is patient data. `model` is the name of one of the audit's models, by default the audited one, or the
    path of a file that `release` wrote. The audit is brought up to date first.

    Raises InputError for an input in another unit or coding. A smaller distribution shift, or a stay that gets no
    prediction, emits an UnfamiliarData warning.
    """
    from icu_fairness.commands.predict import predict_stays

    with open_study(Path(folder), progress) as (study, workspace):
        extracts_directory = None if extracts is None else Path(extracts)
        return predict_stays(study, workspace, model or study.audited_model_name, extracts_directory, progress)


def export(
    folder: StrPath,
    model: str | None = None,
    *,
    out: StrPath,
    dialect: str | None = None,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Write one of the audit's models to `out`, which ends in .sql or .json, and return the model's name.

    `model` defaults to the recommended fix or, if there is none, the audited model. `dialect` is a SQLGlot dialect, by
    default "duckdb". The audit is brought up to date first. The file is not differentially private.
    """
    from icu_fairness.commands.export.command import export_model

    with open_study(Path(folder), progress) as (study, workspace):
        return export_model(study, workspace, model, Path(out), dialect, progress)


def check(folder: StrPath, progress: ProgressCallback = discard_progress) -> "CheckResult":
    """Report every error that would stop an audit of the study in `folder`, without training or publishing."""
    from icu_fairness.commands.check import check_study

    with open_study(Path(folder), progress) as (study, workspace):
        return check_study(study, workspace, progress)


def release(
    folder: StrPath, epsilon: float, out: Path, progress: ProgressCallback = discard_progress
) -> tuple[str, Decimal]:
    """Write an `epsilon`-differentially private model to `out`, and return its guarantee and the remaining budget."""
    from icu_fairness.commands.release import release_model

    with open_study(Path(folder), progress) as (study, workspace):
        model, remaining_budget = release_model(study, workspace, epsilon, out, progress)
    return model.guarantee, remaining_budget
