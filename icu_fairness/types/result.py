"""The schema of an audit's result, and so of latest.json. It contains no patient's value.

The docstrings here become the descriptions in docs/latest.schema.json.

A field whose name ends in `_code` or `_codes` holds messages. The stages fill in only those. The text field of the
same name without that ending is filled in from them by report/messages.py, and no logic reads it.
"""

import datetime
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from icu_fairness.types.event import DEATH, Event
from icu_fairness.types.messages import Code, Message

REVISION = 4  # see storage/migrations.py
ALL = "all"  # the attribute and group name of the whole cohort
RECALIBRATION = "recalibration"  # the name under which `export` writes `Recommendation.recalibration`
FINGERPRINT_MARK = "#"  # prefixes a value of `Provenance.study_keys` that is only a hash
_THRESHOLD_DECIMALS = 12  # removes the floating-point error of a change of scale
_INTERSECTION_SEPARATOR = " \N{MULTIPLICATION SIGN} "
Verdict = Literal["breach", "within", "inconclusive", "undefined"]
BreachState = Literal["new", "persisting", "unsettled", "resolved", "not_comparable"]
GateState = Literal["passed", "failed", "undecided"]
Advice = Literal["keep", "recalibrate", "adopt", "do_not_rely", "too_early"]
SwitchingEffect = Literal["helps", "harms", "mixed", "no_difference"]
Language = Literal["en", "pt-BR"]
Intervention = Literal["assistive", "punitive"]
Side = Literal["all", "test", "recent"]
GapCause = Literal["event_rates", "ranking"]
PerformanceCheckName = Literal[
    "auroc",
    "recall",
    "false_positive_rate",
    "auroc_drop",
    "recall_drop",
    "coverage_drop",
    "coverage_shortfall",
    "observed_expected",
    "calibration_slope",
]
COVERAGE_CHECKS = frozenset({"coverage_drop", "coverage_shortfall"})  # their failure harms only the unscored stays
MAX_BACKWARDS_AUROC = 0.45  # a model whose AUROC is shown to be lower ranks backwards, and not merely like chance
GroupKey = tuple[str, str]  # (attribute, group)
Count = int | None  # None when disclosure control suppresses it


class GapKey(NamedTuple):
    attribute: str
    group: str
    metric: str
    against: str | None = None  # None for the attribute's reference group


def format_intersection_name(attributes: list[str]) -> str:
    return _INTERSECTION_SEPARATOR.join(attributes)


def split_intersection_name(name: str) -> list[str]:
    return name.split(_INTERSECTION_SEPARATOR)


def select_reported_attributes(failed_attributes: Iterable[str]) -> list[str]:
    """Return `failed_attributes` without each intersection of one that fails alone, which would repeat its harm."""
    names = list(dict.fromkeys(failed_attributes))
    return [name for name in names if not any(part in names for part in split_intersection_name(name) if part != name)]


class ResultModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def get_text_field_name(name: str) -> str:
    """Return the name of the text field for the message field `name`. Any other name is returned unchanged."""
    return name.removesuffix("_codes").removesuffix("_code")


class TableAttrition(ResultModel):
    """A table's row counts through deduplication: read = repeated + replaced + kept."""

    table: str
    files: int
    read: Count
    repeated: Count
    """Exact copies of a row with the same key in the same extract."""
    replaced: Count
    """Rows replaced by a later extract's row with the same key."""
    kept: Count
    linked: bool
    """Whether a column links the table's rows to the cohort's rows."""
    unmatched: Count
    """Kept rows that belong to no row of the cohort; null when the table is not linked."""


class Attrition(ResultModel):
    tables: list[TableAttrition]
    lead_table: str | None
    """The table that the others are joined to."""
    left_out: Count
    """Rows of the lead table that the study's SQL filters out or fails to join."""
    rows: Count
    """Rows of the cohort: stays and pending."""


