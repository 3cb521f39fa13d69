"""Where a run's files go."""

from pathlib import Path

from ...errors import UsageError
from ...records.run import Run
from ...report import console, html, markdown
from ...store import files, runs

_REPORTS = ("run.json", "report.html", "summary.md", "junit.xml", "benchmark.json")


class Outputs:
    def __init__(self, root: Path, command: str, out: Path | None) -> None:
        self.state = root / ".kernelgate"
        self.folder = (out or self.state / command).resolve()
        self.cache = self.state / "cache" / command
        try:
            self.state.mkdir(exist_ok=True)
            (self.state / ".gitignore").write_text("*\n")  # so that a run leaves `git status` as it was
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {error.filename}: {error.strerror}") from None

    def clear(self) -> None:
        """A run that breaks off must not leave an earlier one's verdict standing. That one is still in the history."""
        for name in _REPORTS:
            (self.folder / name).unlink(missing_ok=True)

    def publish(self, run: Run) -> None:
        runs.write_run(self.folder / "run.json", run)
        runs.add_to_history(self.state / "history", run)
        files.write(self.folder / "summary.md", markdown.render(run).encode())
        files.write(self.folder / "report.html", html.render(run).encode())
        if not any(result.measurement for result in run.results):
            (self.folder / "benchmark.json").unlink(missing_ok=True)  # some pytest-benchmark versions leave it empty
        console.print_report(run, self.folder / "report.html")
