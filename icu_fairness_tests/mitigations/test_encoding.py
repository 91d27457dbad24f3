import numpy as np
import pandas as pd
import pytest

from icu_fairness.mitigations.encoding import FeatureEncoder
from icu_fairness_support.studies import generate_stays


@pytest.mark.parametrize("unit", [1e-12, 1e306])
def test_encoding_is_invariant_to_numeric_unit(unit):
    ages = generate_stays(200)[["age"]]
    assert FeatureEncoder().fit_transform(ages * unit) == pytest.approx(FeatureEncoder().fit_transform(ages), abs=1e-6)


def test_encoding_clips_imputes_and_pools_rare_categories():
    training_features = pd.DataFrame(
        {
            "age": [20.0] * 10 + [np.nan] * 10 + [40.0] * 1 + [60.0] * 10,
            "ward": pd.Categorical(["east"] * 15 + ["west"] * 14 + ["annex", "roof"]),
        }
    )
    encoder = FeatureEncoder().fit(training_features)
    new_features = pd.DataFrame({"age": [900.0, np.nan, 30.0], "ward": pd.Categorical(["west", "annex", "unseen"])})
    deviation = np.sqrt(20 * 20**2 / 31)
    expected = [[20 / deviation, 0, 0, 1, 0], [0, 1, 0, 0, 1], [-10 / deviation, 0, 0, 0, 1]]
    assert encoder.transform(new_features) == pytest.approx(np.array(expected), abs=1e-6)
    assert list(encoder.columns_.source_feature) == ["age", "age", "ward", "ward", "ward"]
