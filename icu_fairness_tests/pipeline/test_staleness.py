"""Cache invalidation: an edit makes stale every asset that it can affect, and no other."""

import os
import shutil
import typing
from pathlib import Path

import dagster as dg
import pytest
from pydantic import BaseModel

import icu_fairness
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.pipeline import cache_keys, dag
from icu_fairness.pipeline.staleness import read_study_state
from icu_fairness.study import Study
from icu_fairness_support.studies import StudyDirectory, generate_stays, get_deterministic_fields, merge_settings

# FROM_X is the set of assets that a change at X makes stale.
FITS = {"baseline", "reweighing", "group_thresholds"}
FROM_GATE = {"mitigated_attribute", "metrics"}  # the methods are refitted only if another attribute is then chosen
FROM_FITS = FITS | FROM_GATE | {"predictions"}
FROM_FEATURES = FROM_FITS | {"features"}
FROM_SCORES = {"score_vendor", "score_spare", "metrics", "predictions"}
FROM_SPLIT = FROM_FEATURES | FROM_SCORES | {"split"}
ALL_ASSETS = FROM_SPLIT | {"cohort", "privacy_curve"}

# For every key of the study: a new value, and the assets that it must make stale.
EDITS = {
    "name": ("Another name", set()),
    "synthetic": (False, set()),
    "purpose": ("Triage", set()),
    "owner": ("The committee", set()),
    "credit": ("The hospital", set()),
    "tables.stays.files": ("STAYS_{extract}", ALL_ASSETS),
    "tables.stays.key": (["stay", "patient"], ALL_ASSETS),
    "tables.stays.snapshot": (True, ALL_ASSETS),
    "tables.stays.numbers": (["age", "risk"], ALL_ASSETS),
    "tables.stays.dates": ([], ALL_ASSETS),
    "tables.stays.optional": (["ward"], ALL_ASSETS),
    "tables.stays.missing": (["east"], ALL_ASSETS),
    "tables.stays.date_order": ("dmy", ALL_ASSETS),
    "tables.stays.decimal": (".", ALL_ASSETS),
    "tables.stays.encoding": ("cp850", ALL_ASSETS),
    "tables.stays.sheet": ("Stays", ALL_ASSETS),
    "tables.stays.value_labels": (False, ALL_ASSETS),
    "cohort.sql": ("from stays where age > 40", ALL_ASSETS),
    "cohort.stay": (None, ALL_ASSETS),
    "cohort.patient": (None, ALL_ASSETS),
    "cohort.date": (None, ALL_ASSETS),
    "cohort.site": ("ward", ALL_ASSETS),
    "cohort.outcome": ("ending", ALL_ASSETS),
    "cohort.event": ("readmission", ALL_ASSETS),
    "cohort.positive": (["death", "hospice"], ALL_ASSETS),
    "cohort.negative": (["home", "transfer"], ALL_ASSETS),
    "cohort.features": (["age", "severity"], ALL_ASSETS),
    "cohort.allow_leaks": (["ward"], ALL_ASSETS),
    "groups.sex.column": ("ward", ALL_ASSETS),
    "groups.sex.values": ({"male": ["M", "H"]}, ALL_ASSETS),
    "groups.age.bands": ([70], ALL_ASSETS),
    "groups.sex.reference": ("male", ALL_ASSETS),
    "groups.sex.strict": (True, FROM_GATE),
    "groups.sex.allow_as_input": (False, FROM_GATE),
    "scores.vendor.column": ("severity", ALL_ASSETS),
    "scores.vendor.scale": ("points", ALL_ASSETS),
    "scores.vendor.higher_is": ("safer", ALL_ASSETS),
    "accept": ({"copy: 2024-02": "It is the correction."}, ALL_ASSETS),
    "scores.vendor.threshold": (0.3, FROM_SCORES | FROM_GATE),
    "scores.spare.alert_rate": (0.3, FROM_SCORES | FROM_GATE),
    "audit.model": ("reweighing", FROM_FEATURES - {"mitigated_attribute"}),
    "audit.mitigate": ("age", FROM_FEATURES - {"mitigated_attribute"}),
    "audit.methods": (["reweighing", "group_thresholds", "unaware"], FROM_GATE | {"unaware", "predictions"}),
    "audit.threshold": (0.3, FROM_FITS | {"privacy_curve"}),
    "audit.alert_rate": (0.1, FROM_FITS | {"privacy_curve"}),
    "audit.learner": ("boosting", FROM_FITS),
    "audit.intervention": ("punitive", FROM_GATE),
    "audit.intersections": ([], FROM_GATE),
    "audit.split": ("time", FROM_SPLIT),
    "audit.test_share": (0.4, FROM_SPLIT | {"privacy_curve"}),
    "audit.seed": (1, ALL_ASSETS),
    "audit.min_cell": (0, ALL_ASSETS),
    "tolerances.disparate_impact": ([0.5, 2], FROM_GATE),
    "tolerances.average_abs_odds_difference": (0.2, FROM_GATE),
    "tolerances.recall_gap": (0.2, FROM_GATE),
    "tolerances.auroc_gap": (0.2, FROM_GATE),
    "tolerances.observed_expected_ratio": ([0.5, 2], FROM_GATE),
    "tolerances.score_coverage_gap": (0.2, FROM_GATE),
    "tolerances.false_positive_rate_gap": (0.2, FROM_GATE),
    "performance.min_auroc": (0.6, FROM_GATE),
    "performance.min_recall": (0.1, FROM_GATE),
    "performance.max_false_positive_rate": (0.9, FROM_GATE),
    "performance.max_auroc_drop": (0.2, FROM_GATE),
    "performance.max_recall_drop": (0.2, FROM_GATE),
    "performance.max_coverage_drop": (0.2, FROM_GATE),
    "performance.max_coverage_shortfall": (0.2, FROM_GATE),
    "performance.observed_expected": ([0.5, 2], FROM_GATE),
    "performance.calibration_slope": ([0.5, 2], FROM_GATE),
    "privacy.budget": (5, set()),
    "privacy.features": (["age"], {"privacy_curve"}),
    "privacy.bounds": ({"age": [0, 120]}, {"privacy_curve"}),
    "privacy.categories": ({"sex": ["F", "M"]}, {"privacy_curve"}),
    "report.language": ("pt-BR", set()),
    "report.labels": ({"age": {"label": "years"}}, set()),
    "decisions": ([{"date": "2024-06-01", "by": "The committee", "text": "Keep it."}], set()),
    "schedule.time": ("03:00", set()),
    "schedule.timezone": ("America/Sao_Paulo", ALL_ASSETS),
    "schedule.settle_seconds": (5, set()),
    "schedule.overdue_days": (5, set()),
    "schedule.keep_days": (5, set()),
    "schedule.query_timeout_seconds": (5, set()),
    "compute.workers": (1, set()),
    "compute.scheduler": ("tcp://127.0.0.1:8786", set()),
}


