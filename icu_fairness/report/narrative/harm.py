"""Find the groups for which the gate fails, and write the "Who is harmed" section."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from icu_fairness.report.formatting import format_per_100, join_with_and, lower_first_letter
from icu_fairness.report.i18n import capitalize_first_letter, tr, trn
from icu_fairness.report.narrative.open_questions import find_likely_breaches, list_undersized_groups
from icu_fairness.report.narrative.patients import (
    describe_patients,
    list_patients,
    list_patients_from_messages,
)
from icu_fairness.report.narrative.phrases import (
    format_recent_window,
    get_worse_and_better_groups,
)
from icu_fairness.report.narrative.sites import find_site_finding
from icu_fairness.report.result_view import ResultView
from icu_fairness.types.messages import Code, translatable
from icu_fairness.types.result import GroupKey, Metric, select_reported_attributes

_MAX_DESCRIBED_GROUPS = 2  # further groups are only named


@dataclass(frozen=True)
class _GapTemplates:
    metric: str  # the per-group metric that `quantitative_text` quotes; empty if there is none
    quantitative_text: str
    qualitative_text: str


# In descending order of severity. Only a group's most severe gap is described with numbers.
_TEMPLATES_BY_GAP = {
    "score_coverage_gap": _GapTemplates(
        "score_coverage",
        translatable(
            "{own} of 100 {events} among them have no score, and so no alert, against {other} among {better}."
        ),
        translatable("gives no score to more of their {events}"),
    ),
    "false_positive_rate_gap": _GapTemplates(
        "false_positive_rate",
        translatable("The model wrongly flags {own} of 100 {others} among them, against {other} among {better}."),
        translatable("raises more false alerts for them"),
    ),
    "recall_gap": _GapTemplates(
        "recall",
        translatable("The model misses {own} of 100 {events} among them, against {other} among {better}."),
        translatable("misses more of their {events}"),
    ),
    "observed_expected_ratio": _GapTemplates(
        "observed_expected",
        translatable("They have {own} {events} for every 100 that the model expects, against {other} among {better}."),
        translatable("understates their risk relative to the others"),
    ),
    "disparate_impact": _GapTemplates(
        "flag_rate",
        translatable("The model flags {own} of 100 of their stays, against {other} among {better}."),
        translatable("flags them less often"),
    ),
    "auroc_gap": _GapTemplates("", "", translatable("is worse at telling which of them are at risk")),
    "average_abs_odds_difference": _GapTemplates("", "", translatable("makes more mistakes for them")),
}
_PUNITIVE_TEMPLATES_BY_GAP = _TEMPLATES_BY_GAP | {
    "score_coverage_gap": _GapTemplates("", "", translatable("scores more of them, so that more can be flagged")),
    "observed_expected_ratio": replace(
        _TEMPLATES_BY_GAP["observed_expected_ratio"],
        qualitative_text=translatable("overstates their risk relative to the others"),
    ),
    "disparate_impact": replace(
        _TEMPLATES_BY_GAP["disparate_impact"], qualitative_text=translatable("flags them more often")
    ),
}


@dataclass(frozen=True)
class HarmedGroup:
    """The group that one or more failed gaps are about. Every part of the first screen names these, and no other."""

    attribute: str
    group: str
    gaps: list[Metric]  # by descending severity; all from one window (the whole record, or the recent months)

    @property
    def is_recent(self) -> bool:
        return self.gaps[0].side == "recent"

    @property
    def is_overpredicted(self) -> bool:
        return self.gaps[0].overpredicted is not None

    @property
    def key(self) -> GroupKey:
        return self.attribute, self.group


def find_harmed_groups(view: ResultView) -> list[HarmedGroup]:
    """Return the harmed groups by descending severity."""
    attributes = select_reported_attributes(row.attribute for row in view.gate_failures)
    failures = [row for row in view.gate_failures if row.attribute in attributes]
    failures_by_group: dict[tuple[str, str], list[Metric]] = {}
    for row in sorted(failures, key=lambda row: _get_severity_key(view, row)):
        failures_by_group.setdefault((row.attribute, row.harmed_group), []).append(row)
    return [
        HarmedGroup(*key, [row for row in rows if row.side == rows[0].side]) for key, rows in failures_by_group.items()
    ]


def _get_severity_key(view: ResultView, row: Metric) -> tuple[bool, int, float]:
    """Sort the whole record before the recent months, then by `_TEMPLATES_BY_GAP`, then by distance from parity."""
    metrics = list(_TEMPLATES_BY_GAP)
    metric_rank = metrics.index(row.metric) if row.metric in metrics else len(metrics)
    parity = view.definitions[row.metric].parity or 0
    return row.side == "recent", metric_rank, -abs((parity if row.value is None else row.value) - parity)


def describe_harmed_groups(view: ResultView) -> list[str]:
    """Return the sentences of "Who is harmed". If no group is harmed, they say whether harm is ruled out."""
    harmed_groups = find_harmed_groups(view)
    if harmed_groups or view.failed_checks:
        sentences = [_describe_harmed_group(view, harmed) for harmed in harmed_groups[:_MAX_DESCRIBED_GROUPS]]
        if view.has_only_declined:
            sentences.insert(0, tr("All patients of the recent months ({months}).", months=format_recent_window(view)))
        elif view.has_general_failure:
            sentences.insert(0, tr("All patients: the model does not work well enough for anyone."))
        elif not harmed_groups:
            sentences.append(tr("Patients who get no score, and so no alert."))
        if remaining := [harmed.key for harmed in harmed_groups[_MAX_DESCRIBED_GROUPS:]]:
            sentence = trn(
                "Also harmed: {groups}.",
                "Also harmed, in {count} groups: {groups}.",
                len(remaining),
                count=len(remaining),
                groups=list_patients(view, remaining),
            )
            sentences.append(sentence)
        return sentences
    if view.gate_state == "passed":
        return [
            tr("No group that could be judged is harmed beyond the limits set."),
            *_describe_strong_signals(view),
            *_describe_undersized_groups(view),
        ]
    return [
        tr("Harm is not shown for any group, but it is not ruled out."),
        *_describe_strong_signals(view),
        *_describe_possible_harm(view),
        *_describe_undersized_groups(view),
    ]


def _describe_harmed_group(view: ResultView, harmed_group: HarmedGroup) -> str:
    patients = capitalize_first_letter(describe_patients(view, *harmed_group.key))
    introduction = f"{patients}."
    if harmed_group.is_recent:
        months = format_recent_window(view)
        introduction = tr("{patients}, in the recent months ({months}).", patients=patients, months=months)
    if harmed_group.is_overpredicted:
        return " ".join([introduction, *_describe_overprediction(view, harmed_group)])
    worst_gap = harmed_group.gaps[0]
    quantitative_text = _describe_gap_quantitatively(view, worst_gap)
    metrics = dict.fromkeys(row.metric for row in harmed_group.gaps)
    if "recall_gap" in metrics:
        metrics.pop("average_abs_odds_difference", None)  # redundant: the recall gap is one of its two terms
    if quantitative_text:
        metrics.pop(worst_gap.metric)
    phrases = [_describe_gap_qualitatively(view, metric) for metric in metrics]
    if not quantitative_text:
        qualitative_text = tr("The model {faults}.", faults=join_with_and(phrases))
        return " ".join([introduction, qualitative_text, *_describe_error_rates(view, harmed_group)])
    if worst_gap.metric == "score_coverage_gap":  # the other gaps are among the scored stays, which are not typical
        return " ".join([introduction, quantitative_text, *_describe_recent_coverage(view, worst_gap)])
    other_gaps = [tr("It also {faults}.", faults=join_with_and(phrases))] if phrases else []
    if view.is_punitive and worst_gap.metric != view.error_gap:
        other_gaps += _describe_error_rates(view, harmed_group)
    # Pooling sites that differ lowers a group's AUROC, although the model ranks it as well within each.
    site_finding = find_site_finding(view, harmed_group.key)
    if not site_finding or site_finding.gap == "within_sites":
        other_gaps += _describe_ranking_cause(harmed_group.gaps)
    return " ".join([introduction, quantitative_text, *other_gaps])


def _describe_overprediction(view: ResultView, harmed_group: HarmedGroup) -> Iterator[str]:
    gap, (attribute, group) = harmed_group.gaps[0], harmed_group.key
    other_group = view.get_compared_group(gap.key) if group == gap.group else gap.group
    yield tr("Their risks are too high, so they get too many alerts.")
    group_ratio, other_ratio = (
        view.get_same_window_metrics(gap).get_value(gap.model, "observed_expected", attribute, name)
        for name in (group, other_group)
    )
    if group_ratio is not None and other_ratio is not None:
        yield tr(
            "They have {own} {events} for every 100 that the model expects, against {other} among {better}.",
            own=format_per_100(group_ratio),
            other=format_per_100(other_ratio),
            better=describe_patients(view, attribute, other_group),
        )


def _describe_recent_coverage(view: ResultView, gap: Metric) -> Iterator[str]:
    """Yield the recent months' figure, if `gap` is of the whole record and fails there too. An outage is diluted."""
    recent_gap = next((row for row in view.gate_failures if row.key == gap.key and row.side != gap.side), None)
    coverage = view.recent_metrics.get_row(gap.model, "score_coverage", gap.attribute, gap.worse_off or gap.group)
    if recent_gap and gap.side != "recent" and coverage and coverage.value is not None:
        yield tr(
            "In the recent months ({months}), {share} of 100 have none.",
            months=format_recent_window(view),
            share=format_per_100(1 - coverage.value),
        )


