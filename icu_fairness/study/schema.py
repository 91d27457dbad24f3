"""The pydantic schema of study.toml, with the validation across keys. docs/study.md describes each key."""

import codecs
import datetime
import itertools
import re
import unicodedata
import zoneinfo
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from icu_fairness.errors import format_spelling_hint
from icu_fairness.study.config_source import format_section
from icu_fairness.types.event import DEATH, Event
from icu_fairness.types.file_formats import has_supported_extension
from icu_fairness.types.result import Intervention, Language

UNKNOWN_GROUP = "unknown"
OTHER_GROUP = "other"
PAPER_THRESHOLD = 0.5
DEFAULT_TIME_ZONE = "UTC"
COLUMN_WILDCARD = "*"
OUTCOME_WILDCARD = "*"
EXTRACT_COLUMN = "_extract"  # in any table, the name of the extract that a row came from
DEATH_KEY_ALIASES = {"positive": "died", "negative": "survived"}
# Where a flag is a burden, a missed event does not harm the patient, so the gaps that count one are only described.
_UNTESTED_GAPS = {"assistive": ("false_positive_rate_gap",), "punitive": ("recall_gap", "average_abs_odds_difference")}
# Soft hyphens, zero-width spaces and direction marks.
_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
# All but tabs and line breaks, and the overrides of the writing direction.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def normalize_name(text: str) -> str:
    """Normalize `text` for comparison: lower case, NFC, collapsed whitespace, and no invisible characters."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", text)).lower().split())


def normalize_label(value: object) -> str:
    """Normalize an outcome or group value for comparison, so that `1`, `1.0` and `1,0` are one label."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalize_name(str(value)))


def strip_accents(text: str) -> str:
    decomposed = unicodedata.normalize("NFD", text)
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", decomposed))


def _iter_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iter_texts(item)


def _validate_identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError("the name must start with a letter and hold only letters, digits and underscores")
    return name


def _wrap_scalar_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _to_column_mapping(value: Any) -> Any:
    return value if isinstance(value, dict) else {COLUMN_WILDCARD: value}


def _deduplicate_values(values: list[str]) -> list[str]:
    return list(dict.fromkeys(values))


def _validate_ratio_band(band: tuple[float, float]) -> tuple[float, float]:
    if not 0 < band[0] < 1 < band[1]:
        raise ValueError("write two positive numbers on either side of 1, as in [0.8, 1.25]")
    return band