def create_audited_study(path, stay_count):
    directory = StudyDirectory(path)
    rows = generate_stays(stay_count, severity_gap=1.5)
    directory.write_extract("2024-01", rows[: stay_count // 2])
    directory.write_extract("2024-02", rows[stay_count // 2 :])
    directory.update_settings(
        cohort={"date": "day"},
        scores={"vendor": {"column": "risk", "threshold": 0.2}, "spare": {"column": "risk", "alert_rate": 0.1}},
        audit={"model": "baseline", "methods": ["reweighing", "group_thresholds"]},
        privacy={"budget": 1, "bounds": {"age": [18, 100]}},
    )
    icu_fairness.audit(directory.path)
    return directory


@pytest.fixture(scope="module")
def audited_study(tmp_path_factory):
    """A study with no stale asset. Tests must not modify it."""
    return create_audited_study(tmp_path_factory.mktemp("audited") / "study", 600)


@pytest.fixture
def study_directory(audited_study, tmp_path):
    return audited_study.copy_to(tmp_path / "study")


@pytest.fixture
def cross_fitted_study(tmp_path):
    """A study that fails the gate, so that its cache also holds the cross-fits."""
    directory = create_audited_study(tmp_path / "study", 4000)
    directory.update_settings(groups={"sex": {"strict": True}})
    assert icu_fairness.audit(directory.path).result.recommendation.prompted
    return directory


def read_state(directory, settings):
    """Return the state that `directory` would have with `settings` in its study.toml."""
    return read_study_state(Study.model_validate(settings), directory.workspace)


def set_dotted_key(settings, key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return merge_settings(settings, value)


def get_materialization_reasons(directory):
    """Return, by asset, the metadata that says why the latest run computed or reused it."""
    with open_instance(directory.workspace) as instance:
        (run,) = instance.get_runs(limit=1)
        events = instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_MATERIALIZATION)
    return {
        materialization.asset_key.to_user_string(): getattr(materialization.metadata.get("why"), "value", "")
        for materialization in (event.asset_materialization for event in events)
    }


def get_cache_modification_times(directory):
    store_directory = directory.workspace.store_directory
    paths = [*store_directory.glob("work/*"), *store_directory.glob("raw/*/*")]
    return {path.stem: path.stat().st_mtime_ns for path in paths}


def test_edits_cover_every_study_key():
    study_keys = set()
    for name, field in Study.model_fields.items():
        field_types = () if name == "decisions" else (field.annotation, *typing.get_args(field.annotation))
        sections = [field_type for field_type in field_types if isinstance(field_type, type(BaseModel))]
        study_keys |= {(name, key) for key in sections[0].model_fields} if sections else {(name, name)}
    query_keys = {("tables", "database"), ("tables", "query")}  # the tests of database queries edit these
    assert {(key.split(".")[0], key.split(".")[-1]) for key in EDITS} | query_keys == study_keys


def test_unedited_study_is_fresh(audited_study):
    state = read_state(audited_study, audited_study.settings)
    assert not state.find_stale_assets()
    assert not state.is_audit_due


def test_copy_of_study_is_fresh(study_directory):
    state = study_directory.get_state()
    assert not state.find_stale_assets()
    assert not state.is_audit_due


@pytest.mark.parametrize("key", EDITS)
def test_edit_invalidates_exactly_the_dependent_assets(audited_study, key):
    value, expected_assets = EDITS[key]
    state = read_state(audited_study, set_dotted_key(audited_study.settings, key, value))
    assert set(state.find_stale_assets()) == expected_assets
    assert bool(state.unloaded_files) == key.startswith("tables.")
    assert state.is_audit_due == (not key.startswith(("schedule.", "compute.", "privacy.budget")))


@pytest.mark.parametrize(
    ("source", "expected_assets"),
    [
        ("report/templates/style.css", set()),
        ("report/messages.py", set()),
        ("orchestration/graph.py", set()),
        ("evaluation/metrics.py", FROM_GATE | {"privacy_curve"}),
        ("privacy/tradeoff.py", {"privacy_curve"}),
        ("mitigations/preprocessing/smote.py", FROM_FEATURES | FROM_SCORES),
        ("cohort/split.py", ALL_ASSETS),
        ("extracts/dates.py", ALL_ASSETS),
        ("stats/auroc.py", ALL_ASSETS),
        ("types/calibration.py", ALL_ASSETS),
        ("errors.py", ALL_ASSETS),
    ],
)
def test_code_change_invalidates_only_stages_that_run_it(audited_study, monkeypatch, source, expected_assets):
    monkeypatch.setattr(cache_keys, "_compute_source_fingerprint", cache_keys._compute_source_fingerprint.__wrapped__)
    digests = cache_keys._hash_source_files()
    assert Path(source) in digests
    monkeypatch.setattr(cache_keys, "_hash_source_files", lambda: digests | {Path(source): "edited"})
    state = audited_study.get_state()
    assert set(state.find_stale_assets()) == expected_assets
    assert state.is_audit_due
    assert bool(state.unloaded_files) == source.startswith(("extracts/", "stats/", "types/", "errors.py"))


def test_library_upgrade_invalidates_raw_files_and_models(audited_study, monkeypatch):
    versions = cache_keys.get_core_library_versions()
    monkeypatch.setattr(cache_keys, "get_core_library_versions", lambda: versions | {"scikit-learn": "9"})
    state = audited_study.get_state()
    assert state.unloaded_files
    assert "a library, has changed" in state.find_stale_assets()["baseline"][-1]


def test_loading_stale_value_raises_with_reason(study_directory):
    study_directory.update_settings(audit={"test_share": 0.4})
    with pytest.raises(icu_fairness.RunError, match=r"These are stale: split.* has changed audit\.test_share"):
        study_directory.load_artifact("split")


def test_reordering_groups_invalidates_cohort(audited_study):
    """The first attribute is the default to mitigate."""
    settings = audited_study.settings
    state = read_state(audited_study, settings | {"groups": dict(reversed(settings["groups"].items()))})
    assert state.find_stale_assets()["cohort"] == ["study.toml lists the same things in another order"]


def test_renaming_extract_invalidates_cohort_but_not_raw_file(study_directory):
    """The order of the names decides which correction applies."""
    study_directory.get_extract_path("2024-02").rename(study_directory.get_extract_path("2024-03"))
    state = study_directory.get_state()
    assert not state.unloaded_files
    assert state.is_audit_due
    assert "raw_stays [2024-03]" in state.find_stale_assets()["cohort"][0]


def test_edit_that_preserves_size_and_modification_time_is_detected(study_directory, monkeypatch):
    monkeypatch.setattr(cache_keys, "_TIMESTAMP_RESOLUTION_SECONDS", -1)  # so that a new file's digest is cached too
    path = study_directory.get_extract_path("2024-01")
    original_stat = path.stat()
    assert not study_directory.get_state().unloaded_files
    path.write_bytes(path.read_bytes().replace(b"north", b"south"))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert [file.extract for file in study_directory.get_state().unloaded_files] == ["2024-01"]


@pytest.mark.slow
def test_new_tolerance_refits_nothing_and_matches_uncached_audit(cross_fitted_study, tmp_path):
    times_before = get_cache_modification_times(cross_fitted_study)
    assert dag.CROSS_FIT_NODES[False] in times_before
    cross_fitted_study.update_settings(tolerances={"recall_gap": 0.05}, owner="The committee")
    audit = icu_fairness.audit(cross_fitted_study.path)
    assert audit.result.recommendation.prompted
    assert audit.result.study.owner
    times_after = get_cache_modification_times(cross_fitted_study)
    assert {name for name in times_after if times_after[name] != times_before[name]} == FROM_GATE
    reasons = get_materialization_reasons(cross_fitted_study)
    assert {name for name, reason in reasons.items() if not reason.startswith("Reused")} == FROM_GATE | {"report"}
    assert reasons["metrics"] == "Made, because study.toml has changed tolerances.recall_gap."

    uncached_study = cross_fitted_study.copy_to(tmp_path / "uncached")
    shutil.rmtree(uncached_study.workspace.store_directory)
    shutil.rmtree(uncached_study.workspace.reports_directory)
    assert get_deterministic_fields(icu_fairness.audit(uncached_study.path)) == get_deterministic_fields(audit)


@pytest.mark.slow
def test_mix_of_cached_and_new_fits_matches_forced_audit(cross_fitted_study):
    cross_fitted_study.update_settings(audit={"methods": ["reweighing", "unaware", "reject_option"]})
    incremental_audit = icu_fairness.audit(cross_fitted_study.path)
    reasons = get_materialization_reasons(cross_fitted_study)
    assert "baseline" not in reasons
    assert reasons["reweighing"].startswith("Reused")
    assert "group_thresholds" not in get_cache_modification_times(cross_fitted_study)
    forced_audit = icu_fairness.audit(cross_fitted_study.path, force=True)
    assert get_deterministic_fields(forced_audit) == get_deterministic_fields(incremental_audit)
    assert get_materialization_reasons(cross_fitted_study)["baseline"].startswith("Made")


@pytest.mark.parametrize(("filename", "asset"), [("cohort.duckdb", "cohort"), ("predictions.parquet", "predictions")])
def test_deleted_published_file_is_rebuilt_without_refit(study_directory, filename, asset):
    path = study_directory.workspace.store_directory / filename
    path.unlink()
    assert study_directory.get_state().find_stale_assets() == {asset: [f"store/{filename} is missing"]}
    icu_fairness.predict(study_directory.path)
    assert path.exists()
    assert FITS.isdisjoint(get_materialization_reasons(study_directory))


def test_crash_after_publishing_cohort_invalidates_old_cache_entry(study_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    study_directory.update_settings(cohort={"sql": "from stays where age > 60"})
    monkeypatch.setattr("icu_fairness.storage.cache.StageCache.save_value", raise_disk_full)
    with pytest.raises(icu_fairness.RunError, match="disk is full"):
        icu_fairness.audit(study_directory.path)
    assert set(study_directory.update_settings(cohort={"sql": None}).get_state().find_stale_assets()) == {"cohort"}