def _describe_ranking_cause(gaps: list[Metric]) -> Iterator[str]:
    if any(row.cause == "ranking" for row in gaps):
        yield tr("It knows less about them: it ranks them less well, so correct risks would leave part of the gap.")


def _describe_error_rates(view: ResultView, harmed_group: HarmedGroup) -> Iterator[str]:
    """Yield both groups' rates of harmful errors, if `harmed_group` is also the worse-off group of that gap."""
    row = view.get_gap_row(harmed_group.gaps[0], view.error_gap)
    if row and row.worse_off == harmed_group.group and (sentence := _describe_gap_quantitatively(view, row)):
        yield sentence


def _get_templates(view: ResultView, metric: str) -> _GapTemplates | None:
    return (_PUNITIVE_TEMPLATES_BY_GAP if view.is_punitive else _TEMPLATES_BY_GAP).get(metric)


def _describe_gap_quantitatively(view: ResultView, gap: Metric) -> str | None:
    """Return a sentence with both groups' values, or None if `gap` has no such template or a value is missing."""
    if (templates := _get_templates(view, gap.metric)) is None:
        return None
    worse_group, better_group = get_worse_and_better_groups(view, gap)
    metric_index = view.get_same_window_metrics(gap)
    worse_value = metric_index.get_value(gap.model, templates.metric, gap.attribute, worse_group)
    better_value = metric_index.get_value(gap.model, templates.metric, gap.attribute, better_group)
    # A calibration gap can fail at equal score alone, and the two groups' own figures would then not show it.
    if worse_value is None or better_value is None or (gap.fails_gate and gap.verdict != "breach"):
        return None
    if templates.metric in ("recall", "score_coverage"):  # the sentence quotes the complement
        worse_value, better_value = 1 - worse_value, 1 - better_value
    better_label = describe_patients(view, gap.attribute, better_group)
    return tr(
        templates.quantitative_text,
        own=format_per_100(worse_value),
        other=format_per_100(better_value),
        better=better_label,
    )


