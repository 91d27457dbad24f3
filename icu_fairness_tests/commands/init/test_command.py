"""`icu-fairness init` from end to end: its errors, and whether a completed draft loads and audits."""

import re

import numpy as np
import pandas as pd
import pytest

import icu_fairness
from icu_fairness.study import load_study
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.sample_data import OMOP_TABLES, generate_sih_sus_admissions
from icu_fairness_support.studies import generate_stays, get_metric_row, invoke_cli, load_cohort_from_files

STAYS = generate_stays(3000)


@pytest.fixture(scope="module")
def portuguese_draft(draft_study):
    """A draft from two Portuguese tables. Every identifying value contains "zq"."""
    discharge_reasons = STAYS["outcome"].map({"death": "Óbito", "home": "Alta"})
    surgeries = pd.DataFrame(
        {
            "Nº Cirurgia ID": "zq" + STAYS["stay"],
            "Prontuário": "zq" + STAYS["patient"],
            "Nome do Paciente": "Zq Silva " + STAYS["patient"],
            "Data de Nascimento": (STAYS["day"] - pd.to_timedelta(STAYS["age"] * 366, "D")).dt.strftime("%d/%m/%Y"),
            "Data da Cirurgia": STAYS["day"].dt.strftime("%d/%m/%Y"),
            "Sexo": STAYS["sex"].map({"F": "M", "M": "H"}),
            "Observação": [f"zq nota sobre o caso {index}" for index in STAYS.index],
            "Motivo da Alta": discharge_reasons.mask(STAYS.index == 5, "zq Maria"),
            "Setor Final": np.where(STAYS["outcome"] == "death", "Necrotério", "Casa"),
        }
    )
    icu_stays = pd.DataFrame({"Nº Cirurgia ID": surgeries["Nº Cirurgia ID"], "Gravidade": STAYS["severity"]})
    files = {
        f"{name}_2024-{index + 1}.csv": rows[index::2]
        for name, rows in (("Cirurgias", surgeries), ("UTI", icu_stays))
        for index in (0, 1)
    }
    return draft_study(files, sep=";", decimal=",", encoding="cp1252")


def test_draft_quotes_no_identifying_value(portuguese_draft):
    assert "zq" not in portuguese_draft.text.lower()


def test_portuguese_names_and_labels_are_recognized(portuguese_draft):
    settings = portuguese_draft.settings
    assert settings["groups"]["sex"]["values"] == {"female": ["m"], "male": ["h"]}
    assert settings["cohort"]["patient"] == "prontuário"
    assert settings["tables"]["uti"]["numbers"] == ["gravidade"]


@pytest.mark.parametrize(
    ("reason", "column"), [("Identifiers", "nome do paciente"), ("Free text", "observação"), ("leaks", "setor final")]
)
def test_excluded_column_is_listed_under_its_reason(portuguese_draft, reason, column):
    assert re.search(f'{reason}:\n#   .*"{column}"', portuguese_draft.text)


def test_audit_of_unedited_draft_names_missing_settings(portuguese_draft, tmp_path):
    (tmp_path / "study.toml").write_text(portuguese_draft.text, encoding="utf-8")
    result = invoke_cli("audit", tmp_path)
    assert result.exit_code == 2
    assert "died" in result.output
    assert "survived" in result.output
    assert "no feature" in result.output


def test_completed_draft_builds_cohort_with_age_from_birth_date(portuguese_draft):
    portuguese_draft.fill_placeholders(['died = ["óbito"]', 'survived = ["alta", "zq maria"]'])
    cohort, merged = load_cohort_from_files(portuguese_draft.path)
    assert list(cohort.labelled.stays.features) == ["sexo", "gravidade", "age_in_years"]
    assert sorted(merged.rows["age_in_years"]) == sorted(STAYS["age"])
    assert (merged.rows["sexo"] == "M").sum() == (cohort.labelled.stays.groups["sex"] == "female").sum()


def test_special_characters_in_names_are_escaped_in_toml_and_sql(draft_study):
    rows = generate_stays(300)
    columns = {'a "b" \\ c': ["> 89", *map(str, range(299))], "select": "x", '"""': 1, "x\n[audit]": ["a", "b"] * 150}
    draft = draft_study({"order.csv": rows.assign(**columns), "cohort.csv": rows[["stay"]]})
    assert "audit" not in draft.settings
    assert draft.load_cohort().labelled.stays.features['a "b" \\ c'].max() == 298


def test_directory_without_extracts_is_rejected(tmp_path):
    result = invoke_cli("init", tmp_path)
    assert result.exit_code == 2
    assert str(tmp_path / "extracts") in result.output


def test_file_without_header_is_rejected(tmp_path):
    (tmp_path / "extracts").mkdir()
    generate_stays(200).to_csv(tmp_path / "extracts/stays.csv", header=False, index=False)
    result = invoke_cli("init", tmp_path)
    assert result.exit_code == 2
    assert "no header" in result.output
    assert not (tmp_path / "study.toml").exists()


def test_existing_study_file_is_not_overwritten(tmp_path):
    (tmp_path / "study.toml").write_text("original")
    assert "never overwritten" in invoke_cli("init", tmp_path).output
    assert (tmp_path / "study.toml").read_text() == "original"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lines", "expected_event_count", "min_auroc"),
    [
        ("eicu-demo", ['outcome = "hospitaldischargestatus"', 'died = ["expired"]', 'survived = ["alive"]'], 210, 0.78),
        (
            "physionet-2012",
            ['died = ["1"]', 'survived = ["0"]', 'values = { female = ["0"], male = ["1"] }'],
            1120,
            0.82,
        ),
        ("stroke-trial", ['outcome = "id14"', 'died = ["1"]', 'survived = ["0"]'], 1780, 0.78),
    ],
)
def test_draft_of_public_data_set_audits_after_three_edits(
    public_study_factory, draft_study, name, lines, expected_event_count, min_auroc
):
    path = public_study_factory(name)
    features = load_study(path).cohort.features
    (path / "study.toml").unlink()
    draft_study({}, path).fill_placeholders(lines, features)
    result = icu_fairness.audit(path).result
    assert result.cohort.deaths == expected_event_count
    assert min_auroc < get_metric_row(result, "auroc").value < 0.9
    assert set(result.study.references) >= {"sex", "age"}


def test_source_hard_codes_no_column_of_public_data_set(public_study_factory, encounters, redcap_export):
    source_paths = [path for path in (REPOSITORY_ROOT / "icu_fairness").rglob("*") if path.suffix in (".py", ".jinja")]
    source_words = set(re.findall(r"[\w-]+", " ".join(path.read_text().lower() for path in source_paths)))
    extract_paths = [
        path
        for name in ("eicu-demo", "physionet-2012", "stroke-trial")
        for path in public_study_factory(name).glob("extracts/*")
    ]
    columns = {column.lower() for path in extract_paths for column in pd.read_csv(path, nrows=0)}
    mimic_columns = ["hospital_expire_flag", "hadm_id", "dischtime"]
    other_columns = [*encounters, *redcap_export, *generate_sih_sus_admissions(1), *mimic_columns]
    columns |= {column.lower() for column in other_columns if "_" in column or column.isupper()}
    columns |= {*re.findall(r"(\w+) (?:integer|date|varchar)", " ".join(OMOP_TABLES.values())), "readmitted"}
    generic_words = {"sexo", "idade", "morte", "age", "sex", "gender", "ethnicity", "died"}
    generic_words |= {"height", "weight", "survival", "ph"}
    assert len(columns) > 300
    assert columns & source_words <= generic_words
