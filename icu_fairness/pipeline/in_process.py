"""Run the DAG in the calling process, without Dagster or the stage cache."""

from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

from icu_fairness.cohort.merge import MergedRows
from icu_fairness.evaluation.model_evaluation import AuditedModel
from icu_fairness.mitigations.registry import load_method
from icu_fairness.mitigations.runner import ModelOutput
from icu_fairness.pipeline import dag, preconditions, stages
from icu_fairness.pipeline.executors import Executor
from icu_fairness.study import Study
from icu_fairness.types.result import Findings

if TYPE_CHECKING:
    from icu_fairness.mitigations.custom_learner import CustomLearner


def audit_rows(
    merged_rows: MergedRows, study: Study, custom_learner: "CustomLearner | None" = None
) -> tuple[Findings, list[ModelOutput]]:
    """Audit `merged_rows`. Return the findings and every model's output."""
    runner = _StageRunner(merged_rows, study, custom_learner)
    nodes = dag.select_required_steps(dag.build_dag(study), dag.METRICS.name)
    for stage, node_names in groupby(nodes, key=lambda name: nodes[name].stage):
        runner.run_stage(stage, list(node_names))
    return runner.values[dag.METRICS.name], runner.list_model_outputs()


class _StageRunner:
    """Runs each stage on its inputs, and holds the results in `values` by node name."""

    def __init__(self, merged_rows: MergedRows, study: Study, custom_learner: "CustomLearner | None") -> None:
        self._merged_rows, self._study, self._custom_learner = merged_rows, study, custom_learner
        self._executor = Executor()
        self.values: dict[str, Any] = {}

    def run_stage(self, stage: dag.Stage, node_names: list[str]) -> None:
        """Compute `node_names`, which are consecutive nodes of `stage`."""
        values, study = self.values, self._study
        match stage:
            case dag.COHORT:
                values["cohort"] = stages.make_cohort(self._merged_rows, study)
                preconditions.check_study_matches_cohort(values["cohort"], study)
            case dag.SPLIT:
                values["split"] = stages.make_split(values["cohort"], study)
            case dag.FEATURES:
                values["features"] = stages.encode_features(values["split"], study, self._custom_learner)
                preconditions.check_audited_method_applies(values["features"], study)
            case dag.SCORES:
                for score in study.scores:
                    output = stages.apply_score(score, values["cohort"], values["split"], study)
                    values[dag.get_model_node_name(score, study)] = output
            case dag.MODELS:
                self._fit_methods(node_names)
            case dag.MITIGATED_ATTRIBUTE:
                values[stage.name] = stages.choose_mitigated_attribute(self._audited_model, study)
            case dag.CORRECTION_TARGETS:
                targets = stages.choose_correction_targets(self._audited_model, study)
                values["features"] = values["features"].with_correction_targets(targets, values["split"])
            case dag.METRICS:
                values[stage.name] = self._compute_findings()
            case _:
                raise NotImplementedError(f'The stage "{stage.name}" has no in-process implementation.')

    def list_model_outputs(self) -> list[ModelOutput]:
        """Return the model outputs computed so far, in report order."""
        names = [dag.get_model_node_name(model, self._study) for model in dag.list_model_names(self._study)]
        return [self.values[name] for name in names if name in self.values]

    @cached_property
    def _audited_model(self) -> AuditedModel:
        output = self.values[dag.get_model_node_name(self._study.audited_model_name, self._study)]
        return stages.evaluate_audited_model(self.values["cohort"], self.values["split"], output, self._study)

    def _get_mitigating_study(self) -> Study:
        """Return the study, with the mitigated attribute that the gate chose, if it has chosen one."""
        attribute = self.values.get(dag.MITIGATED_ATTRIBUTE.name)
        return self._study.with_mitigated_attribute(attribute) if attribute else self._study

    def _fit_methods(self, method_names: list[str]) -> None:
        methods, study = [load_method(name) for name in method_names], self._get_mitigating_study()
        base_outputs = self.list_model_outputs()
        for output in stages.fit_methods(methods, self.values["features"], base_outputs, study, self._executor):
            preconditions.check_audited_model_fitted(output, study)
            self.values[output.name] = output

    def _compute_findings(self) -> Findings:
        values, outputs, study = self.values, self.list_model_outputs(), self._get_mitigating_study()

        def run_cross_fits(is_randomized: bool) -> stages.CrossFits:
            return stages.compute_cross_fits(outputs, values["features"], study, self._executor, is_randomized)

        return stages.make_findings(
            values["cohort"], values["split"], self._audited_model, outputs, run_cross_fits, study
        )