class CohortCounts(ResultModel):
    stays: Count
    """Stays with a known outcome: train + test + set_aside."""
    deaths: Count
    """The event count, without the few stays that disclosure control excludes from every figure."""
    pending: Count
    train: Count
    test: Count
    set_aside: Count
    """Stays that a split by time excludes: undated stays, and later stays of training patients."""


class GroupPopulation(ResultModel):
    """One group, over the whole cohort."""

    attribute: str
    group: str
    withheld: bool = False
    patients: Count = None
    stays: Count = None
    deaths: Count = None
    death_rate: float | None = None
    pending: Count = None
    empty_share: float | None = None
    """The share of the group's feature values that are missing."""
    without_score: dict[str, Count] = {}
    top_band_shares: dict[str, float | None] = {}
    """By banded attribute, the share of its stays in the highest band; null if either count is suppressed."""


class GroupSize(ResultModel):
    """What `check` shows of a group, before any model is fitted."""

    attribute: str
    group: str
    stays: Count = None
    deaths: Count = None
    judged_deaths: Count = None
    """The events among the stays on which the audited model will be evaluated."""
    recall_gap_margin: float | None = None
    """The expected half-width of the recall gap's interval, at a recall of 0.75."""


class ModelSummary(ResultModel):
    name: str
    label: str = ""
    """A method's display name. Empty for a score, and in an audit by version 0.1.0."""
    label_code: Message | None = None
    stage: Literal["score", "baseline", "pre", "in", "post"]
    status: Literal["ok", "skipped", "failed"]
    reason: str | None = None
    """Why it was skipped, or failed."""
    reason_code: Message | None = None
    description: str = ""
    description_code: Message | None = None
    threshold: float | None = None
    """A stay is flagged if its risk is at or above this. Null for a method that gives a flag but no risk."""
    in_points: bool = False
    in_percent: bool = False
    """Whether the score's own scale is 0 to 100. `threshold` and the figures are still from 0 to 1."""
    higher_is: Literal["riskier", "safer"] = "riskier"
    """Where higher is safer, `threshold` and the figures refer to 1 - score, or to the negated points."""
    uses_attributes: list[str] | None = None
    """The attributes that it needs for a prediction; null for a score, whose inputs are unknown."""
    random: bool = False
    corrected: list[str] = []
    """For `multicalibration`: each set of stays whose risks it corrects."""
    corrected_codes: list[Message] = []

    def to_score_scale(self, threshold: float) -> float:
        """Convert `threshold` from the scale on which higher is riskier to the score's own."""
        if self.higher_is == "safer":
            threshold = -threshold if self.in_points else 1 - threshold
        return round(threshold * (100 if self.in_percent else 1), _THRESHOLD_DECIMALS)


class MetricEstimate(ResultModel):
    model: str
    attribute: str
    group: str
    metric: str
    value: float | None = None
    """Null when it cannot be computed, or is withheld."""
    low: float | None = None
    """With `high`, the 95% interval. Null for a count, and for a bound that is infinite."""
    high: float | None = None
    withheld: bool = False


