"""Count how many of each table's rows are duplicated, replaced, or absent from the cohort."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from icu_fairness.cohort.database import build_equality_condition, get_column_types, query_scalar
from icu_fairness.cohort.identifiers import LinkedColumns
from icu_fairness.cohort.lineage import Lineage
from icu_fairness.cohort.staging import StagingTable
from icu_fairness.types.patient_data import CountRatio, FileProfile
from icu_fairness.types.result import TableAttrition
from icu_fairness.types.sql import quote_identifier


@dataclass(frozen=True)
class TableLinkage:
    """Matches one table's rows to the cohort's rows.

    It follows the lineage of the SQL, not column names, since unrelated columns such as row_id can share a name.
    """

    staging_table: StagingTable
    lineage: Lineage
    join_column_sets: list[LinkedColumns]
    is_lead: bool
    is_fully_matched: bool  # every row is known to be in the cohort, so no lookup is needed

    def find_table_column(self, cohort_column: str | None) -> str | None:
        """Return the table's column that holds the same values as `cohort_column`, or None."""
        if cohort_column is None or cohort_column not in self._cohort_types:
            return None
        source = self.lineage.trace_column(cohort_column)
        if source is None:  # it is computed, or the SQL is a union
            return cohort_column if cohort_column in self.staging_table.column_types else None
        linked_columns = next((columns for columns in self.join_column_sets if source in columns), [])
        return next((column for table, column in [source, *linked_columns] if table == self.staging_table.name), None)

    @cached_property
    def join_condition(self) -> str | None:
        """The SQL condition that matches the cohort's row `c` to the table's row `t`, or None if no column links them.

        It uses the first of these that both have: the stay, the join columns, the table's key, the patient.
        """
        study, name = self.staging_table.study, self.staging_table.name
        traceable_columns = [column for column in self._cohort_types if self.lineage.trace_column(column)]
        cohort_column_names = {self.find_table_column(column): column for column in reversed(traceable_columns)}
        join_columns = [column for columns in self.join_column_sets for table, column in columns if table == name]
        column_sets = [[] if self.is_lead else join_columns, study.tables[name].key]
        candidates: list[Sequence[tuple[str | None, str | None]]] = [
            [(self.find_table_column(study.cohort.stay), study.cohort.stay)],
            *([(column, cohort_column_names.get(column)) for column in columns] for columns in column_sets),
            [(self.find_table_column(study.cohort.patient), study.cohort.patient)],
        ]
        for candidate in candidates:
            pairs = [(left, right) for left, right in candidate if left and right]
            if pairs and len(pairs) == len(candidate):
                return " and ".join(self._build_column_equality(*pair) for pair in pairs)
        return None

    def compute_attrition(self) -> TableAttrition:
        """Count the table's rows. A row is `repeated` by its own file, or `replaced` by a later file."""
        table, database = self.staging_table, self.staging_table.database
        read_count = query_scalar(database, f"select count(*) from {table.staged_table_sql}")
        deduplicated_count = query_scalar(database, f"select count(*) from {quote_identifier(table.name)}")
        repeated_count = 0
        if read_count > deduplicated_count:
            distinct_sql = f"select distinct __extract, {table.key_sql} from {table.staged_table_sql}"
            repeated_count = read_count - query_scalar(database, f"select count(*) from ({distinct_sql})")
        unmatched_sql = f"select count(*) {self._unmatched_rows_sql}"
        return TableAttrition(
            table=table.name,
            files=len(table.files),
            read=read_count,
            repeated=repeated_count,
            replaced=read_count - repeated_count - deduplicated_count,
            kept=deduplicated_count,
            linked=self.join_condition is not None,
            unmatched=query_scalar(database, unmatched_sql) if self.join_condition else None,
        )

    def fetch_unmatched_values(self, column: str) -> pd.Series | None:
        """Return `column` of the table's rows that match no row of the cohort, or None if rows cannot be matched."""
        if not self.join_condition:
            return None
        query = f"select t.{quote_identifier(column)} {self._unmatched_rows_sql}"
        return self.staging_table.database.sql(query).df().iloc[:, 0]

    def profile_files(self) -> list[FileProfile]:
        """Return each file's row count and match rate, oldest first. Files that are mostly corrections are omitted."""
        table = self.staging_table
        if len(table.files) < 2:
            return []
        can_skip_lookup = not self.join_condition or (self.is_fully_matched and not table.has_duplicate_keys)
        is_matched_sql = "true" if can_skip_lookup else f"exists (from cohort c where {self.join_condition})"
        query = f"select __extract, count_if({is_matched_sql}), count(*) from {table.staged_table_sql} t group by 1"
        counts = {index: CountRatio(*values) for index, *values in table.database.execute(query).fetchall()}
        return [
            FileProfile(file.name, counts.get(index, CountRatio(0, 0)))
            for index, file in enumerate(table.files)
            if file.extract not in table.correction_extracts
        ]

    @property
    def _unmatched_rows_sql(self) -> str:
        row_filter = "where false" if self.is_fully_matched else f"anti join cohort c on {self.join_condition}"
        return f"from {quote_identifier(self.staging_table.name)} t {row_filter}"

    @cached_property
    def _cohort_types(self) -> dict[str, str]:
        return get_column_types(self.staging_table.database, "cohort")

    def _build_column_equality(self, table_column: str, cohort_column: str) -> str:
        return build_equality_condition(
            f"t.{quote_identifier(table_column)}",
            self.staging_table.column_types[table_column],
            f"c.{quote_identifier(cohort_column)}",
            self._cohort_types[cohort_column],
        )
