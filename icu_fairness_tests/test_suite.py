"""The test suite's own guards."""

import re

import pytest

from icu_fairness_support.public_data import REPOSITORY_ROOT


@pytest.mark.parametrize(("no_skips", "exit_code"), [("", pytest.ExitCode.OK), ("1", pytest.ExitCode.TESTS_FAILED)])
def test_missing_data_skips_unless_skips_are_forbidden(pytester, monkeypatch, no_skips, exit_code):
    monkeypatch.setenv("ICU_FAIRNESS_NO_SKIPS", no_skips)
    pytester.makepyfile("def test_needs_data(public_study_factory): public_study_factory('absent-data-set')")
    result = pytester.runpytest_inprocess("-ra", "-p", "icu_fairness_tests.conftest")
    assert result.ret == exit_code
    assert "set ICU_FAIRNESS_DATA" in result.stdout.str()


def test_ci_forbids_skips():
    assert "export ICU_FAIRNESS_NO_SKIPS=1" in (REPOSITORY_ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("package", ["benchmarks", "icu_fairness", "icu_fairness_support", "icu_fairness_tests"])
def test_shared_test_code_is_imported_from_support_package(package):
    forbidden_packages = "icu_fairness_tests" if package == "benchmarks" else "benchmarks|icu_fairness_tests"
    forbidden_import = re.compile(rf"(?m)^\s*(from|import) ({forbidden_packages})\b")
    modules = list((REPOSITORY_ROOT / package).rglob("*.py"))
    assert modules
    assert not [module for module in modules if forbidden_import.search(module.read_text(encoding="utf-8"))]
