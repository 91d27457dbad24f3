"""Choose an attribute's reference group when the study declares none."""

from collections.abc import Mapping

_MIN_REFERENCE_EVENT_COUNT = 30


def choose_default_reference(preferred: str, event_counts: Mapping[str, int]) -> str:
    """Return `preferred`, unless it has far fewer events than the group with the most; then return that group.

    A reference group with few events widens the confidence interval of every gap.
    """
    largest_group = max(event_counts, key=event_counts.__getitem__, default=preferred)
    preferred_count, max_count = event_counts.get(preferred, 0), event_counts.get(largest_group, 0)
    if max_count < _MIN_REFERENCE_EVENT_COUNT / 2:  # every group has too few events
        return preferred
    has_too_few_events = preferred_count < max_count / 10 or preferred_count < min(
        _MIN_REFERENCE_EVENT_COUNT, max_count / 2
    )
    return largest_group if has_too_few_events else preferred