class Metric(MetricEstimate):
    side: Side
    """The analysis set: "all" for a score or the audited model, "test" for the methods, "recent" in monitoring."""
    verdict: Verdict | None = None
    """Null for a metric with no tolerance, for a very small group, and for a withheld gap that is not a breach."""
    reason: str | None = None
    """Why it cannot be computed."""
    reason_code: Message | None = None
    more_deaths: int | None = None
    """The estimated number of additional events in the group needed to decide an inconclusive verdict."""
    calibrated: float | None = None
    """The gap of the audited model if it were calibrated within each group."""
    fails_gate: bool = False
    """Whether this gap fails the gate. Only a gap of the audited model can."""
    gate: GateState | None = None
    """This gap's gate state. Null where the gate does not depend on it, and for other models."""
    worse_off: str | None = None
    """The group or its reference, whichever is served worse. Null where the 95% interval includes parity."""
    calibrated_low: float | None = None
    """With `calibrated_high`, the 95% interval of `calibrated` on these same stays."""
    calibrated_high: float | None = None
    against: str | None = None
    """In `pair_gaps`, the group that `group` is compared with. Elsewhere it is null, which means the reference."""
    at_equal_score: float | None = None
    """The audited model's calibration gap against the pooled curve of outcome on score. The gate tests this figure."""
    at_equal_score_low: float | None = None
    at_equal_score_high: float | None = None
    cause: GapCause | None = None
    """Where it is established: the groups' event rates account for the gap, or the model ranks `worse_off` worse."""
    overpredicted: str | None = None
    """In a gap that fails the gate: the group whose risks are too high, if the other's are not shown to be wrong."""

    @property
    def harmed_group(self) -> str:
        """The group that a failure of this gap is about."""
        return self.overpredicted or self.worse_off or self.group

    @property
    def key(self) -> GapKey:
        return GapKey(self.attribute, self.group, self.metric, self.against)

    @property
    def is_breach(self) -> bool:
        """Whether the gap is a breach as published or, for a calibration gap that fails the gate, at equal score."""
        return self.verdict == "breach" or self.fails_gate


class PerformanceCheck(ResultModel):
    """One figure of the audited model over all stays, against its limits under [performance]."""

    name: PerformanceCheckName
    """A drop is the figure of the recent months minus that of the other stays, so a loss is negative. The
    shortfall is the score coverage of events minus that of non-events."""
    is_recent: bool
    min_value: float | None
    max_value: float | None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    withheld: bool = False
    verdict: Verdict | None = None
    gate: GateState | None = None
    """Null where the gate does not depend on it. A breach of calibration changes the advice, and not the gate."""
    is_outdated: bool = False
    """Whether the recent months contradict this breach of calibration, so that it does not affect the advice."""


class PeriodMetric(MetricEstimate):
    period: str


class ModelDifference(MetricEstimate):
    """A paired difference from the audited model: on the test set for a method, on stays with both for a score."""

    equal_load: bool
    """Whether the audited model's threshold is adjusted so that it raises as many alerts as the method."""


class MitigationReview(ResultModel):
    """The effects of adopting a method. A group is written as in: sex "male" (attribute, then group)."""

    model: str
    gains: list[str] = []
    """Groups whose net benefit is established to rise, on the test set."""
    gains_codes: list[Message]
    loses: list[str] = []
    loses_codes: list[Message]
    harm_not_excluded: list[str] = []
    harm_not_excluded_codes: list[Message]
    levels_down: bool
    """Whether it narrows the recall gap without increasing any group's recall or, if the intervention is
    punitive, the false alert gap without lowering any group's false alerts."""
    harms_calibration: bool | None
    harms_attributes: list[str]
    needs_attribute: bool
    random: bool
    why_not: str | None = None
    """Why it is not recommended. Null for the recommended method."""
    why_not_code: Message | None = None


class Recalibration(ResultModel):
    """One correction for every stay: corrected log-odds = intercept + slope * the audited model's log-odds."""

    intercept: float
    slope: float
    threshold: float
    """The corrected risk at which the same stays are flagged."""


class Recommendation(ResultModel):
    advice: Advice | None = None
    """Null only in an audit by version 0.1.0."""
    model: str
    """The method to adopt; under any other advice, the audited model itself."""
    reason: str = ""
    reason_code: Message
    harm_not_excluded: list[str] = []
    harm_not_excluded_codes: list[Message] = []
    harmed: list[str] = []
    """The groups that are served worse in the gaps that fail the gate."""
    harmed_codes: list[Message] = []
    still_harmed: list[str] = []
    """The groups in `harmed` that have a failing gap which the method to adopt does not narrow."""
    still_harmed_codes: list[Message] = []
    prompted: bool = False
    """Whether a breach by the mitigated attribute fails the gate."""
    gate_with_fix: GateState | None = None
    """The gate state of the method to adopt, evaluated like the audited model. Null if it gives no risks."""
    gates_with_fix: dict[str, GateState] = {}
    """The same, by attribute. `fix_gaps` has its figures."""
    group_blind_model: str | None = None
    """Under the advice "adopt": the best method that helps and reads no attribute, which can be `model` itself."""
    recalibration: Recalibration | None = None
    """Under the advice "recalibrate". Null if only the recent months are miscalibrated."""


