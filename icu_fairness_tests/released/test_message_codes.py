"""Stored results and users' programs hold the values of the message codes, so a released value never changes."""

from pathlib import Path

from icu_fairness.types.messages import Code


def test_every_released_message_code_keeps_its_value():
    released_values = Path(__file__).with_name("message-codes-0.2.0.txt").read_text().split()
    assert set(released_values) - {code.value for code in Code} == set()
