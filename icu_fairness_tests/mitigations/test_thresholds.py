import numpy as np
import pytest
from sklearn.metrics import fbeta_score

from icu_fairness.mitigations.thresholds import ThresholdPolicy


@pytest.mark.parametrize("seed", range(5))
def test_tuned_threshold_maximizes_f2(seed):
    rng = np.random.default_rng(seed)
    risk = rng.random(150).round(2)
    y_true = rng.random(150) < risk**3
    candidate_flags = risk[:, None] >= np.unique(risk)
    # With one label per candidate threshold, a single multilabel call scores them all.
    repeated_y_true = np.broadcast_to(y_true[:, None], candidate_flags.shape)
    max_f2 = fbeta_score(repeated_y_true, candidate_flags, beta=2, average=None).max()
    threshold = ThresholdPolicy().choose_threshold(risk, y_true)
    assert fbeta_score(y_true, risk >= threshold, beta=2) == pytest.approx(max_f2)


@pytest.mark.parametrize("name", ["baseline", "reweighing", "reject_option"])
def test_flag_rate_matches_alert_rate(get_scenario, name):
    scenario = get_scenario(8000, severity_gap=1, alert_rate=0.1)
    y_pred = scenario.get_fit(name).model.predict(scenario.split.train.stays).y_pred
    assert y_pred.mean() == pytest.approx(0.1, abs=0.015)
