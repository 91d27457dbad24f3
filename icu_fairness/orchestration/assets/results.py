"""The assets `metrics`, `predictions`, `privacy_curve` and `report`."""

from datetime import UTC, datetime, timedelta

import dagster as dg
import pandas as pd

from icu_fairness.mitigations.runner import ModelOutput
from icu_fairness.orchestration.asset_checks import build_check_results, build_check_specs
from icu_fairness.orchestration.data_versions import REPORT_CONFIG_KEY, get_config_asset_key
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.metadata import convert_numbers_to_text, render_methods_table, render_table_with_legend
from icu_fairness.orchestration.reconciliation import list_asset_keys
from icu_fairness.orchestration.redaction import redact_exceptions
from icu_fairness.orchestration.resources import StudyRun
from icu_fairness.orchestration.retention import expire_runs
from icu_fairness.orchestration.standalone.report_files import REPORTS_URL_PATH, get_report_url
from icu_fairness.pipeline import dag, publishing, stages
from icu_fairness.pipeline.cache_keys import compute_code_fingerprint
from icu_fairness.pipeline.predictions import predict_pending
from icu_fairness.pipeline.privacy_curve import PrivacyCurve
from icu_fairness.report.dagster_metadata import collect_tracked_metrics, render_verdict_images
from icu_fairness.report.messages import fill_text_fields, render_messages
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.report.tables import build_privacy_table
from icu_fairness.types.patient_data import Cohort, Split
from icu_fairness.types.progress import MEASURING_TASK, REPORTING_TASK, ProgressUpdate
from icu_fairness.types.result import Findings

_PRIVACY_CURVE_LEGEND = (
    "Each figure is the median of several fits, on the test patients. A smaller epsilon is more private."
)
_PRIVACY_CHECK_DESCRIPTION = "Could the curve be made? It is an error if it failed. The audit goes on without it."


def _build_model_inputs(layout: GraphLayout) -> dict[str, dg.AssetIn]:
    return {name: dg.AssetIn(dagster_type=ModelOutput) for name in layout.model_assets}


def build_metrics_asset(layout: GraphLayout) -> dg.AssetsDefinition:
    model_inputs = _build_model_inputs(layout)

    @dg.asset(
        ins=model_inputs,
        deps=[get_config_asset_key(dag.METRICS), *layout.list_stage_assets(dag.MITIGATED_ATTRIBUTE)],
        group_name="results",
        code_version=dag.METRICS.code_version,
        check_specs=build_check_specs(layout.checked_gaps),
    )
    @redact_exceptions
    def metrics(
        context: dg.AssetExecutionContext,
        run: dg.ResourceParam[StudyRun],
        cohort: Cohort,
        split: Split,
        **models: ModelOutput,
    ) -> dg.MaterializeResult[Findings]:
        """One row per model, group and metric, with its interval and verdict. Small groups are already protected."""
        run.progress(ProgressUpdate(MEASURING_TASK))
        outputs = [models[name] for name in model_inputs]
        findings = run.artifacts.get_or_compute(
            "metrics",
            lambda: stages.make_findings(
                cohort,
                split,
                run.audited_model,
                outputs,
                lambda is_randomized: _get_or_compute_cross_fits(outputs, run, is_randomized),
                run.mitigation_study,
            ),
        )
        rendered_findings = fill_text_fields(findings)
        metadata = {
            "table": render_methods_table(rendered_findings),
            "gate": findings.gate,
            "gate_passed": findings.gate_passed,
            "synthetic": run.study.synthetic,
        }
        return run.build_result("metrics", findings, metadata, check_results=build_check_results(rendered_findings))

    return metrics


def _get_or_compute_cross_fits(outputs: list[ModelOutput], run: StudyRun, is_randomized: bool) -> stages.CrossFits:
    cross_fits = run.artifacts.get_or_compute(
        dag.CROSS_FIT_NODES[is_randomized],
        lambda: stages.compute_cross_fits(
            outputs, run.artifacts.load_value("features"), run.mitigation_study, run.get_workers(), is_randomized
        ),
    )
    run.artifacts.save_value(dag.CROSS_FIT_NODES[is_randomized], cross_fits)
    return cross_fits


def build_predictions_asset(layout: GraphLayout) -> dg.AssetsDefinition:
    model_inputs = _build_model_inputs(layout)

    @dg.asset(ins=model_inputs, group_name="results", kinds={"parquet"}, code_version=dag.PREDICTIONS.code_version)
    @redact_exceptions
    def predictions(
        context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun], cohort: Cohort, **models: ModelOutput
    ) -> dg.MaterializeResult[pd.DataFrame]:
        """One row per pending stay and model, with its risk and flag. It is patient data, and stays in store/."""
        outputs = [models[name] for name in model_inputs]

        def predict_and_publish() -> pd.DataFrame:
            table = predict_pending(cohort, outputs)
            with run.artifacts.publish_file("predictions") as temporary_path:
                table.to_parquet(temporary_path, index=False)
            return table

        metadata = {
            "file": dg.MetadataValue.path(run.workspace.prepare_path(str(dag.PREDICTIONS.published_filename))),
            "models": sum(output.fit_result is not None for output in outputs),
        }
        table = run.artifacts.get_or_compute("predictions", predict_and_publish)
        return run.build_result("predictions", table, metadata)

    return predictions


