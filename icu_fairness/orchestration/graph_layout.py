"""The settings of a study that determine its Dagster definitions. A change to them requires a reload."""

import contextlib
from dataclasses import dataclass
from typing import Self

from icu_fairness.errors import InputError
from icu_fairness.evaluation.metrics import GAPS_BY_INTERVENTION
from icu_fairness.mitigations.registry import is_fitted_before_gate, select_methods
from icu_fairness.pipeline import dag
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import DEFAULT_TIME_ZONE, Study, load_study

_LAST_VALID_STUDY_FILE = "last_valid_study.json"
_MODEL_STAGES = (dag.SCORES, dag.MODELS)


def get_raw_asset_name(table: str) -> str:
    return f"raw_{table}"


@dataclass(frozen=True)
class GraphLayout:
    is_partitioned_by_table: dict[str, bool]
    asset_by_score: dict[str, str]
    nodes: dict[str, dag.Node]  # by asset name, in topological order
    pre_gate_methods: list[str]  # fitted by the op `first_models`; the op `models` fits the other methods
    checked_gaps: list[str]  # each has an asset check
    cron_schedule: str
    timezone: str

    @classmethod
    def from_study(cls, study: Study) -> Self:
        """Raise InputError if the study's methods are invalid."""
        return cls(
            is_partitioned_by_table={name: table.is_partitioned for name, table in study.tables.items()},
            asset_by_score={name: dag.get_model_node_name(name, study) for name in study.scores},
            nodes=dag.select_asset_nodes(dag.build_dag(study)),
            pre_gate_methods=[method.name for method in select_methods(study) if is_fitted_before_gate(method, study)],
            checked_gaps=[
                gap.name
                for gap in GAPS_BY_INTERVENTION[study.audit.intervention]
                if study.get_tolerance_band(gap.name) and not gap.is_about_coverage
            ],
            cron_schedule=f"{study.schedule.time.minute} {study.schedule.time.hour} * * *",
            timezone=study.schedule.timezone or DEFAULT_TIME_ZONE,
        )

    @property
    def stages(self) -> list[dag.Stage]:
        """The distinct stages of `nodes`."""
        return list(dict.fromkeys(node.stage for node in self.nodes.values()))

    @property
    def stages_with_config(self) -> list[dag.Stage]:
        """The stages that have a `study_for_*` asset. The gate's choices use that of METRICS, whose keys they read."""
        return [stage for stage in self.stages if stage.projection.keys and not stage.is_keyed_by_value]

    @property
    def raw_assets(self) -> list[str]:
        return [get_raw_asset_name(table) for table in self.is_partitioned_by_table]

    @property
    def model_assets(self) -> list[str]:
        """The assets of the scores and methods, in the order of the report."""
        return [name for name in self.nodes[dag.METRICS.name].inputs if self.nodes[name].stage in _MODEL_STAGES]

    def list_stage_assets(self, stage: dag.Stage) -> list[str]:
        return [name for name, node in self.nodes.items() if node.stage == stage]


def load_last_valid_study(workspace: Workspace) -> Study:
    """Load study.toml and save a copy, or load the saved copy if study.toml is invalid.

    An invalid study.toml then fails a run, where the UI shows the error, instead of the whole code location.
    """
    try:
        study = load_study(workspace.study_directory)
        GraphLayout.from_study(study)  # validates the methods
    except InputError:
        if not (workspace.store_directory / _LAST_VALID_STUDY_FILE).exists():
            raise
        return Study.model_validate_json(workspace.prepare_path(_LAST_VALID_STUDY_FILE).read_bytes())
    with (
        contextlib.suppress(OSError),
        write_atomically(workspace.prepare_path(_LAST_VALID_STUDY_FILE)) as temporary_path,
    ):
        temporary_path.write_text(study.model_dump_json(), encoding="utf-8")
    return study
