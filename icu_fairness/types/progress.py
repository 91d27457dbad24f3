"""The callback by which long-running tasks report their progress."""

from collections.abc import Callable
from typing import NamedTuple

READING_TASK, COHORT_TASK, FITTING_TASK = "Reading the extracts", "Building the cohort", "Fitting the models"
MEASURING_TASK, REPORTING_TASK = "Measuring the gaps", "Writing the report"


class ProgressUpdate(NamedTuple):
    task: str
    item: str = ""  # the file or the model that has just been finished
    completed: int = 0
    total: int | None = None  # None where the task has no items to count


ProgressCallback = Callable[[ProgressUpdate], None]


def discard_progress(update: ProgressUpdate) -> None:
    """Ignore `update`. This is the default progress callback."""
