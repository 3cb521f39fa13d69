"""Keeps a run's results as they arrive, and writes them to the journal from which --resume continues."""

import shutil
from collections import defaultdict
from pathlib import Path

from ..errors import UsageError
from ..records.adoption import FileRun
from ..records.result import Gap, Result
from ..records.run import Environment
from ..store.journal import Journal, JournalHeader, JournalLine
from . import surroundings
from .options import Options
from .testbed import Testbed


class ResultLog:
    """A run's results, one for each case and hardware. It has no journal if another run is writing that file."""

    def __init__(self, journal: Journal | None, is_resumable: bool) -> None:
        self._journal = journal
        self.can_be_resumed = journal is not None and is_resumable
        # By hardware, and then by the case's id.
        self.results: defaultdict[str, dict[str, Result]] = defaultdict(dict)
        self._saved_gaps: set[Gap] = set()

    def restore_results(self, environment: Environment) -> list[Result]:
        """Load and return the results that an interrupted run saved for the hardware of `environment`.

        This is for --resume. Raise UsageError if they were found with another version of torch or Triton.
        """
        results = [line.result for line in self._list_earlier_lines(environment) if line.result]
        self.results[environment.hardware].update({result.id: result for result in results})
        return results

    def restore_file_runs(self, environment: Environment) -> dict[str, FileRun]:
        """Return, by case id, the runs of test files that an interrupted gate saved for this hardware."""
        return {
            line.file_run.result.id: line.file_run for line in self._list_earlier_lines(environment) if line.file_run
        }

    def restore_gaps(self, environment: Environment) -> list[Gap]:
        """Return the gaps that the workers of an interrupted run reported on this hardware."""
        return [gap for line in self._list_earlier_lines(environment) for gap in line.gaps]

    def add(self, result: Result, testbed: Testbed) -> None:
        """Keep and journal a result, in place of any earlier one for the same case and hardware."""
        results = self.results[testbed.environment.hardware]
        results.pop(result.id, None)  # so that the results stay in the order of their arrival
        results[result.id] = result
        self._write(JournalLine(testbed.environment.versions, result, gaps=self._take_new_gaps(testbed)))

    def add_file_run(self, ran: FileRun, testbed: Testbed) -> None:
        """Journal how a test file ended, so that a resumed gate need not run it again."""
        self._write(JournalLine(testbed.environment.versions, file_run=ran, gaps=self._take_new_gaps(testbed)))

    def add_written_files(self, digests: dict[str, str]) -> None:
        """Save the `digests`, by path, of project files that the run itself wrote, in the file that --resume reads.

        --resume refuses to go on if the project has changed, and must not take these files for such a change.
        """
        self._write(JournalLine({}, written=digests))

    def delete_journal(self) -> None:
        """Delete the journal's file. Call it only once the reports are written, or are not wanted."""
        if self._journal:
            self._journal.remove()

    def _list_earlier_lines(self, environment: Environment) -> list[JournalLine]:
        """Return the lines that an interrupted run saved for the hardware of `environment`.

        Raise UsageError if that run had another version of torch or Triton.
        """
        if not self._journal:
            return []
        lines = [line for line in self._journal.earlier if line.hardware == environment.hardware]
        for package in ("torch", "triton"):
            version = environment.versions.get(package)
            other_versions = {line.versions.get(package) for line in lines} - {version}
            if other_versions:
                raise UsageError(
                    f"--resume: the run began with {package} {other_versions.pop()}, and the workers have {version}"
                )
        return lines

    def _take_new_gaps(self, testbed: Testbed) -> list[Gap]:
        """Return the gaps of a testbed's workers that are not in the journal yet, and count them as saved."""
        reported = list(testbed.pool.gaps)  # a copy, since the workers' threads add to it
        new_gaps = [gap for gap in reported if gap not in self._saved_gaps]
        self._saved_gaps.update(new_gaps)
        return new_gaps

    def _write(self, line: JournalLine) -> None:
        """Append a line to the journal, if there is one."""
        if self._journal:
            self._journal.add(line)


def open_result_log(path: Path, options: Options, code_digests: dict[str, str]) -> ResultLog:
    """Return a log that appends each result to the file at `path`, so that an interrupted run can be resumed.

    With --resume the existing file is reopened. That raises UsageError if the options, the installed software or
    `code_digests`, the digests of the project's files, have changed.
    """
    fixed_options = {
        name: str(value) for name, value in vars(options).items() if name not in options.may_change_on_resume
    }
    heading = JournalHeader(fixed_options, code_digests, surroundings=_digest_surroundings(options))
    try:
        journal = Journal(path, heading, options.resume)
    except BlockingIOError:
        if options.resume:
            raise UsageError(f"--resume: the run in {path.parent} is still going") from None
        journal = None
    return ResultLog(journal, options.is_resumable)


def _digest_surroundings(options: Options) -> dict[str, str]:
    """Return digests of the environment variables and installed software that a resumed run must find unchanged."""
    if not options.is_resumable:
        return {}
    variables = surroundings.digest_variables()
    variables.pop("$CUDA_VISIBLE_DEVICES", None)  # results are kept by the GPU's model
    digests = variables | surroundings.digest_software(surroundings.import_path(), Path.cwd())
    base_python = options.second_python and shutil.which(options.second_python)
    if base_python:
        at_base = surroundings.digest_software(surroundings.import_path(base_python), Path.cwd())
        digests |= {f"{name} at the base": digest for name, digest in at_base.items() if digests.get(name) != digest}
    return digests
