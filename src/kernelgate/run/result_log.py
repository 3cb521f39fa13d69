"""A run's results as they come in: each is kept once, and journalled."""

import shutil
from collections import defaultdict
from pathlib import Path

from ..errors import UsageError
from ..records.result import Result
from ..records.run import Environment
from ..store.journal import Heading, Journal, Line
from . import surroundings
from .options import Options

# They change how or where the cases run, but not what is asked of them.
_FREE_TO_CHANGE = (
    *("resume", "workers", "address", "wait", "timeout", "compile_timeout"),
    *("out", "store", "exit_first", "last_failed", "pdb", "show_output", "dump"),
)
_RESUMABLE = ("correctness", "perf", "gate", "adopt")


class ResultLog:
    def __init__(self, path: Path, options: Options, code: dict[str, str]) -> None:
        """Open the journal. `code` holds digests of all that a resumed run must find unchanged."""
        asked = {name: str(value) for name, value in vars(options).items() if name not in _FREE_TO_CHANGE}
        # By hardware, and then by id.
        self.results: defaultdict[str, dict[str, Result]] = defaultdict(dict)
        self._command = options.command
        self._journal: Journal | None = None
        heading = Heading(asked, code, surroundings=_surroundings(options))
        try:
            self._journal = Journal(path, heading, options.resume)
        except BlockingIOError:
            if options.resume:
                raise UsageError(f"--resume: the run in {path.parent} is still going") from None

    @property
    def can_be_resumed(self) -> bool:
        return self._journal is not None and self._command in _RESUMABLE

    def resume(self, environment: Environment) -> list[Result]:
        """Take over what the run that is being resumed found on this hardware."""
        hardware, lines = environment.hardware, self._journal.earlier if self._journal else []
        lines = [line for line in lines if line.result and line.result.hardware == hardware]
        for name in ("torch", "triton"):
            if before := {line.versions.get(name) for line in lines} - {now := environment.versions.get(name)}:
                raise UsageError(f"--resume: the run began with {name} {before.pop()}, and the workers have {now}")
        results = [line.result for line in lines if line.result]
        self.results[hardware].update({result.id: result for result in results})
        return results

    def add(self, result: Result, environment: Environment) -> bool:
        """Keep a result, and say whether it is the first for its case."""
        if result.id in self.results[environment.hardware]:
            return False
        self.results[environment.hardware][result.id] = result
        self._write(Line(environment.versions, result))
        return True

    def add_written(self, digests: dict[str, str]) -> None:
        """Note files that the run has written, so that they are no change to a run that resumes it."""
        self._write(Line({}, written=digests))

    def close(self) -> None:
        """Delete the journal. Call it once the reports are safe."""
        if self._journal:
            self._journal.remove()

    def _write(self, line: Line) -> None:
        if self._journal:
            self._journal.add(line)


def _surroundings(options: Options) -> dict[str, str]:
    """Digest what a resumed run must find unchanged on this machine."""
    if options.command not in _RESUMABLE:
        return {}
    variables = surroundings.variables()
    variables.pop("$CUDA_VISIBLE_DEVICES", None)  # results are kept by the GPU's model
    digests = variables | surroundings.software(surroundings.import_path(), Path.cwd())
    base_python = options.base_python and shutil.which(options.base_python)
    if base_python:
        at_base = surroundings.software(surroundings.import_path(base_python), Path.cwd())
        digests |= {f"{name} at the base": digest for name, digest in at_base.items() if digests.get(name) != digest}
    return digests
