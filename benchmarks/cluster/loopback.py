"""A real Ray cluster of several nodes with logical GPUs, kept on loopback, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil

from kernelgate.execution.ray.start import loopback_environment, private_home

from ..scratch import ROOT


class Loopback:
    def __init__(self, keeper: subprocess.Popen[str]) -> None:
        self._keeper = keeper
        # A command joins the cluster when it has these in its environment.
        self.variables: dict[str, str] = self._answer()

    def add(self, model: str, gpus: int = 1, cpus: int = 1, **variables: str) -> int:
        """Returns the node's number."""
        return int(self._ask("add", model, gpus, cpus, variables))

    def kill(self, node: int) -> None:
        """Node 0 is the head."""
        self._ask("kill", node)

    def processes(self, named: str = "") -> list[psutil.Process]:
        found = []
        for process in psutil.Process(self._keeper.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if named in " ".join(process.cmdline()) and process.status() != "zombie" else []
        return found

    def _ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self._keeper.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self._keeper.stdout
        return json.loads(self._keeper.stdout.readline())


@contextmanager
def loopback_cluster() -> Iterator[Loopback]:
    """It begins as a head without cores or GPUs."""
    command = [sys.executable, "-m", __name__]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TRITON_INTERP"))}
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as keeper:
        yield Loopback(keeper)


def _keep() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray's daemons inherit it
    with private_home() as home, loopback_environment(home):
        from ray.cluster_utils import Cluster

        os.chdir(home)
        os.environ["RAY_TMPDIR"] = home
        cluster = Cluster()
        common = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
        settings = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
        nodes = [cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=settings, **common)]
        access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": f"{home}/.ray/auth_token"}
        print(json.dumps(access | {"RAY_ADDRESS": cluster.address}), file=answers)
        started: set[psutil.Process] = set()
        for line in sys.stdin:
            started.update(psutil.Process().children(recursive=True))
            match json.loads(line):
                case ["add", model, gpus, cpus, variables]:
                    resources = {f"accelerator_type:{model}": 1} if gpus else {}
                    with patch.dict(os.environ, variables):
                        nodes.append(cluster.add_node(num_cpus=cpus, num_gpus=gpus, resources=resources, **common))
                case ["kill", number]:
                    nodes[number].kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
            print(len(nodes) - 1, file=answers)
        for process in started.union(psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()
    os._exit(0)  # Ray's exit handlers would wait for the daemons


if __name__ == "__main__":
    _keep()
