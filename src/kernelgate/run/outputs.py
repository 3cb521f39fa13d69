"""Decides where a run's files go, writes its reports, and never overwrites a file that kernelgate did not write."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import InfrastructureError, StoreSilent, UsageError
from ..records.run import Run
from ..redaction import redact_and_escape
from ..report import console, coverage, github, html, markdown, overview
from ..store import durations, files, runs
from ..store.cache import Cache
from .options import Options

# For each output file, a pattern that shows that kernelgate wrote it.
_SIGNATURES = {
    "run.json": rb'\A\s*\{\s*"format":\s*\d+,\s*"command":',
    "report.html": rb"<title>[^<]* kernelgate \w+</title>",
    "summary.md": rb"\A## kernelgate ",
    "junit.xml": rb'<testsuite name="kernelgate"',
    "benchmark.json": rb'"timer": "kernelgate"',
    "coverage.info": rb"\ATN:kernelgate\n",
    "mutants.json": rb'\A\s*\{\s*"format":\s*\d+,\s*"mutants":',
    "journal.jsonl": rb'\A\{"options":',
}
_SITE_SIGNATURE = rb"<title>kernelgate history</title>"
_SIGNED_WITHIN_BYTES = 1 << 16
# The files that are made from the `Run` record alone.
REPORTS = ("run.json", "report.html", "summary.md")
# The files that a run writes only if its `Options.optional_outputs` name them.
_OPTIONAL_OUTPUTS = {"benchmark.json", "coverage.info", "mutants.json"}


@dataclass(frozen=True)
class Outputs:
    """The places that one run writes to: its --out folder, the project's state folder, and the store."""

    options: Options
    folder: Path
    state: Path
    store: Path
    # The names of the files that this run may write in `folder`.
    file_names: list[str]
    # How many seconds each case took the last time, by its id.
    durations: Mapping[str, float]
    # Set if the store did not answer as the run began. It is not asked again.
    store_silence: StoreSilent | None
    cache: Cache

    @property
    def pytest_cache(self) -> Path:
        """The folder of pytest's cache for this command, which --lf reads."""
        return self.state / "cache" / self.options.command

    @property
    def journal(self) -> Path:
        """The file to which results are appended as they arrive, which --resume reads."""
        return self.folder / "journal.jsonl"

    @property
    def own_paths(self) -> list[Path]:
        """The files and folders that runs write. They never count as part of the project, wherever they lie."""
        paths = [self.folder / name for name in (*_SIGNATURES, "dumps")]
        if not files.is_remote(self.store):
            paths.append(self.store)
        return paths

    def clear(self) -> None:
        """Delete the previous run's output files, so that a run which is killed leaves no old verdict standing.

        On GitHub Actions, also turn off workflow commands until the report is printed.
        """
        kept = {self.journal.name}
        if not self.options.deletes_old_reports:
            kept.update(REPORTS)
        for name in _SIGNATURES.keys() - kept:
            if _is_safe_to_overwrite(self.folder / name):
                (self.folder / name).unlink(missing_ok=True)
        if github.is_github_actions():
            print(github.stop_commands_line(), flush=True)

    def publish(self, run: Run, pytest_files: Mapping[str, bytes]) -> bool:
        """Write and print a run's reports, and add it to the history. Return False if the store could not take it.

        `pytest_files` has the contents of the reports that pytest made, such as junit.xml, by file name.
        """
        run = redact_and_escape(run)
        page = write_reports(self.folder, run)
        for name in pytest_files.keys() & self.file_names:
            files.write(self.folder / name, pytest_files[name])
        if run.coverage:
            files.write(self.folder / "coverage.info", coverage.format_lcov(run.coverage).encode())
        seconds_by_id = {result.id: result.seconds for result in run.results if result.seconds}
        durations.update(self.state / "durations.json", seconds_by_id)
        shown = overview.distinguish_results_by_hardware(run)
        with suppress(OSError, SystemExit):  # whoever read the console may have been cancelled with the run
            console.print_report(shown, page, self.options.verbose)
            if github.is_github_actions():
                print(github.format_annotations(shown), flush=True)
        if run.shard or not self.options.is_kept_in_history:
            return True
        return self._add_to_history(run)

    def _add_to_history(self, run: Run) -> bool:
        """Add a run to the store and return True. If that fails, add it to the local history and return False."""
        if not self.options.store:
            runs.add_to_default_history(self.store, run)
            return True
        try:
            if self.store_silence:
                raise self.store_silence
            runs.add_to_history(self.store, run)
        except InfrastructureError as error:
            fallback = self.state / "history"
            if self.store == fallback:
                raise
            runs.add_to_history(fallback, run)
            print(f"kernelgate: {error}; the run is in {fallback} instead", file=sys.stderr)
            return False
        return True


