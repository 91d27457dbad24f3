"""Run the data quality checks on rows that have passed the schema. A check gives a blocking issue or a warning."""

from icu_fairness.cohort.batches import partition_into_batches, select_comparable_columns
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.cohort.validation.blocking_issues import BlockingIssue, raise_unless_accepted
from icu_fairness.cohort.validation.drift import detect_column_drift, detect_file_drift
from icu_fairness.cohort.validation.integrity import detect_shared_patient_identifier
from icu_fairness.cohort.validation.plausibility import (
    check_excluded_events,
    check_plausibility,
    check_score_discrimination,
)
from icu_fairness.cohort.validation.recoding import detect_recodings, detect_swapped_outcome_codes
from icu_fairness.cohort.validation.unit_changes import detect_unit_changes
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, IndexArray
from icu_fairness.types.messages import Message
from icu_fairness.types.patient_data import LabelledStays


def run_quality_checks(
    merged: MergedRows,
    all_stays: LabelledStays,
    is_pending: BoolArray,
    row_order: IndexArray,
    labelled: LabelledStays,
    study: Study,
) -> list[Message]:
    """Raise the blocking issues that `study` does not accept, and return the warnings.

    `all_stays` and `is_pending` are aligned with `merged.rows`, and rare groups are not yet collapsed. `row_order`
    sorts those rows independently of their order in the files. `labelled` is the cohort's stays with an outcome.
    """
    rows, provenance, stays, y_true = merged.rows, merged.provenance, all_stays.stays, all_stays.y_true
    partitionings = partition_into_batches(provenance, stays, row_order)
    columns = select_comparable_columns(rows, stays, study)
    score_results = list(check_score_discrimination(labelled, provenance, study))
    issues = [
        *detect_unit_changes(partitionings, columns, y_true, provenance),
        *detect_recodings(partitionings, columns, provenance),
        *detect_swapped_outcome_codes(partitionings, y_true, ~y_true & ~is_pending, study.cohort.outcome, provenance),
        *detect_shared_patient_identifier(stays.patient_index, provenance, study),
        *(result for result in score_results if isinstance(result, BlockingIssue)),
    ]
    return [
        *raise_unless_accepted(issues, study.accept),
        *(result for result in score_results if isinstance(result, Message)),
        *check_plausibility(rows, stays, y_true, labelled.stays.groups, study),
        *check_excluded_events(merged.excluded_outcomes, labelled.y_true, study),
        *(warning for profiles in merged.file_profiles for warning in detect_file_drift(profiles)),
        *detect_column_drift(partitionings, rows, columns, y_true, ~is_pending, provenance, study),
    ]
