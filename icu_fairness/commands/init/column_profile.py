"""Infer the kind of a text column: numbers, dates, categories, identifiers or free text."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import pandas as pd
import pyarrow as pa

from icu_fairness.cohort.labels import convert_to_labels
from icu_fairness.commands.init.name_patterns import NamePattern
from icu_fairness.extracts.dates import DATE_ORDERS, parse_dates
from icu_fairness.extracts.numbers import parse_numbers
from icu_fairness.types.missing_values import DRAFT_MISSING_TOKENS

ColumnKind = Literal[
    "empty", "identifier", "free text", "date", "number", "censored number", "mostly numbers", "category"
]
_CENSORED_NUMBER_PATTERN = r"[<>]=? ?\d+([.,]\d+)?|\d+ ?\+"  # such as the age "> 89" or the assay limit "<0.1"
_MIN_ROWS_PER_LABEL = 11  # a rarer label may be a misplaced patient name, so the draft never quotes it
_RANGE_SEPARATOR_PATTERN = "-|\N{EN DASH}|,|to|a"
_RANGE_PATTERN = rf"[(\[]?\d+ ?({_RANGE_SEPARATOR_PATTERN}) ?\d+[)\]]? ?[a-z]*"
_MAX_PARSED_DISTINCT_VALUES = 20_000


@dataclass(frozen=True, repr=False)
class ColumnProfile:
    """One column's cells, with the properties that `init` infers from them and from `name`."""

    name: str
    cells: pd.Series  # text; NaN where empty

    @cached_property
    def is_missing_token(self) -> pd.Series:
        return self.cells.str.lower().isin(DRAFT_MISSING_TOKENS)

    @cached_property
    def distinct_values(self) -> pd.Series:
        return pd.Series(self.cells[~self.is_missing_token].dropna().unique(), dtype=str)

    @cached_property
    def numbers_by_decimal_mark(self) -> dict[str, pa.Array]:
        """The distinct values as numbers, for each decimal mark that parses all of them."""
        return self._parse_with_each_convention(parse_numbers, ".,")

    @cached_property
    def dates_by_order(self) -> dict[str, pa.Array]:
        """The distinct values as dates, for each date order that parses all of them."""
        # Any five digits are a valid Excel serial date, so they count only in a column that is named like a date.
        pattern = r"\d.*\d" if NamePattern.DATE.matches_name(self.name) else r"\d+[-/. ]\w+[-/. ]\d+.*|(19|20)\d{6}"
        if not self.distinct_values.str.fullmatch(pattern).all():
            return {}
        return self._parse_with_each_convention(parse_dates, DATE_ORDERS)

    @property
    def distinct_numbers(self) -> pd.Series:
        return next(iter(self.numbers_by_decimal_mark.values())).to_pandas()

    def parse_numbers(self, cells: pd.Series) -> pd.Series:
        """Parse `cells` with this column's decimal mark. The column must be numeric."""
        numbers = parse_numbers(pa.array(cells, pa.large_string()), next(iter(self.numbers_by_decimal_mark)))
        return pd.Series(numbers.to_numpy(zero_copy_only=False), index=cells.index)

    @cached_property
    def is_join_key(self) -> bool:
        """Whether the column is named like an identifier, and holds no fractions, people's names or counts."""
        has_id_name = NamePattern.ID.matches_name(self.name) or self.name in ("patient", "stay", "paciente", "subject")
        if not has_id_name:
            return False
        has_fractions = self.distinct_values.str.fullmatch(r"-?\d+[.,]\d+").any()
        return not (has_fractions or self.contains_multiword_text or self.is_count)

    @cached_property
    def is_count(self) -> bool:
        """Whether the column is a count, such as "number of visits". An ID's name can start with "number" too."""
        if self.distinct_values.empty or not self.distinct_values.str.fullmatch(r"-1|0|[1-9]\d{0,2}").all():
            return False
        if NamePattern.COUNT.matches_name(self.name):
            return True
        is_plural = self.name.endswith("s")
        has_few_values = len(self.distinct_values) <= max(0.2 * self.cells.count(), 20)
        return NamePattern.NUMBER_OF.matches_name(self.name) and (
            is_plural or (has_few_values and not NamePattern.CODE.matches_name(self.name))
        )

    @property
    def contains_ranges(self) -> bool:
        """Whether its values are ranges, such as [70-80), "60 to 74" or "85+"."""
        is_range = self.distinct_values.str.fullmatch(_RANGE_PATTERN, case=False)
        return (
            self.kind == "category"
            and self.has_low_cardinality
            and is_range.any()
            and (is_range | self.distinct_values.str.contains(r"\d")).mean() > 0.7
        )

    @property
    def contains_multiword_text(self) -> bool:
        return bool(self.distinct_values.str.fullmatch(r"\D+ \D+").mean() > 0.5)

    @cached_property
    def kind(self) -> ColumnKind:
        distinct, non_null_count = self.distinct_values, self.cells.count()
        if distinct.empty:
            return "empty"
        has_high_cardinality = len(distinct) > max(0.5 * non_null_count, 20)
        is_code = self.is_join_key or NamePattern.CODE.matches_name(self.name) or distinct.str.fullmatch(r"0\d+").any()
        is_personal = NamePattern.PERSONAL.matches_name(self.name) or (
            NamePattern.PATIENT.matches_entire_name(self.name) and self.contains_multiword_text
        )
        if is_personal or (len(distinct) > max(0.2 * non_null_count, 20) and self.is_join_key):
            return "identifier"
        if self.is_count:
            return "number"
        if self.dates_by_order:
            return "date"
        if has_high_cardinality and distinct.str.fullmatch(r"\d{7,}").all():
            return "identifier"
        if not is_code:
            if self.numbers_by_decimal_mark:
                return "number"
            non_numeric = distinct[~distinct.str.fullmatch(r"[-+]?[\d.,]*\d")]
            if len(distinct) > 10 and len(non_numeric) <= 0.1 * len(distinct):
                is_censored = len(non_numeric) and non_numeric.str.fullmatch(_CENSORED_NUMBER_PATTERN).all()
                return "censored number" if is_censored else "mostly numbers"
        has_phrases = has_high_cardinality and distinct.str.count(" ").mean() >= 1.5
        if has_phrases or (NamePattern.FREE_TEXT.matches_name(self.name) and len(distinct) > 20):
            return "free text"
        return "identifier" if len(distinct) > max(0.8 * non_null_count, 20) else "category"

    @cached_property
    def labels(self) -> pd.Series:
        return convert_to_labels(self.cells.mask(self.is_missing_token))

    @cached_property
    def common_labels(self) -> list[str]:
        """The labels with at least `_MIN_ROWS_PER_LABEL` rows, most frequent first. The draft may quote only these."""
        row_counts = self.labels.value_counts()
        return [label for label in row_counts.index[row_counts >= _MIN_ROWS_PER_LABEL] if label]

    @property
    def has_low_cardinality(self) -> bool:
        return self.kind in ("category", "number") and 2 <= len(self.distinct_values) <= 20

    def _parse_with_each_convention(
        self, parse: Callable[[pa.Array, str], pa.Array], conventions: Iterable[str]
    ) -> dict[str, pa.Array]:
        """Parse a sample of the distinct values with each of `conventions`, and keep those that parse all of it."""
        stride = len(self.distinct_values) // _MAX_PARSED_DISTINCT_VALUES + 1
        values = pa.array(self.distinct_values[::stride], pa.large_string())
        parses = {convention: parse(values, convention) for convention in conventions}
        return {convention: parsed for convention, parsed in parses.items() if not parsed.null_count}
