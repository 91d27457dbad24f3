"""In random synthetic audits and in both languages, the first screen's parts agree with each other and with the CSV."""

import re
from functools import cache

import numpy as np
import pytest
from lxml import html
from scipy.special import expit

from icu_fairness.report.dataframes import build_metrics_frame
from icu_fairness.report.i18n import tr, use_locale
from icu_fairness.report.narrative.patients import describe_patients, to_group_keys
from icu_fairness.report.page import render_page
from icu_fairness.report.result_view import ResultView
from icu_fairness_support.reports import get_element_text
from icu_fairness_support.simulations.gate_cases import HOSPITAL, audit_to_result

ATTRIBUTES = ["sex", "age", "race"]
SEEDS = [pytest.param(seed, marks=pytest.mark.slow if seed >= 2 else ()) for seed in range(40)]


@cache
def audit_random_hospital(seed):
    """One or two groups, or cells of an intersection, have risks that are too low or too high."""
    rng = np.random.default_rng(seed)
    rows = HOSPITAL.generate_stays(int(rng.choice([1_500, 5_000, 9_000])), rng, 12)
    attributes = list(rng.permutation(ATTRIBUTES)[:2])
    log_odds = rows["log_odds"].copy()
    for _ in range(rng.integers(1, 3)):
        columns = attributes[: rng.choice([1, 1, 2])][:: rng.choice([1, -1])]
        log_odds += rng.choice([-1.5, 1.5]) * (rows[columns] == rows[columns].iloc[rng.integers(100)]).all(axis=1)
        attributes.reverse()
    methods = ["group_recalibration", "multicalibration"][: rng.integers(3)]
    audit = {"methods": methods, "intervention": "punitive" if seed % 4 == 1 else "assistive"}
    study = HOSPITAL.build_study(
        attributes, audit=audit, cohort={"date": None, "site": "site" if seed % 3 == 0 else None}
    )
    rows["site"] = rng.integers(5, size=len(rows))
    return audit_to_result(rows.assign(score=expit(log_odds)), study)


@pytest.fixture(scope="module", params=["en", "pt-BR"])
def language(request):
    return request.param


@pytest.fixture(scope="module", params=SEEDS)
def result(request, language):
    result = audit_random_hospital(request.param)
    return result.model_copy(update={"study": result.study.model_copy(update={"language": language})})


@pytest.fixture(scope="module")
def header(result):
    return html.fromstring(render_page(result)).find(".//header")


@pytest.fixture
def view(result):
    with use_locale(result.study.event, result.study.language):
        yield ResultView(result)


def find_named_groups(view, text):
    """Return the groups whose description is in `text`. A longer description hides the shorter ones within it."""
    keys = [(attribute, group) for attribute in view.study.references for group in view.list_groups(attribute)]
    named_groups = set()
    for key in sorted(keys, key=lambda key: -len(describe_patients(view, *key))):
        text, count = re.subn(rf"\b{re.escape(describe_patients(view, *key))}\b", "", text, flags=re.IGNORECASE)
        named_groups |= {key} if count else set()
    return named_groups


def get_section_sentences(header, title):
    return [get_element_text(span) for span in header.xpath("//h3[.=$title]/following::p[1]/span", title=title)]


def parse_numbers(text, language):
    text = text.replace(".", "").replace(",", ".") if language == "pt-BR" else text.replace(",", "")
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text)]


def test_chart_marks_groups_of_recommendation(result, header, view):
    expected = [view.get_group_label(*key) for key in to_group_keys(result.recommendation.harmed_codes)]
    marked = [cell.text.strip() for cell in header.xpath(".//figure//tr[@class='harmed']/th")]
    assert sorted(marked) == sorted(expected)


