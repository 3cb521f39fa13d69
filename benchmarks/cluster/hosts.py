"""Runs cases on a Ray cluster of three hosts while it loses a node, then both, and then its head.

python -m benchmarks.cluster.hosts FOLDER

Each host is a network namespace on one bridge, with a name, a home, a temporary folder and a /dev/shm of its own. All
lie inside an outer namespace that has no route out, and whose processes end with this one. The three runs are written
to FOLDER/runs.json, with the hosts on which cases ran.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from ..scratch import ROOT
from . import chaos

SUBNET = "10.77.0."
CASES = 20
CONFINEMENT = ("unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_NAMES = ("head", "first", "second")
_PRIVATE_FOLDER = "/var/tmp"
_RAY = (sys.executable, "-m", "ray.scripts.scripts")
_VARIABLES = {
    "RAY_ADDRESS": f"{SUBNET}1:6379",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_worker_niceness": "0",
    # With Ray's own settings, a node that is cut off is given up only after a minute.
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
    **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), _PRIVATE_FOLDER),
}


class Host:
    """One host of the cluster. Only the head can see the project's folder."""

    def __init__(self, name: str, project: Path) -> None:
        self.name = name
        self.address = f"{SUBNET}{_NAMES.index(name) + 1}"
        holding = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec sleep infinity"]
        self._holder = subprocess.Popen(holding, stdout=subprocess.PIPE)
        assert self._holder.stdout
        self._holder.stdout.readline()
        _run("ip", "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", str(self._holder.pid))
        _run("ip", "link", "set", "dev", name, "master", "bridge0", "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            self.run("ip", "link", "set", "dev", device, "up")
        self.run("hostname", name)
        for folder in (_PRIVATE_FOLDER, "/dev/shm", *([] if name == "head" else [project])):
            self.run("mount", "-t", "tmpfs", "tmpfs", str(folder))
        # With this file in their home, Ray's daemons ask no metadata service.
        self.run("sh", "-c", f"echo {{}} > {_PRIVATE_FOLDER}/ray_bootstrap_config.yaml")

    def prefix(self) -> list[str]:
        return ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", "--uts"]

    def run(self, *command: str) -> None:
        _run(*self.prefix(), *command)

    def start_ray(self, *options: str) -> subprocess.Popen[bytes]:
        common = (f"--node-ip-address={self.address}", f"--object-store-memory={80 << 20}", "--disable-usage-stats")
        return subprocess.Popen([*self.prefix(), *_RAY, "start", *common, *options], stdout=subprocess.DEVNULL)

    def set_link(self, state: str) -> None:
        _run("ip", "link", "set", "dev", self.name, state)


def _run(*command: str) -> None:
    subprocess.run(command, check=True)


def _join(*nodes: Host) -> None:
    starting = [node.start_ray(f"--address={_VARIABLES['RAY_ADDRESS']}", "--num-cpus=1") for node in nodes]
    if any(process.wait() for process in starting):
        raise SystemExit("a node did not start")


def _check_during(mishap: Any, head: Host, project: Path, log: Path, busy_hosts: int) -> dict[str, Any]:
    """Run the cases, call `mishap` once that many hosts are at work, and return the run with its exit code."""
    log.write_text("")
    options = ["--quick", "--device=cpu", "--wait=5", f"--manifest={project}/suites/manifest.toml"]
    command = [*head.prefix(), sys.executable, "-P", "-m", "kernelgate", "correctness", *options]
    driver = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while driver.poll() is None and len(set(log.read_text().split())) < busy_hosts:
        time.sleep(0.05)
    chaos.await_results(project, driver, 1)
    mishap()
    return {
        "run": chaos.finish(project, driver),
        "code": driver.returncode,
        "hosts": sorted({*log.read_text().split()}),
    }


def _kill_head() -> None:
    """Kill the head's control server. This PID namespace holds only what this script has started."""
    [server] = [process for process in psutil.Process().children(recursive=True) if process.name() == "gcs_server"]
    server.kill()


def _write_project(project: Path, log: Path, seconds: float) -> None:
    """Write a project whose cases take `seconds`, and whose workers write their host's name into `log`."""
    chaos.write_project(project, CASES, seconds, faulty=True)
    with (project / "waiting.py").open("a") as module:
        print(f"import socket\nprint(socket.gethostname(), file=open({str(log)!r}, 'a'), flush=True)", file=module)


def _run_confined(folder: Path) -> None:
    project, log = folder / "project", folder / "hosts.log"
    _write_project(project, log, seconds=0.3)
    # No name is to be looked up anywhere else.
    names = folder / "hosts"
    names.write_text("127.0.0.1 localhost\n" + "".join(f"{SUBNET}{n} {name}\n" for n, name in enumerate(_NAMES, 1)))
    _run("mount", "--bind", str(names), "/etc/hosts")
    _run("mount", "--bind", os.devnull, "/etc/resolv.conf")
    _run("ip", "link", "add", "bridge0", "type", "bridge")
    _run("ip", "link", "set", "dev", "bridge0", "up")
    paths = [str(Path(__file__).with_name("host_startup")), os.environ.get("PYTHONPATH")]
    os.environ.update(_VARIABLES, PYTHONPATH=os.pathsep.join(filter(None, paths)))

    head, first, second = (Host(name, project) for name in _NAMES)
    if head.start_ray("--head", "--num-cpus=0", "--include-dashboard=false").wait():
        raise SystemExit("the head did not start")
    _join(first, second)
    runs = {"one node lost": _check_during(lambda: first.set_link("down"), head, project, log, busy_hosts=2)}
    _write_project(project, log, seconds=1.5)  # the run must outlast the time for which a silent head is awaited
    runs["both nodes lost"] = _check_during(lambda: second.set_link("down"), head, project, log, busy_hosts=1)
    first.set_link("up")
    _join(first)
    runs["head lost"] = _check_during(_kill_head, head, project, log, busy_hosts=1)
    (folder / "runs.json").write_text(json.dumps(runs))


def main() -> int:
    folder = Path(sys.argv[1]).resolve()
    if os.getpid() == 1 and psutil.net_if_addrs().keys() <= {"lo"}:
        _run_confined(folder)
        return 0
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TRITON_INTERP"))}
    return subprocess.call([*CONFINEMENT, sys.executable, "-m", __spec__.name, str(folder)], cwd=ROOT, env=variables)


if __name__ == "__main__":
    sys.exit(main())
