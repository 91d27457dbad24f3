import pytest

from icu_fairness import InputError
from icu_fairness.commands.init.file_patterns import group_files_by_table
from icu_fairness.extracts.discovery import discover_extracts
from icu_fairness_support.studies import build_study, generate_stays


@pytest.mark.parametrize(
    ("names", "expected_patterns"),
    [
        ("a_2024-01 a_2024-02 b_2024-01 b_2024-02", ["a_{extract}", "b_{extract}"]),
        ("2024-01/a 2024-02/a 2024-01/b 2024-02/b", ["{extract}/a", "{extract}/b"]),
        ("uti202401 uti202402 icd10", ["uti{extract}", "icd10"]),
        ("uti_jan_2024_final uti_fev_2024_final", ["uti_{extract}_final"]),
        ("a_2024_q1 a_2024_q2 codes_2020", ["a_{extract}", "codes_2020"]),
        ("a_2024-01 b_2024-01", ["a_{extract}", "b_{extract}"]),
        ("outcomes_2024-01 outcomes_2024-02", ["outcomes_{extract}"]),
        ("labs vitals", ["labs", "vitals"]),
    ],
)
def test_files_are_grouped_into_tables(names, expected_patterns):
    assert list(group_files_by_table({name: {"id", "value"} for name in names.split()})) == expected_patterns


def test_names_without_common_pattern_are_rejected():
    with pytest.raises(InputError, match="no single pattern"):
        group_files_by_table({"2023/12/a": {"id"}, "2024/01/a": {"id"}})


@pytest.mark.parametrize(
    ("initial_names", "next_name"),
    [
        ("RDAC1501 RDAC1601 RDAC1701", "RDAC1702"),
        ("RDAC1601", "RDAC1602"),
        ("RDAC1601 RDRJ1601", "RDAC1602"),
        ("uti_01_2023 uti_01_2024", "uti_02_2024"),
        ("uti_a_2024 uti_b_2024", "uti_a_2025"),
    ],
)
def test_pattern_from_files_of_one_period_matches_next_period(draft_study, initial_names, next_name):
    files = {f"{name}.csv": generate_stays(200, seed) for seed, name in enumerate(initial_names.split())}
    draft = draft_study(files)
    (table,) = draft.settings["tables"].values()
    generate_stays(200, seed=9).to_csv(draft.path / f"extracts/{next_name}.csv", index=False)
    inventory = discover_extracts(build_study(tables={"stays": table}), draft.path / "extracts")
    assert len(inventory.files) == len(files) + 1
