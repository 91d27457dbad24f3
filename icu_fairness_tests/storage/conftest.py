from pathlib import Path

import pytest

from icu_fairness.storage import ledger
from icu_fairness_support.audits import AuditCache
from icu_fairness_support.sample_data import generate_extract_with_pending_stays
from icu_fairness_support.studies import SCORE_ONLY, SPECIAL_CHARACTER_NAME, StudyDirectory


@pytest.fixture(scope="session")
def audited_study_template(tmp_path_factory, shared_directory):
    """A study with one audit and one charge, which ran under a path with special characters. Do not modify it."""
    directory = StudyDirectory(tmp_path_factory.mktemp("audited") / "study").update_settings(**SCORE_ONLY)
    directory.write_extract("2024-01", generate_extract_with_pending_stays(seed=1))
    directory.write_extract("2024-02", generate_extract_with_pending_stays(seed=2))
    AuditCache(shared_directory / SPECIAL_CHARACTER_NAME).audit_study(directory.path)
    ledger.charge_budget(directory.workspace, 0.7, 1, Path("model.json"))
    return directory


@pytest.fixture
def audited_study(audited_study_template, tmp_path):
    return audited_study_template.copy_to(tmp_path / SPECIAL_CHARACTER_NAME)
