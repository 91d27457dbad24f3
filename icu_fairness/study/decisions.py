"""The committee's decisions, and which of their reviews are overdue."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

from icu_fairness.study import DecisionEntry, Study
from icu_fairness.study.schema import DEFAULT_TIME_ZONE
from icu_fairness.types.result import CommitteeDecision


def list_committee_decisions(study: Study) -> list[CommitteeDecision]:
    """List the decisions, newest first, with `overdue` evaluated for today in the study's time zone."""
    today = datetime.now(ZoneInfo(study.schedule.timezone or DEFAULT_TIME_ZONE)).date()
    entries = sorted(study.decisions, key=lambda entry: entry.date, reverse=True)
    return [CommitteeDecision(**dict(entry), overdue=_is_review_overdue(entry, entries, today)) for entry in entries]


def _is_review_overdue(entry: DecisionEntry, entries: list[DecisionEntry], today: date) -> bool:
    """Return whether `entry.review_by` has passed with no review.

    A later decision counts as the review if it is dated on or after `review_by`, or sets a `review_by` itself.
    """
    if entry.review_by is None or entry.review_by >= today:
        return False
    later_entries = [other for other in entries if entry.date < other.date <= today]
    return not any(other.review_by or other.date >= entry.review_by for other in later_entries)
