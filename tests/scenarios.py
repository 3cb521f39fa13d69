"""Runs the whole command on the stand-in device in a fraction of a second."""

import subprocess

import forked
from projects import Finished, Project, environment

COST = "from kernelgate.backends.standin.backend import cost, meter\n"
PLAIN = """
import torch
def double(x): return x * 2
def inputs(n, device): return {"x": torch.randn(n, device=device)}
"""


def kernel(body="x + x", *, name="double", cost="cost()", before=""):
    return f"{COST}import torch\n{before}\ndef {name}(x):\n    {cost}\n    return {body}\n"


def entry(op="double", more="", *, kernel=None, correctness="grid.n = 100", perf="grid.n = 1000"):
    lines = [f"[ops.{op}]", f'kernel = "{kernel or f"mine.{op}:{op}"}"', 'reference = "mine.plain:double"']
    lines += ['inputs = "mine.plain:inputs"', more]
    lines += [f"[[ops.{op}.{kind}]]\n{it}" for kind, it in (("correctness", correctness), ("perf", perf)) if it]
    return "\n".join(lines) + "\n"


def accept(what, op="double"):
    return f'[[accept]]\nop = "{op}"\nreason = "Meant"\n{what}\n'


MANIFEST = "suites/manifest.toml"
START = {"mine/__init__.py": "", "mine/plain.py": PLAIN, "mine/double.py": kernel(), MANIFEST: entry()}


class Scenario(Project):
    def __init__(self, root, files=None, compiles=False):
        self._compiles = compiles
        self.root, self._runs, self.variables = root, 0, {"XDG_CACHE_HOME": str(root.with_name("cache"))}
        root.mkdir(parents=True, exist_ok=True)
        self.change(START | (files or {}))

    def change(self, files):
        """None deletes a file."""
        for name, text in files.items():
            if text is None:
                (self.root / name).unlink(missing_ok=True)
            else:
                self.write(name, text)

    def shell(self, command):
        subprocess.run(command, shell=True, cwd=self.root, check=True)

    def gate(self, *arguments):
        return self.run("gate", "--base", "main", *arguments)

    def run(self, *arguments, out=None):
        self._runs += 1
        out = out or self.root.with_name(f"out-{self._runs}")
        words = [*arguments, "--workers", "0", "--out", str(out)]
        variables = environment() | self.variables
        return Finished(*forked.run(self.root, words, "standin", variables, 120, self._compiles), out)
