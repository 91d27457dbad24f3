"""Every reference in the templates resolves, also in the branches that no other test renders."""

import inspect

import pytest
from jinja2 import meta, nodes

from icu_fairness.report import page

ENVIRONMENT = page._get_jinja_environment()
TEMPLATE_NAMES = ENVIRONMENT.list_templates(extensions=["html"])
RENDER_ARGUMENTS = {
    "result",
    "study",
    "view",
    "summary",
    "warnings",
    "omitted_sections",
    "index_url",
    "entries",
    "refused_on",
}


def parse_template(name):
    return ENVIRONMENT.parse(ENVIRONMENT.loader.get_source(ENVIRONMENT, name)[0])


def is_global(node):
    return isinstance(node, nodes.Name) and node.name in page.TEMPLATE_GLOBALS


def is_global_attribute(node):
    return isinstance(node, nodes.Getattr) and is_global(node.node)


def find_unresolved_references(template):
    """Return undefined names, missing attributes of globals, and calls that do not match a global's signature."""
    imported_names = {name for node in template.find_all(nodes.FromImport) for name in node.names}
    macro_names = {node.name for node in template.find_all(nodes.Macro)}
    assigned_names = {node.name for node in template.find_all(nodes.Name) if node.ctx == "store"}
    defined_names = RENDER_ARGUMENTS | imported_names | macro_names | assigned_names
    errors = sorted(meta.find_undeclared_variables(template) - defined_names)
    for node in filter(is_global_attribute, template.find_all(nodes.Getattr)):
        if not hasattr(page.TEMPLATE_GLOBALS[node.node.name], node.attr):
            errors.append(f"{node.node.name}.{node.attr}")
    for call in template.find_all(nodes.Call):
        function = None
        if is_global(call.node):
            function = page.TEMPLATE_GLOBALS[call.node.name]
        elif is_global_attribute(call.node):
            function = getattr(page.TEMPLATE_GLOBALS[call.node.node.name], call.node.attr, None)
        if inspect.isfunction(function):
            try:
                inspect.signature(function).bind(*call.args, **{keyword.key: None for keyword in call.kwargs})
            except TypeError:
                errors.append(f"call at line {call.lineno}")
    return errors


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_every_global_reference_resolves(template_name):
    assert find_unresolved_references(parse_template(template_name)) == []


@pytest.mark.parametrize(
    ("expression", "expected_error"),
    [("absent.table()", "absent"), ("tables.absent()", "tables.absent"), ("tr(absent=1)", "call at line 1")],
)
def test_unresolved_reference_is_found_in_unrendered_branch(expression, expected_error):
    template = ENVIRONMENT.parse("{% if result.decisions %}{{ " + expression + " }}{% endif %}")
    assert find_unresolved_references(template) == [expected_error]
