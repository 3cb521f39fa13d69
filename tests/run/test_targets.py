"""Launches are compiled for other GPUs, with the branches that their wrappers would take there."""

import pytest
from support.fake_device import FakeDeviceProject, operator_entry
from support.paths import SAMPLES
from support.projects import MANIFEST, SampleProject, sample_entry

from kernelgate.records.faults import FaultKind
from kernelgate.records.targets import TargetChoice

NO_COMPILE, NO_FIT = FaultKind.DOES_NOT_COMPILE, FaultKind.DOES_NOT_FIT
# By operator: what becomes of it on gfx942, as a fault or a cause of a skip, and words of the message.
ON_GFX942 = {
    "double": (None, ""),
    "adapting": (None, ""),
    "one_config_fits": (None, ""),
    "nvidia_option": (NO_COMPILE, "maxnreg"),
    "option_in_a_later_config": (NO_COMPILE, "maxnreg"),
    "after_a_read": (NO_COMPILE, "maxnreg"),
    "Backward.apply": (NO_COMPILE, "maxnreg"),
    "in_ptx": (NO_COMPILE, "_double"),
    "in_cuda_libdevice": (NO_COMPILE, "__nv_fadd_rn"),
    "too_many_warps": (NO_FIT, "2,048 threads, of 1,024"),
    "no_config_fits": (NO_FIT, "its 2 autotune configs"),
    "large_tiles": (NO_FIT, "bytes of shared memory, of 65,536"),
    "incomplete_table": (FaultKind.EXCEPTION, "when the GPU is gfx942, the kernel raised KeyError"),
    "refusing": ("target_refused", "only for NVIDIA"),
    "skipping": ("target_refused", "only for NVIDIA"),
    "vendor_package": ("not_compiled", "a_package_of_rocm"),
    "retrying": ("not_compiled", "may then try another"),
}


def entry(kernel, more="", name=None):
    inputs = "trainable_inputs" if kernel == "Backward.apply" else "inputs"
    name = name or kernel.partition(".")[0]
    return sample_entry(
        name, kernel, module="cards", reference="reference", inputs=inputs, more=more, correctness="grid.n = 100"
    )


def target_findings(finished, op):
    return [finding for finding in finished.result(op)["findings"] if finding["check"] == "targets"]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    entries = [entry(kernel) for kernel in ON_GFX942]
    entries.append(entry("amd_option", 'targets = "gfx942"'))
    entries.append(entry("amd_option", name="amd_among_others"))
    entries.append(entry("nvidia_option", "targets = []", name="exempt"))
    entries.append(entry("nvidia_option", 'waive = { check = "targets", reason = "Later" }', name="waived"))
    entries.append(entry("after_an_unknown_read", 'targets = "sm_75"'))
    project = SampleProject(tmp_path_factory.mktemp("targets"), 'targets = ["sm_90", "gfx942"]\n' + "".join(entries))
    return project.kernelgate("correctness", "--workers", "0", "--check", "accuracy", "--check", "targets")


@pytest.mark.parametrize("kernel", ON_GFX942)
def test_each_launch_is_compiled_as_the_wrapper_would_make_it_on_the_target(checked, kernel):
    outcome, words = ON_GFX942[kernel]
    op = kernel.partition(".")[0]
    [finding] = [finding for finding in target_findings(checked, op) if finding["target"] == "gfx942"]
    assert (finding.get("kind") or finding.get("reason"), words in finding.get("message", "")) == (outcome, True), (
        finding
    )
    assert checked.result(op)["verdict"] == ("failed" if isinstance(outcome, FaultKind) else "passed")


def test_the_headline_says_that_nothing_ran_there_and_what_was_left_out(checked):
    reasons = checked.run["reasons"]
    assert "nothing ran on sm_90, gfx942, for which launches were only compiled" in reasons
    assert "the project refuses gfx942 for refusing, skipping" in reasons
    assert "kernelgate could not compile every launch of after_an_unknown_read for sm_75" in reasons
    for report in ("summary.md", "report.html"):
        assert "nothing ran on sm_90, gfx942" in (checked.out / report).read_text()


