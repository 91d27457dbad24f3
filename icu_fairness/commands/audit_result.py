"""The `Audit` object that the Python API returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from icu_fairness.report import dataframes
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.types.result import (
    AttributeGate,
    GapExplanation,
    GateState,
    GroupPopulation,
    ModelDifference,
    ModelSummary,
    PerformanceCheck,
    PrivacyPoint,
    Result,
    ScoreReview,
    Subgroup,
)

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Audit:
    """An audit's published figures, after disclosure control: small groups are suppressed, and counts are rounded."""

    result: Result
    """All of latest.json, as typed objects."""
    report: Path | None
    """The path of reports/latest.html; None for `audit_frame`."""
    is_new: bool
    """False if nothing had changed, so that this is the previous audit."""
    notes: list[str]
    """The result's warnings, followed by those that reports omit: unmatched file names, and overdue extracts."""

    @property
    def gate(self) -> GateState:
        return self.result.gate

    @property
    def gate_passed(self) -> bool:
        return self.result.gate_passed

    @property
    def metrics(self) -> "pd.DataFrame":
        """One row per model, group and metric."""
        return dataframes.build_metrics_frame(self.result)

    @property
    def gates(self) -> "pd.DataFrame":
        """The gate's state by attribute, with the sample size that an undecided gate requires."""
        return dataframes.to_dataframe(self.result.gates, AttributeGate)

    @property
    def performance(self) -> "pd.DataFrame":
        """The checks of the audited model over all stays, with their limits."""
        return dataframes.to_dataframe(self.result.performance, PerformanceCheck)

    @property
    def models(self) -> "pd.DataFrame":
        return dataframes.to_dataframe(self.result.models, ModelSummary)

    @property
    def comparisons(self) -> "pd.DataFrame":
        """The metrics of each method and each other score, minus those of the audited model."""
        return dataframes.to_dataframe(self.result.comparisons, ModelDifference)

    @property
    def subgroups(self) -> "pd.DataFrame":
        """The subgroups whose risk the audited model understates."""
        return dataframes.to_dataframe(self.result.subgroups, Subgroup)

    @property
    def explanations(self) -> "pd.DataFrame":
        """For each gap that fails the gate: its unexplained share, and the features that account for the rest."""
        factors = [[factor.description for factor in explanation.factors] for explanation in self.result.explanations]
        return dataframes.to_dataframe(self.result.explanations, GapExplanation).assign(factors=factors)

    @property
    def scores(self) -> "pd.DataFrame":
        """If a score is audited: each score's gate, and the groups that switching to it helps or harms."""
        return dataframes.to_dataframe(self.result.scores, ScoreReview).drop(columns="gates")

    @property
    def population(self) -> "pd.DataFrame":
        return dataframes.to_dataframe(self.result.population, GroupPopulation)

    @property
    def privacy_curve(self) -> "pd.DataFrame":
        return dataframes.to_dataframe(self.result.privacy_curve, PrivacyPoint).drop(columns="figures")

    def to_html(self) -> str:
        """Render the report as one self-contained HTML page."""
        from icu_fairness.report.page import render_page  # it is slow to import

        return render_page(self.result)

    def __repr__(self) -> str:
        return f"<Audit {self.result.audit_id}: {build_english_summary(self.result).verdict}>"

    def _repr_markdown_(self) -> str:
        return build_english_summary(self.result).to_markdown()
