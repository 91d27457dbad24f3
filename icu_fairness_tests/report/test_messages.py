import ast

import numpy as np
import pytest

from icu_fairness.report.messages import fill_text_fields, render_message, render_messages
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import ResultModel, get_text_field_name
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.simulations import hospitals


@pytest.fixture(scope="module")
def message_calls():
    """The code and the parameter names of each call of `make_message` in the source that has a literal `Code`."""
    sources = (path.read_text() for path in (REPOSITORY_ROOT / "icu_fairness").rglob("*.py"))
    calls = [
        node
        for source in sources
        if make_message.__name__ in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == make_message.__name__
    ]
    return [
        (Code[node.attr], [keyword.arg for keyword in call.keywords])
        for call in calls
        for node in ast.walk(call.args[0])
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "Code"
    ]


def test_template_accepts_parameters_of_each_call_site(message_calls):
    text_values = {"text": "Text.", "error": "Error.", "before": "2024-01", "after": "2024-02"}
    text_values |= {"fault": "Fault.", "group": "a", "conditions": ["a", "b"], "start": "2024-01", "end": "2024-03"}
    assert len(message_calls) > 35
    for code, names in message_calls:
        assert "{" not in render_message(make_message(code, **{name: text_values.get(name, 1) for name in names}))


def test_code_without_literal_call_site_has_template(message_calls):
    for code in set(Code) - {Code.AS_RECORDED} - {code for code, _ in message_calls}:
        if code.startswith("feed_"):
            parameters = {"weeks": 4}
        elif code.startswith("flags_"):
            parameters = {"threshold": 0.2}
        elif code.endswith("moved"):
            parameters = {"files": ["a.csv"], "column": "age", "higher": True}
        elif code.startswith("feature_"):
            parameters = {"feature": "age", "value": 60.0}
        else:
            parameters = {"files": ["a.csv"], "best": "smote", "feature": "age"}
        assert render_message(make_message(code, **parameters))


def test_nested_messages_are_joined_and_braces_stay_literal():
    groups = [make_message(Code.GROUP, attribute="ward", group=name) for name in ("{0}", "east")]
    message = make_message(Code.HARMS_GROUPS, losers=groups)
    assert render_message(message) == 'It lowers net benefit for ward "{0}"; ward "east".'


@pytest.fixture(scope="module")
def findings():
    rows = hospitals.Hospital(2).generate_stays(4000, np.random.default_rng(0))
    findings, _ = hospitals.audit_simulated_rows(rows, hospitals.build_simulation_study(methods=None))
    return findings


def iter_text_fields(result_model):
    """Yield (text, codes) for each non-empty `_code` or `_codes` field, at any depth."""
    for name, value in vars(result_model).items():
        if get_text_field_name(name) != name and value:
            yield getattr(result_model, get_text_field_name(name)), value
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, ResultModel):
                yield from iter_text_fields(item)


def test_stages_leave_text_fields_empty(findings):
    texts = [text for text, _ in iter_text_fields(findings)]
    assert len(texts) > 50
    assert not any(texts)


def test_fill_text_fields_renders_every_code(findings):
    for text, codes in iter_text_fields(fill_text_fields(findings)):
        assert text == (render_message(codes) if isinstance(codes, Message) else render_messages(codes))
