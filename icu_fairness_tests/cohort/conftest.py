import tomllib

import pytest

from icu_fairness import InputError
from icu_fairness.types.messages import Code
from icu_fairness_support.sample_data import generate_monthly_extracts
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, load_cohort_from_files


@pytest.fixture(scope="session")
def monthly_study_template(tmp_path_factory):
    study_directory = StudyDirectory(tmp_path_factory.mktemp("monthly") / "study")
    study_directory.update_settings(
        scores=SCORE_ONLY["scores"],
        tables={"stays": {"numbers": ["age", "risk", "weight", "crp", "temperature"]}},
        cohort={"features": ["age", "weight", "crp", "temperature", "ward", "smoker"]},
    )
    for extract, rows in generate_monthly_extracts().items():
        study_directory.write_extract(extract, rows)
    return study_directory


@pytest.fixture
def monthly_study(monthly_study_template, tmp_path):
    """A study of the four extracts of `generate_monthly_extracts`, with a score and laboratory features."""
    return monthly_study_template.copy_to(tmp_path / "study")


@pytest.fixture
def assert_blocked_until_accepted():
    """A function that asserts a blocking issue, and that the error's last line, put under [accept], accepts it."""

    def assert_blocked(study_directory, *expected_fragments):
        with pytest.raises(InputError) as error:
            load_cohort_from_files(study_directory.path)
        for fragment in expected_fragments:
            assert fragment in str(error.value)
        study_directory.update_settings(accept=tomllib.loads(str(error.value).splitlines()[-1]))
        cohort, _ = load_cohort_from_files(study_directory.path)
        assert Code.ACCEPTED in [note.code for note in cohort.notes]

    return assert_blocked
