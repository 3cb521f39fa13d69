"""Which of the calls that tests make become cases."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.projects import SampleProject

from kernelgate.adoption.driver import call_selection
from kernelgate.records.adoption import SeenCall
from kernelgate.records.case import Caller
from kernelgate.records.plan import ChangedLine

HERE = ("--workers", "0")


@given(
    st.lists(st.tuples(st.integers(1, 1 << 27), st.sets(st.integers(1, 30)), st.booleans()), min_size=1),
    st.integers(1, 30),
)
def test_the_calls_that_are_checked_reach_a_changed_line_if_any_call_does(rows, number):
    calls = [
        SeenCall(
            "k:f",
            Caller(f"t.py::t[{at}]"),
            {"x": [at]},
            True,
            size,
            False,
            [],
            [f"flag={flag}"],
            [],
            lines={"k.py": lines},
        )
        for at, (size, lines, flag) in enumerate(rows)
    ]
    changed = ChangedLine("k.py", number, number)
    chosen = call_selection.select_calls_to_check(calls, [changed])
    assert 1 <= len(chosen) <= 8
    assert any(changed.is_among(call.lines) for call in chosen) == any(changed.is_among(call.lines) for call in calls)


TWO_PASSES = """
    import torch, triton, triton.language as tl

    @triton.jit
    def _double(x_ptr, y_ptr):
        tl.store(y_ptr + tl.arange(0, 8), 2 * tl.load(x_ptr + tl.arange(0, 8)))

    def launch(x):
        y = torch.empty(8, device=x.device)
        _double[(1,)](x.contiguous(), y)
        return y

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x))
        backward = staticmethod(lambda ctx, dy: launch(torch.empty(8, device=dy.device)))

    def double_each_element(x): return Double.apply(x)
"""
IMPORTS_TWO_PASSES = """
    import torch
    from a_library_whose_name_is_rather_long import double_each_element
"""
FORWARD_TEST = """
    def test_forward():
        x = torch.randn(8)
        torch.testing.assert_close(double_each_element(x), 2 * x)
"""
BACKWARD_TEST = """
    def test_backward():
        x = torch.randn(8, requires_grad=True)
        double_each_element(x).backward(torch.randn(8))
        assert x.grad.shape == x.shape
"""


@pytest.mark.parametrize("files", [[FORWARD_TEST + BACKWARD_TEST], [FORWARD_TEST, BACKWARD_TEST]], ids=["one", "two"])
def test_a_call_with_a_backward_pass_is_checked_beside_its_twin_without_one(tmp_path, files):
    project = SampleProject(tmp_path, 'tests = [{ path = "tests", adopt = true }]')
    project.write("a_library_whose_name_is_rather_long.py", TWO_PASSES)
    for number, tests in enumerate(files):
        project.write(f"tests/test_{number}.py", IMPORTS_TWO_PASSES + tests)
    finished = project.kernelgate("correctness", *HERE)
    calls = finished.run["results"][len(files) :]
    verdicts = {result["found_in"].partition("::")[2]: result["verdict"] for result in calls}
    assert verdicts == {"test_forward": "passed", "test_backward": "failed"}
    for result in calls:
        again = project.kernelgate("correctness", "--case", result["id"], *HERE)
        assert [(each["id"], each["verdict"]) for each in again.run["results"]] == [(result["id"], result["verdict"])]