class AttributeGate(ResultModel):
    """The gate's state for an attribute, for an intersection that keeps it from passing, or for "all": performance."""

    attribute: str
    gate: GateState
    too_small: list[str] = []
    """Groups that are too small to evaluate, which a pass does not cover."""
    more_deaths: int | None = None
    """While it is undecided: the estimated minimum number of additional events, over all groups."""
    more_months: int | None = None
    """The months needed to accrue `more_deaths` at the rate so far. Null without cohort.date."""
    reason: str | None = None
    """Why the attribute cannot be evaluated or, for "all", why it has not passed."""
    reason_code: Message | None = None
    faults: list[str] = []
    """For "all": each failed performance check, and each sign of a broken feed in the latest weeks."""
    faults_codes: list[Message] = []
    max_extra_misses: int | None = None
    """While it is undecided: no group outside `too_small` misses more events per 100 than another by more than this."""
    max_extra_false_alerts: int | None = None
    """In its place, if the intervention is punitive: the same for false alerts per 100 stays without the event."""
    signals: list[str] = []
    """Groups with few events that are served far worse, although that is not established."""
    signals_codes: list[Message] = []

    @property
    def has_doubtful_outcomes(self) -> bool:
        return self.reason_code is not None and self.reason_code.code == Code.OVERDUE_OUTCOMES_COULD_OVERTURN


class ThresholdGate(ResultModel):
    """The audited model's gate at its own threshold, or at a neighbouring one."""

    threshold: float
    """On the scale of the model's own `threshold`."""
    gate: GateState
    gates: dict[str, GateState]
    """By attribute."""


class ScoreReview(ResultModel):
    """A score's own gate, and what switching to it from the audited score would do."""

    model: str
    gate: GateState
    gates: list[AttributeGate]
    stays: Count = None
    """The number of stays that have both this score and the audited one. Null for the audited score."""
    switching: SwitchingEffect | None = None
    """A summary of `helps` and `harms`. Null for the audited score, and where too few stays have both scores."""
    helps: list[str] = []
    """Groups, or all stays, whose net benefit is established to rise, with each score at its own threshold."""
    helps_codes: list[Message] = []
    harms: list[str] = []
    harms_codes: list[Message] = []
    helps_at_equal_load: list[str] = []
    """Groups in which its recall exceeds the audited score's, at an equal total number of alerts."""
    helps_at_equal_load_codes: list[Message] = []
    harms_at_equal_load: list[str] = []
    harms_at_equal_load_codes: list[Message] = []
    catches_fewer: list[str] = []
    """Groups, or all stays, whose recall is established to fall, with each score at its own threshold."""
    catches_fewer_codes: list[Message] = []
    more_false_alerts: list[str] = []
    """If the intervention is punitive: groups, or all stays, whose false alerts are established to rise."""
    more_false_alerts_codes: list[Message] = []
    harmed: list[str] = []
    """The groups for which the score fails its own gate."""
    harmed_codes: list[Message] = []


class Subgroup(ResultModel):
    """Patients whose risk the audited model understates or, if the intervention is punitive, overstates.

    It does not affect the gate.
    """

    conditions: list[str] = []
    """Up to three conditions, all of which the subgroup's stays meet."""
    conditions_codes: list[Message]
    where: str
    """`conditions` as a DuckDB predicate on the cohort's columns."""
    withheld: bool = False
    stays: Count = None
    observed: Count = None
    """The subgroup's event count."""
    expected: float | None = None
    """The sum of the subgroup's predicted risks."""
    observed_expected: float | None = None
    low: float | None = None
    """With `high`, the 95% interval of `observed_expected`. It is not adjusted for the search."""
    high: float | None = None


