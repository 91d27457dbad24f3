import numpy as np
import pytest

from icu_fairness import InputError
from icu_fairness_support.studies import build_cohort_from_rows, build_study, generate_stays


def test_missing_attribute_value_is_in_unknown_group():
    rows = generate_stays(600)
    rows.loc[10:14, "sex"] = None
    groups = build_cohort_from_rows(rows, build_study()).labelled.stays.groups["sex"]
    assert groups.value_counts()["unknown"] == 5


def test_undeclared_label_is_collapsed_only_below_min_cell():
    rows = generate_stays(600).assign(patient=lambda rows: rows["stay"])
    rows.loc[:9, "sex"], rows.loc[10:20, "sex"] = "Mary Secret", "Intersex"
    groups = build_cohort_from_rows(rows, build_study()).labelled.stays.groups["sex"]
    assert list(groups.cat.categories) == ["female", "male", "intersex", "other"]


@pytest.mark.parametrize(
    ("labels", "attribute", "expected_counts"),
    [
        (["Indígena", "INDIGENA", "branca"], {}, {"indígena": 400, "branca": 200}),
        (["indigena", "branca"], {"values": {"native": ["Indígena"]}}, {"native": 300, "branca": 300}),
        (["São Paulo", "sao paulo", "rio"], {"reference": "Sao Paulo"}, {"são paulo": 400, "rio": 200}),
        (["avô", "avó"], {"values": {"he": ["avô"], "she": ["avó"]}}, {"he": 300, "she": 300}),
        (["a", "b", "NULL", "#N/A", "-", None], {}, {"a": 100, "b": 100, "unknown": 400}),
        (["a", "a\u200b", "\ufeffb"], {}, {"a": 400, "b": 200}),
        (["+", "-"], {}, {"+": 300, "-": 300}),
        (["NA", "EU"], {"values": {"america": ["NA"]}}, {"america": 300, "eu": 300}),
    ],
)
def test_accents_and_missing_tokens_create_no_extra_group(labels, attribute, expected_counts):
    rows = generate_stays(600).assign(kind=np.resize(np.array(labels, dtype=object), 600))
    cohort = build_cohort_from_rows(rows, build_study(groups={"kind": {"column": "kind", **attribute}}))
    assert cohort.labelled.stays.groups["kind"].value_counts().to_dict() == expected_counts


def test_empty_reference_group_is_rejected():
    with pytest.raises(InputError, match="no stay is in that group"):
        build_cohort_from_rows(generate_stays(600).assign(sex="M"), build_study())


def test_outcome_matches_with_or_without_accents():
    rows = generate_stays(600).assign(outcome=["Óbito", "OBITO", "alta", "álta", "alta"] * 120)
    cohort = build_cohort_from_rows(rows, build_study(cohort={"positive": ["óbito"], "negative": ["alta"]}))
    assert cohort.labelled.y_true.sum() == 240


def test_integer_category_formatted_as_float_is_same_category():
    rows = generate_stays(600).assign(ward=["4", "4.0", "4,0", "4.5"] * 150)
    wards = build_cohort_from_rows(rows, build_study()).labelled.stays.features["ward"]
    assert wards.value_counts()[["4", "4.5"]].tolist() == [450, 150]
