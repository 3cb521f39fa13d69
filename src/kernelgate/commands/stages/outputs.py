"""Where a run's files go."""

import sys
from contextlib import suppress
from pathlib import Path

from ...errors import InfrastructureError, UsageError
from ...records.run import Run
from ...report import console, github, html, markdown, overview
from ...store import durations, files, runs

_REPORTS = ("run.json", "report.html", "summary.md", "junit.xml", "benchmark.json")


class Outputs:
    def __init__(self, root: Path, command: str, out: Path | None, store: str | None) -> None:
        self.state = root / ".kernelgate"
        self._store = files.locate(store) if store else self.state / "history"
        self.durations = durations.load(self.state / "durations.json")
        self.folder = (out or self.state / command).resolve()
        self.cache = self.state / "cache" / command
        try:
            self.state.mkdir(exist_ok=True)
            (self.state / ".gitignore").write_text("*\n")  # so that a run leaves `git status` as it was
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {error.filename}: {error.strerror}") from None

    @property
    def own_folders(self) -> list[Path]:
        return [self.folder] if files.is_remote(self._store) else [self.folder, self._store]

    def clear(self) -> None:
        """A run that breaks off must not leave an earlier one's verdict standing. That one is still in the history."""
        for name in _REPORTS:
            (self.folder / name).unlink(missing_ok=True)
        if github.is_listening():
            print(github.pause_commands(), flush=True)

    def publish(self, run: Run) -> bool:
        """Whether the store took it."""
        report = write_reports(self.folder, run)
        durations.update(self.state / "durations.json", {it.id: it.seconds for it in run.results if it.seconds})
        if not any(result.measurement for result in run.results):
            (self.folder / "benchmark.json").unlink(missing_ok=True)  # some pytest-benchmark versions leave it empty
        shown = overview.for_display(run)
        with suppress(OSError, SystemExit):  # whoever read the console may have been cancelled with the run
            console.print_report(shown, report)
            if github.is_listening():
                print(github.annotations(shown), flush=True)
        return self._keep(run)

    def _keep(self, run: Run) -> bool:
        try:
            runs.add_to_history(self._store, run)
        except InfrastructureError as error:
            if self._store == (fallback := self.state / "history"):
                raise
            runs.add_to_history(fallback, run)
            print(f"kernelgate: {error}; the run is in {fallback} instead", file=sys.stderr)
            return False
        return True


def write_reports(folder: Path, run: Run) -> Path:
    """Returns the page's path."""
    runs.write_run(folder / "run.json", run)
    shown = overview.for_display(run)
    files.write(folder / "summary.md", markdown.render(shown).encode())
    files.write(folder / "report.html", html.render(shown).encode())
    return folder / "report.html"
