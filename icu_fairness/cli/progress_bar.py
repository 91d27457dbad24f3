"""Display a command's progress on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as rich_progress
from rich.console import Console

from icu_fairness.types.progress import ProgressCallback, ProgressUpdate


@contextmanager
def display_progress() -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a transient bar per task on a terminal, or else logs a line per task."""
    console = Console(stderr=True)
    display = rich_progress.Progress(
        rich_progress.SpinnerColumn("line", finished_text="+"),
        rich_progress.TextColumn("{task.description}"),
        rich_progress.BarColumn(bar_width=24),
        rich_progress.TextColumn("{task.fields[count]}", justify="right"),
        rich_progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_interactive,
        refresh_per_second=4,
    )
    task_ids: dict[str, rich_progress.TaskID] = {}

    def update_progress(update: ProgressUpdate) -> None:
        if update.task not in task_ids:
            for finished_task_id in task_ids.values():
                display.update(finished_task_id, total=1, completed=1)
            task_ids[update.task] = display.add_task(update.task, total=None, count="")
            if not console.is_interactive:
                console.print(f"{update.task}...", highlight=False)
        if update.total:
            count_text = f"{update.completed:,} of {update.total:,}"
            display.update(task_ids[update.task], total=update.total, completed=update.completed, count=count_text)

    with display:
        yield update_progress
