"""Where a run's files go."""

from pathlib import Path

from ...errors import UsageError
from ...records.run import Run
from ...report import console, github, html, markdown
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
        if github.is_listening():
            print(github.pause_commands(), flush=True)

    def publish(self, run: Run) -> None:
        runs.add_to_history(self.state / "history", run)
        report = write_reports(self.folder, run)
        if not any(result.measurement for result in run.results):
            (self.folder / "benchmark.json").unlink(missing_ok=True)  # some pytest-benchmark versions leave it empty
        console.print_report(run, report)
        if github.is_listening():
            print(github.annotations(run), flush=True)


def write_reports(folder: Path, run: Run) -> Path:
    """Returns the page's path."""
    runs.write_run(folder / "run.json", run)
    files.write(folder / "summary.md", markdown.render(run).encode())
    files.write(folder / "report.html", html.render(run).encode())
    return folder / "report.html"