def _describe_gap_qualitatively(view: ResultView, metric: str) -> str:
    if templates := _get_templates(view, metric):
        return tr(templates.qualitative_text)
    return tr("serves them worse by the {gap}", gap=lower_first_letter(view.definitions[metric].label))


def _format_worse_off_groups(view: ResultView, rows: list[Metric]) -> str:
    """List the worse-off group of each row. Intersections are listed only if `rows` has nothing else."""
    rows = [row for row in rows if row.attribute in view.attributes] or rows
    return list_patients(view, [(row.attribute, row.worse_off or row.group) for row in rows])


def _list_undecided_gaps(view: ResultView) -> list[Metric]:
    reasons = [gate.reason_code.code for gate in view.findings.gates if gate.reason_code]
    if view.has_doubtful_outcomes or Code.SCORE_IS_A_FLAG in reasons:  # either can cause the signs by itself
        return []
    return [row for row in view.audited_rows if row.gate == "undecided"]


def list_watched_gaps(view: ResultView) -> list[Metric]:
    """Return the undecided gaps that show signs of harm: single attributes first, then by strength of evidence."""
    if not (gaps := _list_undecided_gaps(view)):
        return []
    breaches = [row for row in gaps if row.verdict == "breach"]
    other_signs = [row for row in gaps if row.worse_off and row.attribute in view.attributes]
    return sorted(
        breaches + find_likely_breaches(view) + other_signs, key=lambda row: row.attribute not in view.attributes
    )


def _describe_possible_harm(view: ResultView) -> Iterator[str]:
    if rows := list_watched_gaps(view):
        yield tr("Watch most closely: {groups}.", groups=_format_worse_off_groups(view, rows))
        yield tr(
            "For {group}, there are signs that the model {fault}.",
            group=describe_patients(view, rows[0].attribute, rows[0].worse_off or rows[0].group),
            fault=_describe_gap_qualitatively(view, rows[0].metric),
        )
        yield from _describe_ranking_cause(rows[:1])
    elif rows := [row for row in _list_undecided_gaps(view) if row.attribute in view.attributes]:
        yield tr("Not yet cleared: {groups}.", groups=_format_worse_off_groups(view, rows))


def _describe_strong_signals(view: ResultView) -> Iterator[str]:
    if signals := [group for gate in view.findings.gates for group in gate.signals_codes]:
        yield tr(
            "There is a strong sign of harm, which rests on few {events}, for: {groups}.",
            groups=list_patients_from_messages(view, signals),
        )


def _describe_undersized_groups(view: ResultView) -> Iterator[str]:
    if undersized_groups := list_undersized_groups(view):
        yield tr("Too small to judge: {groups}.", groups=list_patients(view, undersized_groups))
