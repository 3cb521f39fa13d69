"""Runs a command with `--workers 0` without its four seconds of importing torch.

The command and its workers are real, and only start differently: as forks of a process that has imported it.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from support.paths import TESTS

_FORKS = multiprocessing.get_context("forkserver")
# Triton's compiler cannot be imported once a fork for the fake device has switched the interpreter off.
_PRELOADED = ["torch._dynamo", "triton.compiler.code_generator", "kernelgate.worker.worker", "kernelgate.gate.command"]
_FORKS.set_forkserver_preload([__name__, *_PRELOADED])


def run(root, words, device, variables, seconds, compiles=False):
    """Run a command in `root` for at most `seconds`, and return its exit code, output and errors.

    Forks interpret Triton's kernels, so a command that `compiles` them gets a fresh process.
    """
    context = multiprocessing.get_context("spawn") if compiles else _FORKS
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "out"), Path(folder, "err")
        process = context.Process(target=_run_in_child, args=(root, words, device, variables, logs))
        # For the first start. Triton reads its variable on import.
        at_first = {"PYTHONPATH": os.pathsep.join([str(TESTS), variables["PYTHONPATH"]])}
        at_first |= {} if compiles else {"TRITON_INTERPRET": "1"}
        with patch.dict(os.environ, variables | at_first, clear=True):
            process.start()
        process.join(seconds)
        process.kill()
        return process.exitcode, *(log.read_text() for log in logs)


def _run_in_child(root, words, device, variables, logs):
    """Become the command: take its folder and environment, write to `logs`, and fork its workers from here."""
    from kernelgate import backends, cli
    from kernelgate.execution.process.spawning import Spawner, _ForkServer
    from kernelgate.worker import __main__ as worker
    from kernelgate.worker import forking

    if device == "fake":
        backends.__path__.append(str(TESTS / "support/devices"))
        backends.device_kinds.cache_clear()
    os.environ.clear()
    os.environ.update(variables)
    # A user's modules must not find this repository's, such as `kernels`, in place of their own.
    installed = [folder for folder in sys.path if not _is_of_this_repository(folder)]
    sys.path[:] = [*variables["PYTHONPATH"].split(os.pathsep), *installed]
    os.chdir(root)
    for descriptor, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    requests, served = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        requests.close()
        forking.serve(served, worker.main)
    parent = SimpleNamespace(poll=lambda: None, kill=lambda: None, wait=lambda: None)
    start = Spawner.__init__

    def start_with_a_parent(spawner, variables):
        start(spawner, variables)
        spawner._servers[sys.executable, device, False] = _ForkServer(parent, requests)

    Spawner.__init__ = start_with_a_parent
    sys.exit(cli.main([*words, "--device", device]))


def _is_of_this_repository(folder):
    return Path(folder, "conftest.py").exists() or Path(folder, "noxfile.py").exists()
