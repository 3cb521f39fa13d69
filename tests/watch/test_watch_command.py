"""`watch`, through the real command and real Ray."""

import json
import signal
import subprocess
import time

import pytest
from support.commands import COMMAND, environment
from support.projects import SampleProject

KERNEL = """
import os
from shared import factor
def kernel(x):
    with open(os.environ["CALLS"], "a") as file:
        print(__name__, file=file)
    return x * {}
"""
PLAIN = """
import torch
def double(x): return x * 2
def inputs(n, device): return {"x": torch.randn(n, device=device)}
"""


def entry(op):
    return (
        f'[ops.{op}]\nkernel = "{op}:kernel"\nreference = "plain:double"\ninputs = "plain:inputs"\n'
        f'[[ops.{op}.correctness]]\ngrid.n = 10\n[[ops.{op}.perf]]\ngrid.n = 100000\nmodes = ["forward"]\n'
    )


class Watching:
    def __init__(self, tmp_path):
        self.project = project = SampleProject(tmp_path / "project", entry("first") + entry("second"))
        self.calls, self.out, self.log = tmp_path / "calls", tmp_path / "out", project.root / "watch.log"
        files = {"first": KERNEL.format("factor()"), "second": KERNEL.format(2), "plain": PLAIN}
        for name, text in (files | {"shared": "def factor(): return 2\n"}).items():
            project.write(f"{name}.py", text)
        project.write(".gitignore", "")
        project.commit()
        self.rounds = 0

    def start(self, *flags):
        with self.log.open("w") as log:
            command = [*COMMAND, "watch", "--device", "cpu", "--out", self.out, *flags]
            variables = environment(CALLS=str(self.calls), PYTHONUNBUFFERED="1")
            self.process = subprocess.Popen(command, cwd=self.project.root, env=variables, stdout=log, stderr=log)

    @property
    def run(self):
        return json.loads((self.out / "run.json").read_text())

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            assert not self.rounds or self.run["format"], "it is always there, and whole"
            time.sleep(0.01)

    def settled(self):
        """Wait for the next round to end, and give the verdict of each operator's cases."""
        self.until(lambda: self.log.read_text().count("Watching for changes") > self.rounds)
        self.rounds += 1
        return [result["verdict"] for result in self.run["results"]]

    def take_calls(self):
        calls = self.calls.read_text().split()
        self.calls.write_text("")
        return calls


@pytest.fixture
def watching(tmp_path):
    yield (watching := Watching(tmp_path))
    watching.process.send_signal(signal.SIGINT)
    assert watching.process.wait(30) == 130


def test_each_save_gets_the_verdict_of_a_fresh_run(watching):
    project = watching.project
    watching.start("--workers", "1")
    assert watching.settled() == ["passed", "passed"]

    # A helper in another module, which only one of its two importers uses.
    watching.take_calls()
    project.edit("shared.py", "2", "3")
    assert watching.settled() == ["failed", "passed"]
    assert watching.take_calls().count("second") == 1, "it is traced, and not checked again"
    assert watching.run["results"][0]["repeat"].startswith("kernelgate correctness --case first/n:10")

    project.edit("second.py", "x * 2", "x * 4")
    assert watching.settled() == ["failed", "failed"]
    assert watching.take_calls()[0] == "first", "the last failure comes first"

    # A save during a round that would never end.
    project.edit("second.py", "x * 4", "__import__('time').sleep(1000)")
    watching.until(lambda: "second" in watching.calls.read_text())
    assert watching.run["verdict"] != "pass"
    project.edit("second.py", "__import__('time').sleep(1000)", "x * 2")
    project.edit("shared.py", "3", "2")
    watching.until(lambda: watching.run["verdict"] == "pass")
    watching.settled()

    project.edit("suites/manifest.toml", "[ops.first]", "[ops.first")
    assert set(watching.settled()) == {"skipped"}
    assert (watching.run["verdict"], "manifest.toml" in watching.run["reasons"][0]) == ("undecided", True)
    project.edit("suites/manifest.toml", "[ops.first\n", "[ops.first]\n")
    assert watching.settled() == ["passed", "passed"]
    assert not list((project.root / ".kernelgate").glob("history/*"))


def test_an_edit_is_timed_against_the_last_commit(watching):
    watching.project.write(".gitignore", "watch.log\n")
    watching.project.commit()
    watching.start("--perf", "--workers", "0")
    assert watching.settled() == ["passed", "passed"]
    watching.project.edit("second.py", "x * 2", "x.repeat(8)[: len(x)] * 2")
    assert watching.settled() == ["passed", "skipped", "passed", "regressed"]
    assert "peak memory" in watching.run["results"][3]["message"]


SAVING = """
import os, pathlib
from generated import FACTOR
def kernel(x):
    factor = int(pathlib.Path("factor.json").read_text())
    saves = pathlib.Path(os.environ["CALLS"]).with_name("saves")
    if pending := saves.read_text().split():
        saves.write_text(" ".join(pending[1:]))
        pathlib.Path("factor.json").write_text(pending[0])
        __import__("time").sleep(1)
    return x * factor * FACTOR
"""


def test_a_file_that_was_saved_in_many_rounds_and_an_ignored_module_are_still_watched(watching, tmp_path):
    project = watching.project
    files = {"first.py": SAVING, "factor.json": "2", "generated.py": "FACTOR = 1", ".gitignore": "generated.py"}
    for name, text in (files | {"suites/manifest.toml": entry("first"), "../saves": "02 002 0002 00002"}).items():
        project.write(name, text)
    watching.start("--quick", "--workers", "0")
    assert watching.settled() == ["passed"]
    assert (tmp_path / "saves").read_text() == ""
    project.write("factor.json", "1")
    assert watching.settled() == ["failed"]
    project.write("generated.py", "FACTOR = 1 + 1")
    assert watching.settled() == ["passed"]


def test_adopted_tests_run_again_with_their_calls_and_the_others_keep_their_results(watching):
    project = watching.project
    project.write("suites/manifest.toml", 'tests = [{ path = "tests", adopt = true }]')
    project.write(
        "ours.py", "import doubling\ndef double(x): return doubling.sound(x)\ndef other(x): return doubling.sound(x)"
    )
    for name in ("double", "other"):
        comparison = f"x = torch.randn(9); torch.testing.assert_close(ours.{name}(x), 2 * x)"
        project.write(f"tests/test_{name}.py", f"import ours, torch\ndef test_it(): {comparison}")
    watching.start("--quick", "--workers", "1")
    assert watching.settled() == ["passed"] * 4
    project.edit("ours.py", "double(x): return ", "double(x): return 1 + ")
    assert watching.settled() == ["failed", "passed", "failed", "passed"]
