"""Failed joins, accidental corrections and placeholder identifiers."""

import numpy as np
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness_support.sample_data import ICU_JOIN_SQL, generate_monthly_extracts
from icu_fairness_support.studies import load_cohort_from_files

ALL_EXTRACTS = ["2024-01", "2024-02", "2024-03", "2024-04"]
NO_KEY = {"tables": {"stays": {"key": None}}, "cohort": {"stay": None}}


@pytest.mark.parametrize(
    ("reformat", "reformatted_extracts", "expected_message"),
    [
        (lambda stay: "ENC" + stay, ALL_EXTRACTS, "in the other files"),
        (lambda stay: stay + "-1", ["2024-03"], "extracts/icu_2024-03.csv"),
        (lambda stay: stay.str.lstrip("0"), ["2024-02"], 'extracts/icu_2024-02.csv, column "stay"'),
    ],
    ids=["all extracts", "one extract", "lost zeros"],
)
def test_join_that_matches_almost_no_row_blocks(monthly_study, reformat, reformatted_extracts, expected_message):
    for extract, rows in generate_monthly_extracts().items():
        stays = reformat(rows["stay"][:40]) if extract in reformatted_extracts else rows["stay"][:40]
        monthly_study.write_extract(extract, stays.to_frame(), "icu")
    monthly_study.update_settings(tables={"icu": {"files": "icu_{extract}"}}, cohort={"sql": ICU_JOIN_SQL})
    with pytest.raises(InputError, match=expected_message):
        load_cohort_from_files(monthly_study.path)


@pytest.mark.parametrize(
    "sql",
    [ICU_JOIN_SQL, "from stays left join (select coded[4:] as stay from icu) using (stay)"],
    ids=["same identifier", "identifier converted in SQL"],
)
def test_join_with_low_match_rate_on_one_side_does_not_block(monthly_study, sql):
    for extract, rows in generate_monthly_extracts().items():
        stays = rows["stay"][:4]
        monthly_study.write_extract(extract, pd.DataFrame({"stay": stays, "coded": "ENC" + stays}), "icu")
    monthly_study.update_settings(tables={"icu": {"files": "icu_{extract}"}}, cohort={"sql": sql})
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert cohort.attrition.rows == 1200


@pytest.mark.parametrize(
    ("extract", "modify", "settings"),
    [
        ("2024-04_old", lambda rows: rows.assign(outcome=""), {}),
        ("2024-04 - Cópia", lambda rows: rows.assign(ward="north"), {}),
        ("2024-04 (1)", lambda rows: rows.assign(weight=rows["weight"] + 1), {}),
        ("2024-04_v1", lambda rows: rows.assign(outcome=rows["outcome"][:-30]), {}),
        ("2024-05", lambda rows: rows[:15].assign(weight=None), {}),
        ("2024-04.bak", lambda rows: rows.assign(outcome=""), NO_KEY),
    ],
)
def test_backup_or_partial_copy_blocks_until_accepted(
    monthly_study, assert_blocked_until_accepted, extract, modify, settings
):
    monthly_study.update_settings(**settings).write_extract(extract, modify(generate_monthly_extracts()["2024-04"]))
    assert_blocked_until_accepted(monthly_study, f"extracts/stays_{extract}.csv")


@pytest.mark.parametrize(
    ("extract", "original", "weight_offset"),
    [("2024-03 (1)", "2024-03", 0), ("2024-04-fix", "2024-04", 1)],
    ids=["identical copy", "correction"],
)
def test_harmless_replacement_of_an_extract_gives_no_note(monthly_study, extract, original, weight_offset):
    rows = generate_monthly_extracts()[original]
    monthly_study.write_extract(extract, rows.assign(weight=rows["weight"] + weight_offset))
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert not cohort.notes


def test_copied_extract_of_table_without_key_is_rejected(study_directory):
    study_directory.update_settings(**NO_KEY).write_extract("2024-02 (1)", study_directory.read_extract("2024-02"))
    with pytest.raises(InputError, match="would count twice"):
        load_cohort_from_files(study_directory.path)


