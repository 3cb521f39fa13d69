"""Show a run's progress on the console while it is under way."""

import time
from typing import Self

from rich import progress
from rich.text import Text

from ..records.result import BLOCKING, INCONCLUSIVE, Result
from .terminal import open_console, safe_text, styled_verdict

# In a log, which has no bar.
_SECONDS_BETWEEN_LINES = 15


class Progress:
    """A context manager that shows a progress bar on a terminal, or occasional lines in a log."""

    def __init__(self, animated: bool) -> None:
        """Set up a bar that shows only on a terminal, and only if `animated`.

        A bar would be in the way of a debugger or of a kernel's printing.
        """
        self._console = open_console()
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (animated and self._console.is_terminal),
        )
        self._task = self._bar.add_task("starting workers", total=None)
        self._last_printed_at = time.monotonic()

    def __enter__(self) -> Self:
        """Start showing the bar."""
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Remove the bar."""
        if not self._bar.disable:
            self._bar.stop()

    def start_stage(self, stage: str, total: int) -> None:
        """Reset the bar for a new stage of `total` items. Without a bar, print how many there are."""
        self._bar.reset(self._task, description=stage, total=total)
        self._last_printed_at = time.monotonic()
        if self._bar.disable and total:
            self._console.print(f"{stage}: {total} to do")

    def add_to_total(self, count: int) -> None:
        """Add items to the stage that is under way."""
        [task] = self._bar.tasks
        self._bar.update(self._task, total=(task.total or 0) + count)

    def advance(self) -> None:
        """Count one item of the stage as done. Without a bar, print the count from time to time."""
        self._bar.advance(self._task)
        if self._bar.disable and time.monotonic() - self._last_printed_at > _SECONDS_BETWEEN_LINES:
            self._last_printed_at = time.monotonic()
            [task] = self._bar.tasks
            self._console.print(f"{task.description}: {task.completed:.0f} of {task.total:.0f} done")

    def print_line(self, line: str) -> None:
        """Print a line of text above the bar, with secrets redacted."""
        self._console.print(safe_text(line))

    def print_if_problem(self, result: Result) -> None:
        """Print a result's verdict and id at once if it failed, regressed, had an error or is undecided."""
        if result.verdict in BLOCKING | INCONCLUSIVE:
            self._console.print(Text(" ").join([styled_verdict(result.verdict), safe_text(result.id)]), soft_wrap=True)