class GapFactor(ResultModel):
    """A feature that accounts for part of a gap. This is an association, and need not be a cause."""

    feature: str
    is_emptiness: bool
    """Whether the feature's missingness accounts for the gap, rather than its values."""
    description: str = ""
    description_code: Message
    share: float
    """The share of the gap. It can exceed 1 if other features contribute with the opposite sign."""
    low: float
    high: float


class GapExplanation(ResultModel):
    """The feature attribution of a gap that fails the gate, or of the recall gap of the same two groups."""

    attribute: str
    group: str
    metric: str
    side: Side
    worse_off: str
    withheld: bool = False
    remains: float | None = None
    """The share of the gap that remains among patients with the same features. Null where stays are too few."""
    low: float | None = None
    high: float | None = None
    factors: list[GapFactor] = []
    """In descending order of `share`."""
    against: str | None = None
    """The group that `group` is compared with. Null for the reference."""

    @property
    def key(self) -> GapKey:
        return GapKey(self.attribute, self.group, self.metric, self.against)


class Site(ResultModel):
    """The audited model's calibration at one site. "other" pools the smallest sites, and "unknown" is a blank."""

    name: str
    outlier: Literal["high", "low"] | None = None
    """Where `observed_expected` is a breach of the calibration gap's tolerance, against the typical site."""
    withheld: bool = False
    stays: Count = None
    observed: Count = None
    expected: float | None = None
    observed_expected: float | None = None
    low: float | None = None
    high: float | None = None


class SiteGap(ResultModel):
    """A gap of the audited model within the sites that have both groups. The calibration gap is at equal score."""

    attribute: str
    group: str
    metric: str
    against: str | None = None
    """The group that `group` is compared with. Null for the reference."""
    is_recent: bool = False
    withheld: bool = False
    value: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def key(self) -> GapKey:
        return GapKey(self.attribute, self.group, self.metric, self.against)


class SiteFinding(ResultModel):
    """What the sites have to do with the failed gaps of one harmed group."""

    attribute: str
    group: str
    gap: Literal["within_sites", "at_outliers", "between_sites", "confounded"]
    """It is shown within sites; mostly within the outliers; the sites account for most of it; or none is shown."""
    sites: list[str] = []
    """For "between_sites": up to three sites that contribute most. Empty if none stands out."""


class SiteAnalysis(ResultModel):
    """The audited model by site. It affects the advice, and not the gate."""

    column: str
    count: int
    typical_observed_expected: float | None
    """Over the sites that are not outliers. Null if no site has figures."""
    sites: list[Site]
    """The outliers, and the other sites that are large enough to show."""
    gaps: list[SiteGap]
    findings: list[SiteFinding]


class CalibrationPoint(ResultModel):
    attribute: str
    group: str
    mean_risk: float
    death_rate: float
    low: float
    high: float


class DecisionPoint(ResultModel):
    threshold: float
    net_benefit: float
    flag_all: float
    """The net benefit of flagging every stay."""


class ThresholdPoint(ResultModel):
    """What the audited model would do in one group at another threshold."""

    attribute: str
    group: str
    threshold: float
    """On the scale of the model's own `threshold`."""
    flag_rate: float
    recall: float | None
    """Null where the group has too few events to publish."""


class Monitoring(ResultModel):
    looks: int
    """The complete months of data, and at least 1. Verdicts are corrected for this many repeated tests."""
    window: list[str]
    """The months that `recent` covers; empty while the study period is no longer than the window."""
    still_pending: list[str]
    """Later months, excluded from the window because many of their outcomes are pending."""
    recent: list[Metric]
    trends: list[PeriodMetric]


class PrivacyPoint(ResultModel):
    """Medians over several fits, on the test patients."""

    epsilon: float | None
    """Null for the same model with no noise."""
    accuracy: float | None
    auroc: float | None
    recall: float | None
    figures: list[MetricEstimate]
    """The metrics above and the gaps, with `low` and `high` as the minimum and maximum over the fits."""


