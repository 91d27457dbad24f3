"""A stage's cache key hashes all of our code that the stage can run."""

import inspect
from types import CodeType

import grimp
import pytest

from icu_fairness.mitigations import runner
from icu_fairness.pipeline import cache_keys, dag, predictions, stages

STAGES = {name: value for name, value in vars(dag).items() if isinstance(value, dag.Stage)}


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph("icu_fairness", cache_dir=None)


def find_unhashed_imports(import_graph, stage, modules):
    """Return those of `modules`, and of their transitive imports, that the key of `stage` does not hash."""
    hashed_modules = {
        ".".join(["icu_fairness", *path.with_suffix("").parts]).removesuffix(".__init__")
        for path in cache_keys.select_source_digests(stage.excluded_packages)
    }
    return set(modules).union(*map(import_graph.find_upstream_modules, modules)) - hashed_modules


def list_referenced_names(code):
    nested_code = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(list_referenced_names, nested_code))


def list_stage_functions():
    """Return each function of `stages` that uses a stage's projection, paired with that stage."""
    return [
        pytest.param(function, STAGES[name], id=function.__name__)
        for _, function in inspect.getmembers(stages, inspect.isfunction)
        if inspect.getmodule(function) is stages
        for name in sorted(list_referenced_names(function.__code__) & set(STAGES))
    ]


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_key_hashes_every_import_of_stage_packages(import_graph, stage):
    modules = set().union(*(import_graph.find_descendants(package.__name__) for package in stage.packages))
    assert modules
    assert find_unhashed_imports(import_graph, stage, modules) == set()


@pytest.mark.parametrize(("function", "stage"), list_stage_functions())
def test_key_hashes_every_module_that_stage_function_calls(import_graph, function, stage):
    referenced_values = [vars(stages).get(name) for name in list_referenced_names(function.__code__)]
    modules = {value.__module__ for value in referenced_values if callable(value)} - {stages.__name__}
    modules &= import_graph.modules
    assert modules
    assert find_unhashed_imports(import_graph, stage, modules) == set()


def test_predictions_key_hashes_every_import_of_its_module(import_graph):
    assert find_unhashed_imports(import_graph, dag.PREDICTIONS, {predictions.__name__}) == set()


def test_import_of_another_stage_is_reported_as_unhashed(import_graph):
    unhashed_modules = find_unhashed_imports(import_graph, dag.SPLIT, {predictions.__name__})
    assert inspect.getmodule(runner.ModelOutput).__name__ in unhashed_modules


@pytest.mark.parametrize(
    "distribution", ["charset-normalizer", "datasus-dbc", "pyreadstat", "pyshp", "python-calamine", "sqlalchemy"]
)
def test_reader_upgrade_changes_only_raw_code_version(distribution, tmp_path, monkeypatch, request):
    versions_before = {stage: stage.code_version for stage in STAGES.values()}
    metadata_directory = tmp_path / f"{distribution.replace('-', '_')}-999.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {distribution}\nVersion: 999\n")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(cache_keys.get_library_version.cache_clear)
    cache_keys.get_library_version.cache_clear()
    assert [stage for stage, version in versions_before.items() if stage.code_version != version] == [dag.RAW]


def test_absent_library_has_no_version():
    assert cache_keys.get_library_version("absent-distribution") is None


def test_unknown_package_name_is_an_error():
    with pytest.raises(ValueError, match="absent_package"):
        cache_keys.compute_code_fingerprint(["absent_package"])
