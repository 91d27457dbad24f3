"""Indexed access to a result's metrics, and the display labels of its models and groups."""

import itertools
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Generic, TypeVar

from icu_fairness.report.formatting import format_general_number, format_range
from icu_fairness.report.i18n import tr
from icu_fairness.report.messages import fill_text_fields, render_message
from icu_fairness.storage.migrations import normalize_gate_state
from icu_fairness.study import OTHER_GROUP, UNKNOWN_GROUP, normalize_label
from icu_fairness.types.messages import Code, Message, MessageParameter, translatable
from icu_fairness.types.result import (
    ALL,
    COVERAGE_CHECKS,
    Findings,
    GapKey,
    Metric,
    MetricEstimate,
    ModelDifference,
    Side,
    StudySummary,
    split_intersection_name,
)

MetricRowT = TypeVar("MetricRowT", bound=MetricEstimate)
_BAND_LABEL_PATTERN = re.compile(r"<[-\d.]+|[-\d.]+\+|[-\d.]+ to <[-\d.]+")
_BUILTIN_GROUP_LABELS = {
    ALL: translatable("all stays"),
    OTHER_GROUP: translatable("other"),
    UNKNOWN_GROUP: translatable("unknown"),
}
_POOLED_SITE_LABELS = {OTHER_GROUP: translatable("small sites, pooled"), UNKNOWN_GROUP: translatable("not recorded")}
_COVERAGE_GAP = "score_coverage_gap"
_MODEL_NAME_PARAMETERS = ("model", "best")
# These describe patients. A warning keeps the column's own name, by which the data team finds it.
_CODES_WITH_COLUMN_LABELS = frozenset(
    {
        Code.GROUP,
        Code.FEATURE_HAS_LABEL,
        Code.FEATURE_AT_LEAST,
        Code.FEATURE_BELOW,
        Code.FEATURE_IS_EMPTY,
        Code.FEATURE_IS_RECORDED,
        Code.VALUES_ARE_HIGHER,
        Code.VALUES_ARE_LOWER,
        Code.VALUES_DIFFER_GIVEN_OUTCOME,
        Code.LABELS_DIFFER,
        Code.MORE_OFTEN_EMPTY,
        Code.LESS_OFTEN_EMPTY,
        Code.TELLS_LESS,
    }
)


class MetricIndex(Generic[MetricRowT]):
    """Metric rows by model, metric, attribute and group. Of several rows with the same key, the last is kept."""

    def __init__(self, rows: Iterable[MetricRowT]) -> None:
        self._rows = {(row.model, row.metric, row.attribute, row.group): row for row in rows}

    def get_row(self, model: str, metric: str, attribute: str = ALL, group: str = ALL) -> MetricRowT | None:
        return self._rows.get((model, metric, attribute, group))

    def get_value(self, model: str, metric: str, attribute: str = ALL, group: str = ALL) -> float | None:
        """Return the row's value, or None if the row is absent, undefined or suppressed."""
        row = self.get_row(model, metric, attribute, group)
        return row.value if row else None


