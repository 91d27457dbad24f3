"""Cache invalidation: which values are stale, and why. The CLI, sensor, schedule and assets all use `StudyState`."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from icu_fairness.extracts.discovery import ExtractFile, FileInventory, discover_extracts
from icu_fairness.extracts.loading import describe_raw_file
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.cache_keys import (
    FileDigestCache,
    StageKey,
    compute_code_fingerprint,
    compute_fingerprint,
    get_core_library_versions,
)
from icu_fairness.pipeline.ingestion.queries import list_query_result_files
from icu_fairness.storage import history, query_cache
from icu_fairness.storage.cache import StageCache
from icu_fairness.storage.workspace import RawFile, Workspace
from icu_fairness.study import Study, flatten_settings
from icu_fairness.study.decisions import list_committee_decisions
from icu_fairness.types.result import FINGERPRINT_MARK, Provenance

_KEYS_NOT_AFFECTING_REPORT: dict[str, Any] = {"schedule": True, "compute": True, "privacy": {"budget"}}
_UNLOADED_VERSION = "not read yet"


@dataclass(frozen=True)
class StudyState:
    """A snapshot of a study's extract files, settings and latest audit."""

    study: Study
    workspace: Workspace
    deliveries: FileInventory
    raw_files: dict[ExtractFile, RawFile]
    row_digests: dict[ExtractFile, str]  # the digest of each raw Parquet file that exists
    latest_audit: history.AuditSummary | None

    @property
    def unloaded_files(self) -> list[ExtractFile]:
        return [file for file in self.raw_files if file not in self.row_digests]

    @cached_property
    def expected_provenance(self) -> Provenance | None:
        """The provenance that an audit of this state would have, or None while any file is not loaded."""
        if self.unloaded_files:
            return None
        data_fingerprint = compute_fingerprint(
            *(f"{file.table} {file.extract} {digest}" for file, digest in self.row_digests.items())
        )
        file_digests = {file.name: digest for file, digest in self.row_digests.items()}
        return build_provenance(self.study, data_fingerprint, file_digests, self.deliveries)

    @property
    def is_audit_due(self) -> bool:
        """Whether the data, the settings or the code differ from those of the latest audit."""
        return not (
            self.expected_provenance
            and self.latest_audit
            and self.expected_provenance.fingerprint == self.latest_audit.provenance.fingerprint
        )

    @property
    def is_run_due(self) -> bool:
        """Whether an audit is due, or cohort.duckdb or predictions.parquet is missing or stale.

        Only the latter holds if the extracts are reverted to those of the latest audit after a run failed midway.
        """
        if self.is_audit_due:
            return True
        # Avoid `find_stale_assets`: it imports every method, which an audit of an unchanged study does not need.
        cache = StageCache(self.workspace)
        predictions_input = (cache.read_key("predictions") or {}).get("inputs", {}).get("cohort")
        stored_key = cache.read_key("cohort")
        stored_version = None if stored_key is None else StageKey(**stored_key).version
        is_current = stored_version == predictions_input == self._cohort_key.version
        is_published = all(
            self.workspace.prepare_path(str(stage.published_filename)).exists()
            for stage in (dag.COHORT, dag.PREDICTIONS)
        )
        return not (is_current and is_published)

    @cached_property
    def _cohort_key(self) -> StageKey:
        inputs = {format_partition_name(file): self.row_digests.get(file, _UNLOADED_VERSION) for file in self.raw_files}
        return StageKey("cohort", inputs, dag.COHORT.projection.dump_settings(self.study), dag.COHORT.code_version)

    @property
    def is_only_awaiting_files(self) -> bool:
        """Whether an extract is incomplete, and a new audit would differ from the latest only in its warnings."""
        if not (self.deliveries.incomplete and self.expected_provenance and self.latest_audit):
            return False
        expected, latest = self.expected_provenance, self.latest_audit.provenance
        return (expected.data, expected.study, expected.code) == (latest.data, latest.study, latest.code)

    @cached_property
    def nodes(self) -> dict[str, dag.Node]:
        return dag.build_dag(self.study)

    @cached_property
    def expected_keys(self) -> dict[str, StageKey]:
        """The cache key that each node must have in this state."""
        keys = {"cohort": self._cohort_key}
        for name, node in self.nodes.items():
            if node.stage is not dag.COHORT:
                inputs = {source: self._get_input_version(keys[source]) for source in node.inputs}
                keys[name] = StageKey(
                    name, inputs, node.stage.projection.dump_settings(self.study), node.stage.code_version
                )
        return keys

    def _get_input_version(self, key: StageKey) -> str:
        """Return the version under which `key` enters its dependents' keys.

        For a choice that the gate makes, that is its value, so a new tolerance causes a refit only if the choice
        changes. Until that node is recomputed, its last stored value is used.
        """
        if not self.nodes[key.name].stage.is_keyed_by_value:
            return key.version
        cache = StageCache(self.workspace)
        return compute_fingerprint(repr(cache.load_value(key.name))) if cache.read_key(key.name) else key.version

    def list_possibly_stale_assets(self) -> list[str]:
        """Return the stale assets, and those that become stale if a choice of the gate changes."""
        stale_names = list(self.find_stale_assets())
        if not any(self.nodes[name].stage.is_keyed_by_value for name in stale_names):
            return stale_names
        for name, node in dag.select_asset_nodes(self.nodes).items():
            if name not in stale_names and set(node.inputs) & set(stale_names):
                stale_names.append(name)
        return stale_names

    def get_stale_reasons(self, name: str) -> list[str]:
        """Return why the cached value `name` must be recomputed, or an empty list if it is fresh."""
        stored_key, filename = StageCache(self.workspace).read_key(name), self.nodes[name].stage.published_filename
        if stored_key is None:
            return ["no value is stored"]
        if filename and not self.workspace.prepare_path(filename).exists():
            return [f"store/{filename} is missing"]
        return self.expected_keys[name].describe_changes_since(StageKey(**stored_key))

    def find_stale_assets(self) -> dict[str, list[str]]:
        """Return the reasons for each stale asset, in topological order."""
        reasons = {name: self.get_stale_reasons(name) for name in dag.select_asset_nodes(self.nodes)}
        return {name: node_reasons for name, node_reasons in reasons.items() if node_reasons}

    def list_stale_fits(self) -> list[str]:
        """Return the stale assets that are computed on the workers."""
        return [name for name in self.find_stale_assets() if self.nodes[name].stage in (dag.MODELS, dag.PRIVACY_CURVE)]


