"""The study's configuration (study.toml): its schema, its loading, and the subset that each stage may read."""

from icu_fairness.study.loading import TODO_PLACEHOLDER, load_study, parse_study
from icu_fairness.study.projection import (
    ConfigProjection,
    create_projection,
    find_changed_keys,
    find_edited_keys,
    flatten_settings,
)
from icu_fairness.study.schema import (
    DEFAULT_TIME_ZONE,
    EXTRACT_COLUMN,
    OTHER_GROUP,
    PAPER_THRESHOLD,
    UNKNOWN_GROUP,
    Attribute,
    DecisionEntry,
    Score,
    Study,
    Table,
    normalize_label,
    normalize_name,
    strip_accents,
)

__all__ = [
    "DEFAULT_TIME_ZONE",
    "EXTRACT_COLUMN",
    "OTHER_GROUP",
    "PAPER_THRESHOLD",
    "TODO_PLACEHOLDER",
    "UNKNOWN_GROUP",
    "Attribute",
    "ConfigProjection",
    "DecisionEntry",
    "Score",
    "Study",
    "Table",
    "create_projection",
    "find_changed_keys",
    "find_edited_keys",
    "flatten_settings",
    "load_study",
    "normalize_label",
    "normalize_name",
    "parse_study",
    "strip_accents",
]
