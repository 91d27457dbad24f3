"""Generate an exported model's SQL query. It is built as a syntax tree, which escapes every name and label."""

from collections.abc import Iterable, Sequence
from typing import Literal

from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from icu_fairness.commands.export.schema import (
    RISK_CLIP_EPSILON,
    AffineTransform,
    Band,
    ExportedModel,
    GroupRule,
    GroupRuleSet,
    LogisticSpec,
    PredictionRules,
    RowCondition,
)
from icu_fairness.types.missing_values import NUMBER_OR_DATE_MISSING_TOKENS

SqlExpression = exp.Expr
_MAX_LOG_ODDS = 40.0  # PostgreSQL refuses an exp() that underflows
# In these dialects, a literal without the N prefix loses the characters outside the database's code page.
SQL_SERVER_DIALECTS = ("tsql", "fabric")
_MISSING_NUMBER_TEXTS = ["", "-nan", *sorted(token for token in NUMBER_OR_DATE_MISSING_TOKENS if "\\" not in token)]
_NAN_DIALECTS = ("duckdb", "postgres")


class QueryBuilder:
    """Renders `rules` in `dialect`. The query returns the column `stay` or, if that is None, the model's inputs."""

    def __init__(self, rules: PredictionRules, stay: str | None, dialect: str) -> None:
        self._rules, self._dialect = rules, dialect
        self._passthrough_columns = (
            [stay] if stay else list(dict.fromkeys([*rules.number_columns, *rules.text_columns]))
        )
        self._number_aliases = {name: f"number_{index}" for index, name in enumerate(rules.number_columns, 1)}
        self._label_aliases = {name: f"label_{index}" for index, name in enumerate(rules.text_columns, 1)}
        self._has_nan_label = '"nan"' in rules.model_dump_json(include=set(PredictionRules.model_fields))

    def render_select(self) -> str:
        """Render the SELECT over the table `cohort`.

        Each step is a derived table, since few databases let a SELECT list refer to its own aliases.
        """
        rules = self._rules
        passthrough_by_alias = {f"shown_{index}": name for index, name in enumerate(self._passthrough_columns, 1)}
        inputs = {alias: self._build_column_reference(name) for alias, name in passthrough_by_alias.items()}
        inputs |= {alias: self._normalize_number_column(name) for name, alias in self._number_aliases.items()}
        inputs |= {alias: self._normalize_label_column(name) for name, alias in self._label_aliases.items()}
        query = exp.select(*_apply_aliases(inputs)).from_("cohort")

        input_aliases = [*passthrough_by_alias, *self._number_aliases.values(), *self._label_aliases.values()]
        base_columns = {"base_risk": self._build_base_risk()}
        if rules.groups:
            base_columns["rule_number"] = self._build_rule_number(rules.groups)
        default_risk: SqlExpression = exp.column("base_risk")
        if rules.corrections:
            base_columns["total_shift"] = self._build_correction_total("intercept", start=0)
            base_columns["total_slope"] = self._build_correction_total("slope", start=1)
            default_risk = _build_expit(exp.column("total_shift") + exp.column("total_slope") * _build_base_log_odds())
        query = exp.select(*input_aliases, *_apply_aliases(base_columns)).from_(query.subquery("inputs"))

        conditional_rules = [
            (exp.column("rule_number").eq(rule_number), rule) for rule_number, rule in enumerate(rules.group_rules, 1)
        ]
        risk_branches = [
            (condition, self._build_group_risk(rule))
            for condition, rule in conditional_rules
            if rule.logistic or rule.recalibration
        ]
        threshold_branches = [
            (condition, _build_float_literal(rule.threshold))
            for condition, rule in conditional_rules
            if rule.threshold != rules.threshold
        ]
        final_columns = {
            "final_risk": _build_case(risk_branches, default_risk),
            "threshold": _build_case(threshold_branches, _build_float_literal(rules.threshold)),
        }
        query = exp.select(*passthrough_by_alias, *_apply_aliases(final_columns)).from_(query.subquery("unadjusted"))

        risk, threshold = exp.column("final_risk"), exp.column("threshold")
        outputs = [
            exp.column(alias).as_(self._quote_identifier(_get_output_column_name(name)))
            for alias, name in passthrough_by_alias.items()
        ]
        outputs += _apply_aliases(
            {
                "risk": risk if rules.gives_risk else exp.cast(exp.null(), "double"),
                "flagged": exp.case().when(risk >= threshold, "1").when(risk < threshold, "0"),
            }
        )
        return exp.select(*outputs).from_(query.subquery("adjusted")).sql(self._dialect, pretty=True)

    def render_example_cte(self, model: ExportedModel) -> str:
        """Render a WITH clause that shadows the table `cohort` with `model.test_rows`.

        A further row repeats the last, whose cells are null, with NaN and empty text in their place.
        """
        rows = [
            {name: self._build_cell_literal(name, cell) for name, cell in row.inputs.items()} for row in model.test_rows
        ]
        rows.append({name: self._build_missing_literal(name) for name in rows[-1]})
        selects = []
        for number, cells in enumerate(rows, 1):
            cells = ({model.stay: self._build_text_literal(f"test {number}")} if model.stay else {}) | cells
            select = exp.select(*(cell.as_(self._quote_identifier(name)) for name, cell in cells.items()))
            selects.append((select.from_("dual") if self._dialect == "oracle" else select).sql(self._dialect))
        return "WITH cohort AS (\n  " + "\n  UNION ALL ".join(selects) + "\n)"

    def _build_missing_literal(self, column: str) -> SqlExpression:
        if column not in self._number_aliases or self._dialect == "sqlite":  # its columns hold any type
            return exp.Literal.string("")
        return exp.cast(exp.Literal.string("NaN") if self._dialect in _NAN_DIALECTS else exp.null(), "double")

    def _build_cell_literal(self, column: str, cell: float | str | None) -> SqlExpression:
        if cell is None:
            return exp.cast(exp.null(), "double") if column in self._number_aliases else exp.null()
        return self._build_text_literal(cell) if isinstance(cell, str) else _build_float_literal(cell)

    def _quote_identifier(self, name: str) -> exp.Identifier:
        """Quote `name`, in the letter case to which the dialect folds unquoted identifiers."""
        identifier = normalize_identifiers(exp.Identifier(this=name, quoted=False), self._dialect)
        identifier.set("quoted", True)
        return identifier

    def _build_column_reference(self, name: str) -> SqlExpression:
        # Qualified, since SQLite would otherwise read a missing column's quoted name as a string literal.
        return exp.Column(this=self._quote_identifier(name), table=exp.to_identifier("cohort"))

    def _build_text_literal(self, text: str) -> SqlExpression:
        is_national = self._dialect in SQL_SERVER_DIALECTS and not text.isascii()
        return exp.National(this=text) if is_national else exp.Literal.string(text)

    def _normalize_number_column(self, name: str) -> SqlExpression:
        """Cast the column to a float. NaN and empty text become null: databases would read them as large, or as 0."""
        is_missing = self._cast_to_lower_text(name).isin(*map(exp.Literal.string, _MISSING_NUMBER_TEXTS))
        return exp.case().when(is_missing, exp.null()).else_(exp.cast(self._build_column_reference(name), "double"))

    def _normalize_label_column(self, name: str) -> SqlExpression:
        """An empty string becomes null. So does a float's NaN, unless the model has such a label."""
        label = exp.Nullif(this=self._cast_to_lower_text(name), expression=exp.Literal.string(""))
        return label if self._has_nan_label else exp.Nullif(this=label, expression=exp.Literal.string("nan"))

    def _cast_to_lower_text(self, name: str) -> SqlExpression:
        text_type = "nvarchar(4000)" if self._dialect in SQL_SERVER_DIALECTS else "varchar(4000)"
        text = exp.cast(self._build_column_reference(name), text_type)
        if self._dialect in SQL_SERVER_DIALECTS:  # TRIM needs SQL Server 2017
            return exp.Lower(
                this=exp.Anonymous(this="LTRIM", expressions=[exp.Anonymous(this="RTRIM", expressions=[text])])
            )
        return exp.Lower(this=exp.Trim(this=text))

    def _build_label_predicate(self, column: str, cells: list[str]) -> SqlExpression:
        label = exp.column(self._label_aliases[column])
        literals = [self._build_text_literal(cell) for cell in cells if cell]
        conditions: list[SqlExpression] = [label.isin(*literals)] if literals else []
        return exp.or_(*conditions, *([label.is_(exp.null())] if "" in cells else []))

    def _build_base_risk(self) -> SqlExpression:
        if self._rules.logistic:
            return _build_expit(self._build_log_odds(self._rules.logistic))
        score = self._rules.score
        assert score is not None
        value = _build_affine_transform(score.line, exp.column(self._number_aliases[score.column]))
        return _build_expit(_build_clip(value, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)) if score.is_log_odds else value

    def _build_log_odds(self, model: LogisticSpec) -> SqlExpression:
        total = _build_float_literal(model.intercept)
        terms: list[SqlExpression] = []
        for number in model.numbers:
            value = _build_clip(exp.column(self._number_aliases[number.column]), number.low, number.high)
            terms.append(
                exp.Coalesce(
                    this=_build_float_literal(number.weight) * value,
                    expressions=[_build_float_literal(number.if_empty)],
                )
            )
        for category in model.categories:
            levels = [
                (self._build_label_predicate(category.column, level.cells), _build_float_literal(level.adds))
                for level in category.levels
            ]
            terms.append(_build_case(levels, _build_float_literal(category.otherwise)))
        for term in terms:
            total = exp.Add(this=total, expression=term)
        return total

    def _build_rule_number(self, groups: GroupRuleSet) -> SqlExpression:
        """Build the 1-based index of the first matching rule. With no match, it is the index of `groups.otherwise`."""
        branches = [
            (self._build_match(groups.column, rule.cells, rule.band), exp.Literal.number(number))
            for number, rule in enumerate(groups.rules, 1)
        ]
        return _build_case(branches, exp.Literal.number(len(branches) + 1))

    def _build_match(self, column: str, cells: list[str] | None, band: Band | None) -> SqlExpression:
        if band is None:
            return self._build_label_predicate(column, cells or [])
        value = exp.column(self._number_aliases[column])
        bounds: list[SqlExpression] = [] if band.at_least is None else [value >= _build_float_literal(band.at_least)]
        bounds += [] if band.below is None else [value < _build_float_literal(band.below)]
        return exp.and_(*bounds) if bounds else value.is_(exp.null()).not_()

    def _build_row_condition(self, condition: RowCondition) -> SqlExpression:
        match = self._build_match(condition.column, condition.cells, condition.band)
        # NOT of a comparison with null would be null, and not true.
        return exp.case().when(match, "1").else_("0").eq(0) if condition.negated else match

    def _build_correction_total(self, coefficient: Literal["intercept", "slope"], start: float) -> SqlExpression:
        """Build `start` plus that `coefficient` of each correction whose conditions the row meets."""
        total = _build_float_literal(start)
        for correction in self._rules.corrections:
            if value := getattr(correction.adds, coefficient):
                term = _build_float_literal(value)
                if conditions := [self._build_row_condition(condition) for condition in correction.conditions]:
                    term = _build_case([(exp.and_(*conditions), term)], _build_float_literal(0))
                total = exp.Add(this=total, expression=term)
        return total

    def _build_group_risk(self, rule: GroupRule) -> SqlExpression:
        if rule.logistic:
            return _build_expit(self._build_log_odds(rule.logistic))
        assert rule.recalibration is not None
        return _build_expit(_build_affine_transform(rule.recalibration, _build_base_log_odds()))


