"""Convert a result to pandas DataFrames, for the CSV files and the Python API."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from icu_fairness.report.method_tables import list_compared_models, select_comparison_gaps
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.tables import CONFUSION_METRICS
from icu_fairness.types.result import Metric, MetricEstimate, Result, ResultModel, get_text_field_name

if TYPE_CHECKING:
    import pandas as pd


_METHOD_METRICS = ("recall", "alerts_per_100", "precision", "accuracy", "f2", "auroc", "net_benefit")
_EFFECT_METRICS_BY_COLUMN = {
    "more_caught_per_1000": "deaths_caught_per_1000",
    "more_false_alerts_per_1000": "false_alerts_per_1000",
}
_COLUMN_SUFFIXES_BY_FIELD = {"value": "", "low": "_low", "high": "_high"}


def to_dataframe(rows: Sequence[ResultModel], row_type: type[ResultModel]) -> "pd.DataFrame":
    """Return one column per field of `row_type`, except the `_code` and `_codes` fields, whose text fields remain."""
    import pandas as pd  # slow to import, and the audit of an unchanged study does not need it

    columns = [name for name in row_type.model_fields if get_text_field_name(name) == name]
    return pd.DataFrame([vars(row) for row in rows], columns=columns)


def build_metrics_frame(result: Result) -> "pd.DataFrame":
    """Return one row per metric, followed by those of the recent months, and then by `pair_gaps`."""
    rows = result.metrics + (result.monitoring.recent if result.monitoring else []) + result.pair_gaps
    float_columns = ["value", "low", "high", "calibrated", "calibrated_low", "calibrated_high"]
    float_columns += ["at_equal_score", "at_equal_score_low", "at_equal_score_high"]
    return to_dataframe(rows, Metric).astype({**dict.fromkeys(float_columns, "float"), "more_deaths": "Int64"})


def build_methods_frame(result: Result) -> "pd.DataFrame":
    """Return the page's comparison of methods, with one row per model.

    The metrics are those of the test set or, if no method was reviewed, the primary metrics.
    """
    import pandas as pd

    view = ResultView(result)
    gaps = select_comparison_gaps(view)
    effects = view.index_comparisons()
    metric_index = view.test_metrics if result.reviews else view.primary_metrics
    rows = []
    for model in list_compared_models(view):
        row: dict[str, object] = {
            "model": model.name,
            "label": view.get_model_label(model.name),
            "stage": model.stage,
            "status": model.status,
            "audited": model.name == result.study.audited,
            "recommended": model.name == result.recommendation.model != result.study.audited,
            "needs_at_bedside": "; ".join(model.uses_attributes or []),
        }
        estimates: dict[str, MetricEstimate | None] = {
            name: metric_index.get_row(model.name, name) for name in _METHOD_METRICS
        }
        estimates |= {column: effects.get_row(model.name, name) for column, name in _EFFECT_METRICS_BY_COLUMN.items()}
        if gaps:
            row |= {"gap_attribute": gaps.attribute, "gap_group": gaps.group}
            row["gap_reference"] = result.study.references[gaps.attribute]
            row["audited_model_fails"] = "; ".join(gaps.metrics) if gaps.fails_gate else ""
            gap_rows = {
                gap.name: metric_index.get_row(model.name, gap.name, gaps.attribute, gaps.group)
                for gap in view.gap_definitions
            }
            row |= {f"{name}_verdict": gap.verdict if gap else None for name, gap in gap_rows.items()}
            estimates |= gap_rows
        for column, estimate in estimates.items():
            row |= {
                column + suffix: getattr(estimate, field, None) for field, suffix in _COLUMN_SUFFIXES_BY_FIELD.items()
            }
        rows.append(row | {name: metric_index.get_value(model.name, name) for name in CONFUSION_METRICS})
    return pd.DataFrame(rows)
