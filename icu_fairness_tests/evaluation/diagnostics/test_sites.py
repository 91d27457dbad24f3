"""The gaps within sites, the outlying sites, and what they do to the advice."""

import numpy as np
import pytest
from lxml import html
from scipy.special import expit, logit

from icu_fairness.errors import InputError
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.report.page import render_page
from icu_fairness.types.messages import Code
from icu_fairness_support.simulations.advice import HospitalNetwork, build_advice_study
from icu_fairness_support.simulations.gate_cases import audit_to_result
from icu_fairness_support.studies import build_cohort_from_rows, get_metric_row

NO_METHODS = {"methods": []}


def audit_network(network, stay_count=10_000, change=lambda rows: rows):
    return audit_to_result(change(network.generate_stays(stay_count, np.random.default_rng(0))), network.build_study())


def get_site_gap(result, metric):
    return next(gap for gap in result.site_analysis.gaps if gap.metric == metric)


@pytest.fixture(scope="module")
def site_fault_result():
    return audit_network(HospitalNetwork(site_effect=1.5))


def test_gap_that_one_site_causes_gets_no_correction_by_group(site_fault_result):
    recommendation, (finding,) = site_fault_result.recommendation, site_fault_result.site_analysis.findings
    assert (site_fault_result.gate, recommendation.advice) == ("failed", "do_not_rely")
    assert (finding.group, finding.gap, finding.sites) == ("b", "between_sites", ["h0"])
    assert 'the site "h0"' in recommendation.reason


def test_gap_that_one_site_causes_is_absent_within_sites(site_fault_result):
    gap = get_site_gap(site_fault_result, "observed_expected_ratio")
    assert gap.low < 1 < gap.high < get_metric_row(site_fault_result, gap.metric, "race", "b").low


def test_large_outlier_does_not_make_other_sites_outliers(site_fault_result):
    analysis = site_fault_result.site_analysis
    assert {site.name: site.outlier for site in analysis.sites if site.outlier} == {"h0": "high"}
    assert analysis.typical_observed_expected == pytest.approx(1, abs=0.07)


def test_page_names_site_and_plots_every_site(site_fault_result):
    sections = build_english_summary(site_fault_result).sections
    funnel = html.fromstring(render_page(site_fault_result)).get_element_by_id("funnel")
    assert all('site "h0"' in " ".join(sections[title]) for title in ("Why", "What to do", "Why there is no fix"))
    assert [len(series) for series in funnel.xpath(".//svg[@class='area']/g")] == [7, 1]


@pytest.mark.parametrize("site_count", [8, 1_000])
def test_bias_by_race_at_every_site_is_fixed(site_count):
    result = audit_network(HospitalNetwork(site_count, race_bias=1.2))
    assert [finding.gap for finding in result.site_analysis.findings] == ["within_sites"]
    assert (result.recommendation.advice, result.recommendation.model) == ("adopt", "group_recalibration")


def test_groups_that_share_no_site_get_no_correction_by_group():
    result = audit_network(HospitalNetwork(race_bias=1.2, race_b_shares=(1, 0), audit=NO_METHODS), 5_000)
    assert result.recommendation.reason_code.parameters["cause"].code == Code.NO_FIX_WHILE_CONFOUNDED
    assert get_site_gap(result, "recall_gap").value is None


def test_gaps_within_single_site_equal_overall_gaps():
    network = HospitalNetwork(race_bias=0.5, audit=NO_METHODS | {"min_cell": 0})
    result = audit_network(network, 6_000, lambda rows: rows.assign(hospital="h0"))
    *gaps, coverage_gap = result.site_analysis.gaps
    assert (len(gaps), coverage_gap.value) == (5, 0)
    for gap in gaps:
        row = get_metric_row(result, gap.metric, "race", "b")
        expected = (row.value, row.low, row.high)
        if row.at_equal_score is not None:
            expected = (row.at_equal_score, row.at_equal_score_low, row.at_equal_score_high)
        assert gap.value == pytest.approx(expected[0])
        assert (gap.low, gap.high) == pytest.approx(expected[1:], abs=0.005)


