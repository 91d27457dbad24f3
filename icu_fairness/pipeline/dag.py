"""The DAG of an audit: each stage's settings, code and inputs.

    extracts > raw tables > cohort > split > features > audited model > mitigated attribute > methods > metrics > report

A stage's cache key consists of exactly these three, so an edit invalidates only the values that it can affect.
"""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from icu_fairness import cohort, evaluation, extracts, mitigations, privacy, report
from icu_fairness.pipeline.cache_keys import compute_code_fingerprint, compute_fingerprint, get_library_version
from icu_fairness.study import ConfigProjection, Study, create_projection

if TYPE_CHECKING:
    from icu_fairness.mitigations.base import Method


# A stage's key hashes all of our source except the other stages' packages and the layers above the pipeline, so a new
# package is hashed by default. The import contract forbids importing those layers here, so they are listed by name.
_STAGE_PACKAGES = (extracts, cohort, mitigations, evaluation, privacy, report)
_UPPER_LAYERS = ("api", "cli", "commands", "definitions", "orchestration")


@dataclass(frozen=True)
class Stage:
    """What a stage's cache key depends on, apart from its inputs."""

    name: str
    projection: ConfigProjection  # the only settings that its function in stages.py receives
    packages: tuple[ModuleType, ...]  # the members of _STAGE_PACKAGES whose code it runs
    published_filename: str | None = None  # a file that it writes to store/, in addition to its cached value
    libraries: tuple[str, ...] = ()  # distributions whose versions are in this stage's key alone
    is_keyed_by_value: bool = (
        False  # dependents are recomputed only if its value changes, and not whenever its key does
    )

    @property
    def excluded_packages(self) -> list[str]:
        """The top-level packages and modules that `code_version` does not hash."""
        other_stages = [Path(package.__path__[0]).name for package in _STAGE_PACKAGES if package not in self.packages]
        return [*other_stages, *_UPPER_LAYERS]

    @property
    def code_version(self) -> str:
        return compute_fingerprint(
            compute_code_fingerprint(self.excluded_packages), *map(get_library_version, self.libraries)
        )


_AUDITED_MODEL_KEYS = create_projection("audit.model", "cohort.features", "scores.*.column")
_MITIGATED_ATTRIBUTE_KEYS = create_projection("audit.mitigate", "groups.*.column")
_THRESHOLD_KEYS = create_projection("audit.threshold", "audit.alert_rate")

RAW = Stage(
    "raw",
    create_projection(),  # each file is keyed by its own table's section
    (extracts,),
    libraries=("charset-normalizer", "datasus-dbc", "pyreadstat", "pyshp", "python-calamine", "sqlalchemy"),
)
COHORT = Stage(
    "cohort",
    create_projection("cohort", "tables.*.key", "tables.*.optional", "accept", "schedule.timezone")
    + create_projection("scores.*.column", "scores.*.scale", "scores.*.higher_is")
    + create_projection("groups.*.column", "groups.*.values", "groups.*.bands", "groups.*.reference")
    + create_projection("audit.seed", "audit.min_cell"),  # for the per-patient random draw and rare categories
    (cohort,),
    published_filename="cohort.duckdb",
)
SPLIT = Stage("split", create_projection("audit.split", "audit.test_share"), (cohort,))
FEATURES = Stage(
    "features", _AUDITED_MODEL_KEYS + _MITIGATED_ATTRIBUTE_KEYS + create_projection("groups.*.values"), (mitigations,)
)
SCORES = Stage("scores", create_projection("scores"), (mitigations,))
MODELS = Stage(
    "models", FEATURES.projection + _THRESHOLD_KEYS + create_projection("audit.learner", "audit.seed"), (mitigations,)
)
PRIVACY_CURVE = Stage(
    "privacy_curve",
    create_projection("privacy.features", "privacy.bounds", "privacy.categories", "cohort.features")
    + create_projection("audit.test_share", "audit.seed", "audit.min_cell")
    + _THRESHOLD_KEYS,
    (privacy, evaluation),
)
# Evaluation must not depend on audit.min_cell. Only the analysis sets and disclosure control read it, through METRICS.
EVALUATION_PROJECTION = (
    _AUDITED_MODEL_KEYS
    + _MITIGATED_ATTRIBUTE_KEYS
    + create_projection("tolerances", "performance", "audit.intersections", "audit.learner", "cohort.date")
    + create_projection("audit.intervention", "cohort.site")
    + create_projection("groups.*.strict", "groups.*.bands", "groups.*.values", "groups.*.allow_as_input")
)
METRICS = Stage("metrics", EVALUATION_PROJECTION + create_projection("audit", "scores"), (evaluation,))
MITIGATED_ATTRIBUTE = Stage("mitigated_attribute", METRICS.projection, (evaluation,), is_keyed_by_value=True)
CORRECTION_TARGETS = Stage("correction_targets", METRICS.projection, (evaluation,), is_keyed_by_value=True)
# predictions.py imports `extracts` too, to check the output path of `predict`.
PREDICTIONS = Stage(
    "predictions", create_projection(), (mitigations, extracts), published_filename="predictions.parquet"
)

