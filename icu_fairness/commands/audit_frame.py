"""Audit a model on a DataFrame: the same stages as a study's, in this process, with no file written."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from icu_fairness.cohort.merge import MergedRows
from icu_fairness.errors import InputError, format_spelling_hint
from icu_fairness.pipeline.cache_keys import compute_fingerprint
from icu_fairness.pipeline.in_process import audit_rows
from icu_fairness.pipeline.privacy_curve import PrivacyCurve
from icu_fairness.pipeline.publishing import build_result
from icu_fairness.pipeline.staleness import build_provenance
from icu_fairness.report.i18n import use_locale
from icu_fairness.study import Study, normalize_name, parse_study
from icu_fairness.study.config_source import use_argument_wording
from icu_fairness.types.result import Result

if TYPE_CHECKING:
    from icu_fairness.mitigations.custom_learner import CustomLearner


GroupsArgument = Sequence[str] | Mapping[str, Mapping[str, Any]]


def audit_dataframe(frame: pd.DataFrame, groups: GroupsArgument, learner: Any, settings: dict[str, Any]) -> Result:
    """Audit `frame`. `settings` holds the keys of study.toml, except the tables, the groups and the learner."""
    if isinstance(groups, str):
        groups = [groups]
    settings_by_attribute = groups if isinstance(groups, Mapping) else {name: {} for name in groups}
    attributes = {name: {"column": name, **keys} for name, keys in settings_by_attribute.items()}
    if not settings["scores"] and not settings["cohort"]["features"]:
        raise InputError("There is nothing to audit. Pass a score's column as score, or the features to train on.")
    if isinstance(learner, str):
        settings["audit"]["learner"] = learner
    try:
        with use_argument_wording():
            study = parse_study(settings | {"tables": {"stays": {"files": "stays"}}, "groups": attributes})
            study_columns = _select_study_columns(frame, study)
            rows = _to_cohort_rows(study_columns, study)
            custom_learner = None
            if not isinstance(learner, str):
                study, custom_learner = _attach_custom_learner(learner, study_columns, study)
            with use_locale(study.cohort.event):
                findings, _ = audit_rows(MergedRows.from_frame(rows), study, custom_learner)
    except InputError as error:
        raise InputError(str(error)) from None  # a subclass can hold the offending rows
    data_fingerprint = compute_fingerprint(str(pd.util.hash_pandas_object(rows, index=False).sum()))
    return build_result(findings, PrivacyCurve(), build_provenance(study, data_fingerprint, {}), study)


def _attach_custom_learner(classifier: Any, study_columns: pd.DataFrame, study: Study) -> tuple[Study, "CustomLearner"]:
    """Wrap `classifier`, and return it with a copy of `study` whose `audit.learner` is the classifier's class name.

    The copy bypasses validation, which rejects other learners because a study file must never name code to run.
    """
    from icu_fairness.mitigations.custom_learner import CustomLearner  # scikit-learn is slow to import

    if not study.cohort.features:
        raise InputError("A learner needs features. Pass the columns to train on as features.")
    features = study_columns.iloc[:, [list(study.required_columns).index(name) for name in study.cohort.features]]
    custom_learner = CustomLearner.from_classifier(classifier, features, study.audit.seed)
    audit_settings = study.audit.model_copy(update={"learner": type(classifier).__name__})
    return study.model_copy(update={"audit": audit_settings}), custom_learner


def _select_study_columns(frame: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Select `study.required_columns` from the columns and index of `frame`, keeping their original names."""
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    normalized_names = [normalize_name(str(name)) for name in frame.columns]
    for column in study.required_columns:
        if normalized_names.count(column) != 1:
            problem = "several columns" if column in normalized_names else "no column"
            hint = format_spelling_hint(column, set(normalized_names) - {column})
            raise InputError(f'The DataFrame has {problem} "{column}".{hint}')
    return frame.iloc[:, [normalized_names.index(column) for column in study.required_columns]]


def _to_cohort_rows(study_columns: pd.DataFrame, study: Study) -> pd.DataFrame:
    rows = study_columns.set_axis(list(study.required_columns), axis=1)
    # Cast to text: DuckDB hashes the rows, and its error for a mixed-type column would quote a patient's value.
    text_columns = [name for name, values in rows.items() if not is_numeric_dtype(values) and name != study.cohort.date]
    return rows.astype(dict.fromkeys(text_columns, "str")).reset_index(drop=True)
