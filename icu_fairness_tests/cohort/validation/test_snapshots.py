"""A snapshot that is truncated, or named like a backup, blocks the audit until the study accepts it."""

import tomllib

import pytest

import icu_fairness
from icu_fairness import InputError, api
from icu_fairness_support.studies import SCORE_ONLY, generate_stays


def get_check_errors(study_directory):
    return "\n".join(api.check(study_directory.path).errors)


def accept_issue(study_directory, message):
    study_directory.update_settings(accept=tomllib.loads(message.splitlines()[-1]))


@pytest.mark.parametrize(
    ("suffix", "row_count", "next_row_count"),
    [("2024-03.csv", 500, 520), ("2024-03.parquet", 500, 520), ("2024-02_old.csv", 1100, 1300)],
)
def test_truncated_or_backup_snapshot_blocks_until_accepted(study_directory, suffix, row_count, next_row_count):
    study_directory.update_settings(tables={"stays": {"snapshot": True}})
    study_directory.write_extract("2024-02", generate_stays(1200))
    path = study_directory.workspace.extracts_directory / f"stays_{suffix}"
    getattr(generate_stays(row_count), f"to_{path.suffix[1:]}")(path, index=False)
    message = get_check_errors(study_directory)
    assert message.startswith(f"extracts/stays_{suffix}")

    accept_issue(study_directory, message)
    assert not get_check_errors(study_directory)
    study_directory.write_extract("2024-04", generate_stays(next_row_count))
    assert not get_check_errors(study_directory)


@pytest.mark.slow
def test_overwritten_snapshot_is_compared_with_last_audit(study_directory):
    study_directory.update_settings(**SCORE_ONLY, tables={"stays": {"files": "stays_2024-02"}})
    study_directory.get_extract_path("2024-01").unlink()
    first_audit = icu_fairness.audit(study_directory.path)
    study_directory.write_extract("2024-02", generate_stays(200))
    with pytest.raises(InputError, match=r"stays_2024-02\.csv has under half the rows") as error:
        icu_fairness.audit(study_directory.path)
    assert first_audit.result.audit_id in first_audit.report.read_text()
    assert study_directory.count_audits() == 1

    accept_issue(study_directory, str(error.value))
    assert not get_check_errors(study_directory)
