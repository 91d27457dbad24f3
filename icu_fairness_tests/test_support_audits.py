"""The tests' cheaper audits give the result that `icu_fairness.audit` gives."""

import icu_fairness
from icu_fairness_support.audits import audit_without_dagster
from icu_fairness_support.studies import SCORE_ONLY, generate_stays, get_deterministic_fields


def test_audit_without_dagster_matches_dagster_audit(study_directory, audit_cache, tmp_path):
    study_copy = study_directory.update_settings(**SCORE_ONLY).copy_to(tmp_path / "copy")
    assert get_deterministic_fields(audit_without_dagster(study_directory.path)) == get_deterministic_fields(
        audit_cache.audit_study(study_copy.path)
    )


def test_audit_cache_reuses_audit_of_identical_study(study_directory, audit_cache, tmp_path):
    study_copy = study_directory.update_settings(**SCORE_ONLY).copy_to(tmp_path / "copy")
    assert audit_cache.audit_study(study_directory.path).result == audit_cache.audit_study(study_copy.path).result


def test_cached_audit_is_followed_by_incremental_audit(study_directory, audit_cache):
    first_audit = audit_cache.audit_study(study_directory.update_settings(**SCORE_ONLY).path)
    study_directory.write_extract("2024-03", generate_stays(300, seed=1))
    assert icu_fairness.audit(study_directory.path).result.previous_audit_id == first_audit.result.audit_id
