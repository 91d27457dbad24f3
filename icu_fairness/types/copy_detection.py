"""Decide whether one part of a table with no key, such as an extract or a sheet, is a copy of earlier parts."""

from dataclasses import dataclass

_MIN_OVERLAP_SHARE = 0.4


@dataclass(frozen=True)
class CopyDetector:
    """The minimum count and share of distinct rows, below which a part could match earlier rows by coincidence."""

    min_distinct_count: int
    min_distinct_share: float

    def is_copy(self, row_count: int, distinct_count: int, overlap_share: float) -> bool:
        """`overlap_share` is the share of the part's rows that an earlier part also has."""
        return (
            distinct_count >= self.min_distinct_count
            and distinct_count / row_count >= self.min_distinct_share
            and overlap_share >= _MIN_OVERLAP_SHARE
        )
