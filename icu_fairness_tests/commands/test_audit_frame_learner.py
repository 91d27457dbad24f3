"""`audit_frame` with `features`, and with a custom classifier or Pipeline as `learner`."""

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import icu_fairness
from icu_fairness import InputError, RunError
from icu_fairness_support.simulations.hospitals import skip_descriptive_results
from icu_fairness_support.studies import (
    build_study,
    build_training_set,
    generate_stays,
    get_deterministic_fields,
    get_metric_row,
)

FEATURES = ["Age", "sex", "severity", "ward"]
ROWS = generate_stays(2500).rename(columns={"age": "Age"}).astype({"Age": int})
ROWS.loc[::9, "severity"], ROWS.loc[::13, "ward"] = np.nan, None


@skip_descriptive_results()
def audit_learner(learner, methods=None, **settings):
    columns = {"outcome": "outcome", "died": "death", "survived": "home", "stay": "stay", "features": FEATURES}
    return icu_fairness.audit_frame(ROWS, groups=["sex"], learner=learner, methods=methods, **columns | settings)


def get_skip_reasons(audit):
    """Return the reason code of each skipped model, and assert that no model failed."""
    assert "failed" not in set(audit.models["status"])
    return {model.name: model.reason_code.code for model in audit.result.models if model.status == "skipped"}


def build_preprocessing_pipeline():
    """Build a Pipeline that fails unless it gets the original column names, letter case and dtypes."""

    def assert_original_columns(frame):
        assert list(frame) == FEATURES
        assert frame["Age"].dtype == int
        assert set(frame["sex"]) <= {"F", "M"}
        return frame

    transformer = make_column_transformer(
        (OneHotEncoder(), ["sex", "ward"]), (make_pipeline(SimpleImputer(), StandardScaler()), ["Age", "severity"])
    )
    return make_pipeline(FunctionTransformer(assert_original_columns), transformer, LogisticRegression())


def compute_test_mask():
    """Return which of ROWS are in the test set, by passing each row's index through the split as a feature."""
    study = build_study(cohort={"patient": None, "features": ["risk"]})
    split, _ = build_training_set(ROWS.rename(columns=str.lower).assign(risk=np.arange(len(ROWS))), study)
    return ROWS.index.isin(split.test.stays.features["risk"])


@pytest.fixture(scope="module")
def pipeline_audit():
    return audit_learner(build_preprocessing_pipeline(), threshold=0.2, min_cell=0)


def test_preprocessing_pipeline_skips_only_incompatible_methods(pipeline_audit):
    assert get_skip_reasons(pipeline_audit) == {
        "smote": "learner_prepares_columns",
        "unaware": "learner_prepares_columns",
        "prejudice_remover": "trains_its_own_model",
        "adversarial_debiasing": "trains_its_own_model",
    }


def test_pipeline_brier_score_matches_direct_scikit_learn_fit(pipeline_audit):
    is_test, y_true = compute_test_mask(), ROWS["outcome"] == "death"
    pipeline = build_preprocessing_pipeline().fit(ROWS[FEATURES][~is_test], y_true[~is_test])
    risk = pipeline.predict_proba(ROWS[FEATURES][is_test])[:, 1]
    metrics = pipeline_audit.metrics.query("model == 'baseline' and side == 'test' and group == 'all'")
    brier_score = metrics.set_index("metric")["value"]["brier"]
    assert brier_score == pytest.approx(np.mean((y_true[is_test] - risk) ** 2), abs=1e-5)


def test_report_names_custom_learner(pipeline_audit):
    assert "Learner: Pipeline." in pipeline_audit.to_html()


@pytest.mark.parametrize(
    ("learner", "expected_skip_reasons"),
    [
        pytest.param(make_pipeline(StandardScaler(), LogisticRegression()), {}, id="scaling pipeline"),
        pytest.param(KNeighborsClassifier(50), {"reweighing": "learner_takes_no_weights"}, id="no sample_weight"),
        pytest.param(RidgeClassifier(), {}, id="no predict_proba"),
    ],
)
def test_classifier_without_preprocessing_gets_encoded_features(learner, expected_skip_reasons):
    audit = audit_learner(learner, ["smote", "unaware", "reweighing", "group_recalibration"])
    assert get_skip_reasons(audit) == expected_skip_reasons
    assert get_metric_row(audit.result, "auroc").value > 0.72


def test_fitted_unseeded_classifier_is_cloned_and_refitted_deterministically():
    forest = RandomForestClassifier(10, min_samples_leaf=20, warm_start=True).fit([[0], [1]], [0, 1])
    assert get_deterministic_fields(audit_learner(forest, [])) == get_deterministic_fields(audit_learner(forest, []))
    assert forest.n_features_in_ == 1
    assert forest.random_state is None


def test_score_is_audited_model_when_features_are_also_passed():
    audit = audit_learner("logistic", ["reweighing"], score="risk", threshold=0.2)
    assert audit.result.study.audited == "score"
    assert list(audit.models["name"]) == ["score", "baseline", "reweighing"]


def test_learner_exception_is_redacted_to_its_type():
    with pytest.raises(RunError, match="The learner raised ValueError") as error:
        audit_learner(make_pipeline(SimpleImputer(), LogisticRegression()), [])
    assert "north" not in str(error.value)
    assert "'F'" not in str(error.value)
    assert error.value.__context__ is None


@pytest.mark.parametrize(
    ("learner", "settings", "message"),
    [
        (LinearRegression(), {}, "scikit-learn classifier"),
        (LogisticRegression, {}, "an instance"),
        ("sklearn.svm.SVC", {}, "learner"),
        ("logistic", {"features": []}, "nothing to audit"),
        (LogisticRegression(), {"features": [], "score": "risk", "threshold": 0.2}, "needs features"),
    ],
)
def test_invalid_learner_or_missing_features_are_rejected(learner, settings, message):
    with pytest.raises(InputError, match=message):
        audit_learner(learner, [], **settings)
