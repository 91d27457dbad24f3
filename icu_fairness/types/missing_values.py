"""The lower-case tokens that exports write for a missing value, by the kind of column that holds them."""

_COMMON_TOKENS = frozenset({"na", "n/a", "nan", "null"})
_DATABASE_NULL = "\\n"  # \N, as MySQL and PostgreSQL write it

# Missing in any column of numbers or dates. Punctuation and #N/A may be errors there, so the study must list them.
NUMBER_OR_DATE_MISSING_TOKENS = _COMMON_TOKENS | {_DATABASE_NULL, "nat", "none"}
# What `init` lists in a table's `missing`, where the extracts have them.
DRAFT_MISSING_TOKENS = _COMMON_TOKENS | {"#n/a", "-", "?", "."}
# "none" is absent, because it is a valid label, as for a patient's insurance.
LABEL_MISSING_TOKENS = DRAFT_MISSING_TOKENS | {_DATABASE_NULL, "(null)", "<na>", "--", "\N{EN DASH}", "\N{EM DASH}"}
IDENTIFIER_MISSING_TOKENS = LABEL_MISSING_TOKENS | {"", "none", "unknown"}
OUTCOME_MISSING_TOKENS = LABEL_MISSING_TOKENS | {
    "unknown",
    "pending",
    "missing",
    "desconhecido",
    "pendente",
    "ignorado",
}