def open_outputs(root: Path, options: Options) -> Outputs:
    """Create a run's output and state folders. Raise UsageError if that fails, or would overwrite a foreign file."""
    state = state_folder(root)
    store = files.locate(options.store) if options.store else state / "history"
    last_durations = durations.load(state / "durations.json")
    folder = (options.out or state / options.command).resolve()
    unwanted = _OPTIONAL_OUTPUTS - options.optional_outputs
    file_names = [name for name in _SIGNATURES if name not in unwanted]
    require_safe_to_overwrite(folder, file_names)
    try:
        state.mkdir(parents=True, exist_ok=True)
        (state / ".gitignore").write_text("*\n")  # so that a run leaves `git status` as it was
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {error.filename}: {error.strerror}") from None
    silence = None
    try:
        files.require_answer(store)
    except StoreSilent as error:
        silence = error
    cache = Cache(state, store if options.store and not silence else None)
    return Outputs(options, folder, state, store, file_names, last_durations, silence, cache)


def write_reports(folder: Path, run: Run) -> Path:
    """Write run.json, summary.md and report.html into `folder`, and return the path of report.html."""
    run = redact_and_escape(run)  # before a report cuts or escapes its text
    runs.write_run(folder / "run.json", run)
    shown = overview.distinguish_results_by_hardware(run)
    files.write(folder / "summary.md", markdown.render(shown).encode())
    files.write(folder / "report.html", html.render(shown).encode())
    return folder / "report.html"


def find_run_file(path: Path) -> Path:
    """Return the run.json in `path` if it is a folder, and else `path` itself."""
    return path / "run.json" if path.is_dir() else path


def state_folder(root: Path) -> Path:
    """Return the folder for a project's history and caches: .kernelgate, or if that is read-only, a user's cache."""
    usual = root / ".kernelgate"
    if os.access(usual if usual.exists() else root, os.W_OK):
        return usual
    return cache_folder() / "projects" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]


def cache_folder() -> Path:
    """Return kernelgate's folder in the user's cache, by default ~/.cache/kernelgate."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelgate")


def require_safe_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    """Raise UsageError if `folder` has a file with one of these names that kernelgate did not write."""
    foreign = [name for name in names if not _is_safe_to_overwrite(folder / name)]
    if foreign:
        raise UsageError(f"--out: kernelgate did not write {', '.join(foreign)} in {folder}; choose another folder")


def is_run_output(path: Path) -> bool:
    """Return whether a file is the output of some run, and not the project's own file of the same name."""
    return path.name in _SIGNATURES and _is_safe_to_overwrite(path)


def _is_safe_to_overwrite(path: Path) -> bool:
    """Return whether a file is missing, is empty, or was written by kernelgate."""
    try:
        with path.open("rb") as file:
            start = file.read(_SIGNED_WITHIN_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:
        return False
    signature = _SIGNATURES.get(path.name, _SITE_SIGNATURE)
    return not start or path.parent.parent.name == ".kernelgate" or bool(re.search(signature, start))
