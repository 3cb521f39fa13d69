"""One cluster serves these tests in order: it gains nodes, loses some, and at last its head."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.projects import SampleProject, sample_entry

from benchmarks.cluster import chaos
from benchmarks.cluster.loopback import loopback_cluster

ON_A_NODE = """
import os, pathlib, kernelgate
from doubling import *

here = pathlib.Path(__file__).parent
assert "kernelgate-node-" in __file__ and "kernelgate-node-" in kernelgate.__file__
assert os.access(here / "build/tool.so", os.X_OK)
assert not {".env", ".git", "ignored.txt", "venv", "link"} & set(os.listdir(here)), os.listdir(here)
"""
LOGGED = """
import time
from doubling import *

def logged(n, device):
    began = time.time()
    time.sleep(1)
    with open({log!r}, "a") as log:
        print(began, time.time(), file=log)
    return inputs(n=n, device=device)
"""


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster() as running:
        running.add("H100", cpus=2)
        yield running


def test_a_model_that_the_cluster_lacks_fails_after_the_wait(cluster, tmp_path):
    project = SampleProject(tmp_path, sample_entry("sound", "sound"))
    finished = project.kernelgate("correctness", "--gpu", "h100", "--gpu", "B200", "--wait", "1", **cluster.variables)
    assert finished.code == 3
    assert "no B200 GPU within 1 s; it has H100" in finished.stderr


def test_both_revisions_travel_without_secrets_and_dumps_come_back(cluster, tmp_path):
    manifest = sample_entry("sound", "sound") + sample_entry(
        "shipped", "sound", module="shipped", correctness="grid.n = 9"
    )
    project = SampleProject(tmp_path, f'ship = ["build/*.so"]\n{manifest}')
    for name in (".env", "ignored.txt", "build/tool.so", "venv/pyvenv.cfg"):
        project.write(name, "")
    project.write(".gitignore", "build/\nignored.txt\n")
    project.write("shipped.py", ON_A_NODE)
    (tmp_path / "build/tool.so").chmod(0o755)
    (tmp_path / "link").symlink_to(__file__)
    project.commit()
    gate = project.kernelgate("gate", "--base", "main", **cluster.variables)
    assert gate.code == 0, gate
    assert [it["verdict"] for it in gate.run["results"]] == ["passed", "unchanged", "passed"]

    project.write("shipped.py", ON_A_NODE + "def sound(x): return 3 * x")
    wrong = project.kernelgate("correctness", "--op", "shipped", "--quick", "--dump", **cluster.variables)
    [dump] = (wrong.out / "dumps").iterdir()
    assert str(dump) in wrong.result("shipped")["message"]
    assert not cluster.processes("kernelgate.worker")


def test_an_untracked_file_stays_here_and_is_named_when_a_case_lacks_it(cluster, tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "scaled", module="reading", correctness="grid.n = 9"))
    project.commit()
    for name in ("hf_token", "service-account.json", "factor.json"):
        project.write(name, "2")
    reading = """
        import json, os
        from doubling import *
        assert not {"hf_token", "service-account.json"} & set(os.listdir())
        def scaled(x): return x * json.load(open("factor.json"))
    """
    project.write("reading.py", reading)
    lacking = project.kernelgate("correctness", "--quick", **cluster.variables)
    lacking.assert_outcome(3, reason="not_sent")
    assert "looked for factor.json, which the cluster was not sent" in lacking.result("a")["message"]
    project.git("add", "factor.json")
    project.kernelgate("correctness", "--quick", **cluster.variables).assert_outcome(0)


def test_verify_sends_files_from_outside_the_working_folder(cluster, tmp_path):
    model = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, x): return {}\n"
    project = SampleProject(tmp_path / "here")
    project.write(
        "../a/problem.py", f"{model.format('2 * x')}get_init_inputs = list\nget_inputs = lambda: [torch.randn(9)]"
    )
    project.write("../b/adding.py", model.format("x + x"))
    project.write("../b/solution.py", "from adding import Model as ModelNew")
    arguments = ("../a/problem.py", "../b/solution.py", "--allow-torch", "--quick")
    project.kernelgate("verify", *arguments, **cluster.variables).assert_outcome(0)


def test_bisect_sends_each_commit_to_the_nodes(cluster, tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "sound", correctness="grid.n = 9"))
    for change in ("", "def sound(x): return 3 * x\n", "# Later\n"):
        project.write("doubling.py", (tmp_path / "doubling.py").read_text() + change)
        project.commit()
    finished = project.kernelgate("bisect", "--good", "HEAD~2", "--case", "a/n:9", **cluster.variables)
    assert finished.stdout.splitlines()[-1].endswith(project.git("rev-parse", "HEAD~1")), finished


def test_two_jobs_take_one_gpu_in_turn(cluster, tmp_path):
    def job(name):
        project = SampleProject(tmp_path / name, sample_entry("a", "sound", inputs="logged", module="logged"))
        project.write("logged.py", LOGGED.format(log=str(tmp_path / f"{name}.log")))
        finished = project.kernelgate("perf", "--gpu", "H100", "--set", "n=8,9,10", **cluster.variables)
        assert finished.code == 0, finished
        times = list(map(float, (tmp_path / f"{name}.log").read_text().split()))
        return min(times), max(times)

    with ThreadPoolExecutor() as threads:
        first, second = sorted(threads.map(job, ["one", "other"]))
    assert first[1] < second[0]


def test_a_node_that_joins_in_time_is_used_and_each_model_has_its_own_baseline(cluster, tmp_path):
    project = SampleProject(tmp_path, sample_entry("sound", "sound"))
    with ThreadPoolExecutor() as threads:
        arguments = ("perf", "--accept", "--gpu", "A100", "--gpu", "H100")
        waiting = threads.submit(project.kernelgate, *arguments, **cluster.variables)
        time.sleep(4)
        cluster.add("A100")
    assert waiting.result().code == 0, waiting.result()
    baseline = tmp_path / "ci/baselines/cpu-beside-a100.host-clock.json"
    stored = json.loads(baseline.read_text())
    for case in stored["cases"].values():
        case["metrics"]["peak_bytes"] = 1
    baseline.write_text(json.dumps(stored))

    finished = project.kernelgate("perf", "--gpu", "all", **cluster.variables)
    outcomes = [(it["hardware"], it["verdict"]) for it in finished.run["results"]]
    assert (finished.code, outcomes) == (1, [("cpu beside A100", "regressed"), ("cpu beside H100", "unchanged")])
    assert "--gpu A100" in finished.run["results"][0]["repeat"]
    assert "forward on cpu beside A100" in (finished.out / "report.html").read_text()
    assert (finished.out / "junit.xml").read_text().count("<testcase ") == 2
    assert len(list((tmp_path / ".kernelgate/history").iterdir())) == 4


def test_killing_workers_an_actor_and_a_node_changes_no_verdict(cluster, tmp_path):
    cases = 40
    chaos.write_project(tmp_path, cases, seconds=0.2, faulty=True)
    run = chaos.under_fire(tmp_path, cluster, cases, ["worker", "worker", "actor", "node"], cluster.add("H100"), seed=1)
    expected = [("failed" if n % 10 in (3, 7) else "passed") for n in range(cases)]
    assert [verdict for _, verdict in chaos.verdicts(run)] == expected
    assert any("was lost" in note for note in run["notes"])


def test_jobs_of_one_worker_find_the_free_gpus(cluster, tmp_path):
    cluster.add("H100")
    meeting = "\n".join(
        [
            "import pathlib, time\nfrom doubling import *",
            "pathlib.Path({mine!r}).touch()",
            "while not pathlib.Path({theirs!r}).exists(): time.sleep(0.1)",
        ]
    )

    def job(mine, theirs):
        project = SampleProject(tmp_path / mine, sample_entry("a", "double", module="meeting"))
        project.write("meeting.py", meeting.format(mine=f"{tmp_path / mine}.up", theirs=f"{tmp_path / theirs}.up"))
        options = ("--quick", "--gpu", "H100", "--workers", "1", "--timeout", "60")
        return project.kernelgate("correctness", *options, **cluster.variables).code

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(job, ["one", "other"], ["other", "one"])) == [0, 0]


def test_nodes_that_differ_are_named_before_any_case_runs(cluster, tmp_path):
    project = SampleProject(tmp_path, sample_entry("sound", "sound"))
    project.write("site/triton-3.99.0.dist-info/METADATA", "Name: triton\nVersion: 3.99.0\n")
    cluster.add("A100")
    cluster.add("A100", PYTHONPATH=str(tmp_path / "site"))
    finished = project.kernelgate("correctness", "--gpu", "A100", **cluster.variables)
    assert (finished.code, finished.run["verdict"]) == (3, "undecided")
    assert "the nodes differ" in finished.stderr
    assert "triton 3.99.0 on" in finished.stderr

    doctor = project.run_verbatim("doctor", **cluster.variables)
    assert doctor.returncode == 3
    assert "1 × H100, 2 cores" in doctor.stdout
    assert "problem: the A100 nodes differ" in doctor.stdout


def test_a_lost_cluster_is_undecided_and_keeps_what_was_found(cluster, tmp_path):
    chaos.write_project(tmp_path, 200, seconds=0.5)
    command = chaos.start(tmp_path, cluster)
    chaos.await_results(tmp_path, command, 1)
    cluster.kill(0)
    run = chaos.finish(tmp_path, command)
    assert (command.returncode, run["verdict"], len(run["results"])) == (3, "undecided", 200)
    assert {verdict for _, verdict in chaos.verdicts(run)} == {"passed", "skipped"}


def test_gpus_that_differ_only_in_size_are_told_apart(tmp_path):
    project = SampleProject(tmp_path / "project", sample_entry("a", "sound", correctness="grid.n = 9"))
    with loopback_cluster() as mixed:
        for card in ("NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe"):
            (folder := tmp_path / card).mkdir()
            (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{card}, 580.1'")
            (folder / "nvidia-smi").chmod(0o755)
            mixed.add("A100", PATH=f"{folder}:{os.environ['PATH']}")

        def run(gpu):
            return project.kernelgate("correctness", "--quick", "--gpu", gpu, "--wait", "30", **mixed.variables)

        assert [it["hardware"] for it in run("all").run["results"]] == ["cpu beside A100-40G", "cpu beside A100-80G"]
        assert run("a100-80gb").result("a")["hardware"] == "cpu beside A100-80G"
        assert "as in --gpu A100-80G" in run("A100").stderr
