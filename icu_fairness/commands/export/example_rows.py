"""Generate the synthetic rows with which a deployed model is tested. They come from its rules, and from no patient."""

import numpy as np
import pandas as pd
from scipy.special import logit

from icu_fairness.commands.export.schema import Band, PredictionRules, RowCondition

_MIN_EXAMPLE_ROWS = 12
_UNSEEN_LABEL = "O'Made-up"


def generate_example_rows(rules: PredictionRules) -> pd.DataFrame:
    """Return rows that cover every group rule and correction.

    The last but one has unseen labels and out-of-range numbers, and the last has nulls.
    """
    rng, row_count = (
        np.random.default_rng(0),
        max(_MIN_EXAMPLE_ROWS, 2 * len(rules.group_rules), 2 * len(rules.corrections)),
    )
    columns: dict[str, list[float | str | None]] = {}
    for model in rules.logistic_models:
        for numeric_term in model.numbers:
            low, high = numeric_term.low, numeric_term.high
            values = [float(f"{value:.3g}") for value in rng.uniform(low, high, row_count)]
            values[-1] = low if numeric_term.weight > 0 else high  # so that some row has a low risk
            columns[numeric_term.column] = [*values, high + 10 * (high - low), None]
        for categorical_term in model.categories:
            labels = [level.cells[0] or None for level in categorical_term.levels] or [None]
            sampled_labels = [labels[index] for index in rng.integers(len(labels), size=row_count)]
            columns[categorical_term.column] = [*sampled_labels, _UNSEEN_LABEL, None]
    if rules.groups and rules.groups.rules:
        group_values = [
            _get_value_in_band(rule.band) if rule.band else (rule.cells or [""])[0] or None
            for rule in rules.groups.rules
        ]
        unseen_value = None if rules.groups.is_number else _UNSEEN_LABEL
        cycled_values = [group_values[index % len(group_values)] for index in range(row_count)]
        columns[rules.groups.column] = [*cycled_values, unseen_value, None]
    for index in range(0, row_count if rules.corrections else 0, 2):  # the other rows keep their varied values
        for condition in rules.corrections[index // 2 % len(rules.corrections)].conditions:
            columns.setdefault(condition.column, [None] * (row_count + 2))[index] = _get_matching_value(condition)
    if rules.score and (score_range := _compute_example_score_range(rules)):
        scores = [float(f"{value:.3g}") for value in np.linspace(*score_range, row_count)]
        columns[rules.score.column] = [*scores, scores[row_count // 2], None]
    rows = pd.DataFrame(columns, dtype=object)
    # A column can be both a group and a numeric feature. Its non-numeric labels then become null.
    numeric_columns = {name: pd.to_numeric(rows[name], errors="coerce").astype(float) for name in rules.number_columns}
    return rows.astype("str").assign(**numeric_columns)


def _get_value_in_band(band: Band) -> float:
    return band.at_least if band.at_least is not None else (band.below or 0) - 1


def _compute_example_score_range(rules: PredictionRules) -> tuple[float, float] | None:
    """Return a range of the score whose risks lie on both sides of the threshold; None if `rules` has no score."""
    if rules.score is None:
        return None
    risks, transform = np.array([rules.threshold / 100, min(2 * rules.threshold, 0.99)]), rules.score.line
    low, high = ((logit(risks) if rules.score.is_log_odds else risks) - transform.intercept) / transform.slope
    return low, high


def _get_matching_value(condition: RowCondition) -> float | str | None:
    if condition.band:
        return None if condition.negated else _get_value_in_band(condition.band)
    return _UNSEEN_LABEL if condition.negated else (condition.cells or [""])[0] or None
