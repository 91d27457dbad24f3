"""The shipped study of Brazil's public admissions, on synthetic files with the published layout."""

import shutil

import pandas as pd
import pytest

import icu_fairness
from icu_fairness_support.extract_files import write_dbc
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.sample_data import SIH_SUS_AGES, generate_sih_sus_admissions
from icu_fairness_support.studies import load_cohort_from_files


@pytest.fixture
def study(tmp_path):
    path = shutil.copytree(REPOSITORY_ROOT / "data/sih-sus", tmp_path / "sih")
    (path / "extracts").mkdir()
    for month in (1, 2, 3, 4):
        write_dbc(generate_sih_sus_admissions(month), path / f"extracts/RDRJ16{month:02d}.dbc")
    return path


def generate_expected_stays():
    return pd.concat([generate_sih_sus_admissions(1), generate_sih_sus_admissions(2)]).query("IDENT == '1'")


def test_outcome_is_that_of_finished_bill(study):
    first_bills = generate_sih_sus_admissions(1)[50:56].assign(MORTE=0, COBRANCA=["12", "21", "21", "21", "31", "51"])
    later_bills = first_bills[2:4].assign(IDENT="5", MORTE=[1, 0], COBRANCA=["41", "12"])
    write_dbc(pd.concat([first_bills, later_bills]), study / "extracts/RDRJ1601.dbc")
    outcomes = load_cohort_from_files(study)[1].rows.set_index("n_aih")["desfecho"].fillna("pending")
    expected = ["0", "pending", "1", "0", "left out", "pending"]
    assert [outcomes.get(stay, "left out") for stay in first_bills["N_AIH"]] == expected


def test_cohort_has_every_admission(study):
    expected = generate_expected_stays()
    cohort, merged = load_cohort_from_files(study)
    ages = merged.rows.set_index("n_aih")["idade_em_anos"][expected["N_AIH"]]
    assert list(ages) == [SIH_SUS_AGES[age] for age in zip(expected["COD_IDADE"], expected["IDADE"], strict=True)]
    groups = cohort.labelled.stays.groups
    assert (groups["sexo"] == "feminino").sum() == (expected["SEXO"] == "3").sum()
    assert (groups["raça/cor"] == "unknown").sum() == (expected["RACA_COR"] == "99").sum()


@pytest.mark.parametrize(
    ("comment", "sql_filter", "condition"),
    [
        ("-- and CNES = '0000000'", "and CNES = '0012345'", "CNES == '0012345'"),
        ("-- and PROC_REA", "and PROC_REA", "PROC_REA == '0408050632'"),
    ],
)
def test_commented_filter_narrows_cohort(study, comment, sql_filter, condition):
    (study / "study.toml").write_text((study / "study.toml").read_text().replace(comment, sql_filter))
    expected, y_true = generate_expected_stays().query(condition), load_cohort_from_files(study)[0].labelled.y_true
    assert (len(y_true), y_true.sum()) == (len(expected), expected["MORTE"].sum())


@pytest.mark.slow
def test_report_is_in_portuguese(study):
    audit = icu_fairness.audit(study)
    assert audit.result.cohort.stays == 3000
    assert "failed" not in {model.status for model in audit.result.models}
    assert (audit.result.cohort.pending, audit.result.site_analysis.count) == (3000, 2)
    assert not audit.notes
    assert 'lang="pt-BR"' in audit.report.read_text()
