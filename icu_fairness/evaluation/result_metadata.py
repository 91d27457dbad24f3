"""The metadata of a result: the study's settings, and the definition of each metric."""

from icu_fairness.evaluation.metrics import GAPS_BY_INTERVENTION, METRICS, SCORE_COVERAGE
from icu_fairness.study import Study
from icu_fairness.types.messages import Code, Message, make_message, make_phrase
from icu_fairness.types.result import AuditSettings, GlossaryEntry


def build_audit_settings(
    study: Study, references: dict[str, str], spellings: dict[str, dict[str, str]], threshold_odds: float
) -> AuditSettings:
    return AuditSettings(
        audited=study.audited_model_name,
        mitigated=study.mitigated_attribute,
        intervention=study.audit.intervention,
        references=references,
        spellings=spellings,
        intersections=[name for name in references if name not in study.groups],
        strict=[name for name, attribute in study.groups.items() if attribute.strict],
        features=study.cohort.features,
        learner=study.audit.learner,
        threshold_rule_code=_describe_threshold_rule(study),
        split=study.audit.split,
        exchange_rate=threshold_odds,
        min_cell=study.audit.min_cell,
        seed=study.audit.seed,
    )


def _describe_threshold_rule(study: Study) -> Message:
    section = study.scores.get(study.audited_model_name) or study.audit
    if section.alert_rate:
        return make_message(Code.THRESHOLD_FROM_ALERT_RATE, alert_rate=section.alert_rate)
    return make_message(Code.THRESHOLD_TUNED if section.threshold == "f2" else Code.THRESHOLD_FROM_STUDY)


def build_metric_definitions(study: Study) -> list[GlossaryEntry]:
    is_score_audited = study.audited_model_name in study.scores
    metrics = [
        GlossaryEntry(
            name=metric.name,
            label_code=make_phrase(metric.label),
            meaning_code=make_phrase(metric.description),
            unit=metric.unit,
        )
        for metric in ([*METRICS, SCORE_COVERAGE] if is_score_audited else METRICS)
    ]
    gaps = [
        GlossaryEntry(
            name=gap.name,
            label_code=make_phrase(gap.label),
            meaning_code=make_phrase(gap.description),
            unit="number",
            parity=gap.parity,
            signed=not gap.components,
            tolerance=study.get_tolerance_band(gap.name),
        )
        for gap in GAPS_BY_INTERVENTION[study.audit.intervention]
        if is_score_audited or not gap.is_about_coverage
    ]
    return metrics + gaps