# By `Method.is_randomized`. The randomized methods are the slowest to refit, and are needed only as a last resort.
CROSS_FIT_NODES = {False: "cross_fits", True: "randomized_cross_fits"}


@dataclass(frozen=True)
class Node:
    """One cached value: the stage that computes it, and the names of its input nodes."""

    stage: Stage
    inputs: tuple[str, ...]


def get_model_node_name(model: str, study: Study) -> str:
    """Return the name of the node that holds the output of `model`, a score or a method."""
    return f"score_{model}" if model in study.scores else model


def list_model_names(study: Study) -> list[str]:
    """Return the names of the scores and then of the methods, in report order."""
    from icu_fairness.mitigations.registry import select_methods  # lazy import, as in build_dag

    return [*study.scores, *(method.name for method in select_methods(study))]


def build_dag(study: Study) -> dict[str, Node]:
    """Return the nodes between the raw tables and the report, by name, in topological order.

    This is the only definition of the stage order. Staleness, Dagster's graph and in-process audits derive from it.
    """
    # Imported lazily: it loads NumPy, which an audit of an unchanged study does not need.
    from icu_fairness.mitigations.registry import (
        get_base_model_name,
        is_fitted_before_gate,
        select_methods,
        should_gate_choose_attribute,
        should_gate_choose_corrections,
    )

    methods = select_methods(study)
    nodes = {"cohort": Node(COHORT, ()), "split": Node(SPLIT, ("cohort",))}
    if methods:
        nodes["features"] = Node(FEATURES, ("split",))
    attribute_input = (MITIGATED_ATTRIBUTE.name,) if should_gate_choose_attribute(methods, study) else ()
    targets_input = (CORRECTION_TARGETS.name,) if should_gate_choose_corrections(methods, study) else ()

    def build_method_node(method: "Method") -> Node:
        base_model = get_base_model_name(method, study)
        inputs: tuple[str, ...] = ("features", get_model_node_name(base_model, study)) if base_model else ("features",)
        inputs += attribute_input if method.fits_on_groups else ()
        return Node(MODELS, inputs + targets_input if method.uses_correction_terms else inputs)

    nodes |= {get_model_node_name(score, study): Node(SCORES, ("cohort", "split")) for score in study.scores}
    nodes |= {method.name: build_method_node(method) for method in methods if is_fitted_before_gate(method, study)}
    nodes |= {
        stage.name: Node(stage, ("cohort", "split", get_model_node_name(study.audited_model_name, study)))
        for stage in (MITIGATED_ATTRIBUTE, CORRECTION_TARGETS)
        if stage.name in attribute_input + targets_input
    }
    nodes |= {method.name: build_method_node(method) for method in methods}
    model_nodes = [get_model_node_name(model, study) for model in list_model_names(study)]
    if "baseline" in model_nodes:
        nodes["privacy_curve"] = Node(PRIVACY_CURVE, ("cohort",))
    # Cross-fits are needed only if the gate fails, so they are not an asset: the metrics stage computes them on demand.
    nodes |= dict.fromkeys(CROSS_FIT_NODES.values(), Node(MODELS, tuple(method.name for method in methods)))
    nodes["metrics"] = Node(METRICS, ("cohort", "split", *model_nodes, *attribute_input))
    nodes["predictions"] = Node(PREDICTIONS, ("cohort", *model_nodes))
    return nodes


def select_asset_nodes(nodes: dict[str, Node]) -> dict[str, Node]:
    return {name: node for name, node in nodes.items() if name not in CROSS_FIT_NODES.values()}


def select_required_steps(nodes: dict[str, Node], target: str) -> dict[str, Node]:
    """Return the node `target` and its transitive inputs, in the order of `nodes`."""
    required_names = {target}
    for name, node in reversed(nodes.items()):
        if name in required_names:
            required_names.update(node.inputs)
    return {name: node for name, node in nodes.items() if name in required_names}
