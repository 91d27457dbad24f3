"""Alpha spending: control the false alarm rate (type I error) over repeated audits of accumulating data.

Each month of data is one look. From the second look on, half of `TOTAL_ALPHA` is for the cumulative test (the whole
study period), and half for the test of the recent window (the last `WINDOW_MONTHS` complete months). At look k:

- the cumulative test spends `TOTAL_ALPHA` / 2k;
- window j = k - `WINDOW_MONTHS` spends `TOTAL_ALPHA` / 2j(j + 1).

`GateEvaluator` runs the two tests, and `EvaluationCriteria.compute_bonferroni_z` divides each one's alpha further.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.months import DateArray, find_regular_months, truncate_to_months

TOTAL_ALPHA = 0.05
WINDOW_MONTHS = 3
# A month is incomplete if a larger share of its stays has a pending outcome. Its known outcomes are then few, and often
# nearly all events. Below it, the month is tested, and a finding must hold in each scenario for its pending stays.
MAX_PENDING_SHARE = 0.75


@dataclass(frozen=True)
class AlphaSpendingSchedule:
    """The looks, the recent window and their alphas.

    They depend on the data's dates alone, so repeating an audit spends no alpha and cannot change a verdict.
    """

    months: DateArray  # the study period, without outliers such as mistyped years
    look_count: int  # the number of complete months, and at least 1
    window_months: DateArray  # empty until there are more than WINDOW_MONTHS complete months
    pending_months: DateArray  # the incomplete months after the start of the window

    @classmethod
    def from_dates(cls, labelled_dates: DateArray, pending_dates: DateArray) -> "AlphaSpendingSchedule":
        """Build the schedule from the date of each stay whose outcome is known, and of each whose is pending."""
        stay_months = truncate_to_months(np.concatenate([labelled_dates, pending_dates]))
        months = find_regular_months(stay_months)
        pending_counts = _count_stays_per_month(months, truncate_to_months(pending_dates))
        complete_months = months[pending_counts / _count_stays_per_month(months, stay_months) <= MAX_PENDING_SHARE]
        window = complete_months[-WINDOW_MONTHS:] if len(complete_months) > WINDOW_MONTHS else complete_months[:0]
        pending_months = np.setdiff1d(months[months > window[0]], window) if len(window) else window
        return cls(months, max(len(complete_months), 1), window, pending_months)

    def is_in_window(self, days: DateArray) -> BoolArray:
        return _is_in_months(days, self.window_months)

    def is_in_study_period(self, days: DateArray) -> BoolArray:
        return _is_in_months(days, self.months)

    @property
    def cumulative_test_alpha(self) -> float:
        """The alpha spent on the test of the whole study period at this look.

        Successive cumulative tests share most of their data and are highly correlated, so alpha falls only as 1/k. That
        series diverges, so this is not a Bonferroni bound: docs/benchmarks.md has the simulated false alarm rate.
        """
        if self.look_count == 1:
            return TOTAL_ALPHA
        return TOTAL_ALPHA / self.look_count / 2

    @property
    def window_test_alpha(self) -> float:
        """The alpha spent on the test of the recent window at this look.

        Windows are nearly independent, so their alphas must sum to the budget: the sum of 1 / j(j + 1) over all j is 1.
        """
        window_number = self.look_count - WINDOW_MONTHS
        return TOTAL_ALPHA / 2 / (window_number * (window_number + 1))


def _count_stays_per_month(months: DateArray, stay_months: DateArray) -> NDArray[np.int64]:
    counts = pd.Series(stay_months.view(np.int64)).value_counts()
    return counts.reindex(months.view(np.int64), fill_value=0).to_numpy()


def _is_in_months(days: DateArray, months: DateArray) -> BoolArray:
    return pd.Series(truncate_to_months(days).view(np.int64)).isin(months.view(np.int64)).to_numpy()