RatioBand = Annotated[tuple[float, float], AfterValidator(_validate_ratio_band)]
Identifier = Annotated[str, AfterValidator(_validate_identifier)]
Column = Annotated[str, Field(min_length=1), AfterValidator(normalize_name)]
Columns = Annotated[list[Column], BeforeValidator(_wrap_scalar_in_list), AfterValidator(_deduplicate_values)]
Labels = Annotated[list[Annotated[str, BeforeValidator(normalize_label)]], BeforeValidator(_wrap_scalar_in_list)]
DisplayText = Annotated[str, Field(min_length=1)]
Proportion = Annotated[float, Field(gt=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*")
    @classmethod
    def _reject_control_characters(cls, value: Any) -> Any:
        """They would reach the page, the terminal and the exported SQL, where they can hide or reorder text."""
        for text in _iter_texts(value):
            if match := _CONTROL_CHARACTERS.search(text):
                raise ValueError(f"it has the control character U+{ord(match[0]):04X}; remove it")
        return value


class Table(Section):
    files: str | None = Field(default=None, min_length=1)
    database: str | None = None
    query: str | None = Field(default=None, min_length=1)
    key: Columns = []
    snapshot: bool = False
    numbers: Columns = []
    dates: Columns = []
    optional: Columns = []
    missing: Annotated[dict[Column, Labels], BeforeValidator(_to_column_mapping)] = {}
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    value_labels: bool = True

    @property
    def is_partitioned(self) -> bool:
        return "{extract}" in (self.files or "")

    @property
    def required_columns(self) -> list[str]:
        """The columns that every file of this table must have."""
        declared_columns = _deduplicate_values([*self.key, *self.numbers, *self.dates, *self.missing])
        optional_columns = ({COLUMN_WILDCARD, *self.optional} - set(self.key)) | {EXTRACT_COLUMN}
        return [column for column in declared_columns if column not in optional_columns]

    def get_missing_tokens(self, column: str) -> list[str]:
        """Return a new list of the cell texts that `missing` declares as missing values in `column`."""
        return [*self.missing.get(COLUMN_WILDCARD, []), *self.missing.get(column, [])]

    @field_validator("files")
    @classmethod
    def _validate_file_pattern(cls, files: str | None) -> str | None:
        if files and re.search(r"[{}*]", files.replace("{extract}", "", 1)):
            raise ValueError('files takes no wildcard but one {extract}, as in "surgeries_{extract}"')
        if files and (has_supported_extension(files) or files.lower().endswith(".gz")):
            raise ValueError('files must not include the extension: write "surgeries", not "surgeries.csv"')
        return files

    @field_validator("database")
    @classmethod
    def _validate_environment_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(
                'write the name of an environment variable, such as "WAREHOUSE_URL", and put the URL in that. '
                "A URL contains a password, so it must not be in this file"
            )
        return name

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if bool(self.database) != bool(self.query) or bool(self.files) == bool(self.query):
            raise ValueError("set either the key files, or both of the keys database and query")
        if overlap := set(self.numbers) & set(self.dates):
            raise ValueError(f'"{min(overlap)}" is under both numbers and dates; keep one')
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f'encoding "{self.encoding}" is not known; try "utf-8" or "cp1252"') from None
        return self


class CohortSection(Section):
    sql: str | None = None
    stay: Column | None = None
    patient: Column | None = None
    date: Column | None = None
    site: Column | None = None
    outcome: Column
    event: Event = DEATH
    positive: Labels = Field(min_length=1, validation_alias=AliasChoices("positive", "died"))
    negative: Labels = Field(min_length=1, validation_alias=AliasChoices("negative", "survived"))
    features: Columns = []
    allow_leaks: Columns = []

    @property
    def outcome_labels(self) -> list[str]:
        return [*self.positive, *self.negative]

    @property
    def has_outcome_wildcard(self) -> bool:
        return OUTCOME_WILDCARD in self.negative

    @property
    def outcome_keys(self) -> tuple[str, str]:
        """The key names for messages: "died" and "survived" if the event is death, else "positive" and "negative"."""
        positive, negative = DEATH_KEY_ALIASES.values() if self.event.is_death else DEATH_KEY_ALIASES
        return positive, negative

    @model_validator(mode="before")
    @classmethod
    def _reject_duplicate_aliases(cls, keys: Any) -> Any:
        for key, alias in DEATH_KEY_ALIASES.items():
            if isinstance(keys, dict) and key in keys and alias in keys:
                raise ValueError(f"{key} and {alias} are the same key; keep one")
        return keys

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        keys = " and ".join(self.outcome_keys)
        if overlap := set(self.positive) & set(self.negative):
            raise ValueError(f'"{min(overlap)}" is under both {keys}; keep one')
        if "" in self.outcome_labels:
            raise ValueError(f'an empty outcome is always pending; remove "" from {keys}')
        for role, column in (("outcome", self.outcome), ("stay", self.stay), ("patient", self.patient)):
            if column in self.features:
                raise ValueError(f'"{column}" is the {role} column; remove it from features')
            if column and column == self.site:
                raise ValueError(f'"{column}" is the {role} column; set site to the column of the hospital or unit')
        return self


class Attribute(Section):
    column: Column
    values: dict[str, Labels] = {}
    bands: list[float] = []
    reference: Annotated[str, BeforeValidator(str)] | None = None
    strict: bool = False
    allow_as_input: bool = True

    @property
    def declared_groups(self) -> list[str]:
        """The group names that `values` or `bands` define, in the declared order."""
        if not self.bands:
            return list(self.values)
        has_integer_edges = all(edge.is_integer() for edge in self.bands)
        inner_bands = [
            f"{low:g}-{high - 1:g}" if has_integer_edges and high - low > 1 else f"{low:g} to <{high:g}"
            for low, high in itertools.pairwise(self.bands)
        ]
        return [f"<{self.bands[0]:g}", *inner_bands, f"{self.bands[-1]:g}+"]

    def list_named_groups(self, observed_groups: Iterable[str]) -> list[str]:
        """Return the observed, declared and unknown groups. Any other label belongs to OTHER_GROUP."""
        groups = dict.fromkeys([*observed_groups, *self.values, UNKNOWN_GROUP])
        return [group for group in groups if group != OTHER_GROUP]

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.values and self.bands:
            raise ValueError("give values or bands, not both")
        if self.bands != sorted(set(self.bands)):
            raise ValueError("bands must be strictly increasing, as in [60, 75]")
        labels = [label for group_labels in self.values.values() for label in set(group_labels)]
        if duplicates := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f'"{duplicates[0]}" is listed for two groups; keep one')
        if "all" in self.values:
            raise ValueError('"all" is reserved for the whole cohort in the report; give the group another name')
        return self


