"""Recovery from a corrupt cache file."""

import os

import pytest

from icu_fairness_support.studies import invoke_cli


@pytest.mark.parametrize("pattern", ["work/cohort.value", "raw/*/*"])
def test_corrupt_cache_file_is_reported_and_deleted(audited_study, pattern):
    path = next(audited_study.workspace.store_directory.glob(pattern))
    os.truncate(path, path.stat().st_size // 2)
    result = invoke_cli("audit", audited_study.update_settings(tolerances={"recall_gap": 0.2}).path)
    assert result.exit_code == 1
    assert "was damaged" in result.output
    assert path.name in result.output
    assert not path.exists()
    assert audited_study.get_state().find_stale_assets()