def test_text_names_groups_of_recommendation(result, header, view):
    expected = set(to_group_keys(result.recommendation.harmed_codes))
    failed_rows = header.xpath("//table[@class='gates']//tr[td/span[contains(@class, 'failed')]]/td[2]")
    texts = {"gate table": " ".join(map(get_element_text, failed_rows))}
    if result.gate == "failed":
        harm_sentences = get_section_sentences(header, tr("Who is harmed"))
        texts["harm"] = ". ".join(sentence.partition(". ")[0] for sentence in harm_sentences)
        texts["advice"] = " ".join(get_section_sentences(header, tr("What to do")))
    if len(expected) <= 2:
        texts["banner"] = get_element_text(header.find_class("gate")[0])
    for part, text in texts.items():
        named_groups = find_named_groups(view, text)
        assert named_groups <= expected, part
        assert len(named_groups) >= (len(expected) if len(expected) <= 4 else 3), part


def get_chart_metric(row):
    """Return the metric of the chart that has `row`, and whether the chart shows its complement."""
    return {
        tr("{Events} that the model misses, by group"): ("recall", True),
        tr("False alerts among {others}, by group"): ("false_positive_rate", False),
        tr("{Events} for every 100 that the model expects, by group"): ("observed_expected", False),
        tr("How well the model tells who is at risk (50 is chance)"): ("auroc", False),
    }[row.xpath("ancestor::figure/figcaption")[0].text]


def test_chart_figures_agree_with_csv(result, header, view):
    table = build_metrics_frame(result).query("model == 'score' and side == 'all' and against.isna()")
    values = {
        (row.metric, row.attribute, view.get_group_label(row.attribute, row.group)): row.value
        for row in table.itertuples()
    }
    rows = header.xpath(".//figure//tr[th[@scope]][td//*[@class='bar']]")
    assert rows
    for row in rows:
        attribute = get_element_text(row.xpath("preceding-sibling::tr[@class='heading']")[-1])
        metric, is_complement = get_chart_metric(row)
        value = values[metric, attribute, row[0].text.strip()]
        expected = 1 - value if is_complement else value
        assert abs(parse_numbers(row[2].text, result.study.language)[0] - 100 * expected) < 0.5 - 1e-9
        if counts := parse_numbers(row[3].text or "", result.study.language):
            assert counts[0] / counts[1] == pytest.approx(expected, rel=0.06)


def test_overpredicted_group_is_charted_by_observed_expected(header, view):
    sections = header.xpath(".//figure//tbody[tr[@class='harmed']]")
    for section in sections:
        if {mark.text for mark in section.iter("mark")} == {tr("risks too high")}:
            assert get_chart_metric(section) == ("observed_expected", False)


def test_figures_in_harm_sentences_agree_with_csv(result, header, view):
    table = build_metrics_frame(result).query("model == 'score' and side == 'all'").dropna(subset="value")
    table = table[table["metric"].isin(["recall", "false_positive_rate", "flag_rate", "observed_expected"])]
    table["per_100"] = 100 * table["value"].mask(table["metric"] == "recall", 1 - table["value"])
    labels = [describe_patients(view, row.attribute, row.group) for row in table.itertuples()]
    for paragraph in get_section_sentences(header, tr("Who is harmed")):
        patients, *sentences = paragraph.split(". ")
        for sentence in (sentence.removesuffix(".") for sentence in sentences if "100" in sentence):
            group_figure, other_figure = re.search(r"(\d[\d.,]*)\D+100\D+(\d[\d.,]*)", sentence).groups()
            other_patients = max((label for label in labels if sentence.endswith(label)), key=len)
            matching_metrics = [
                set(
                    table["metric"][(np.char.lower(labels) == label.lower()) & ((table["per_100"] - value).abs() < 0.5)]
                )
                for label, text in ((patients, group_figure), (other_patients, other_figure))
                for value in parse_numbers(text, result.study.language)
            ]
            assert set.intersection(*matching_metrics), sentence


def test_header_counts_agree_with_csv(result, header):
    table = build_metrics_frame(result).query("model == 'score' and side == 'all' and attribute == 'all'")
    counts = parse_numbers(header.find_class("meta")[0].text.splitlines()[1], result.study.language)
    assert counts == list(table.set_index("metric")["value"][["stays", "deaths"]])
