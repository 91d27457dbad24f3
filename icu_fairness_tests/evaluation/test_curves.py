import pytest

from icu_fairness_support.reports import audit_stays
from icu_fairness_support.studies import generate_stays

POINT_SCORE_SETTINGS = {"score": "points", "scale": "points", "higher_is": "safer", "threshold": 8}


@pytest.mark.parametrize(
    ("settings", "get_y_score"),
    [({}, lambda rows: rows["risk"]), (POINT_SCORE_SETTINGS, lambda rows: -rows["points"])],
    ids=["risk", "points"],
)
def test_threshold_sweep_matches_direct_thresholding(settings, get_y_score):
    rows = generate_stays(5000).assign(points=lambda rows: (10 - 2 * rows["severity"]).round())
    groups = {"sex": {"values": {"F": "F", "M": "M", "X": "X"}}, "ward": {}}
    curve = audit_stays(rows, groups, min_cell=0, intersections=[], **settings).result.threshold_curve
    assert len(curve) >= 5 * 5
    y_true, y_score = (rows["outcome"] == "death").to_numpy(), get_y_score(rows).to_numpy()
    for point in curve:
        in_group, y_pred = (rows[point.attribute] == point.group).to_numpy(), y_score >= point.threshold
        assert point.flag_rate == pytest.approx(y_pred[in_group].mean())
        assert point.recall == pytest.approx(y_pred[in_group & y_true].mean())