class PrivacySummary(ResultModel):
    illustrative: bool
    """Whether the bounds came from the data, so a real release could not be made this way."""
    reason: str | None = None
    reason_code: Message | None = None
    fits: int
    non_private: PrivacyPoint
    smallest_useful_epsilon: float | None
    """The smallest epsilon that keeps 95% of the non-private AUROC. Null if none does, or if `illustrative`."""


class PrivacyFindings(ResultModel):
    privacy_curve: list[PrivacyPoint] = []
    privacy: PrivacySummary | None = None
    """Null when the audit trains no model, or the curve could not be made."""


class GlossaryEntry(ResultModel):
    name: str
    label: str = ""
    label_code: Message | None = None
    meaning: str = ""
    meaning_code: Message | None = None
    unit: Literal["count", "share", "number"]
    parity: float | None = None
    """The value that means no disparity. Null unless the metric is a gap."""
    signed: bool = True
    """False for a gap that is never below zero."""
    tolerance: tuple[float, float] | None = None

    @property
    def is_gap(self) -> bool:
        return self.parity is not None


class AuditSettings(ResultModel):
    """The parts of the study that the figures depend on."""

    audited: str
    mitigated: str
    intervention: Intervention = "assistive"
    references: dict[str, str]
    """The reference group, by attribute and intersection."""
    spellings: dict[str, dict[str, str]] = {}
    """By attribute and group, the name in the extracts' own letter case, where that differs. The page shows it."""
    intersections: list[str]
    strict: list[str]
    features: list[str]
    learner: str
    threshold_rule: str = ""
    threshold_rule_code: Message
    split: str
    exchange_rate: float
    """The weight of a false positive in net benefit, relative to a true positive."""
    min_cell: int
    seed: int


class ColumnLabel(ResultModel):
    label: str | None = None
    codes: dict[str, str] = {}
    """The label of each of the column's values, by the value in lower case."""


class StudySummary(AuditSettings):
    name: str
    synthetic: bool
    purpose: str | None
    owner: str | None
    credit: str | None
    event: Event = DEATH
    language: Language = "en"
    """The language of the HTML report. The sentences in this file are always in English."""
    labels: dict[str, ColumnLabel] = {}
    """The report's wording, by feature or attribute."""


class Findings(ResultModel):
    """The part of the result that depends only on the data, the study and the code."""

    study: AuditSettings
    cohort: CohortCounts
    flow: Attrition
    population: list[GroupPopulation]
    notes: list[str] = []
    """Every warning on the data, for as long as its cause persists."""
    notes_codes: list[Message]
    models: list[ModelSummary]
    metrics: list[Metric]
    pair_gaps: list[Metric] = []
    """The audited model's gaps against a group other than the reference, where they keep the gate from passing."""
    fix_gaps: list[Metric] = []
    """The gaps of the method to adopt, on the stays on which `recommendation.gate_with_fix` is decided."""
    performance: list[PerformanceCheck]
    """Empty in an audit by version 0.2.0 or earlier."""
    gate: GateState
    """The worst state in `gates`. Passed means that harm beyond tolerance is ruled out."""
    gate_passed: bool
    gates: list[AttributeGate]
    """Empty only in an audit by version 0.1.0, whose gate passed whenever it did not fail."""
    more_deaths: int | None = None
    """While the gate is undecided: the estimated minimum number of additional events."""
    more_months: int | None = None
    recommendation: Recommendation
    reviews: list[MitigationReview]
    comparisons: list[ModelDifference]
    scores: list[ScoreReview] = []
    """If a score is audited: that score first, then every other score."""
    subgroups: list[Subgroup] = []
    """The subgroup with the strongest evidence is first."""
    searched_subgroups: bool = False
    """False only in an audit by a version that had no search."""
    explanations: list[GapExplanation] = []
    """Empty where the study lists no features."""
    site_analysis: SiteAnalysis | None = None
    """Null without cohort.site."""
    paper_view: list[MetricEstimate]
    """Models that give risks, at the paper's threshold of 0.5, with no correction for resampling."""
    calibration_curve: list[CalibrationPoint]
    decision_curve: list[DecisionPoint]
    threshold_curve: list[ThresholdPoint] = []
    threshold_gates: list[ThresholdGate] = []
    monitoring: Monitoring | None
    """Null without cohort.date."""
    definitions: list[GlossaryEntry]

    @property
    def performance_faults(self) -> list[Message]:
        return [fault for gate in self.gates for fault in gate.faults_codes]

    @property
    def audited_metrics(self) -> list[Metric]:
        """The audited model's findings, over the study period, then over the recent window, then `pair_gaps`."""
        model_metrics = [row for row in self.metrics if row.model == self.study.audited]
        cumulative_metrics = [row for row in model_metrics if row.side == model_metrics[0].side]
        return cumulative_metrics + (self.monitoring.recent if self.monitoring else []) + self.pair_gaps