@pytest.fixture
def ambiguously_ordered_study(study_directory):
    """A study whose extracts are named month first, and in which 01-2025 repeats three rows of 03-2024."""
    study_directory.get_extract_path("2024-01").rename(study_directory.get_extract_path("03-2024"))
    study_directory.get_extract_path("2024-02").rename(study_directory.get_extract_path("01-2025"))
    rows = pd.concat([study_directory.read_extract("01-2025"), study_directory.read_extract("03-2024")[:3]])
    study_directory.write_extract("01-2025", rows)
    return study_directory


def test_ambiguous_extract_order_is_allowed_for_identical_rows(ambiguously_ordered_study):
    cohort, _ = load_cohort_from_files(ambiguously_ordered_study.path)
    assert cohort.attrition.rows == 1200


def test_ambiguous_extract_order_is_rejected_for_conflicting_rows(ambiguously_ordered_study):
    rows = ambiguously_ordered_study.read_extract("01-2025")
    ambiguously_ordered_study.write_extract("01-2025", rows.assign(ward="west"))
    with pytest.raises(InputError, match="do not say which is later"):
        load_cohort_from_files(ambiguously_ordered_study.path)


@pytest.mark.parametrize("reused_count", [300, 20])
def test_keys_reused_for_other_patients_block_until_accepted(
    monthly_study, assert_blocked_until_accepted, reused_count
):
    extracts = generate_monthly_extracts()
    stays = [*extracts["2024-01"]["stay"][:reused_count], *extracts["2024-04"]["stay"][reused_count:]]
    monthly_study.update_settings(cohort={"date": "day"})
    monthly_study.write_extract("2024-04", extracts["2024-04"].assign(stay=stays))
    assert_blocked_until_accepted(monthly_study, "stays_2024-04.csv would replace rows of extracts/stays_2024-01.csv")


def test_row_number_as_key_of_joined_table_blocks(monthly_study):
    for extract in ALL_EXTRACTS:
        rows = monthly_study.read_extract(extract)[["stay"]].assign(row_id=range(300))
        monthly_study.write_extract(extract, rows, "icu")
    tables = {"icu": {"files": "icu_{extract}", "key": "row_id"}}
    monthly_study.update_settings(tables=tables, cohort={"sql": ICU_JOIN_SQL})
    with pytest.raises(InputError, match=r"icu_2024-02\.csv would replace .* another stay"):
        load_cohort_from_files(monthly_study.path)


def test_correction_that_changes_only_the_patient_does_not_block(monthly_study):
    rows = generate_monthly_extracts()["2024-04"][:25]
    monthly_study.update_settings(cohort={"date": "day"})
    monthly_study.write_extract("2024-05", rows.assign(patient="M" + rows["patient"]))
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert cohort.attrition.rows == 1200


@pytest.fixture(params=["0", "999999", "ANONYMOUS"])
def shared_identifier(request, monthly_study):
    """A patient identifier, which is written to a third of the stays of one extract of `monthly_study`."""
    rows = generate_monthly_extracts()["2024-02"]
    patients = rows["patient"].mask(rows.index % 3 == 0, request.param)
    monthly_study.write_extract("2024-02", rows.assign(patient=patients))
    return request.param


@pytest.mark.usefixtures("shared_identifier")
def test_shared_patient_identifier_blocks_and_is_not_quoted(monthly_study):
    with pytest.raises(InputError, match=r'"patient" of extracts/stays_.*one identifier') as error:
        load_cohort_from_files(monthly_study.path)
    assert "ANONYMOUS" not in str(error.value)


def test_shared_patient_identifier_declared_missing_links_no_stays(monthly_study, shared_identifier):
    monthly_study.update_settings(tables={"stays": {"missing": {"patient": shared_identifier}}})
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert np.bincount(cohort.labelled.stays.patient_index).max() < 10
