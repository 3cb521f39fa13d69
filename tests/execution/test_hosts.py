"""A cluster of three hosts in network namespaces, through a partition and a lost head."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support.commands import environment
from support.paths import REPOSITORY

from benchmarks.cluster import chaos, hosts

RIGHT_VERDICTS = [("failed" if n % 10 in (3, 7) else "passed") for n in range(hosts.CASES)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    bridge = [*hosts.CONFINEMENT, "ip", "link", "add", "bridge0", "type", "bridge"]
    if not all(map(shutil.which, ("strace", "unshare", "nsenter", "ip"))) or subprocess.run(bridge).returncode:
        pytest.skip("needs strace, ip and network namespaces")
    folder = tmp_path_factory.mktemp("hosts")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", folder / "trace"]
    command = [*strace, sys.executable, "-m", hosts.__name__, folder]
    subprocess.run(command, cwd=REPOSITORY, env=environment(), check=True, timeout=400)
    return folder


def read_outcome(folder, mishap):
    outcome = json.loads((folder / "runs.json").read_text())[mishap]
    return outcome, [verdict for _, verdict in chaos.verdicts(outcome["run"])]


def test_a_partition_changes_no_verdict(folder):
    outcome, verdicts = read_outcome(folder, "one node lost")
    assert (outcome["code"], outcome["hosts"], verdicts) == (1, ["first", "second"], RIGHT_VERDICTS)
    assert any("on first" in note and "was lost" in note for note in outcome["run"]["notes"])


@pytest.mark.parametrize(
    ("mishap", "words"), [("both nodes lost", "no node that offers CPUs"), ("head lost", "was lost")]
)
def test_a_cluster_that_cannot_go_on_is_undecided_and_runs_nothing_on_its_head(folder, mishap, words):
    outcome, verdicts = read_outcome(folder, mishap)
    assert (outcome["code"], "head" in outcome["hosts"]) == (3, False)
    assert words in " ".join(outcome["run"]["notes"])
    assert {"passed", "skipped"} <= set(verdicts)
    assert all(verdict in (right, "skipped") for verdict, right in zip(verdicts, RIGHT_VERDICTS, strict=True))


def test_nothing_is_aimed_outside_the_cluster(folder):
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', (folder / "trace").read_text()))
    assert f"{hosts.SUBNET}1" in addresses
    assert [address for address in addresses if not address.startswith((hosts.SUBNET, "127.", "::1"))] == []