@dg.asset(
    deps=[get_config_asset_key(dag.PRIVACY_CURVE)],
    group_name="results",
    code_version=dag.PRIVACY_CURVE.code_version,
    check_specs=[dg.AssetCheckSpec("fitted", asset="privacy_curve", description=_PRIVACY_CHECK_DESCRIPTION)],
    op_tags={"dagster/priority": -1},  # a worker computes it in the background, so wait for it last
)
@redact_exceptions
def privacy_curve(
    context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun], cohort: Cohort
) -> dg.MaterializeResult[PrivacyCurve]:
    """One row per epsilon: what differential privacy would cost. It is a simulation, which spends no budget."""
    curve = run.artifacts.get_or_compute("privacy_curve", lambda: run.start_privacy_curve(cohort)())
    notes = render_messages(curve.notes)
    for note in notes:
        context.log.error(note)
    metadata = {
        "curve": render_table_with_legend(build_privacy_table(curve.findings), _PRIVACY_CURVE_LEGEND),
        "notes": dg.MetadataValue.text("\n".join(notes) or "None."),
    }
    check = dg.AssetCheckResult(passed=not notes, metadata={"reason": " ".join(notes)} if notes else {})
    return run.build_result("privacy_curve", curve, metadata, check_results=[check])


def build_report_asset(layout: GraphLayout) -> dg.AssetsDefinition:
    curve_inputs = {name: dg.AssetIn(dagster_type=PrivacyCurve) for name in layout.list_stage_assets(dag.PRIVACY_CURVE)}

    @dg.asset(
        ins=curve_inputs,
        deps=[REPORT_CONFIG_KEY, "split"],  # `split` validates the study, so its failure must block the report
        group_name="results",
        kinds={"html"},
        code_version=compute_code_fingerprint(),
    )
    @redact_exceptions
    def report(
        context: dg.AssetExecutionContext,
        run: dg.ResourceParam[StudyRun],
        metrics: Findings,
        **curves: PrivacyCurve,
    ) -> dg.MaterializeResult:  # type: ignore[type-arg]
        """The audit, in its own directory of reports/. The same data, study and code add no second audit."""
        run.progress(ProgressUpdate(REPORTING_TASK))
        state, workers = run.artifacts.state, run.get_chart_workers()
        assert state.expected_provenance is not None
        wait_for_chart = workers.submit_task(render_verdict_images, metrics, run.study.cohort.event)
        is_new = state.is_audit_due or run.is_forced
        if is_new:
            curve = curves.get("privacy_curve", PrivacyCurve())
            notes = [*run.delivery_warnings, *metrics.notes_codes]
            findings = metrics.model_copy(update={"notes_codes": notes})
            result = publishing.publish_audit(findings, curve, state.expected_provenance, run.study, run.workspace)
        else:
            result = publishing.restore_latest_reports(run.workspace)
        run.artifacts.evict_unused_files()
        expiry_time = datetime.now(UTC) - timedelta(days=run.study.schedule.keep_days)
        expire_runs(run.instance, list_asset_keys(layout), expiry_time)
        publishing.compress_old_audits(run.workspace, expiry_time)
        tracked_metrics, last_report = collect_tracked_metrics(result), run.get_latest_materialization("report")
        if last_report and last_report.metadata.get("audit_id") == dg.MetadataValue.text(result.audit_id):
            tracked_metrics = convert_numbers_to_text(tracked_metrics)  # one plotted point per audit
        return dg.MaterializeResult(
            data_version=dg.DataVersion(state.expected_provenance.fingerprint),
            metadata={
                "report": dg.MetadataValue.url(get_report_url(result.audit_id)),
                "all_audits": dg.MetadataValue.url(REPORTS_URL_PATH),
                "headline": dg.MetadataValue.md(build_english_summary(result).to_markdown()),
                "table": render_methods_table(result),
                "chart": dg.MetadataValue.md(wait_for_chart()),
                "file": dg.MetadataValue.path(run.workspace.reports_directory / result.audit_id / "report.html"),
                "notes": dg.MetadataValue.text("\n".join(result.notes) or "None."),
                "audit_id": result.audit_id,
                "gate": result.gate,
                "new_audit": is_new,
                **tracked_metrics,
            },
        )

    return report
