import dagster as dg
import pytest

from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness_support.dagster_daemon import InProcessDaemon
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays


@pytest.fixture
def daemon(study_directory):
    """A study that has not been audited, with its standalone instance."""
    with open_instance(study_directory.update_settings(**SCORE_ONLY).workspace) as instance:
        yield InProcessDaemon(study_directory, instance)


@pytest.fixture
def audited_daemon(study_directory, audit_cache):
    """Like `daemon`, after one audit. Request it before `webhook`, which the audit cache must not see."""
    audit_cache.audit_study(study_directory.update_settings(**SCORE_ONLY).path)
    with open_instance(study_directory.workspace) as instance:
        daemon = InProcessDaemon(study_directory, instance)
        assert daemon.run_until_idle()[0] == []  # registers the partitions under the ID of this copy
        yield daemon


@pytest.fixture
def in_memory_daemon(study_directory):
    """Like `daemon`, with Dagster's in-memory storage, which is cheaper to create and counts as shared."""
    with dg.DagsterInstance.ephemeral() as instance:
        yield InProcessDaemon(study_directory.update_settings(**SCORE_ONLY), instance)


@pytest.fixture(scope="session")
def create_score_study(tmp_path_factory):
    """Return a function that creates the study of `daemon`, for module-scoped fixtures."""

    def create_study():
        study_directory = StudyDirectory(tmp_path_factory.mktemp("score") / "study").update_settings(**SCORE_ONLY)
        rows = generate_stays(1200)
        study_directory.write_extract("2024-01", rows[:600])
        study_directory.write_extract("2024-02", rows[600:])
        return study_directory

    return create_study
