"""Opening the study's own Dagster instance."""

from icu_fairness_support.studies import SCORE_ONLY, invoke_cli


def test_unusable_storage_error_has_fix_and_no_password(study_directory):
    config_path = study_directory.workspace.prepare_path("dagster", "dagster.yaml")
    config_path.parent.mkdir(exist_ok=True)
    config_path.write_text("storage: {postgres: {postgres_uri: zqpassword}}")
    result = invoke_cli("audit", study_directory.update_settings(**SCORE_ONLY).path)
    assert result.exit_code == 1
    assert "postgres extra" in result.output
    assert "zq" not in result.output
    assert "Error" not in result.output