class Score(Section):
    column: Column
    scale: Literal["probability", "percent", "points"] = "probability"
    higher_is: Literal["riskier", "safer"] = "riskier"
    threshold: float | None = None
    alert_rate: Proportion | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if (self.threshold is None) == (self.alert_rate is None):
            raise ValueError("give either threshold (where flagging begins) or alert_rate (the share flagged)")
        if self.threshold is None:
            return self
        if self.scale == "probability" and not 0 < self.threshold < 1:
            raise ValueError('threshold must be between 0 and 1, unless you add scale = "percent" or "points"')
        if self.scale == "percent" and not 1 <= self.threshold < 100:
            raise ValueError("the threshold of a percent score is a percent too, from 1 to below 100")
        return self


class Tolerances(Section):
    disparate_impact: RatioBand = (0.8, 1.25)
    average_abs_odds_difference: Proportion = 0.1
    recall_gap: Proportion = 0.1
    auroc_gap: Proportion = 0.1
    observed_expected_ratio: RatioBand = (0.8, 1.25)
    score_coverage_gap: Proportion = 0.1
    false_positive_rate_gap: Proportion = 0.05


class PerformanceSection(Section):
    min_auroc: float = Field(default=0.55, ge=0.5, le=0.9)
    min_recall: float = Field(default=0.02, gt=0, le=0.9)
    max_false_positive_rate: float = Field(default=0.95, ge=0.1, lt=1)
    max_auroc_drop: Proportion = 0.1
    max_recall_drop: Proportion = 0.1
    max_coverage_drop: Proportion = 0.1
    max_coverage_shortfall: Proportion = 0.25
    observed_expected: RatioBand = (0.8, 1.25)
    calibration_slope: RatioBand = (0.8, 1.25)


class AuditSection(Section):
    model: str | None = None
    intervention: Intervention = "assistive"
    mitigate: str | None = None
    methods: list[str] | None = None
    threshold: Literal["f2"] | Proportion = "f2"
    alert_rate: Proportion | None = None
    learner: Literal["logistic", "boosting"] = "logistic"
    intersections: list[Annotated[list[str], Field(min_length=2, max_length=3)]] | None = None
    split: Literal["patient", "time"] = "patient"
    test_share: Proportion = 0.3
    seed: int = Field(default=0, ge=0, lt=2**31)
    min_cell: int = Field(default=11, ge=0)

    @property
    def is_punitive(self) -> bool:
        return self.intervention == "punitive"

    @field_validator("intervention", mode="before")
    @classmethod
    def _normalize_intervention(cls, value: Any) -> Any:
        return normalize_name(str(value))

    @field_validator("threshold", mode="wrap")
    @classmethod
    def _validate_threshold(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value.lower() if isinstance(value, str) else value)
        except ValueError:
            raise ValueError('write "f2", or a number between 0 and 1') from None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.alert_rate and self.threshold != "f2":
            raise ValueError("give threshold or alert_rate, not both")
        return self


