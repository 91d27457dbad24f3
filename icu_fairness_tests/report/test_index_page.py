"""The index page's counts of breaches, and its notice of a refused delivery."""

import pytest

import icu_fairness
from icu_fairness.report.index_page import render_index
from icu_fairness.storage.history import AuditSummary
from icu_fairness.types.result import BreachChange
from icu_fairness_support.studies import SCORE_ONLY, generate_stays


@pytest.mark.parametrize(("fails_gate", "is_counted"), [(True, True), (False, False)])
def test_only_breach_that_fails_gate_is_counted(undecided_audit, fails_gate, is_counted):
    change = BreachChange(
        attribute="sex", group="m", metric="disparate_impact", state="new", fails_gate=fails_gate, recent_only=False
    )
    summary = AuditSummary.model_validate(undecided_audit.result.model_dump() | {"changes": [change]})
    assert ("New breaches: 1." in render_index([summary])) == is_counted


@pytest.mark.slow
def test_index_reports_refused_delivery_until_it_is_withdrawn(study_directory):
    path = study_directory.update_settings(**SCORE_ONLY).path
    index_path = icu_fairness.audit(path).report.with_name("index.html")
    study_directory.write_extract("2024-03", generate_stays(600, seed=1).assign(outcome="misspelt"))
    with pytest.raises(icu_fairness.InputError):
        icu_fairness.audit(path)
    assert "was refused on" in index_path.read_text()
    study_directory.get_extract_path("2024-03").unlink()
    assert not icu_fairness.audit(path).is_new
    assert "was refused on" not in index_path.read_text()
