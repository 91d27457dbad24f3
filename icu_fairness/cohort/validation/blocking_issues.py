"""Data problems that would almost surely corrupt the figures. Each stops the audit unless listed under [accept]."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from icu_fairness.errors import DataValidationError, ErrorCollector
from icu_fairness.study import normalize_name
from icu_fairness.study.config_source import select_wording
from icu_fairness.types.messages import Code, Message, make_message

EXTRACTS_AGREE, IDENTIFIERS_SOUND, SCORES_RANK_FORWARD = "extracts_agree", "identifiers_sound", "scores_rank_forward"
BLOCKING_CHECK_DESCRIPTIONS = {
    EXTRACTS_AGREE: "No extract changes a unit or a coding, reverts another, or is a truncated snapshot.",
    IDENTIFIERS_SOUND: "Joins match, identifiers are intact, no number sorts as text, and no patient is shared.",
    SCORES_RANK_FORWARD: "No score ranks patients backwards.",
}


@dataclass(frozen=True)
class BlockingIssue:
    """A data problem that stops the audit, unless the study lists its `accept_key` under [accept]."""

    check: str  # a key of BLOCKING_CHECK_DESCRIPTIONS
    accept_key: str  # specific to the column and extract, so that it accepts no other issue
    cause_and_fix: str

    def to_error(self) -> DataValidationError:
        """Return the error, which ends with the line that would accept the issue."""
        key = json.dumps(normalize_name(self.accept_key), ensure_ascii=False)
        fix = select_wording(
            for_file=f'accept it under [accept] in study.toml with:\n{key} = "why it is real"',
            for_arguments=f'pass accept={{{key}: "why it is real"}}.',
        )
        return DataValidationError(self.check, f"{self.cause_and_fix}\nIf it is real, {fix}")


def raise_unless_accepted(issues: Iterable[BlockingIssue], accepted: Mapping[str, str]) -> list[Message]:
    """Raise all `issues` whose key is not in `accepted`. If there are none, return a note on each for the report."""
    issues_by_key = {normalize_name(issue.accept_key): issue for issue in issues}
    ErrorCollector(issue.to_error() for key, issue in issues_by_key.items() if key not in accepted).raise_if_any()
    return [make_message(Code.ACCEPTED, name=key, reason=accepted[key]) for key in issues_by_key]