class PrivacySection(Section):
    budget: float = Field(gt=0)
    features: Columns | None = None
    bounds: dict[Column, tuple[float, float]] = {}
    categories: dict[Column, Annotated[Labels, AfterValidator(_deduplicate_values)]] = {}

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        for feature, (low, high) in self.bounds.items():
            if low >= high:
                raise ValueError(f'the bounds of "{feature}" must be [low, high], with low less than high')
            if feature in self.categories:
                raise ValueError(f'"{feature}" is under both bounds and categories; keep one')
        if features_without_categories := [feature for feature, labels in self.categories.items() if not labels]:
            raise ValueError(f'list the categories of "{features_without_categories[0]}"')
        return self


class ScheduleSection(Section):
    time: datetime.time = datetime.time(2, 0)
    timezone: str | None = None
    settle_seconds: float = Field(default=30, ge=0)
    overdue_days: float = Field(default=45, gt=0)
    keep_days: float = Field(default=90, gt=0, le=36_500)
    query_timeout_seconds: float = Field(default=600, gt=0, le=21_600)

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        try:
            zoneinfo.ZoneInfo(DEFAULT_TIME_ZONE if name is None else name)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError('write a zone such as "America/Sao_Paulo" or "UTC"') from None
        return name


class ComputeSection(Section):
    workers: int | None = Field(default=None, ge=1, le=64)
    scheduler: str | None = None


class LabelSection(Section):
    label: DisplayText | None = None
    codes: dict[Annotated[str, BeforeValidator(normalize_label)], DisplayText] = {}


class ReportSection(Section):
    language: Language = "en"
    labels: dict[Column, LabelSection] = {}

    @field_validator("language", mode="before")
    @classmethod
    def _normalize_language(cls, value: Any) -> Any:
        languages_by_lowercase = {language.lower(): language for language in get_args(Language)}
        return languages_by_lowercase.get(normalize_name(str(value)).replace("_", "-"), value)


class DecisionEntry(Section):
    date: datetime.date
    by: str = Field(min_length=1)
    text: str = Field(min_length=1)
    review_by: datetime.date | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.review_by and self.review_by < self.date:
            raise ValueError(f"the decision of {self.date} has a review_by before its date; fix one of them")
        return self


