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

_TESTS = Path(__file__).parent
_FORKS = multiprocessing.get_context("forkserver")
# Triton's compiler cannot be imported once a fork for the stand-in device has switched the interpreter off.
_PRELOADED = ["torch._dynamo", "triton.compiler.code_generator", "kernelgate.worker.worker", "kernelgate.gate.command"]
_FORKS.set_forkserver_preload(["forked", *_PRELOADED])


def run(root, words, device, variables, seconds, compiles=False):
    """Give a command's exit code, output and errors. Forks interpret Triton, so one that `compiles` is not forked."""
    context = multiprocessing.get_context("spawn") if compiles else _FORKS
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "out"), Path(folder, "err")
        process = context.Process(target=_command, args=(root, words, device, variables, logs))
        # For the first start. Triton reads its variable on import.
        at_first = {"PYTHONPATH": os.pathsep.join([str(_TESTS), variables["PYTHONPATH"]])}
        at_first |= {} if compiles else {"TRITON_INTERPRET": "1"}
        with patch.dict(os.environ, variables | at_first, clear=True):
            process.start()
        process.join(seconds)
        process.kill()
        return process.exitcode, *(log.read_text() for log in logs)


def _command(root, words, device, variables, logs):
    from kernelgate import backends, cli
    from kernelgate.execution.process.spawning import Spawner, _ForkServer
    from kernelgate.worker import __main__ as worker
    from kernelgate.worker import forking

    if device == "standin":
        backends.__path__.append(str(_TESTS / "devices"))
        backends.device_kinds.cache_clear()
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:] = [
        *variables["PYTHONPATH"].split(os.pathsep),
        *(it for it in sys.path if not Path(it, "conftest.py").exists() and not Path(it, "noxfile.py").exists()),
    ]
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
