"""The schema of an exported JSON file, from which the SQL is generated too. docs/export.md describes each field."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

RISK_CLIP_EPSILON = 1e-6  # a risk is clipped to [epsilon, 1 - epsilon] before its logit is taken


class ExportSchemaModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


class NumericTerm(ExportSchemaModel):
    column: str
    low: float
    high: float
    weight: float
    if_empty: float


class CategoryLevel(ExportSchemaModel):
    cells: list[str]
    adds: float


class CategoricalTerm(ExportSchemaModel):
    column: str
    levels: list[CategoryLevel]
    otherwise: float


class LogisticSpec(ExportSchemaModel):
    intercept: float
    numbers: list[NumericTerm]
    categories: list[CategoricalTerm]


class AffineTransform(ExportSchemaModel):
    intercept: float
    slope: float


class ScoreSpec(ExportSchemaModel):
    column: str
    line: AffineTransform
    is_log_odds: bool


class Band(ExportSchemaModel):
    at_least: float | None
    below: float | None


class GroupRule(ExportSchemaModel):
    group: str
    cells: list[str] | None = None
    band: Band | None = None
    logistic: LogisticSpec | None = None
    recalibration: AffineTransform | None = None
    threshold: float


class GroupRuleSet(ExportSchemaModel):
    column: str
    is_number: bool
    rules: list[GroupRule]
    otherwise: GroupRule | None


class RowCondition(ExportSchemaModel):
    """Exactly one of `cells` and `band` is set."""

    column: str
    cells: list[str] | None = None
    band: Band | None = None
    negated: bool = False


class RiskCorrection(ExportSchemaModel):
    conditions: list[RowCondition]
    adds: AffineTransform


class PredictionRules(ExportSchemaModel):
    """The parameters that map a cohort row to a risk and a flag. Exactly one of `logistic` and `score` is set."""

    logistic: LogisticSpec | None = None
    score: ScoreSpec | None = None
    threshold: float
    groups: GroupRuleSet | None = None
    gives_risk: bool = True
    corrections: list[RiskCorrection] = Field(default=[], exclude_if=lambda corrections: not corrections)

    @property
    def row_conditions(self) -> list[RowCondition]:
        return [condition for correction in self.corrections for condition in correction.conditions]

    @property
    def group_rules(self) -> list[GroupRule]:
        return [*self.groups.rules, *filter(None, [self.groups.otherwise])] if self.groups else []

    @property
    def logistic_models(self) -> list[LogisticSpec]:
        return list(filter(None, [self.logistic, *(rule.logistic for rule in self.group_rules)]))

    @property
    def number_columns(self) -> list[str]:
        columns = [term.column for model in self.logistic_models for term in model.numbers]
        columns += [self.score.column] if self.score else []
        columns += [self.groups.column] if self.groups and self.groups.is_number else []
        columns += [condition.column for condition in self.row_conditions if condition.band]
        return list(dict.fromkeys(columns))

    @property
    def text_columns(self) -> list[str]:
        columns = [term.column for model in self.logistic_models for term in model.categories]
        columns += [self.groups.column] if self.groups and not self.groups.is_number else []
        columns += [condition.column for condition in self.row_conditions if not condition.band]
        return list(dict.fromkeys(columns))


class ExampleRow(ExportSchemaModel):
    inputs: dict[str, float | str | None]
    risk: float | None
    flagged: int | None


class ExportedModel(PredictionRules):
    format: Literal[1, 2] = 1  # 2 only with `corrections`, which a reader of format 1 would omit without notice
    notice: list[str]
    study: str
    synthetic: bool
    model: str
    audit_id: str
    stay: str | None
    test_rows: list[ExampleRow]
