"""What can be added from outside the package, and how kernelgate meets what it does not know."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.commands import environment, run_kernelgate
from support.fake_device import FakeDeviceProject, kernel_source, operator_entry
from support.paths import REPOSITORY
from support.projects import MANIFEST, SampleProject, sample_entry

from kernelgate.backends import device_kinds, kind_for_gpu_model
from kernelgate.errors import InfrastructureError
from kernelgate.execution.pool import Pool
from kernelgate.execution.process.supervisor import TimeLimits
from kernelgate.execution.timeline import Timeline
from kernelgate.records.case import BUILT_IN_CHECKS
from kernelgate.records.run import Environment
from kernelgate.records.tree import Tree

ROWS_INTERACT = "x * (2 + 3e-7 * (len(x) > 1))"


@pytest.mark.parametrize(
    ("body", "more", "flags", "code", "verdict"),
    [
        ("x * 2", "", [], 0, "passed"),
        (ROWS_INTERACT, "", [], 1, "failed"),
        (ROWS_INTERACT, "", ["--check", "batch-invariance"], 1, "failed"),
        (ROWS_INTERACT, "", ["--check", "layout"], 0, None),
        (ROWS_INTERACT, 'waive = { check = "batch-invariance", reason = "R" }', [], 0, "skipped"),
        (ROWS_INTERACT, 'xfail = { check = "batch-invariance", reason = "R" }', [], 0, "failed"),
    ],
)
def test_the_examples_check_is_run_chosen_and_excused_like_any_other(tmp_path, body, more, flags, code, verdict):
    manifest = '[checks]\nbatch-invariance = "batches:is_batch_invariant"\n' + operator_entry(
        more=more, correctness="grid.n = 8"
    )
    project = FakeDeviceProject(tmp_path / "p", {MANIFEST: manifest, "mine/double.py": kernel_source(body)})
    shutil.copy(REPOSITORY / "examples/own_check/suites/batches.py", project.root)
    finished = project.kernelgate("correctness", *flags)
    verdicts = {each["check"]: each["verdict"] for each in finished.result("double")["findings"]}
    assert (finished.code, verdicts.get("batch-invariance")) == (code, verdict), finished.stdout


@pytest.mark.parametrize(
    ("table", "function", "code", "words"),
    [
        ('layout = "mine.own:f"', "def f(): pass", 2, "no built-in check has"),
        ('a = "mine.own:g"', "def f(): pass", 2, "'g' of 'mine.own:g' does not exist"),
        ('a = "mine.own:f"', "def f(kernl): pass", 2, "Did you mean 'kernel'?"),
        ('a = "mine.own:f"', "def f(): return 'wrong'", 3, "the project's check raised TypeError"),
        ('a = "mine.own:f"', "def f(kernel): kernel(None)", 1, "in the a check, the kernel raised TypeError"),
    ],
)
def test_a_mistake_in_a_projects_check_is_named(tmp_path, table, function, code, words):
    finished = FakeDeviceProject(
        tmp_path / "p", {MANIFEST: f"[checks]\n{table}\n{operator_entry()}", "mine/own.py": function}
    ).kernelgate("correctness")
    assert (finished.code, words in finished.stdout + finished.stderr) == (code, True), finished


def test_each_check_has_the_section_that_its_messages_name():
    headings = re.findall(r"^#+ (.*)", (REPOSITORY / "docs/checks.md").read_text(), re.MULTILINE)
    assert {*BUILT_IN_CHECKS, "your-own-checks"} <= {each.strip("`").lower().replace(" ", "-") for each in headings}


def test_stored_files_open_with_a_metric_a_check_and_a_reason_from_a_later_kernelgate(tmp_path):
    project = FakeDeviceProject(tmp_path / "p")
    project.kernelgate("perf", "--accept")
    [baseline] = project.root.glob("ci/baselines/*")
    baseline.write_text(baseline.read_text().replace('"metrics":{', '"metrics":{"joules":7,'))
    finished = project.kernelgate("perf")
    [result] = finished.run["results"]
    assert result["verdict"] == "unchanged"
    result["measurement"]["metrics"]["joules"] = result["measurement"]["metrics"]["device_us"]
    result["comparisons"].append(result["comparisons"][0] | {"metric": "joules"})
    result |= {"reason": "unheard_of", "findings": [{"check": "unheard-of", "verdict": "passed"}]}
    (store := tmp_path / "store").mkdir()
    (later := store / "later.json").write_text(json.dumps(finished.run))
    for command in (
        ["compare", later, later, "--out", tmp_path / "out"],
        ["export", later],
        ["dashboard", "--store", store],
    ):
        assert (done := run_kernelgate(*command)).returncode == 0, done


def test_an_unknown_triton_costs_its_features_and_stops_no_worker(tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "double"))
    program = """
import os, sys
os.environ["TRITON_INTERPRET"] = "1"
import triton.runtime.autotuner, triton.runtime.interpreter
triton.__version__ = "9.0.0"
del triton.runtime.autotuner.Autotuner.prune_configs, triton.runtime.interpreter._patch_builtin
from kernelgate.cli import main
sys.exit(main(["gate", "--base", "main", "--device", "cpu", "--workers", "0"]))
"""
    project.commit()
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 3, done  # since counts and autotune configs went unjudged
    assert "a: 1 unchanged, 1 passed" in done.stdout
    assert done.stdout.count("With Triton 9.0.0") == 3


@pytest.mark.parametrize(("model", "platform"), [("AMD-Instinct-MI300X", "ROCm"), ("Intel-GPU-Max-1550", "XPU")])
def test_other_makers_gpus_are_refused_by_name(model, platform):
    with pytest.raises(InfrastructureError, match=f"no backend for {platform}"):
        kind_for_gpu_model(model)


def test_of_two_gpu_models_in_one_machine_the_commoner_is_used():
    class Lease:
        node, slots = "here", 1

        def __init__(self, hardware):
            self.start = lambda slot, spec: Environment("cuda", hardware, "cupti")

    leases = [Lease("A100"), Lease("H100"), Lease("H100")]
    fleet = SimpleNamespace(leases=lambda: list(leases), set_aside=leases.remove, drop=None, incidents=[])
    pool = Pool(device_kinds()["cuda"], fleet, Tree("", ()), TimeLimits(1, 1), Timeline())
    assert (pool.choose_environment().hardware, len(leases)) == ("H100", 2)
    assert fleet.incidents == ["A GPU of another model was left out: A100"]