class BreachChange(ResultModel):
    """A breach of the audited model, compared with the previous audit."""

    attribute: str
    group: str
    metric: str
    state: BreachState
    """Resolved: now shown to be within tolerance, under the same rules. Unsettled: no longer established, but not
    shown to be within tolerance either. Not comparable: `reason` says what changed."""
    fails_gate: bool
    recent_only: bool
    """Whether it is established in the recent months, and not over the study period."""
    worse_off: str | None = None
    against: str | None = None
    """The group that `group` is compared with. Null for the reference."""
    reason: str | None = None
    reason_code: Message | None = None

    @property
    def is_breach(self) -> bool:
        return self.state in ("new", "persisting")

    @property
    def key(self) -> GapKey:
        return GapKey(self.attribute, self.group, self.metric, self.against)


class StudyEdit(ResultModel):
    """A key of the study that differs from the previous audit. Values are as in `provenance.study_keys`."""

    key: str
    before: str | None
    after: str | None


class CommitteeDecision(ResultModel):
    """An entry in the committee's own record. It changes no verdict."""

    date: datetime.date
    by: str
    text: str
    review_by: datetime.date | None
    overdue: bool
    """Whether `review_by` had passed at the time of the audit, with no later decision that counts as the review."""


class Provenance(ResultModel):
    fingerprint: str
    """A hash of the data, the study, the code, the files that were not read, and the overdue reviews."""
    data: str
    study: str
    code: str
    versions: dict[str, str]
    files: dict[str, str]
    """Each file that was read, with a fingerprint of its rows."""
    left_out: list[str] = []
    """Extracts that were incomplete at the time."""
    left_out_codes: list[Message]
    study_keys: dict[str, str] = {}
    """Each key that can change a report, as JSON. The SQL and lists of text are only "#" and a fingerprint."""


class ResultHeader(ResultModel):
    format: Literal[1] = 1
    revision: int = REVISION
    """Incremented when stored results need a migration. Version 0.1.0 wrote none, which means 1."""
    audit_id: str
    created: str
    """In UTC, as ISO 8601."""
    previous_audit_id: str | None


class Result(PrivacyFindings, Findings, ResultHeader):
    study: StudySummary
    previous_model: str | None
    """The model of the previous audit. If it differs, every breach is new."""
    previous_gate: GateState | None = None
    """Null where there is no previous audit of the same model, or it was by version 0.1.0."""
    newly_harmed: list[str] = []
    """The groups of `recommendation.harmed` that the previous audit of the same model did not name."""
    newly_harmed_codes: list[Message] = []
    changes: list[BreachChange]
    new_faults: list[str] = []
    """The `faults` of the gate's entry "all" that the previous audit did not have."""
    new_faults_codes: list[Message] = []
    study_edits: list[StudyEdit] | None = None
    """Null where there is no previous audit, or it did not record its keys."""
    decisions: list[CommitteeDecision] = []
    """Newest first."""
    provenance: Provenance
