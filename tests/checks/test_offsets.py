"""The `offsets` check, in `correctness`, `explore` and a gate."""

import itertools
import shutil

import pytest
from support.paths import REPOSITORY
from support.projects import MANIFEST, SampleProject, sample_entry

from kernelgate.records.case import Callee, Case, Operator
from kernelgate.run.safe_sizes import pick_cases_to_grow

HERE = ("--workers", "0")
ONLY_OFFSETS = ("--check", "offsets", *HERE)
PAGED = {"reference": "gathered", "inputs": "paged_inputs"}


def entry(kernel, name=None, **settings):
    return sample_entry(name or kernel, kernel, module="huge", correctness="grid = { rows = 3 }", **settings)


def offsets_findings(result):
    return [finding for finding in result["findings"] if finding["check"] == "offsets"]


@pytest.fixture(scope="module")
def promised(tmp_path_factory):
    """A run of many kernels whose manifest promises tensors of three billion elements."""
    plain = [
        *("by_rows", "by_wide_rows", "by_rows_on_axis_1", "wide_when_needed", "refusing_huge_tensors", "in_chunks"),
        *("registered", "by_walking", "with_narrow_mask", "by_tiles", "with_a_hash", "by_descriptors"),
        *("needing_its_values", "allocating_on_the_host", "double", "with_unsigned_bounds"),
    ]
    entries = [
        *map(entry, plain),
        entry("with_narrow_backward", inputs="inputs_with_gradient"),
        entry("gather_pages", **PAGED),
        entry("gather_wide_pages", more="max_elements = 2_147_483_647", **PAGED),
        entry("by_rows", "within_its_promise", more="max_elements = 2_147_483_648"),
        entry("by_rows", "known", more='xfail = [{ check = "offsets", reason = "not yet" }]'),
        entry("by_rows", "waived", more='waive = [{ check = "offsets", reason = "never large" }]'),
    ]
    project = SampleProject(tmp_path_factory.mktemp("promised"), "max_elements = 3_000_000_000\n" + "".join(entries))
    return project.kernelgate("correctness", *ONLY_OFFSETS)


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("by_rows", ["with rows = 75,000,000, so that x is 75,000,000 × 40", "start = _index(", "loads element -"]),
        ("registered", ["_rows computes"]),
        ("with_narrow_backward", ["_rows computes"]),
        ("by_descriptors", ["start = tl.program_id(0) * stride"]),
        ("by_walking", ["offsets += cols"]),
        ("with_narrow_mask", ["masks the wrong elements", "offsets < rows * cols"]),
        ("by_tiles", ["with rows = ", " and cols = ", "tl.program_id(1) * stride"]),
        ("gather_pages", ["with cache of 46,875,000 × 64", "page * PAGE"]),
    ],
)
def test_an_overflow_below_the_promise_fails_with_its_line_and_size(promised, op, words):
    result = promised.result(op)
    [overflow] = [finding for finding in offsets_findings(result) if finding["kind"] == "32-bit overflow"]
    assert result["verdict"] == "failed"
    assert overflow["qualifier"] == "above 2^31 elements"
    for expected in [*words, "at huge.py:", "`max_elements` promises 3,000,000,000"]:
        assert expected in overflow["message"]


def test_a_grid_that_is_too_large_fails(promised):
    [finding] = offsets_findings(promised.result("by_rows_on_axis_1"))
    assert (finding["kind"], finding["qualifier"]) == ("grid too large", "above 2^21 elements")
    assert "programs on axis 1 of its grid, and CUDA allows 65,535" in finding["message"]


@pytest.mark.parametrize(
    "op",
    [
        *("by_wide_rows", "wide_when_needed", "refusing_huge_tensors", "in_chunks"),
        *("with_a_hash", "with_unsigned_bounds", "gather_wide_pages", "within_its_promise"),
    ],
)
def test_a_kernel_that_is_right_or_refuses_passes(promised, op):
    result = promised.result(op)
    assert [finding["verdict"] for finding in offsets_findings(result)] == ["passed"], result
    assert max(size["elements"] for size in result["safe_sizes"]) >= 2**31


@pytest.mark.parametrize("op", ["needing_its_values", "allocating_on_the_host"])
def test_a_promise_that_cannot_be_followed_is_a_gap_and_no_failure(promised, op):
    result = promised.result(op)
    assert result["verdict"] != "failed"
    assert "unmeasured" in [finding.get("reason") for finding in offsets_findings(result)]


def test_a_loop_that_is_too_long_to_follow_is_still_followed_up_to_the_promise(tmp_path):
    manifest = entry("in_a_while_loop", more="max_elements = 1000") + entry("in_a_while_loop", "unpromised")
    done = SampleProject(tmp_path, manifest).kernelgate("correctness", *ONLY_OFFSETS)
    done.assert_outcome(0)
    for op, safe in (("in_a_while_loop", 1000), ("unpromised", 120)):
        assert {(size["elements"], size["end"]) for size in done.result(op)["safe_sizes"]} == {(safe, "unknown")}


