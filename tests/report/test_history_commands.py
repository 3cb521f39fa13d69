"""Every command that the history site suggests, copied from its page and run in a real git project."""

import json
import subprocess
import sys

import pytest
from support.browsing import opened
from support.commands import environment
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.projects import MANIFEST

OTHER_MANIFEST = "suites/other.toml"
INPUTS = """
import torch
def inputs(n, device, shape=[1], label="plain"): return {"x": torch.randn(*shape, n, device=device)}
"""
FILES = {
    MANIFEST: operator_entry("wrong", perf=None)
    + operator_entry("slower", correctness=None)
    + operator_entry("creeping", correctness=None)
    + operator_entry("edge", perf=None).replace("mine.plain:inputs", "mine.shaped:inputs"),
    OTHER_MANIFEST: operator_entry("wrong", perf=None, correctness="grid.n = 7"),
    "mine/shaped.py": INPUTS,
    "mine/wrong.py": kernel_source(name="wrong"),
    "mine/slower.py": kernel_source(name="slower"),
    "mine/creeping.py": kernel_source(name="creeping"),
    "mine/edge.py": kernel_source("x * (3 if x.shape[-1] == 1 else 2)", name="edge"),
}


class Nights:
    """A project whose commits and nightly runs are made for real. The last night also has a new ptxas."""

    def __init__(self, root):
        self.project = project = FakeDeviceProject(root, FILES)
        project.commit()
        project.kernelgate("perf", "--accept")
        self._commit({})
        project.kernelgate("explore", "--op", "edge", "--budget", "2", "--seed", "5")
        project.kernelgate(
            "correctness", "--op", "edge", "--set", "shape=[2, 3]", "--set", 'label="a, b"', "--set", "n=1"
        )
        self._run_night()
        self._commit({"mine/creeping.py": kernel_source(name="creeping", cost="cost(102)")})
        self._run_night()
        before_upgrade = set(self._list_runs())

        self.wrong_commit = self._commit({"mine/wrong.py": kernel_source("x * 3", name="wrong")})
        self.slow_commit = self._commit({"mine/slower.py": kernel_source(name="slower", cost="cost(150)")})
        self._commit({"mine/creeping.py": kernel_source(name="creeping", cost="cost(104)")})
        self._run_night()
        for path in set(self._list_runs()) - before_upgrade:
            run = json.loads(path.read_text())
            run["environment"]["versions"]["ptxas"] = "12.9"
            path.write_text(json.dumps(run))

        built = project.run_verbatim("dashboard")
        assert built.returncode == 0, built.stderr
        with opened(root / ".kernelgate/dashboard/index.html") as page:
            self.headline = page.inner_text("#headline")
            self.rows = page.locator("#cases tbody tr").all_inner_texts()
            self.commands = set(page.locator(".command pre").all_inner_texts())
            for link in page.locator("#cases tbody a").evaluate_all("(links) => links.map((link) => link.href)"):
                page.goto(link)
                page.reload()
                self.commands.update(page.locator("#case .command pre").all_inner_texts())

    def _commit(self, files):
        self.project.change(files)
        self.project.commit()
        return self.project.git("rev-parse", "HEAD")

    def _run_night(self):
        for arguments in (["correctness"], ["perf"], ["correctness", "--manifest", OTHER_MANIFEST]):
            self.project.kernelgate(*arguments)

    def _list_runs(self):
        return (self.project.root / ".kernelgate/history").glob("*.json")

    def run(self, command):
        """Run a command line with the words that a shell makes of it."""
        script = f'kernelgate() {{ printf "%s\\0" "$@"; }}; {command}'
        words = subprocess.check_output(["sh", "-c", script], env=environment(OLD_PYTHON=sys.executable), text=True)
        return self.project.kernelgate(*words.split("\0")[:-1])


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    return Nights(tmp_path_factory.mktemp("nights") / "project")


def test_cases_that_were_only_tried_are_not_removed(nights):
    assert "removed" not in nights.headline
    tried = [row for row in nights.rows if "tried by explore" in row]
    assert [row.split()[0] for row in tried].count("failed") == 2, nights.rows


def test_every_suggested_command_runs_and_does_what_it_is_suggested_for(nights):
    done = []
    for command in sorted(nights.commands):
        finished = nights.run(command)
        words = command.split()
        [result] = finished.run["results"]
        assert result["id"] in command, finished
        if words[1] == "bisect":
            culprit = nights.wrong_commit if result["op"] == "wrong" else nights.slow_commit
            assert f"First bad commit: {culprit}" in finished.stdout, finished
        elif "--base-python" in words:  # both sides have the same code and software
            assert finished.code == 0, finished
        else:
            assert (finished.code, result["verdict"]) == (1, "failed" if result["op"] == "edge" else "regressed"), (
                finished
            )
        done.append(f"{'upgrade' if '--base-python' in words else words[1]} {result['op']}")
    assert sorted(done) == [
        *("bisect slower", "bisect wrong", "bisect wrong", "correctness edge", "correctness edge", "gate creeping"),
        *("upgrade creeping", "upgrade slower", "upgrade wrong", "upgrade wrong"),
    ]
