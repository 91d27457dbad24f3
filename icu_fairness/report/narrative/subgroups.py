"""Describe and tabulate the subgroups whose risk the audited model misjudges, to their harm."""

from icu_fairness.report.formatting import format_count, format_integer, join_with_and
from icu_fairness.report.i18n import tr, trn
from icu_fairness.report.narrative.harm import find_harmed_groups
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.tables import build_observed_expected_row
from icu_fairness.report.text_table import TableCell, TextTable
from icu_fairness.types.result import Subgroup


def describe_top_subgroup(view: ResultView) -> list[str]:
    """Describe the top-ranked subgroup that is not identical to a harmed group, and count the other such subgroups."""
    harmed_groups = [set(view.split_group(*harmed.key)) for harmed in find_harmed_groups(view)]
    subgroups = [subgroup for subgroup in view.findings.subgroups if _get_group_keys(subgroup) not in harmed_groups]
    if not subgroups:
        return []
    top_subgroup, *other_subgroups = subgroups
    conditions = _format_conditions(view, top_subgroup)
    sentence = tr("The model understates the risk of patients with {conditions}.", conditions=conditions)
    if view.is_punitive:
        sentence = tr("The model overstates the risk of patients with {conditions}.", conditions=conditions)
    if top_subgroup.expected is not None:
        sentence = tr(
            "Patients with {conditions} had {observed} {events} where the model expected {expected}.",
            conditions=conditions,
            observed=format_count(top_subgroup.observed),
            expected=format_integer(top_subgroup.expected),
        )
    if not (count := len(other_subgroups)):
        return [sentence]
    return [
        sentence,
        trn("{count} more such subgroup is below.", "{count} more such subgroups are below.", count, count=count),
    ]


def _get_group_keys(subgroup: Subgroup) -> set[tuple[object, object]]:
    """Return the `attribute` and `group` of each condition. Those of a condition on a feature are None."""
    return {(item.parameters.get("attribute"), item.parameters.get("group")) for item in subgroup.conditions_codes}


def _format_conditions(view: ResultView, subgroup: Subgroup) -> str:
    return join_with_and(map(view.render_message, subgroup.conditions_codes))


def build_subgroup_table(view: ResultView) -> TextTable:
    columns = [tr("Patients with"), tr("Stays"), tr("{Events}"), tr("Expected"), tr("Ratio")]
    rows = [
        build_observed_expected_row(TableCell(_format_conditions(view, subgroup)), subgroup)
        for subgroup in view.findings.subgroups
    ]
    return TextTable(columns, rows)