def test_the_manifest_can_excuse_it_and_other_kernels_are_named(promised):
    assert promised.result("known")["reason"] == "known_failure"
    assert [finding["reason"] for finding in offsets_findings(promised.result("waived"))] == ["waived"]
    assert [finding["reason"] for finding in offsets_findings(promised.result("double"))] == ["size_unknown"]


def test_without_a_promise_the_size_is_reported_for_the_smallest_and_largest_case(tmp_path):
    manifest = sample_entry("by_rows", "by_rows", module="huge", correctness="grid = { rows = [1, 2, 3, 4] }")
    done = SampleProject(tmp_path, manifest).kernelgate("correctness", *HERE)
    done.assert_outcome(0)
    assert sorted(result["params"]["rows"] for result in done.results("by_rows") if "safe_sizes" in result) == [2, 4]
    assert "32-bit offsets overflow above 2^31 elements, along rows" in " ".join(done.stdout.split())
    assert "offsets and grids are safe up to 2^31 elements" in (done.out / "report.html").read_text()


def test_an_installed_package_is_the_projects_although_its_named_operator_does_not_run(tmp_path):
    installed = tmp_path / "installed"
    installed.mkdir()
    shutil.copy(REPOSITORY / "tests/samples/huge.py", installed / "library.py")
    named = entry("by_rows", "named").replace('kernel = "huge:', 'kernel = "library:')
    adapted = entry("by_rows", "adapted").replace('kernel = "huge:', 'kernel = "adapter:')
    project = SampleProject(tmp_path / "project", named + adapted)
    project.write("adapter.py", "import library\ndef by_rows(x): return library.by_rows(x)")
    path = f"{REPOSITORY / 'src'}:{installed}"
    done = project.kernelgate("correctness", "--op", "adapted", "--check", "offsets", "--workers", "1", PYTHONPATH=path)
    assert "overflow" in [size["end"] for size in done.result("adapted")["safe_sizes"]]


def test_every_option_is_grown_in_some_case_but_not_every_combination():
    operator = Operator("op", Callee("kernel"), "reference", "")
    grid = itertools.product([2, 3, 4], [False, True], ["sum", "mean", "max"], [{}, {"window": 5}])
    params = [{"rows": rows, "causal": causal, "mode": mode, **more} for rows, causal, mode, more in grid]
    picked = [case.params for case in pick_cases_to_grow(Case(str(it), "correctness", operator, it) for it in params)]
    assert len(picked) <= 4
    for name in ("causal", "mode", "window"):
        assert {it.get(name) for it in picked} == {it.get(name) for it in params}


def test_explore_fails_an_overflow_in_a_tensor_that_fits_on_a_gpu(tmp_path):
    manifest = entry("by_rows") + entry("by_rows_on_axis_1") + entry("by_rows", "modest", more="max_elements = 1000000")
    done = SampleProject(tmp_path, manifest).kernelgate("explore", "--budget", "0.1", *ONLY_OFFSETS)
    done.assert_outcome(1, fault="32-bit overflow")
    assert [result["op"] for result in done.run["results"] if result["verdict"] == "failed"] == ["by_rows"]


ACCEPT = '[[accept]]\nop = "op"\nweakens = ["checks"]\nreason = "callers never pass more"\n'


@pytest.mark.parametrize(
    ("before", "after", "old_settings", "new_settings", "fault"),
    [
        ("by_wide_rows", "by_rows", "", "", "32-bit overflow"),
        ("refusing_huge_tensors", "by_rows", "", "", "32-bit overflow"),
        ("by_rows", "by_rows_on_axis_1", "", "", "grid too large"),
        ("by_wide_rows", "by_rows", "", "max_elements = 1000000\n", "32-bit overflow"),
        ("by_wide_rows", "by_rows", "max_elements = 1000000\n", "max_elements = 1000000\n", None),
        ("by_wide_rows", "by_rows", "", ACCEPT, None),
        ("by_rows", "by_walking", "", "", None),
    ],
)
def test_a_gate_fails_a_change_that_lowers_the_safe_size(tmp_path, before, after, old_settings, new_settings, fault):
    project = SampleProject(tmp_path, old_settings + entry(before, "op"))
    project.commit()
    project.write(MANIFEST, new_settings + entry(after, "op"))
    done = project.gate(*HERE)
    done.assert_outcome(1 if fault else 0, fault=fault)


def test_an_adopted_call_is_grown_by_its_axes(tmp_path):
    project = SampleProject(tmp_path, 'max_elements = 4_294_967_296\ntests = [{ path = "tests", adopt = true }]\n')
    project.write(
        "tests/test_pages.py",
        """
        import huge, torch

        def test_pages():
            made = huge.paged_inputs(3, "cuda")
            torch.testing.assert_close(huge.gather_pages(**made), huge.gathered(**made))
        """,
    )
    done = project.kernelgate("correctness", *ONLY_OFFSETS)
    done.assert_outcome(1, fault="32-bit overflow")
    [result] = done.results("huge.gather_pages")
    ends = {size["dimension"]: size["end"] for size in result["safe_sizes"]}
    assert ends["axis 0 of cache"] == "overflow"
