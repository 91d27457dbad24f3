"""The `check` command: validate a study and its data without training or publishing, and report every error."""

import math
from dataclasses import dataclass

from icu_fairness.errors import ErrorCollector
from icu_fairness.evaluation.gate.equivalence_test import round_to_1_significant_digit
from icu_fairness.evaluation.gate.sample_size import estimate_required_events_per_group
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.mitigations.registry import select_methods
from icu_fairness.pipeline import preconditions, stages
from icu_fairness.pipeline.cohort_sizes import CohortSizes, compute_publishable_sizes
from icu_fairness.pipeline.ingestion.delivery_warnings import list_terminal_only_warnings
from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.pipeline.ingestion.scratch import ScratchLoader, open_scratch_loader
from icu_fairness.pipeline.ingestion.snapshots import check_snapshots
from icu_fairness.pipeline.staleness import StudyState, read_study_state
from icu_fairness.report.i18n import tr
from icu_fairness.report.messages import render_messages
from icu_fairness.storage.quarantine import write_rejected_rows
from icu_fairness.storage.workspace import RawFile, Workspace
from icu_fairness.study import Study
from icu_fairness.types.patient_data import Cohort
from icu_fairness.types.progress import COHORT_TASK, ProgressCallback, ProgressUpdate


@dataclass(frozen=True)
class CheckResult:
    """What `check` reports. An audit can run if `errors` is empty."""

    errors: list[str]
    notes: list[str]
    sizes: CohortSizes | None  # None when no cohort can be built
    sample_size_warning: str | None  # set if there are too few events for the gate to pass


def check_study(study: Study, workspace: Workspace, progress: ProgressCallback) -> CheckResult:
    """Run the stages that precede the first fit, and collect their errors. The caller must hold the workspace lock."""
    error_collector, notes, sizes = ErrorCollector(), [], None
    with error_collector.collect_errors():
        select_methods(study)
    has_valid_methods = not error_collector.errors
    with error_collector.collect_errors(), open_scratch_loader(workspace) as scratch_loader:
        refresh_query_results(study, workspace, progress)
        state = read_study_state(study, workspace)
        notes += render_messages([*state.deliveries.notes, *list_terminal_only_warnings(state)])
        files = _load_readable_files(state, scratch_loader, error_collector, progress)
        if {file.table for file in files} < set(study.tables):
            notes.append("The cohort was not checked, since that needs a readable delivery of every table.")
        else:
            if len(files) < len(state.raw_files):
                notes.append("The cohort was checked without the extracts that have a problem.")
            progress(ProgressUpdate(COHORT_TASK))
            with error_collector.collect_errors():
                notes += render_messages(check_snapshots(state, files))
            cohort = stages.make_cohort(scratch_loader.merge_tables(list(files.values()), study), study)
            notes += render_messages(cohort.notes)
            sizes = _check_cohort(cohort, study, has_valid_methods, error_collector)
            notes += render_messages(sizes.notes)
    errors = [message for _, message in write_rejected_rows(error_collector, workspace)]
    return CheckResult(errors, notes, sizes, _build_sample_size_warning(sizes) if sizes else None)


def _load_readable_files(
    state: StudyState, scratch_loader: ScratchLoader, error_collector: ErrorCollector, progress: ProgressCallback
) -> dict[ExtractFile, RawFile]:
    """Return the raw files of the extracts that have no unreadable file, and collect the errors of the others.

    Files that are not loaded yet go to `scratch_loader`, so that store/ still matches Dagster's materializations.
    """
    loaded_files, errors_by_file = scratch_loader.load_files(state.unloaded_files, state.study, progress)
    for error in errors_by_file.values():
        error_collector.add_error(error)
    failed_extracts = {file.extract for file in errors_by_file}
    return {
        file: raw_file
        for file, raw_file in (state.raw_files | loaded_files).items()
        if file.extract not in failed_extracts
    }


def _check_cohort(
    cohort: Cohort, study: Study, has_valid_methods: bool, error_collector: ErrorCollector
) -> CohortSizes:
    study_matches_cohort = False
    with error_collector.collect_errors():
        preconditions.check_study_matches_cohort(cohort, study)
        study_matches_cohort = True
    split = stages.make_split(cohort, study)
    if has_valid_methods and study.audited_model_name not in study.scores:
        with error_collector.collect_errors():
            preconditions.check_audited_method_applies(stages.encode_features(split, study), study)
    if not study_matches_cohort:  # an intersection may have too many groups, so count the single attributes only
        study = study.model_copy(update={"audit": study.audit.model_copy(update={"intersections": []})})
    return compute_publishable_sizes(cohort, split, study)


def _build_sample_size_warning(sizes: CohortSizes) -> str | None:
    """Return a warning, unless some recall gap's margin of error is below `tolerances.recall_gap`.

    `sizes` has passed disclosure control, so the warning reveals no suppressed count.
    """
    study = sizes.study
    groups = [group for group in sizes.groups if group.attribute in study.groups]
    min_margin = min((group.recall_gap_margin or math.inf for group in groups), default=math.inf)
    if min_margin < study.tolerances.recall_gap:
        return None
    event_noun = tr("{Events}").lower()
    required_event_count = round_to_1_significant_digit(estimate_required_events_per_group(study))
    # A gap needs two groups, so an attribute's second largest event count limits its precision.
    second_largest_counts = [
        sorted([0, 0, *(group.judged_deaths or 0 for group in groups if group.attribute == name)])[-2]
        for name in study.groups
    ]
    if available_event_count := max(second_largest_counts):
        available_text = f"and the best pair of groups has about {available_event_count:,} in its smaller one"
        remedy_text = f"about {math.ceil(required_event_count / available_event_count)} times as many stays"
    else:
        available_text = "and no two groups have enough even to be counted"
        remedy_text = "many more stays"
    return (
        f"There are too few {event_noun} for a verdict. The audit will run, but its gate will be undecided unless a "
        f"gap is very large. A pass needs about {required_event_count:,} {event_noun} in each group, {available_text}. "
        f"What would help: {remedy_text}, from earlier years, other wards or other hospitals; fewer and larger groups; "
        "or a more common outcome."
    )
