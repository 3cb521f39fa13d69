"""Starting Ray on this machine, and failing to reach a cluster or a GPU."""

import ipaddress
import os
import re
import shutil
import socket
import subprocess

import pytest
from support.projects import SampleProject, sample_entry

# With only loopback up, a Ray that tried to reach outside would show in the trace and still reach nothing.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture
def project(tmp_path):
    return SampleProject(tmp_path, sample_entry("sound", "sound"))


def test_the_embedded_run_keeps_its_priority_and_opens_and_contacts_loopback_only(project, tmp_path):
    if not shutil.which("strace") or not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs strace, ip and network namespaces")
    # Long enough for the first usage report, were there one.
    project.edit("doubling.py", "def inputs(", f"time.sleep(12)\nassert os.nice(0) == {os.nice(0)}\ndef inputs(")
    trace = tmp_path / "trace"
    traced = "trace=bind,listen,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "--decode-fds=socket", "-e", traced, "-o", trace]
    assert project.kernelgate("correctness", prefix=[*ISOLATED, *strace]).code == 0

    text = trace.read_text()
    calls = re.findall(r'(\d+) +(\w+)\((\d+)<(\w+).*?htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', text)
    listening = set(re.findall(r"(\d+) +listen\((\d+)<TCP", text))
    assert listening
    assert {"bind", "connect"} <= {call for _, call, *_ in calls}
    for thread, call, descriptor, protocol, port, host in calls:
        # Ray 2.52 looks for a free port by binding it on every interface. Nothing can connect unless it listens there.
        if call == "bind" and protocol.startswith("TCP") and (thread, descriptor) not in listening:
            continue
        assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, (call, host, port)
        assert port != "53", "a name was looked up"


def test_a_cluster_that_does_not_answer_is_undecided(project):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        finished = project.kernelgate("correctness", RAY_ADDRESS=f"127.0.0.1:{unheard.getsockname()[1]}")
    assert finished.code == 3
    assert "no Ray cluster answers" in finished.stderr


def test_asking_for_a_gpu_that_is_not_there_does_not_wait(project):
    finished = project.kernelgate("correctness", device="cuda", CUDA_VISIBLE_DEVICES="")
    assert finished.code == 3
    assert "no GPU" in finished.stderr
