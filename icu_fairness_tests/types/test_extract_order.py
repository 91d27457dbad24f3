import pytest

from icu_fairness.types.extract_order import explain_ambiguous_order, get_natural_sort_key


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("2024-12", "2025-01"),
        ("2024-03-31", "2024-04-01"),
        ("20241231", "20250101"),
        ("w9", "w10"),
        ("a", "b"),
        ("2024-03", "2024-03-fix"),
        ("03-2024", "04-2024"),
        ("2024-dec", "2025-jan"),
        ("2024q4", "2025q1"),
    ],
)
def test_unambiguous_names_sort_chronologically(earlier, later):
    assert explain_ambiguous_order(earlier, later) is None
    assert get_natural_sort_key(earlier) < get_natural_sort_key(later)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("03-2024", "01-2025"),
        ("jan", "feb"),
        ("2024-jan", "2024-feb"),
        ("032024", "012025"),
        ("31-03-2024", "01-04-2024"),
        ("q4-2024", "q1-2025"),
        ("final", "corrected"),
    ],
)
def test_ambiguous_names_are_detected_in_either_order(first, second):
    assert explain_ambiguous_order(first, second)
    assert explain_ambiguous_order(second, first)
