"""Release a differentially private model. Nothing in the Dagster graph calls this, so no run can spend the budget."""

import math
from decimal import Decimal
from pathlib import Path

from icu_fairness.commands.audit import refresh_cohort
from icu_fairness.errors import InputError
from icu_fairness.privacy.artifact import ReleasedModel
from icu_fairness.privacy.model import (
    build_private_training_data,
    build_public_inputs,
    fit_private_model,
    split_train_test,
)
from icu_fairness.storage import ledger
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import Workspace, check_output_writable
from icu_fairness.study import Study
from icu_fairness.types.patient_data import Cohort
from icu_fairness.types.progress import ProgressCallback, ProgressUpdate

_MIN_EPSILON, _MAX_EPSILON = 0.001, 100


def _check_release_preconditions(study: Study, workspace: Workspace, epsilon: float, output_path: Path) -> None:
    """Run the checks that need no patient data: the range of `epsilon`, the bounds, `output_path` and the budget."""
    if not (math.isfinite(epsilon) and _MIN_EPSILON <= epsilon <= _MAX_EPSILON):
        raise InputError(f"Epsilon must be a number from {_MIN_EPSILON} to {_MAX_EPSILON}. Nothing was charged.")
    build_public_inputs(study)
    check_output_writable(output_path, workspace)
    if output_path.exists():
        raise InputError(
            f"{output_path} exists, and may be a release that was charged to the budget. Give another --out."
        )
    assert study.privacy is not None
    ledger.check_remaining_budget(ledger.list_charges(workspace), epsilon, study.privacy.budget)


def release_model(
    study: Study, workspace: Workspace, epsilon: float, output_path: Path, progress: ProgressCallback
) -> tuple[ReleasedModel, Decimal]:
    """Charge `epsilon` to the ledger, write the model to `output_path`, and return it with the remaining budget."""
    _check_release_preconditions(study, workspace, epsilon, output_path)
    cohort: Cohort = refresh_cohort(study, workspace, progress).load_value("cohort")
    progress(ProgressUpdate("Fitting the private model"))
    assert study.privacy is not None
    train_stays, _ = split_train_test(cohort, study)
    patient_count = len(cohort.patient_random_draw)
    training_data = build_private_training_data(build_public_inputs(study), train_stays, patient_count, study)
    remaining_budget = ledger.charge_budget(workspace, epsilon, study.privacy.budget, output_path)
    unit = "patient, with all of their stays" if study.cohort.patient else "stay (the study names no patient column)"
    model = ReleasedModel(
        **dict(fit_private_model(training_data, epsilon)),
        study=study.name,
        synthetic=study.synthetic,
        epsilon=epsilon,
        patients=training_data.patient_count,
        guarantee=(
            f"Everything in this file is {epsilon:g}-differentially private (delta 0) against replacing one {unit}. "
            "The number of patients, the bounds and the categories are taken as public. Other releases from the "
            "same patients add their epsilon to this one."
        ),
    )
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(model.model_dump_json(indent=1), encoding="utf-8")
    return model, remaining_budget
