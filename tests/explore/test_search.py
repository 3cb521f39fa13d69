"""What `explore` takes for a fault, how it tells failures apart, and when it has tried enough."""

import re

import pytest
from support.projects import SampleProject, sample_entry

REFUSING = ["static_assert", "late_static_assert", "asserts"]
BREAKING = ["does_not_compile", "misuses_triton", "key_error"]


def failing_params(finished, op):
    return [result["params"] for result in finished.results(op) if result["verdict"] == "failed"]


@pytest.fixture(scope="module")
def raising(tmp_path_factory):
    table = {"module": "raising", "reference": "reference", "correctness": 'cases = [{ mode = "plain" }]'}
    project = SampleProject(
        tmp_path_factory.mktemp("raising"), "".join(sample_entry(op, op, **table) for op in REFUSING + BREAKING)
    )
    return project.kernelgate("explore", "--quick", "--target", "sm_90", "--workers", "0")


@pytest.mark.parametrize("op", REFUSING)
def test_the_projects_own_assertion_is_a_refusal(raising, op):
    assert [result["verdict"] for result in raising.results(op)] == ["passed"]
    assert any(re.match(rf"{op}: 0 more cases were checked, .* refused", note) for note in raising.run["notes"])


@pytest.mark.parametrize("op", BREAKING)
def test_a_compile_error_or_an_accident_is_a_fault(raising, op):
    raising.assert_outcome(1, fault="exception")
    assert failing_params(raising, op) == [{"mode": "negated"}]


SUMS = """
import time
import torch

def many_faults(x, mode):
    total = x.sum() if mode == "sum" else -x.sum()
    if not x.numel():
        return total[None]
    if x.numel() > 40 or x.shape[1] == 1:
        return total + 1
    return total

def wrong_only_when_strided_or_long(x, mode):
    dense = x.as_strided((x.numel(),), (1,)) if x.numel() else x
    return reference(dense[:40], mode)

def sound(x, mode): return reference(x, mode)

def hangs(x, mode):
    time.sleep(60 * (len(x) == 1))
    return reference(x, mode)

def reference(x, mode): return {"sum": 1, "double": 2}[mode] * x.sum()

def inputs(rows, cols, device, mode="sum"):
    return {"x": torch.rand(rows, cols, device=device), "mode": mode}
"""


def explore_sums(folder, kernel, *flags, cases="{ rows = 5, cols = 5 }"):
    entry = sample_entry("op", kernel, module="sums", reference="reference", correctness=f"cases = [{cases}]")
    project = SampleProject(folder, entry)
    project.write("sums.py", SUMS)
    return project.kernelgate("explore", *flags, "--workers", "0")


def test_no_failure_hides_another_and_each_is_reported_once_for_an_argument(tmp_path):
    finished = explore_sums(tmp_path, "many_faults", "--quick", "--budget", "1")
    start = {"rows": 5, "cols": 5}
    changes = [dict(params.items() - start.items()) for params in failing_params(finished, "op")]
    expected = [{"rows": 0}, {"cols": 0}, {"cols": 1}, {"rows": 9}, {"cols": 9}, {"mode": "double"}]
    assert sorted(changes, key=str) == sorted(expected, key=str)


def test_a_case_of_the_manifest_that_fails_does_not_end_the_search(tmp_path):
    cases = "{ rows = 0, cols = 1 }, { rows = 1, cols = 5 }"
    finished = explore_sums(tmp_path, "many_faults", "--quick", "--budget", "0.5", cases=cases)
    found = failing_params(finished, "op")
    assert {"rows": 0, "cols": 1} in found
    assert {"rows": 1, "cols": 5, "mode": "double"} in found


def test_a_fault_that_every_case_has_is_reported_once_and_hides_no_other(tmp_path):
    finished = explore_sums(tmp_path, "wrong_only_when_strided_or_long", "--budget", "1")
    assert sorted(failing_params(finished, "op"), key=str) == [
        {"rows": 5, "cols": 5},
        {"rows": 5, "cols": 9},
        {"rows": 9, "cols": 5},
    ]


def test_a_search_that_gets_through_its_essential_cases_passes_and_counts_them(tmp_path):
    finished = explore_sums(tmp_path, "sound", "--quick", "--budget", "1")
    finished.assert_outcome(0)
    # Six sizes for each of two arguments, and the other mode.
    assert int(re.search(r"op: (\d+) more cases were checked, of \d+ that were tried", finished.stdout)[1]) >= 13


@pytest.mark.parametrize(
    ("kernel", "flags"), [("sound", ["--budget", "0.001"]), ("hangs", ["--budget", "1", "--timeout", "1"])]
)
def test_a_search_that_the_clock_cuts_short_is_undecided(tmp_path, kernel, flags):
    finished = explore_sums(tmp_path, kernel, "--quick", *flags)
    finished.assert_outcome(3, gap="too_few_cases")
    assert re.search(r"got through only \d+ of its 13 essential cases", finished.run["reasons"][0])
