"""The criteria by which a decision threshold is chosen: the F2 score and a target alert rate."""

from typing import Any

import numpy as np

from icu_fairness.types.arrays import FloatArray


def compute_f2_score(true_positives: Any, false_positives: Any, event_count: float) -> Any:
    """Return the F-beta score at beta = 2. `true_positives` and `false_positives` are counts, or arrays of counts."""
    return 5 * true_positives / (4 * event_count + true_positives + false_positives)


def compute_alert_rate_threshold(risk: FloatArray, alert_rate: float) -> float:
    """Return the lowest value of `risk` that, as a threshold, flags at most the share `alert_rate` of the stays."""
    highest_unflagged = np.quantile(risk, 1 - alert_rate, method="inverted_cdf")
    flagged_risks = risk[risk > highest_unflagged]
    return float(flagged_risks.min() if len(flagged_risks) else highest_unflagged + 1e-9)
