"""All calls into aif360. The event is its "favorable" label, so that its recall is the share of events flagged."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd

from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray


@contextmanager
def _suppress_import_logging() -> Iterator[None]:
    """Stop aif360's import from warning about unused extras, and from installing a root log handler."""
    root_logger = logging.getLogger()
    null_handler = logging.NullHandler()  # logging installs a default handler only on a root logger that has none
    reject_all_filter = logging.Filter("nothing")
    root_logger.addHandler(null_handler)
    root_logger.addFilter(reject_all_filter)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        root_logger.removeHandler(null_handler)
        root_logger.removeFilter(reject_all_filter)


with _suppress_import_logging():
    from aif360.algorithms.postprocessing import EqOddsPostprocessing
    from aif360.datasets import BinaryLabelDataset
    from aif360.sklearn.preprocessing import Reweighing


def compute_reweighing_weights(group_index: IndexArray, y_true: BoolArray) -> FloatArray:
    """Return the sample weights under which `group_index` and `y_true` are independent."""
    frame = pd.DataFrame({"constant": 0}, index=pd.Index(group_index, name="group"))
    return Reweighing("group").fit_transform(frame, pd.Series(y_true, index=frame.index))[1]


def build_binary_label_dataset(group_index: IndexArray, labels: BoolArray) -> BinaryLabelDataset:
    frame = pd.DataFrame({"group": group_index, "label": labels}, dtype=float)
    return BinaryLabelDataset(
        favorable_label=1, unfavorable_label=0, df=frame, label_names=["label"], protected_attribute_names=["group"]
    )


def fit_equalized_odds_probabilities(group_index: IndexArray, y_true: BoolArray, y_pred: BoolArray) -> FloatArray:
    """Return the flag probabilities that equalize the odds, indexed by [group (0 or 1), original `y_pred`]."""
    solver = EqOddsPostprocessing(unprivileged_groups=[{"group": 1}], privileged_groups=[{"group": 0}])
    solver.fit(build_binary_label_dataset(group_index, y_true), build_binary_label_dataset(group_index, y_pred))
    # The solution is ordered by group, and has the flagged stays before the unflagged ones.
    flagged_0, unflagged_0, flagged_1, unflagged_1 = solver.model_params.x
    return np.clip([[unflagged_0, flagged_0], [unflagged_1, flagged_1]], 0, 1)
