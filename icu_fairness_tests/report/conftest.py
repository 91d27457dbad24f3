import pytest

from icu_fairness_support.reports import add_score_bias, audit_stays, launch_browser
from icu_fairness_support.studies import generate_stays


@pytest.fixture(scope="package")
def browser():
    """One Chromium for the package, because a launch costs more CPU time than most tests. Each page is isolated."""
    with launch_browser() as chromium:
        yield chromium


@pytest.fixture(scope="package")
def harmed_reference_audit():
    """The gate fails for men, who are the reference group, and group_recalibration is recommended."""
    groups = {"sex": {"values": {"female": "F", "male": "M"}, "reference": "male"}, "ward": {}}
    rows = add_score_bias(generate_stays(16_000))
    return audit_stays(rows, groups, methods=["group_recalibration", "group_thresholds"])


@pytest.fixture(scope="package")
def undecided_audit():
    """Too few stays for the gate to decide, and no evidence that either sex is worse off."""
    return audit_stays(generate_stays(900, seed=1))


@pytest.fixture(scope="package")
def demo_audit(audited_demo):
    _, audit = audited_demo
    return audit


@pytest.fixture(scope="package")
def demo_result(demo_audit):
    return demo_audit.result
