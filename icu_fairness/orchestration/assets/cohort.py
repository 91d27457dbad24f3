"""The assets `cohort`, with its schema and checks, and `split`."""

import dagster as dg
import pandas as pd
import pandera.pandas as pa

from icu_fairness.cohort.split import FOLD_COUNT
from icu_fairness.cohort.validation.schema import IN_RANGE_CHECK, IS_IN_CHECK, NUMBER_DTYPE, build_cohort_schema
from icu_fairness.cohort.validation.schema_checks import CHECK_DESCRIPTIONS
from icu_fairness.evaluation.cohort_profile import count_split_stays
from icu_fairness.orchestration.data_versions import get_config_asset_key
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.metadata import render_table_with_legend
from icu_fairness.orchestration.redaction import redact_exceptions
from icu_fairness.orchestration.resources import StudyRun
from icu_fairness.pipeline import cohort_sizes, dag, preconditions, stages
from icu_fairness.pipeline.executors import start_local_workers
from icu_fairness.pipeline.ingestion.delivery_warnings import (
    WARNING_CHECK_DESCRIPTIONS,
    detect_overdue_extracts,
    group_warnings_by_check,
)
from icu_fairness.report.messages import render_messages
from icu_fairness.report.tables import build_attrition_table
from icu_fairness.types.messages import Message
from icu_fairness.types.patient_data import Cohort, Split
from icu_fairness.types.progress import COHORT_TASK, ProgressUpdate

_ATTRITION_LEGEND = (
    "A row is repeated if it copies one with the same key in its extract, and replaced if a later extract has its key. "
    "Where small groups are protected, counts are rounded or withheld."
)


def build_cohort_asset(layout: GraphLayout) -> dg.AssetsDefinition:
    @dg.asset(
        deps=[*layout.raw_assets, get_config_asset_key(dag.COHORT)],
        group_name="cohort",
        kinds={"duckdb", "pandera"},
        code_version=dag.COHORT.code_version,
        check_specs=[
            dg.AssetCheckSpec(name, asset="cohort", description=text)
            for name, text in (CHECK_DESCRIPTIONS | WARNING_CHECK_DESCRIPTIONS).items()
        ],
    )
    @redact_exceptions
    def cohort(context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun]) -> dg.MaterializeResult[Cohort]:
        """One row per stay, merged by the study's SQL and validated. Analysts can read it in store/cohort.duckdb."""
        run.progress(ProgressUpdate(COHORT_TASK))
        study, state = run.study, run.artifacts.state
        if run.list_pending_fits():
            start_local_workers(study)
        extract_warnings = [*run.delivery_warnings, *detect_overdue_extracts(state)]
        result = run.artifacts.get_or_compute("cohort", lambda: _build_and_publish_cohort(run))
        warnings = extract_warnings + result.notes
        metadata = {
            "dagster/column_schema": _build_table_schema(build_cohort_schema(study), result.labelled.stays.features),
            "flow": render_table_with_legend(
                build_attrition_table(cohort_sizes.suppress_attrition_counts(result, study)), _ATTRITION_LEGEND
            ),
            "notes": dg.MetadataValue.text("\n".join(render_messages(warnings)) or "None."),
            "synthetic": study.synthetic,
        }
        checks = [dg.AssetCheckResult(check_name=name, passed=True) for name in CHECK_DESCRIPTIONS]
        checks += [_build_warning_check(name, messages) for name, messages in group_warnings_by_check(warnings).items()]
        return run.build_result("cohort", result, metadata, check_results=checks)

    return cohort


def _build_and_publish_cohort(run: StudyRun) -> Cohort:
    """Build the cohort in a temporary database, which replaces store/cohort.duckdb only if the cohort is valid."""
    with run.artifacts.publish_file("cohort") as database_path:
        merged_rows = stages.merge_tables(list(run.artifacts.state.raw_files.values()), run.study, database_path)
        cohort = stages.make_cohort(merged_rows, run.study)
        # DuckDB could not open the new file beside a write-ahead log left by an analyst's connection.
        run.workspace.prepare_path(f"{dag.COHORT.published_filename}.wal").unlink(missing_ok=True)
    return cohort


def _build_warning_check(name: str, warnings: list[Message]) -> dg.AssetCheckResult:
    metadata = {"found": dg.MetadataValue.text("\n".join(render_messages(warnings)))} if warnings else {}
    return dg.AssetCheckResult(
        check_name=name, passed=not warnings, severity=dg.AssetCheckSeverity.WARN, metadata=metadata
    )


def _build_table_schema(schema: pa.DataFrameSchema, features: pd.DataFrame) -> dg.TableSchema:
    """Convert `schema` for the UI. The schema lets a feature be numeric or text, so its type comes from `features`."""
    type_by_feature = {name: NUMBER_DTYPE if feature.dtype == float else "text" for name, feature in features.items()}
    columns = [
        dg.TableColumn(
            name,
            type=str(column.dtype or type_by_feature.get(name, "any")),
            description=column.description,
            constraints=dg.TableColumnConstraints(
                nullable=column.nullable,
                unique=column.unique,
                other=[str(check.error) for check in column.checks if check.name in (IN_RANGE_CHECK, IS_IN_CHECK)],
            ),
        )
        for name, column in schema.columns.items()
    ]
    return dg.TableSchema(columns)


@dg.asset(
    deps=[get_config_asset_key(dag.SPLIT)], group_name="cohort", kinds={"pandas"}, code_version=dag.SPLIT.code_version
)
@redact_exceptions
def split(
    context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun], cohort: Cohort
) -> dg.MaterializeResult[Split]:
    """One row per stay with a known outcome, in the training set or the test set. No patient is in both."""
    preconditions.check_study_matches_cohort(cohort, run.study)
    if "privacy_curve" in run.list_pending_fits():
        run.start_privacy_curve(cohort)  # the workers would otherwise be idle until the features are encoded
    result = run.artifacts.get_or_compute("split", lambda: stages.make_split(cohort, run.study))
    # No event count: the metrics stage's disclosure control decides which stays that total may include.
    counts = {
        name: cohort_sizes.suppress_small_count(count, run.study)
        for name, count in count_split_stays(cohort, result).items()
    }
    count_metadata = {name: "withheld" if count is None else count for name, count in counts.items()}
    return run.build_result("split", result, count_metadata | {"by": run.study.audit.split, "folds": FOLD_COUNT})