def test_site_is_not_named_if_it_has_few_patients():
    def add_small_site(rows):
        rows.loc[:9, ["hospital", "died", "score", "race"]] = "Zq Name", "1", 0.001, "b"
        return rows

    result = audit_network(HospitalNetwork(race_bias=1.2, audit=NO_METHODS), 5_000, add_small_site)
    assert "zq" not in result.model_dump_json().lower()
    assert [site for site in result.site_analysis.sites if site.name == "other"] == []


@pytest.mark.parametrize(("outside_count", "is_published"), [(3, False), (60, True)])
def test_site_is_withheld_if_it_nearly_equals_group(outside_count, is_published):
    def move_stays(rows):
        rows.loc[rows.index[rows["race"] == "b"][:outside_count], "hospital"] = "h1"
        return rows

    result = audit_network(HospitalNetwork(race_b_shares=(1, 0), audit=NO_METHODS), 5_000, move_stays)
    published_names = [site.name for site in result.site_analysis.sites if not site.withheld]
    assert ("h0" in published_names) == is_published
    assert get_site_gap(result, "recall_gap").value is None or is_published


def test_spellings_of_one_site_are_merged():
    network = HospitalNetwork(site_count=2)
    rows = network.generate_stays(900, np.random.default_rng(0))
    rows["hospital"] = np.resize(["São José", "São José", " sao jose", "SÃO JOSÉ", "Norte", None], len(rows))
    cohort = build_cohort_from_rows(rows, network.build_study())
    assert (list(cohort.labelled.stays.site.cat.categories), cohort.site_count) == (["Norte", "São José", "unknown"], 2)


def test_site_column_with_too_many_values_is_rejected():
    network = HospitalNetwork()
    rows = network.generate_stays(10_001, np.random.default_rng(0))
    with pytest.raises(InputError, match=r"cohort\.site has 10,001 different values; the limit is 10,000"):
        build_cohort_from_rows(rows.assign(hospital=rows["stay"]), network.build_study())


def shift_log_odds(rows, shift):
    return rows.assign(score=expit(logit(rows["score"]) + shift))


def get_actions(result):
    return " ".join(build_english_summary(result).sections["What to do"])


def test_only_site_with_correct_risks_is_not_blamed():
    network = HospitalNetwork(race_b_shares=(0.02, 0.9), audit=NO_METHODS)
    result = audit_network(network, 20_000, lambda rows: shift_log_odds(rows, -1.5 * (rows["hospital"] != "h0")))
    assert [(finding.gap, finding.sites) for finding in result.site_analysis.findings] == [("between_sites", [])]
    assert not any(site.outlier for site in result.site_analysis.sites)
    assert "find why the sites differ" in get_actions(result)


def test_bias_by_race_at_one_site_gets_no_correction_everywhere():
    result = audit_network(
        HospitalNetwork(), 30_000, lambda rows: shift_log_odds(rows, -1.6 * rows.eval("hospital == 'h0' & race == 'b'"))
    )
    assert [(finding.gap, finding.sites) for finding in result.site_analysis.findings] == [("at_outliers", ["h0"])]
    assert result.recommendation.advice == "do_not_rely"


def test_gap_that_remains_within_sites_is_mentioned(site_fault_result):
    result = audit_network(HospitalNetwork(site_effect=1.8, race_bias=0.3, audit=NO_METHODS), 40_000)
    is_mentioned = [
        "A smaller gap remains within sites." in build_english_summary(item).sections["Why"]
        for item in (result, site_fault_result)
    ]
    assert is_mentioned == [True, False]


def test_outlier_is_in_advice_where_no_gap_fails():
    result = audit_network(HospitalNetwork(site_effect=1.5, race_b_shares=(0.4, 0.4), audit=NO_METHODS))
    assert result.gate != "failed"
    assert 'Take extra care at the site "h0"' in get_actions(result)


def test_attribute_that_is_site_can_be_corrected():
    rows = HospitalNetwork(2, site_effect=1.2).generate_stays(8_000, np.random.default_rng(0))
    study = build_advice_study(["race"], cohort={"site": "race"}, methods=["group_recalibration"])
    result = audit_to_result(rows.assign(race=np.where(rows["hospital"] == "h0", "b", "a")), study)
    assert (result.site_analysis.findings, result.recommendation.advice) == ([], "adopt")
