"""Name the patients of a group in plain words, such as "men aged 75 or over", for the first screen."""

import re
from collections.abc import Iterable

from icu_fairness.report.formatting import format_integer, join_with_and
from icu_fairness.report.i18n import tr
from icu_fairness.report.messages import render_messages
from icu_fairness.report.result_view import ResultView
from icu_fairness.study import UNKNOWN_GROUP
from icu_fairness.types.messages import Code, Message, translatable
from icu_fairness.types.result import ALL, GroupKey

_MAX_LISTED_GROUPS = 3
_SEX_ATTRIBUTES = ("sex", "gender", "sexo", "genero")
_AGE_ATTRIBUTES = ("age", "idade")
# Only a whole pair identifies the sexes: in Portuguese, "m" beside "h" stands for women.
_MALE_AND_FEMALE_LABELS = (("m", "f"), ("male", "female"), ("men", "women"), ("masculino", "feminino"))
_AGE_TEXTS = {
    r"<(?P<high>[\d.,]+)": translatable("aged under {high}"),
    r"(?P<low>[\d.,]+)\+": translatable("aged {low} or over"),
    r"(?P<low>\d+)-(?P<high>\d+)": translatable("aged {low} to {high}"),
}


def describe_patients(view: ResultView, attribute: str, group: str) -> str:
    """Return a noun phrase for the patients of `group`, which may belong to an intersection."""
    if attribute == ALL:
        return tr("patients on average")
    noun, age_phrases, other_phrases = tr("patients"), [], []
    for name, part in view.split_group(attribute, group):
        if sex_noun := _find_sex_noun(view, name, part):
            noun = sex_noun
        elif age_phrase := _find_age_phrase(view, name, part):
            age_phrases.append(age_phrase)
        else:
            other_phrases.append(_describe_membership(view, name, part))
    return " ".join([noun, *age_phrases, *([join_with_and(other_phrases)] if other_phrases else [])])


def _find_sex_noun(view: ResultView, attribute: str, group: str) -> str | None:
    """Return None where the study gives `group` a label of its own, as a children's hospital may."""
    if attribute.lower() not in _SEX_ATTRIBUTES:
        return None
    labels = [view.get_group_label(attribute, name).lower() for name in view.list_groups(attribute)]
    for male, female in _MALE_AND_FEMALE_LABELS:
        if male in labels and female in labels:
            return {male: tr("men"), female: tr("women")}.get(view.get_group_label(attribute, group).lower())
    return None


def _find_age_phrase(view: ResultView, attribute: str, group: str) -> str | None:
    if attribute.lower() not in _AGE_ATTRIBUTES:
        return None
    for pattern, template in _AGE_TEXTS.items():
        if match := re.fullmatch(pattern, view.get_group_label(attribute, group)):
            return tr(template, **match.groupdict())
    return None


def _describe_membership(view: ResultView, attribute: str, group: str) -> str:
    attribute_label = view.get_column_label(attribute)
    if group == UNKNOWN_GROUP:
        return tr("whose {attribute} is not recorded", attribute=attribute_label)
    return tr("whose {attribute} is {group}", attribute=attribute_label, group=view.get_group_label(attribute, group))


def list_patients(view: ResultView, groups: Iterable[GroupKey]) -> str:
    """Name the patients of any of `groups`. A long list ends with a count."""
    return _join_phrases([describe_patients(view, *key) for key in dict.fromkeys(groups)])


def list_patients_from_messages(view: ResultView, groups: list[Message]) -> str:
    """Like `list_patients`. An audit by version 0.1.0 has only text in place of `Code.GROUP`, which is kept."""
    if all(group.code == Code.GROUP for group in groups):
        return list_patients(view, to_group_keys(groups))
    return _join_phrases(render_messages(groups))


def _join_phrases(phrases: list[str]) -> str:
    if (omitted_count := len(phrases) - _MAX_LISTED_GROUPS) > 1:
        phrases[_MAX_LISTED_GROUPS:] = [tr("{count} more groups", count=format_integer(omitted_count))]
    *leading, last = phrases or [""]
    # "Also" shows that these are separate groups, and not conditions that must all hold.
    return tr("{first}, and also {last}", first=", ".join(leading), last=last) if leading else last


def to_group_keys(groups: Iterable[Message]) -> list[GroupKey]:
    """Convert `Code.GROUP` messages."""
    return [(str(group.parameters["attribute"]), str(group.parameters["group"])) for group in groups]