def read_study_state(study: Study, workspace: Workspace) -> StudyState:
    """Discover and hash the extract files, and read the latest audit's summary. No extract is parsed."""
    inventory, digest_cache = discover_extracts(study, workspace.extracts_directory), FileDigestCache(workspace)
    inventory = replace(inventory, files=[*list_query_result_files(study, workspace), *inventory.files])
    unfetched_tables = {} if query_cache.has_current_results(study, workspace) else study.query_tables
    raw_files, row_digests, code_version = {}, {}, dag.RAW.code_version
    for file in inventory.files:
        # A raw file is content-addressed, so it is fresh if and only if it exists.
        table_settings = study.tables[file.table].model_dump_json()
        content_digest = _UNLOADED_VERSION if file.table in unfetched_tables else digest_cache.get_digest(file.path)
        cache_key = compute_fingerprint(content_digest, file.path.suffix.lower(), table_settings, code_version)
        parquet_path = workspace.prepare_path("raw", file.table, f"{cache_key}.parquet")
        raw_files[file] = describe_raw_file(file, study.tables[file.table], parquet_path)
        # Hash the parsed rows rather than the delivered bytes, so that saving the same rows again is not a change.
        if parquet_path.exists():
            row_digests[file] = digest_cache.get_digest(parquet_path)
    digest_cache.save_digests()
    return StudyState(study, workspace, inventory, raw_files, row_digests, history.load_latest_summary(workspace))


def format_partition_name(file: ExtractFile) -> str:
    return f"raw_{file.table} [{file.extract}]" if file.extract else f"raw_{file.table}"


def compute_study_version(study: Study) -> str:
    """Return a fingerprint of every setting that can affect a report."""
    return compute_fingerprint(study.model_dump_json(exclude=_KEYS_NOT_AFFECTING_REPORT))


def _serialize_study_keys(study: Study) -> dict[str, str]:
    """Serialize each setting for the provenance, and fingerprint those that may contain patient data.

    SQL may exclude patients by identifier, and a list of labels may contain a name that was entered in the wrong field.
    """

    def serialize_value(key: str, value: Any) -> str:
        is_string_list = isinstance(value, list) and any(isinstance(item, str) for item in value)
        if key in ("cohort.sql", "decisions") or key.endswith(".query") or is_string_list:
            return f"{FINGERPRINT_MARK}{compute_fingerprint(value)}"
        return json.dumps(value, ensure_ascii=False)

    keys = flatten_settings(study.model_dump(mode="json", exclude=_KEYS_NOT_AFFECTING_REPORT, exclude_none=True))
    return {key: serialize_value(key, value) for key, value in keys.items()}


def build_provenance(
    study: Study, data_fingerprint: str, file_digests: dict[str, str], inventory: FileInventory | None = None
) -> Provenance:
    """Build an audit's provenance. A change in its `fingerprint` makes a new audit due.

    The fingerprint includes the warnings of `inventory` and the overdue reviews. They affect no metric, but the report
    must show them for exactly as long as they apply.
    """
    warnings = [note.model_dump(mode="json") for note in inventory.notes] if inventory else []
    overdue_flags = [decision.overdue for decision in list_committee_decisions(study)]
    return Provenance(
        fingerprint=compute_fingerprint(
            data_fingerprint, compute_study_version(study), compute_code_fingerprint(), warnings, overdue_flags
        ),
        data=data_fingerprint,
        study=compute_study_version(study),
        code=compute_code_fingerprint(),
        versions=get_core_library_versions(),
        files=file_digests,
        left_out_codes=inventory.incomplete_extract_notes if inventory else [],
        study_keys=_serialize_study_keys(study),
    )
