"""A run's results as they come in: each is kept once, and journalled."""

from collections import defaultdict
from pathlib import Path

from ..errors import UsageError
from ..records.result import Result
from ..records.run import Environment
from ..store.journal import Heading, Journal, Line
from .options import Options

# They change how or where the cases run, but not what is asked of them.
_FREE_TO_CHANGE = (
    *("resume", "workers", "address", "wait", "timeout", "compile_timeout"),
    *("out", "store", "exit_first", "last_failed", "pdb", "show_output", "dump"),
)


class ResultLog:
    def __init__(self, path: Path, options: Options, code: dict[str, str]) -> None:
        """Open the journal. `code` holds digests of all that a resumed run must find unchanged."""
        asked = {name: str(value) for name, value in vars(options).items() if name not in _FREE_TO_CHANGE}
        # By hardware, and then by id.
        self.results: defaultdict[str, dict[str, Result]] = defaultdict(dict)
        self._journal: Journal | None = None
        try:
            self._journal = Journal(path, Heading(asked, code), options.resume)
        except BlockingIOError:
            if options.resume:
                raise UsageError(f"--resume: the run in {path.parent} is still going") from None

    @property
    def can_be_resumed(self) -> bool:
        return self._journal is not None

    def resume(self, environment: Environment) -> list[Result]:
        """Take over what the run that is being resumed found on this hardware."""
        lines = self._journal.earlier if self._journal else []
        lines = [line for line in lines if line.result.hardware == environment.hardware]
        for name in ("torch", "triton"):
            if before := {line.versions.get(name) for line in lines} - {now := environment.versions.get(name)}:
                raise UsageError(f"--resume: the run began with {name} {before.pop()}, and the workers have {now}")
        self.results[environment.hardware].update({line.result.id: line.result for line in lines})
        return [line.result for line in lines]

    def add(self, result: Result, environment: Environment) -> bool:
        """Keep a result, and say whether it is the first for its case."""
        if result.id in self.results[environment.hardware]:
            return False
        self.results[environment.hardware][result.id] = result
        if self._journal:
            self._journal.add(Line(environment.versions, result))
        return True

    def close(self) -> None:
        """Delete the journal. Call it once the reports are safe."""
        if self._journal:
            self._journal.remove()