def _build_base_log_odds() -> SqlExpression:
    risk = _build_clip(exp.column("base_risk"), RISK_CLIP_EPSILON, 1 - RISK_CLIP_EPSILON)
    return exp.Ln(this=_build_division(risk, _build_float_literal(1) - risk))


def _get_output_column_name(column: str) -> str:
    return f"input_{column}" if column in ("risk", "flagged") else column


def _apply_aliases(values: dict[str, SqlExpression]) -> Iterable[SqlExpression]:
    return [value.as_(name) for name, value in values.items()]


def _build_float_literal(value: float) -> SqlExpression:
    """Build a literal with an exponent, since most databases parse one without it as a low-precision DECIMAL."""
    digits = repr(abs(float(value)))
    literal = exp.Literal(this=digits if "e" in digits else f"{digits}e0", is_string=False)
    return exp.Neg(this=literal) if value < 0 else literal


def _build_case(branches: Sequence[tuple[SqlExpression, SqlExpression]], otherwise: SqlExpression) -> SqlExpression:
    ifs = [exp.If(this=condition.copy(), true=value) for condition, value in branches]
    return exp.Case(ifs=ifs, default=otherwise) if ifs else otherwise


def _build_clip(value: SqlExpression, low: float, high: float) -> SqlExpression:
    """Clip `value` with CASE, since databases differ in how GREATEST and LEAST treat a null."""
    return _build_case(
        [
            (value < _build_float_literal(low), _build_float_literal(low)),
            (value > _build_float_literal(high), _build_float_literal(high)),
        ],
        value,
    )


def _build_affine_transform(transform: AffineTransform, value: SqlExpression) -> SqlExpression:
    if (transform.intercept, transform.slope) == (0, 1):
        return value
    return _build_float_literal(transform.intercept) + _build_float_literal(transform.slope) * value


def _build_division(numerator: SqlExpression, denominator: SqlExpression) -> SqlExpression:
    return exp.Div(this=numerator, expression=exp.paren(denominator), typed=True)


def _build_expit(log_odds: SqlExpression) -> SqlExpression:
    return _build_division(
        _build_float_literal(1), _build_float_literal(1) + exp.Exp(this=exp.Neg(this=exp.paren(log_odds)))
    )
