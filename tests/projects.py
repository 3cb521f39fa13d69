"""Throwaway projects, and the real command run in them."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import forked
import pytest

REPOSITORY = Path(__file__).parents[1]
SAMPLES = Path(__file__).parent / "samples"
COMMAND = [sys.executable, "-P", "-m", "kernelgate"]

HAS_A_GPU = Path("/dev/nvidiactl").exists()
needs_gpu = pytest.mark.skipif(not HAS_A_GPU, reason="needs a GPU")


def environment(**extra):
    """Compiling for a target takes seconds, so only its own tests ask for it."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "TRITON_INTERPRET", "GITHUB_ACTIONS", "PYTEST_XDIST", "KERNELGATE_"))
    }
    path = os.pathsep.join(filter(None, [str(REPOSITORY / "src"), os.getenv("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path, "KERNELGATE_TARGET": "none"} | extra


def bare(*arguments):
    """A command that needs no project."""
    return subprocess.run([*COMMAND, *map(str, arguments)], env=environment(), capture_output=True, text=True)


def operator(name, kernel, *, reference="double", inputs="inputs", module="doubling", more="", **tables):
    """A manifest entry for functions of one sample module, with a correctness and a perf table by default."""
    tables = tables or {"correctness": "grid = { n = 100 }", "perf": 'grid = { n = 65536 }\nmodes = ["forward"]'}
    paths = {"kernel": kernel, "reference": reference, "inputs": inputs}
    lines = [f"[ops.{name}]", *(f'{key} = "{module}:{function}"' for key, function in paths.items()), more]
    return "\n".join(lines + [f"[[ops.{name}.{kind}]]\n{table}" for kind, table in tables.items()]) + "\n"


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str
    out: Path

    @cached_property
    def run(self):
        assert (self.out / "run.json").exists(), self
        return json.loads((self.out / "run.json").read_text())

    def results(self, op, kind=None):
        return [each for each in self.run["results"] if each["op"] == op and kind in (None, each["kind"])]

    def result(self, op, kind=None):
        [only] = self.results(op, kind)
        return only


class Project:
    def __init__(self, root, manifest=None):
        self.root = root
        self._runs = 0
        shutil.copytree(SAMPLES, root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        if manifest is not None:
            self.write("suites/manifest.toml", manifest)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(textwrap.dedent(text))

    def edit(self, path, old, new):
        text = (self.root / path).read_text()
        assert old in text
        (self.root / path).write_text(text.replace(old, new))

    def kernelgate(self, *arguments, device="cpu", prefix=(), stdin="", **variables):
        self._runs += 1
        out = self.root / ".kernelgate" / f"out-{self._runs}"
        if ("--workers", "0") in pairwise(arguments) and not (prefix or stdin or variables or HAS_A_GPU):
            return Finished(*forked.run(self.root, [*arguments, "--out", str(out)], device, environment(), 800), out)
        done = subprocess.run(
            [*prefix, *COMMAND, *arguments, "--device", device, "--out", str(out)],
            cwd=self.root,
            env=environment(**variables),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=800,
        )
        return Finished(done.returncode, done.stdout, done.stderr, out)

    def plain(self, *arguments, prefix=(), **variables):
        """A command just as it is given."""
        command = [*prefix, *COMMAND, *map(str, arguments)]
        return subprocess.run(command, cwd=self.root, env=environment(**variables), capture_output=True, text=True)

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True).strip()

    def commit(self):
        if not any((folder / ".git").exists() for folder in (self.root, self.root.parent)):
            self.git("init", "-q", "-b", "main")
        self.git("add", "-A")
        self.git("commit", "-q", "-m", "Change")