def test_an_operator_for_amd_alone_has_its_values_judged(checked):
    for op, verdicts in [("amd_option", ["passed"]), ("amd_among_others", ["skipped", "passed"])]:
        accuracy = checked.result(op)["findings"][0]
        assert (accuracy["check"], accuracy["verdict"]) == ("accuracy", "passed")
        assert [finding["verdict"] for finding in target_findings(checked, op)] == verdicts


def test_an_operator_can_be_exempted(checked):
    assert (checked.result("exempt")["verdict"], checked.result("waived")["verdict"]) == ("passed", "passed")


# On the fake device it runs in torch, as that is no CUDA device. Only a target's workers launch the kernel.
WRAPPER = """
import torch
def double(x):
    if not x.is_cuda:
        return x * 2
    import cards
    return cards.{}(x)
"""


def test_a_gate_on_a_gpu_blocks_only_what_the_change_does_to_its_targets(tmp_path):
    changes = {
        "broken": ("double", "nvidia_option"),
        "old": ("too_many_warps", "too_many_warps"),
        "refused": ("double", "refusing"),
        "removed": ("double", "double"),
        "needs_hopper": ("double", "nvidia_option"),
    }
    listed = dict.fromkeys(changes, 'targets = "gfx942"')
    listed["needs_hopper"] += '\nrequires.capability = ">=9"'

    def write_side(side, targets):
        project.change({f"mine/{op}.py": WRAPPER.format(kernels[side]) for op, kernels in changes.items()})
        entries = [operator_entry(op, targets[op], kernel=f"mine.{op}:double", perf=None) for op in changes]
        project.write(MANIFEST, "".join(entries))

    project = FakeDeviceProject(tmp_path / "project", {"cards.py": (SAMPLES / "cards.py").read_text()})
    write_side(0, listed | {"old": ""})
    project.commit()
    write_side(1, listed | {"removed": ""})
    finished = project.gate()
    outcomes = {result["id"]: (result["verdict"], result.get("reason")) for result in finished.run["results"]}
    assert outcomes == {
        "broken/n:100": ("failed", None),
        "old/n:100": ("skipped", "fails_at_base"),
        "refused/n:100": ("undecided", "newly_skipped"),
        "removed/n:100": ("passed", None),
        "removed/weakens:checks": ("failed", "weakened"),
        "needs_hopper/n:100": ("passed", None),
    }


def test_an_operator_with_only_perf_cases_is_not_taken_for_compiled(tmp_path):
    project = FakeDeviceProject(tmp_path / "project", {MANIFEST: operator_entry(correctness=None)})
    project.commit()
    project.kernelgate("gate", "--base", "main", "--all", "--target", "sm_75").assert_outcome(3, gap="not_compiled")


@pytest.mark.parametrize(
    ("choice", "listed", "compiled", "first_card"),
    [
        (TargetChoice(default="sm_90"), [], ["sm_90"], "sm_90"),
        (TargetChoice(default="sm_90"), ["sm_89"], ["sm_90", "sm_89"], "sm_90"),
        (TargetChoice(default="sm_90"), ["gfx950", "gfx942"], ["gfx950", "gfx942"], "gfx950"),
        (TargetChoice(("sm_80",)), [], ["sm_80"], "sm_90"),
        (TargetChoice(("gfx942",)), ["sm_89"], ["sm_89", "gfx942"], "sm_90"),
        (TargetChoice(), ["sm_89"], ["sm_89"], "sm_90"),
        (TargetChoice(is_off=True), ["gfx942"], [], "gfx942"),
    ],
)
def test_what_a_cpu_compiles_for_and_passes_for(choice, listed, compiled, first_card):
    assert (choice.without_gpu(listed), choice.cards_to_emulate(listed)[0]) == (compiled, first_card)


@pytest.mark.parametrize(
    ("top", "flags", "error"),
    [
        ('targets = "sm_91"', [], "targets: unknown value 'sm_91'"),
        ("", ["--target", "none", "--target", "sm_80"], "--target none cannot be used with another"),
    ],
)
def test_a_bad_target_is_refused(tmp_path, top, flags, error):
    project = FakeDeviceProject(tmp_path / "project", {MANIFEST: f"{top}\n{operator_entry()}"})
    project.kernelgate("correctness", *flags).assert_outcome(2, error=error)