class Study(Section):
    name: str
    synthetic: bool = False
    purpose: str | None = None
    owner: str | None = None
    credit: str | None = None
    tables: dict[Identifier, Table] = Field(min_length=1)
    cohort: CohortSection
    groups: dict[str, Attribute] = Field(min_length=1)
    scores: dict[Identifier, Score] = {}
    accept: dict[Column, Annotated[str, Field(min_length=1)]] = {}
    audit: AuditSection = AuditSection()
    tolerances: Tolerances = Tolerances()
    performance: PerformanceSection = PerformanceSection()
    privacy: PrivacySection | None = None
    report: ReportSection = ReportSection()
    decisions: list[DecisionEntry] = []
    schedule: ScheduleSection = ScheduleSection()
    compute: ComputeSection = ComputeSection()

    @property
    def query_tables(self) -> dict[str, Table]:
        """The tables that come from a database."""
        return {name: table for name, table in self.tables.items() if table.query}

    @property
    def file_patterns(self) -> dict[str, str]:
        """The `files` pattern by table name, for the tables that come from files."""
        return {name: table.files for name, table in self.tables.items() if table.files}

    @property
    def mitigated_attribute(self) -> str:
        """The attribute that the methods adjust for. The pipeline may override it with `with_mitigated_attribute`."""
        return self.audit.mitigate or next(iter(self.groups))

    def with_mitigated_attribute(self, attribute: str) -> Self:
        return self.model_copy(update={"audit": self.audit.model_copy(update={"mitigate": attribute})})

    def get_tolerance_band(self, metric: str) -> tuple[float, float] | None:
        """Return the lower and upper limits of the gap `metric`, or None if the gate does not test it."""
        tolerance = (
            None if metric in _UNTESTED_GAPS[self.audit.intervention] else getattr(self.tolerances, metric, None)
        )
        return (-tolerance, tolerance) if isinstance(tolerance, float) else tolerance

    @property
    def audited_model_name(self) -> str:
        return self.audit.model or next(iter(self.scores), "baseline")

    @property
    def intersections(self) -> list[list[str]]:
        """The attributes to cross. The default is every pair, starting with sex by age if those names are used."""
        if self.audit.intersections is not None:
            return self.audit.intersections
        default_attributes = [
            name for default_name in ("sex", "age") for name in self.groups if name.lower() == default_name
        ]
        return [list(pair) for pair in itertools.combinations(dict.fromkeys([*default_attributes, *self.groups]), 2)]

    @property
    def sql(self) -> str:
        return self.cohort.sql or f'select * from "{next(iter(self.tables))}"'

    @property
    def required_columns(self) -> dict[str, str]:
        """Each column that the cohort must have, mapped to the study key that requires it."""
        cohort = self.cohort
        columns_by_key = {
            "stay": cohort.stay,
            "patient": cohort.patient,
            "date": cohort.date,
            "site": cohort.site,
            "outcome": cohort.outcome,
        }
        return (
            dict.fromkeys(cohort.features, "cohort.features")
            | {attribute.column: f"groups.{name}.column" for name, attribute in self.groups.items()}
            | {score.column: f"scores.{name}.column" for name, score in self.scores.items()}
            | {column: f"cohort.{key}" for key, column in columns_by_key.items() if column}
        )

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        names = [name.lower() for name in self.tables]
        if "cohort" in names or len(set(names)) < len(names):
            raise ValueError('tables need names that differ by more than letter case, and none may be "cohort"')
        if len(self.tables) > 1 and not self.cohort.sql:
            raise ValueError("with more than one table, add sql under [cohort] to join them")
        if "all" in self.groups:
            raise ValueError('"all" is reserved for the whole cohort in the report; rename [groups.all]')
        keys_by_attribute = {self.mitigated_attribute: "mitigate"} | {
            name: "intersections" for pair in self.intersections for name in pair
        }
        for name, key in keys_by_attribute.items():
            if name not in self.groups:
                raise ValueError(
                    f'audit.{key} has "{name}", which is not under [groups].{format_spelling_hint(name, self.groups)}'
                )
        if not self.cohort.features and not self.scores:
            raise ValueError("there is nothing to audit: add features under [cohort], or a [scores.NAME] section")
        if not self.cohort.features and self.audited_model_name not in self.scores:
            hint = format_spelling_hint(self.audited_model_name, self.scores)
            raise ValueError(
                f'audit.model is "{self.audited_model_name}", which is not defined under [scores], and [cohort] has '
                f"no features to train it on.{hint}"
            )
        privacy = self.privacy
        privacy_features = [*(privacy.features or []), *privacy.bounds, *privacy.categories] if privacy else []
        for name in privacy_features:
            if name not in self.cohort.features:
                hint = format_spelling_hint(name, self.cohort.features)
                raise ValueError(f'[privacy] names "{name}", which is not among cohort.features.{hint}')
        reported_columns = [*self.cohort.features, *(attribute.column for attribute in self.groups.values())]
        reported_columns += [self.cohort.site] if self.cohort.site else []
        for name in self.report.labels:
            if name not in reported_columns:
                hint = format_spelling_hint(name, reported_columns)
                raise ValueError(
                    f'[report.labels] names "{name}", which is not the column of a feature, a group or the site.{hint}'
                )
        if self.audit.split == "time" and not self.cohort.date:
            raise ValueError(f'split = "time" needs date{format_section("cohort")}')
        return self
