"""What the console shows while a run is under way."""

import time
from typing import Self

from rich import progress
from rich.text import Text

from ..records.result import BLOCKING, INCONCLUSIVE, Result
from .terminal import badge, open_console, plain

# In a log, which has no bar.
_SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self, animated: bool) -> None:
        """Set up a bar if `animated` and on a terminal. It would be in the way of a debugger or a kernel's printing."""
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
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def begin(self, stage: str, total: int) -> None:
        self._bar.reset(self._task, description=stage, total=total)
        self._last_line = time.monotonic()
        if self._bar.disable and total:
            self._console.print(f"{stage}: {total} to do")

    def advance(self) -> None:
        self._bar.advance(self._task)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            [task], self._last_line = self._bar.tasks, time.monotonic()
            self._console.print(f"{task.description}: {task.completed:.0f} of {task.total:.0f} done")

    def say(self, line: str) -> None:
        self._console.print(plain(line))

    def show(self, result: Result) -> None:
        if result.verdict in BLOCKING | INCONCLUSIVE:
            self._console.print(Text(" ").join([badge(result.verdict), plain(result.id)]), soft_wrap=True)
