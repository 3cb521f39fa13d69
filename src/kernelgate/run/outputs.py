"""Where a run's files go."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import InfrastructureError, UsageError
from ..records.run import Run
from ..redaction import clean
from ..report import console, coverage, github, html, markdown, overview
from ..store import durations, files, runs
from .options import Options

# How each file of a run is known to be kernelgate's own.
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
REPORTS = ("run.json", "report.html", "summary.md")


class Outputs:
    def __init__(self, root: Path, options: Options) -> None:
        self._state = state_folder(root)
        self._store = files.locate(options.store) if options.store else self._state / "history"
        self._command = options.command
        self.durations = durations.load(self._state / "durations.json")
        self.folder = (options.out or self._state / options.command).resolve()
        self.cache = self._state / "cache" / options.command
        self.journal = self.folder / "journal.jsonl"
        optional = {
            "benchmark.json": "perf" in options.kinds,
            "coverage.info": options.coverage,
            "mutants.json": options.command == "mutate",
        }
        self._names = [name for name in _SIGNATURES if optional.get(name, True)]
        require_own(self.folder, self._names)
        try:
            self._state.mkdir(parents=True, exist_ok=True)
            (self._state / ".gitignore").write_text("*\n")  # so that a run leaves `git status` as it was
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {error.filename}: {error.strerror}") from None

    @property
    def own_paths(self) -> list[Path]:
        """The files and folders that runs write, which are no part of the project wherever they lie."""
        store = [] if files.is_remote(self._store) else [self._store]
        return [*(self.folder / name for name in (*_SIGNATURES, "dumps")), *store]

    def clear(self) -> None:
        """Delete the last run's reports, so that a run which is killed leaves no old verdict standing."""
        # A watch has voided its reports already, and whoever reads them must never find them gone.
        for name in _SIGNATURES.keys() - (REPORTS if self._command == "watch" else ()):
            if self.folder / name != self.journal and _is_own(self.folder / name):
                (self.folder / name).unlink(missing_ok=True)
        if github.is_listening():
            print(github.pause_commands(), flush=True)

    def publish(self, run: Run, from_pytest: Mapping[str, bytes]) -> bool:
        """Write and print the reports, and say whether the store took the run."""
        run = clean(run)
        report = write_reports(self.folder, run)
        for name in from_pytest.keys() & self._names:
            files.write(self.folder / name, from_pytest[name])
        if run.coverage:
            files.write(self.folder / "coverage.info", coverage.lcov(run.coverage).encode())
        durations.update(self._state / "durations.json", {it.id: it.seconds for it in run.results if it.seconds})
        shown = overview.for_display(run)
        with suppress(OSError, SystemExit):  # whoever read the console may have been cancelled with the run
            console.print_report(shown, report)
            if github.is_listening():
                print(github.annotations(shown), flush=True)
        return bool(run.shard) or self._command == "watch" or self._keep(run)

    def _keep(self, run: Run) -> bool:
        try:
            runs.add_to_history(self._store, run)
        except InfrastructureError as error:
            if self._store == (fallback := self._state / "history"):
                raise
            runs.add_to_history(fallback, run)
            print(f"kernelgate: {error}; the run is in {fallback} instead", file=sys.stderr)
            return False
        return True


def write_reports(folder: Path, run: Run) -> Path:
    """Write the files that are made from a run, and return the page's path."""
    run = clean(run)  # before a report cuts or escapes its text
    runs.write_run(folder / "run.json", run)
    shown = overview.for_display(run)
    files.write(folder / "summary.md", markdown.render(shown).encode())
    files.write(folder / "report.html", html.render(shown).encode())
    return folder / "report.html"


def state_folder(root: Path) -> Path:
    """Find the folder for a project's history and caches. A read-only checkout has it in the user's cache."""
    usual = root / ".kernelgate"
    if os.access(usual if usual.exists() else root, os.W_OK):
        return usual
    return cache_folder() / "projects" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelgate")


def require_own(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which one of these names is taken by somebody else's file."""
    if foreign := [name for name in names if not _is_own(folder / name)]:
        raise UsageError(f"--out: kernelgate did not write {', '.join(foreign)} in {folder}; choose another folder")


def is_run_output(path: Path) -> bool:
    """Whether a file is one that some run wrote, and not the project's own of the same name."""
    return path.name in _SIGNATURES and _is_own(path)


def _is_own(path: Path) -> bool:
    """Whether nothing is lost by replacing a file."""
    try:
        with path.open("rb") as file:
            start = file.read(_SIGNED_WITHIN_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:
        return False
    signature = _SIGNATURES.get(path.name, _SITE_SIGNATURE)
    return not start or path.parent.parent.name == ".kernelgate" or bool(re.search(signature, start))
