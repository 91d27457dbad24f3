"""The assets `features`, `mitigated_attribute` and `correction_targets`, and one for each score and each method."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import dagster as dg

from icu_fairness.mitigations.features import EncodedFeatures
from icu_fairness.mitigations.registry import load_method
from icu_fairness.mitigations.runner import ModelOutput
from icu_fairness.orchestration.data_versions import get_config_asset_key
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.redaction import redact_exceptions
from icu_fairness.orchestration.resources import StudyRun
from icu_fairness.pipeline import dag, preconditions, stages
from icu_fairness.report.i18n import tr, use_locale
from icu_fairness.report.messages import fill_text_fields
from icu_fairness.types.conditions import CorrectionTargets
from icu_fairness.types.event import Event
from icu_fairness.types.patient_data import Cohort, Split
from icu_fairness.types.result import format_intersection_name

_ASSET_GROUP_BY_STAGE = {
    "baseline": "unmitigated",
    "pre": "pre_processing",
    "in": "in_processing",
    "post": "post_processing",
}
# For the asset descriptions: the definitions are not reloaded when `cohort.event` changes.
_GENERIC_EVENT = Event(name="event", plural="events", others="other stays")
_FITTED_CHECK_NAME = "fitted"
_FITTED_CHECK_DESCRIPTION = (
    "Could the method be fitted? It is an error if it failed, and a warning if it was skipped. The audit goes on "
    "without it."
)


@dg.asset(
    deps=[get_config_asset_key(dag.FEATURES)],
    group_name="cohort",
    kinds={"scikitlearn"},
    code_version=dag.FEATURES.code_version,
)
@redact_exceptions
def features(
    context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun], split: Split
) -> dg.MaterializeResult[EncodedFeatures]:
    """One row per stay, as numbers: imputed, scaled and pooled by the training set's statistics alone."""
    result = run.artifacts.get_or_compute("features", lambda: stages.encode_features(split, run.study))
    preconditions.check_audited_method_applies(result, run.study)
    trainable_groups = [
        f"{name}: {', '.join(encoder.trainable_groups)}" for name, encoder in result.input_encoders.items()
    ]
    metadata = {
        "features": len(run.study.cohort.features),
        "columns": result.training.inputs.matrix.shape[1],
        "groups_to_learn_from": dg.MetadataValue.text("; ".join(trainable_groups)),
    }
    return run.build_result("features", result, metadata)


def build_score_asset(score: str, asset_name: str) -> dg.AssetsDefinition:
    @dg.asset(
        name=asset_name,
        deps=[get_config_asset_key(dag.SCORES)],
        group_name="unmitigated",
        code_version=dag.SCORES.code_version,
    )
    @redact_exceptions
    def score_flags(
        context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun], cohort: Cohort, split: Split
    ) -> dg.MaterializeResult[ModelOutput]:
        """One flag per stay, from a score that the hospital already computes."""
        output = run.artifacts.get_or_compute(asset_name, lambda: stages.apply_score(score, cohort, split, run.study))
        return run.build_result(asset_name, output, {"threshold": output.run.summary.threshold})

    return score_flags


def build_mitigated_attribute_asset(layout: GraphLayout) -> dg.AssetsDefinition:
    name = dag.MITIGATED_ATTRIBUTE.name

    @dg.asset(
        name=name,
        deps=[get_config_asset_key(dag.METRICS), *layout.nodes[name].inputs],
        group_name="unmitigated",
        code_version=dag.MITIGATED_ATTRIBUTE.code_version,
    )
    @redact_exceptions
    def mitigated_attribute(
        context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun]
    ) -> dg.MaterializeResult[str]:
        """The attribute that the methods adjust for: the one by which the audited model fails, or else the first."""
        attribute = run.artifacts.get_or_compute(
            name, lambda: stages.choose_mitigated_attribute(run.audited_model, run.study)
        )
        return run.build_result(name, attribute, {"attribute": dg.MetadataValue.text(attribute)})

    return mitigated_attribute


def build_correction_targets_asset(layout: GraphLayout) -> dg.AssetsDefinition:
    name = dag.CORRECTION_TARGETS.name

    @dg.asset(
        name=name,
        deps=[get_config_asset_key(dag.METRICS), *layout.nodes[name].inputs],
        group_name="unmitigated",
        code_version=dag.CORRECTION_TARGETS.code_version,
    )
    @redact_exceptions
    def correction_targets(
        context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun]
    ) -> dg.MaterializeResult[CorrectionTargets]:
        """Where `multicalibration` looks for wrong risks: the failed attributes, their intersections and subgroups."""
        targets = run.artifacts.get_or_compute(
            name, lambda: stages.choose_correction_targets(run.audited_model, run.study)
        )
        attributes = dg.MetadataValue.text("; ".join(map(format_intersection_name, targets.attribute_sets)))
        return run.build_result(name, targets, {"attributes": attributes, "subgroups": len(targets.subgroups)})

    return correction_targets


