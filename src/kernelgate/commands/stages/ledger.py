"""A run's results as they come in: each is kept once, and journalled."""

import argparse
from pathlib import Path

from ...errors import UsageError
from ...records.result import Result
from ...records.run import Environment
from ...store.journal import Heading, Journal, Line

# They change how or where the cases run, but not what is asked of them.
_FREE_TO_CHANGE = (
    *("resume", "workers", "address", "wait", "timeout", "compile_timeout"),
    *("out", "store", "exit_first", "last_failed", "pdb", "show_output", "dump"),
)


class Ledger:
    def __init__(self, folder: Path, arguments: argparse.Namespace, code: dict[str, str]) -> None:
        options = {name: str(value) for name, value in vars(arguments).items() if name not in _FREE_TO_CHANGE}
        self.results: dict[tuple[str, str], Result] = {}
        self._journal: Journal | None = None
        try:
            self._journal = Journal(folder / "journal.jsonl", Heading(options, code), arguments.resume)
        except BlockingIOError:
            if arguments.resume:
                raise UsageError(f"--resume: the run in {folder} is still going") from None

    @property
    def can_be_resumed(self) -> bool:
        return self._journal is not None

    def earlier(self, environment: Environment) -> list[Result]:
        """What the run that is being resumed found on this hardware."""
        lines = self._journal.earlier if self._journal else []
        lines = [line for line in lines if line.result.hardware == environment.hardware]
        for name in ("torch", "triton"):
            if before := {line.versions.get(name) for line in lines} - {now := environment.versions.get(name)}:
                raise UsageError(f"--resume: the run began with {name} {before.pop()}, and the workers have {now}")
        return [line.result for line in lines]

    def add(self, result: Result, environment: Environment | None) -> bool:
        """False if it is there already. Without `environment`, it came from the journal."""
        if (key := (result.hardware, result.id)) in self.results:
            return False
        self.results[key] = result
        if self._journal and environment:
            self._journal.add(Line(environment.versions, result))
        return True

    def close(self) -> None:
        """Call it once the reports are safe."""
        if self._journal:
            self._journal.remove()
