import pytest

from icu_fairness.report import formatting
from icu_fairness.report.i18n import use_locale
from icu_fairness.types.event import DEATH


@pytest.mark.parametrize(
    ("format_value", "value", "expected"),
    [
        (formatting.format_number, -0.256, "\N{MINUS SIGN}0,26"),
        (formatting.format_count, 1234567, "1.234.567"),
        (formatting.format_general_number, 1.25, "1,25"),
        (formatting.format_date, "2027-03-04T10:00:00", "04/03/2027"),
        (formatting.format_period, "2025-10", "10/2025"),
        (formatting.format_period, "2025 Q4", "4º tri. 2025"),
    ],
)
def test_value_is_formatted_for_brazilian_locale(format_value, value, expected):
    with use_locale(DEATH, "pt-BR"):
        assert format_value(value) == expected


@pytest.mark.parametrize(
    ("format_value", "published_value", "expected"),
    [
        (formatting.format_number, 0.525, "0.525"),  # it may stand for 0.5248 or for 0.5252
        (formatting.format_number, 0.526, "0.53"),
        (formatting.format_per_100, 1 - 0.475, "52.5"),
        (formatting.format_per_100, 0.524, "52"),
        (formatting.format_change, 0.62, "0.6"),
        (formatting.format_change, -2.97, "3"),
        (formatting.format_change, 41.3, "41"),
        (formatting.format_signed_change, -0.62, "\N{MINUS SIGN}0.6"),
        (formatting.format_signed_change, -0.01, "0"),
        (formatting.format_threshold_value, 0.123456, "0.123456"),
    ],
)
def test_figure_is_not_distorted_by_rounding(format_value, published_value, expected):
    assert format_value(published_value) == expected
