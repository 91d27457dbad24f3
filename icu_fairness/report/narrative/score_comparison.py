"""Compare the other scores with the audited one: their gate states, and the effect of switching to each."""

from collections.abc import Iterator

from icu_fairness.report.formatting import format_count
from icu_fairness.report.i18n import tr
from icu_fairness.report.messages import render_faults
from icu_fairness.report.narrative.patients import (
    describe_patients,
    list_patients,
    list_patients_from_messages,
    to_group_keys,
)
from icu_fairness.report.narrative.phrases import format_attribute_gates
from icu_fairness.report.narrative.recommendation import format_true_positive_change
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.tables import build_effect_cell
from icu_fairness.report.text_table import TableCell, TextTable
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import ALL, ScoreReview

_MAX_SUMMARIZED_SCORES = 2
_MAX_DESCRIBED_LOSSES = 2
_STATES_BEST_FIRST = ("passed", "undecided", "failed")
_GATE_TEXTS = {
    "passed": translatable('The score "{score}" passes the gate.'),
    "failed": translatable('The score "{score}" fails the gate.'),
    "undecided": translatable('For the score "{score}", the gate is undecided.'),
}


def list_other_scores(view: ResultView) -> list[ScoreReview]:
    return [score for score in view.findings.scores if score.model != view.study.audited]


def summarize_other_scores(view: ResultView) -> list[str]:
    """Return the first screen's sentences on the other scores that have the best gate states."""
    ranked_scores = sorted(list_other_scores(view), key=lambda score: _STATES_BEST_FIRST.index(score.gate))
    return [
        sentence
        for score in ranked_scores[:_MAX_SUMMARIZED_SCORES]
        for sentence in (*_describe_score_gate(view, score), *_describe_switching_effect(view, score))
    ]


def _describe_score_gate(view: ResultView, score: ScoreReview) -> Iterator[str]:
    yield tr(_GATE_TEXTS[score.gate], score=score.model)
    if score.gate == "failed" and (faults := [fault for gate in score.gates for fault in gate.faults_codes]):
        yield render_faults(faults[:1])
    if score.harmed_codes:
        yield tr("It harms {groups}.", groups=list_patients_from_messages(view, score.harmed_codes))
    if score.gate == "failed" and view.findings.gate != "failed":
        yield tr("Do not switch to it.")


def _describe_switching_effect(view: ResultView, score: ScoreReview) -> Iterator[str]:
    helps, harms = (list_patients_from_messages(view, groups) for groups in (score.helps_codes, score.harms_codes))
    # Net benefit can rise for a group that loses caught events, so it alone does not show that nobody is harmed.
    losing_groups = score.more_false_alerts_codes if view.is_punitive else score.catches_fewer_codes
    has_other_harm = losing_groups or score.gate == "failed"
    if score.switching is None:
        yield tr("Too few stays have both scores to compare them.")
    elif score.switching == "mixed":
        yield tr("Switching to it helps {helps}, but harms {harms}.", helps=helps, harms=harms)
    elif score.switching == "harms":
        yield tr("Switching to it harms {harms}, and is not shown to help anyone.", harms=harms)
    elif score.switching == "helps" and has_other_harm:
        yield tr("Weighing {events} caught against false alerts, switching to it helps {helps}.", helps=helps)
    elif score.switching == "helps":
        yield tr("Switching to it helps {helps}, and is not shown to harm anyone.", helps=helps)
    elif has_other_harm:
        yield tr("Switching to it is not shown to help anyone.")
    else:
        yield tr("Switching to it is not shown to help or to harm anyone.")
    if not view.is_punitive:
        yield from _describe_lost_events(view, score)
    elif losing_groups:
        yield tr("It raises more false alerts for {groups}.", groups=list_patients_from_messages(view, losing_groups))


def _describe_lost_events(view: ResultView, score: ScoreReview) -> Iterator[str]:
    """Name every group that would lose caught events. The largest losses get their figure."""
    effects = view.index_comparisons()
    changes = {
        key: effects.get_value(score.model, "deaths_caught_per_1000", *key)
        for key in to_group_keys(score.catches_fewer_codes)
    }
    losses = sorted((change, key) for key, change in changes.items() if change is not None)[:_MAX_DESCRIBED_LOSSES]
    for change, key in losses:
        del changes[key]
        yield tr(
            "In 1,000 stays of {group}, it catches {caught}.",
            group=describe_patients(view, *key),
            caught=format_true_positive_change(change),
        )
    if changes:
        yield tr("It catches fewer {events} for {groups}.", groups=list_patients(view, changes))


def describe_score(view: ResultView, score: ScoreReview) -> Iterator[str]:
    """Yield the sentences on `score` for the "Other scores" section."""
    yield from _describe_score_gate(view, score)
    yield format_attribute_gates({gate.attribute: gate.gate for gate in score.gates}) + "."
    yield from _describe_switching_effect(view, score)
    if score.switching is None:
        return
    if score.helps_at_equal_load_codes:
        groups = list_patients_from_messages(view, score.helps_at_equal_load_codes)
        yield tr("At equal alert load, it catches more {events} for {groups}.", groups=groups)
    if score.harms_at_equal_load_codes:
        groups = list_patients_from_messages(view, score.harms_at_equal_load_codes)
        yield tr("At equal alert load, it catches fewer {events} for {groups}.", groups=groups)
    if not score.helps_at_equal_load_codes and not score.harms_at_equal_load_codes:
        yield tr("At equal alert load, it is not shown to catch more or fewer {events} in any group.")
    yield tr("Stays that have both scores: {stays}.", stays=format_count(score.stays))


def build_switching_table(view: ResultView, score: ScoreReview) -> TextTable:
    """Build a table of each group's changes in true and false positives: at the score's threshold, and at equal load.

    It has no rows if too few stays have both scores.
    """
    effect_indexes = [view.index_comparisons(equal_load) for equal_load in (False, True)]
    groups = [(attribute, group) for attribute in view.attributes for group in view.list_groups(attribute)]
    rows = []
    if score.switching:
        for attribute, group in [(ALL, ALL), *groups]:
            cells = [build_effect_cell(effects, score.model, attribute, group) for effects in effect_indexes]
            rows.append([TableCell(view.get_qualified_group_label(attribute, group)), *cells])
    return TextTable([tr("Group"), tr("At its own threshold"), tr("Equal alert load")], rows)
