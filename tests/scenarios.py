"""Runs the whole command on the stand-in device in a fraction of a second.

The command and its workers are real, and only start differently: as forks of a process that has imported torch.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from projects import Finished, Project, environment

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["scenarios", "torch._dynamo", "kernelgate.worker.worker", "kernelgate.gate.command"])
_FORKS_PATH = os.pathsep.join([str(Path(__file__).parent), environment()["PYTHONPATH"]])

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
    def __init__(self, root, files=None):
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
        out, logs = out or self.root.with_name(f"out-{self._runs}"), self.root.with_name(f"log-{self._runs}")
        words = [*arguments, "--workers", "0", "--device", "standin", "--out", str(out)]
        variables = environment(PYTHONPATH=_FORKS_PATH) | self.variables
        process = _FORKS.Process(target=_command, args=(self.root, words, variables, logs))
        with patch.dict(os.environ, variables, clear=True):  # for the first start
            process.start()
        process.join(120)
        process.kill()
        return Finished(process.exitcode, *(logs.with_suffix(it).read_text() for it in (".out", ".err")), out)


def _command(root, words, variables, logs):
    from kernelgate import backends, cli
    from kernelgate.execution.process.spawning import Spawner
    from kernelgate.worker import __main__ as worker
    from kernelgate.worker import forking

    backends.__path__.append(str(Path(__file__).with_name("devices")))
    backends.kinds.cache_clear()
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:] = [
        *variables["PYTHONPATH"].split(os.pathsep),
        *(it for it in sys.path if not Path(it, "conftest.py").exists() and not Path(it, "noxfile.py").exists()),
    ]
    os.chdir(root)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(logs.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    requests, served = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        requests.close()
        forking.serve(served, worker.main)
    parent = SimpleNamespace(poll=lambda: None, kill=lambda: None, wait=lambda: None)
    start = Spawner.__init__

    def start_with_a_parent(spawner, variables):
        start(spawner, variables)
        spawner._parents[sys.executable, "standin", False] = parent, requests

    Spawner.__init__ = start_with_a_parent
    sys.exit(cli.main(words))