class ResultView:
    """A result with the indexes that the tables, charts and narrative query.

    Create and use it inside one `use_locale` block, because it caches labels in the active language.
    """

    def __init__(self, findings: Findings) -> None:
        self.study = findings.study
        self.findings = findings
        self._labels = findings.study.labels if isinstance(findings.study, StudySummary) else {}
        self._audited_metrics = findings.audited_metrics
        self.gate_state = normalize_gate_state(findings)
        self.definitions = {definition.name: fill_text_fields(definition) for definition in findings.definitions}
        self.models = {model.name: fill_text_fields(model) for model in findings.models}
        # Only the audited model has a score coverage gap, and it is shown only where a score is missing.
        gaps = [definition for definition in self.definitions.values() if definition.is_gap]
        self.is_punitive = self.study.intervention == "punitive"
        # The gap in the error that harms the patient, and the rate that it compares.
        self.error_gap, self.error_metric = (
            ("false_positive_rate_gap", "false_positive_rate") if self.is_punitive else ("recall_gap", "recall")
        )
        self.gap_definitions = [gap for gap in gaps if gap.name != _COVERAGE_GAP]
        self.lacks_scores = any(
            row.metric == _COVERAGE_GAP and (row.value or row.fails_gate) for row in self._audited_metrics
        )
        self.audited_gap_definitions = gaps if self.lacks_scores else self.gap_definitions
        self.attributes = [name for name in self.study.references if name not in self.study.intersections]
        self.score_names = [model.name for model in findings.models if model.stage == "score"]
        self.audited_rows = [row for row in self._audited_metrics if row.side != "recent"]
        self.reference_rows = [row for row in self.audited_rows if not row.against]
        self.gate_failures = [row for row in self._audited_metrics if row.fails_gate]
        # A model can have rows for all stays, followed by rows for the test set. `reversed` makes the former take
        # precedence.
        self.primary_metrics = MetricIndex(reversed(findings.metrics))
        self.test_metrics = self.index_metrics_by_side("test")
        self.recent_metrics = MetricIndex(findings.monitoring.recent if findings.monitoring else [])

    def index_metrics_by_side(self, side: Side) -> MetricIndex[Metric]:
        return MetricIndex(row for row in self.findings.metrics if row.side == side)

    def index_comparisons(self, equal_load: bool = False) -> MetricIndex[ModelDifference]:
        """Index the differences from the audited model: at each model's own threshold, or at equal alert load."""
        return MetricIndex(row for row in self.findings.comparisons if row.equal_load == equal_load)

    def get_same_window_metrics(self, row: Metric) -> MetricIndex[Metric]:
        """Return the metrics of the same time window as `row`: the recent months, or the whole record."""
        return self.recent_metrics if row.side == "recent" else self.primary_metrics

    def get_gap_row(self, gap: Metric, metric: str) -> Metric | None:
        """Return the gap `metric` between the same two groups as `gap`, in the same time window."""
        key = gap.key._replace(metric=metric)
        return next((row for row in self._audited_metrics if (row.key, row.side) == (key, gap.side)), None)

    def get_compared_group(self, key: GapKey) -> str:
        """Return the group against which the gap `key` is measured."""
        return key.against or self.study.references.get(key.attribute, "")

    @property
    def failed_checks(self) -> set[str]:
        return {check.name for check in self.findings.performance if check.gate == "failed"}

    @property
    def has_general_failure(self) -> bool:
        """Whether the model fails for all stays that have a prediction, whatever their group."""
        return bool(self.failed_checks - COVERAGE_CHECKS)

    @property
    def has_only_declined(self) -> bool:
        """Whether every failed check is a recent loss, so that the model may still work."""
        return self.has_general_failure and all(name.endswith("_drop") for name in self.failed_checks)

    @property
    def has_doubtful_outcomes(self) -> bool:
        """Whether overdue outcomes could overturn a verdict. They may then have caused any sign of harm, too."""
        return any(gate.has_doubtful_outcomes for gate in self.findings.gates)

    def list_groups(self, attribute: str) -> list[str]:
        return self._groups_by_attribute.get(attribute, [])

    @cached_property
    def _groups_by_attribute(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for attribute, group in dict.fromkeys((row.attribute, row.group) for row in self.audited_rows):
            groups.setdefault(attribute, []).append(group)
        return groups

    def list_compared_groups(self, attribute: str) -> list[str]:
        """Return the non-reference groups for which the audited model has a gap value or a breach."""
        gaps = [row for row in self.audited_rows if row.attribute == attribute and self.definitions[row.metric].is_gap]
        return list(dict.fromkeys(row.group for row in gaps if row.value is not None or row.verdict == "breach"))

    @cached_property
    def focus_group(self) -> str | None:
        """The mitigated attribute's group whose `error_gap` interval is furthest from zero, if any has a value.

        It is never the reference group, even if the reference is the worse-off of the two.
        """
        rows = [
            row for row in self.reference_rows if row.attribute == self.study.mitigated and row.metric == self.error_gap
        ]
        rows_with_value = [row for row in rows if row.value is not None]
        if not rows_with_value:
            return None
        return max(rows_with_value, key=lambda row: max(row.low or 0, -(row.high or 0))).group

    def get_model_label(self, model: str) -> str:
        """Return a method's translated label, or the name of a score."""
        return self.models[model].label or model

    def get_column_label(self, name: str) -> str:
        """Return the study's label of the feature or attribute `name`, or else `name`."""
        return (name in self._labels and self._labels[name].label) or name

    def _get_code_label(self, name: str, code: str) -> str | None:
        return self._labels[name].codes.get(normalize_label(code)) if name in self._labels else None

    def get_group_label(self, attribute: str, group: str) -> str:
        """Return the display label of `group`: the study's, its spelling in the extracts, or a localized name."""
        if len(parts := self.split_group(attribute, group)) > 1:
            return ", ".join(itertools.starmap(self.get_group_label, parts))
        if label := self._get_code_label(attribute, group):
            return label
        if _BAND_LABEL_PATTERN.fullmatch(group):
            return _format_band_label(group)
        if group in _BUILTIN_GROUP_LABELS:
            return tr(_BUILTIN_GROUP_LABELS[group])
        return self.study.spellings.get(attribute, {}).get(group, group)

    def get_site_label(self, site: str) -> str:
        if site in _POOLED_SITE_LABELS:
            return tr(_POOLED_SITE_LABELS[site])
        return self.get_group_label(self.findings.site_analysis.column if self.findings.site_analysis else "", site)

    def get_qualified_group_label(self, attribute: str, group: str) -> str:
        """Return "attribute: group", or "all stays" if `attribute` is `ALL`."""
        return tr("all stays") if attribute == ALL else f"{attribute}: {self.get_group_label(attribute, group)}"

    def get_reference_label(self, attribute: str) -> str:
        return self.get_group_label(attribute, self.study.references[attribute])

    def split_group(self, attribute: str, group: str) -> list[tuple[str, str]]:
        """Return the single (attribute, group) pairs that define `group`, which may belong to an intersection."""
        return self._intersection_parts.get((attribute, group), [(attribute, group)])

    @cached_property
    def _intersection_parts(self) -> dict[tuple[str, str], list[tuple[str, str]]]:
        parts = {}
        for intersection in self.study.intersections:
            attributes = split_intersection_name(intersection)
            for groups in itertools.product(*map(self.list_groups, attributes)):
                parts[intersection, ", ".join(groups)] = list(zip(attributes, groups, strict=True))
        return parts

    def render_message(self, message: Message) -> str:
        """Render `message`, with display labels in place of the model and group keys in its parameters."""
        return render_message(self._replace_keys_with_labels(message))

    def _replace_keys_with_labels(self, message: Message) -> Message:
        def to_label(name: str, value: MessageParameter) -> MessageParameter:
            if isinstance(value, Message):
                return self._replace_keys_with_labels(value)
            if isinstance(value, list):
                return [to_label(name, item) for item in value]  # type: ignore[return-value]
            if name == "sites":
                return self.get_site_label(str(value))
            if message.code == Code.GROUP and name == "group":
                return self.get_group_label(str(message.parameters["attribute"]), str(value))
            if message.code in _CODES_WITH_COLUMN_LABELS and name in ("attribute", "feature"):
                return self.get_column_label(str(value))
            if message.code == Code.FEATURE_HAS_LABEL and name == "label":
                return self._get_code_label(str(message.parameters["feature"]), str(value)) or value
            return self.get_model_label(str(value)) if name in _MODEL_NAME_PARAMETERS else value

        parameters = {name: to_label(name, value) for name, value in message.parameters.items()}
        return message.model_copy(update={"parameters": parameters})


def _format_band_label(band: str) -> str:
    localized = re.sub(r"\d+\.\d+", lambda match: format_general_number(float(match[0])), band)
    low, _, high = localized.partition(" to ")
    return format_range(low, high) if high else localized