def build_method_assets(layout: GraphLayout) -> list[dg.AssetsDefinition]:
    """Build up to two multi-assets: the methods that are fitted before the gate, and the others, in parallel."""
    other_methods = [name for name in layout.list_stage_assets(dag.MODELS) if name not in layout.pre_gate_methods]
    return [
        _build_methods_multi_asset(op_name, {name: layout.nodes[name].inputs for name in method_names})
        for op_name, method_names in (("first_models", layout.pre_gate_methods), ("models", other_methods))
        if method_names
    ]


def _build_methods_multi_asset(op_name: str, inputs_by_method: dict[str, tuple[str, ...]]) -> dg.AssetsDefinition:
    all_inputs = {source for sources in inputs_by_method.values() for source in sources}
    upstream_assets = all_inputs - {"features", *inputs_by_method}
    config_key = get_config_asset_key(dag.MODELS)

    @dg.multi_asset(
        name=op_name,
        outs={name: _build_method_output(name) for name in inputs_by_method},
        deps=[config_key, *sorted(upstream_assets)],
        internal_asset_deps={
            name: {config_key, *map(dg.AssetKey, sources)} for name, sources in inputs_by_method.items()
        },
        check_specs=[
            dg.AssetCheckSpec(_FITTED_CHECK_NAME, asset=name, description=_FITTED_CHECK_DESCRIPTION)
            for name in inputs_by_method
        ],
        can_subset=True,
    )
    @redact_exceptions
    def models(
        context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun], features: EncodedFeatures
    ) -> Iterator[Any]:
        selected_names = [name for name in inputs_by_method if dg.AssetKey(name) in context.selected_asset_keys]
        stale_names = [name for name in selected_names if not run.artifacts.is_fresh(name)]
        checked_names = {check.asset_key.to_user_string() for check in context.selected_asset_check_keys}
        run.report_fit_progress()
        with closing(_fit_methods_lazily(stale_names, features, run)) as fits:
            for name in inputs_by_method:
                if name in selected_names:
                    output = next(fits) if name in stale_names else run.artifacts.load_value(name)
                    yield _build_method_result(output, context, run)
                if name in checked_names:
                    yield _build_fitted_check(run.artifacts.load_value(name))

    return models


def _build_method_output(name: str) -> dg.AssetOut:
    method = load_method(name)
    with use_locale(_GENERIC_EVENT):
        description = f"{tr(method.label)}. {tr(method.description)}"
    return dg.AssetOut(
        dagster_type=ModelOutput,
        description=description,
        group_name=_ASSET_GROUP_BY_STAGE[method.stage],
        code_version=dag.MODELS.code_version,
        is_required=False,
    )


def _fit_methods_lazily(
    names: list[str], features: EncodedFeatures, run: StudyRun
) -> Generator[ModelOutput, None, None]:
    """Yield the output of each method in `names`, in order. No fit starts until the first output is requested."""
    nodes = run.artifacts.state.nodes
    sources = {source for name in names for source in nodes[name].inputs}
    base_names = sources - {"features", dag.MITIGATED_ATTRIBUTE.name, dag.CORRECTION_TARGETS.name, *names}
    base_outputs = [run.artifacts.load_value(name) for name in base_names]
    study = run.mitigation_study if dag.MITIGATED_ATTRIBUTE.name in sources else run.study
    if dag.CORRECTION_TARGETS.name in sources:
        targets, split = map(run.artifacts.load_value, (dag.CORRECTION_TARGETS.name, dag.SPLIT.name))
        features = features.with_correction_targets(targets, split)
    methods = [load_method(name) for name in names]
    yield from stages.fit_methods(methods, features, base_outputs, study, run.get_workers())


def _build_method_result(
    output: ModelOutput, context: dg.AssetExecutionContext, run: StudyRun
) -> dg.MaterializeResult[Any]:
    run.report_fit_progress(output.name)
    preconditions.check_audited_model_fitted(output, run.study)
    summary = fill_text_fields(output.run.summary)
    if summary.status == "failed":
        context.log.error(f"{summary.name} failed: {summary.reason}. The audit goes on without it.")
    metadata = summary.model_dump(include={"status", "reason", "threshold"}, exclude_none=True)
    if output.fit_result and output.fit_result.baseline_fits:
        metadata |= output.fit_result.baseline_fits.parameters
    return run.build_result(output.name, output, metadata)


def _build_fitted_check(output: ModelOutput) -> dg.AssetCheckResult:
    """Flag a failed or skipped method, which is still materialized because `metrics` needs its reason."""
    summary = fill_text_fields(output.run.summary)
    return dg.AssetCheckResult(
        asset_key=output.name,
        check_name=_FITTED_CHECK_NAME,
        passed=summary.status == "ok",
        severity=dg.AssetCheckSeverity.WARN if summary.status == "skipped" else dg.AssetCheckSeverity.ERROR,
        metadata=summary.model_dump(include={"status", "reason"}, exclude_none=True),
    )
