"""A change of coding between extracts blocks the audit until the study accepts it."""

import pytest

from icu_fairness_support.sample_data import generate_monthly_extracts
from icu_fairness_support.studies import load_cohort_from_files

RECODINGS = {
    "letters to numbers": ("sex", lambda labels: labels.map({"M": "1", "F": "2"})),
    "one label translated": ("sex", lambda labels: labels.replace("M", "H")),
    "all labels renamed": ("ward", lambda labels: "ala " + labels),
    "0 and 1 to 1 and 2": ("smoker", lambda labels: labels.map({"0": "1", "1": "2"})),
    "outcome codes swapped": ("outcome", lambda labels: labels.map({"death": "home", "home": "death"})),
}


@pytest.mark.parametrize(("column", "recode"), RECODINGS.values(), ids=RECODINGS)
def test_recoding_blocks_until_accepted(monthly_study, assert_blocked_until_accepted, column, recode):
    rows = generate_monthly_extracts()["2024-04"]
    monthly_study.write_extract("2024-04", rows.assign(**{column: recode(rows[column])}))
    assert_blocked_until_accepted(monthly_study, "extracts/stays_2024-04.csv", f'"{column}"')


def test_recoding_that_the_attribute_declares_gives_no_note(monthly_study):
    rows = generate_monthly_extracts()["2024-04"]
    monthly_study.write_extract("2024-04", rows.assign(sex=rows["sex"].map({"M": "1", "F": "2"})))
    monthly_study.update_settings(groups={"sex": {"values": {"male": ["M", "1"], "female": ["F", "2"]}}})
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert not cohort.notes
