"""Brings kernelgate's checks and timing into a project's own pytest files. Nothing acts until it is imported and used.

kernelgate's modules are imported under private names, so that only the names in `__all__` look public.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import pytest
from msgspec.structs import replace as _replace

from . import backends as _backends
from .backends import base as _devices
from .backends.triton import interpreter as _interpreter
from .checks import standalone as _standalone
from .judging import candidates as _candidates
from .judging.case import is_missing_backward_pass as _does_not_exist
from .judging.known_failures import apply_known_failures as _allowing_for_known_failures
from .manifest import project as _projects
from .manifest.selection import Selection as _Selection
from .manifest.selection import on_device as _on_device
from .measure.measurement import Meter as _Meter
from .records import case as _case
from .records import requests as _requests
from .records.result import Finding as _Finding
from .records.result import Peer as _Peer
from .run import benchmarks as _benchmarks
from .verify.worker.problems import GivenProblem as _GivenProblem
from .worker import worker as _worker
from .worker.verifying import GivenCandidate as _GivenCandidate

__all__ = ["Verification", "assert_matches", "correctness_tests", "gpu_benchmark", "perf_tests", "verify"]


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` has found."""

    passed: bool
    # Whatever keeps the kernel from passing. Each has a `check`, a `kind` and a `message`.
    findings: list[_Finding]
    # The reference's wall time divided by the kernel's. None unless it passed, and ran without Triton's interpreter.
    speedup: float | None


def verify(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *args: Any,
    allow_torch: bool = False,
    precision: _case.Precision | None = None,
    **kwargs: Any,
) -> Verification:
    """Check and time a kernel against its reference as `kernelgate verify` does, but in this process.

    Both are called on copies of the arguments. `allow_torch` and `precision` mean what the command's flags do.
    """
    if precision not in (None, *get_args(_case.Precision)):
        raise ValueError(f"precision must be one of {', '.join(get_args(_case.Precision))}, not {precision!r}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        _interpreter.install_after_kernels()
    submission = _case.Submission("reference", "kernel", "callables", allows_torch=allow_torch)
    case = _case.with_precision(_case.make_submitted_case("kernel", submission), precision)
    candidate = _GivenCandidate(case, _GivenProblem(kernel, reference, args, kwargs, seed=0), seed=0)

    launches_before = _interpreter.log.launches
    weakness, checked = candidate.find_weakness(), candidate.check()
    result = _candidates.judge_candidate(checked, weakness, checked)
    if result.verdict == "passed":
        timed, peers = candidate.time(), None
        if _interpreter.log.launches == launches_before:
            peers = {"eager": _Peer(candidate.time("eager").measurement)}
        result = _candidates.add_timing(result, timed, peers)

    findings = [finding for finding in result.findings if finding.verdict in ("failed", "error")]
    if result.verdict == "undecided":
        findings.append(_Finding("accuracy", "skipped", result.message, reason=result.reason))
    return Verification(result.verdict == "passed", findings, result.speedups.get("eager"))


def assert_matches(
    kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, tf32: bool = False, **kwargs: Any
) -> None:
    """Assert that a kernel's outputs and gradients match its reference's, within limits derived from the reference.

    Both are called on copies of the arguments. With `tf32`, float32 results need only be as precise as TF32.
    """
    __tracebackhide__ = True
    with _skip_if_interpreter_cannot_run():
        mismatches = _standalone.find_mismatches(kernel, reference, args, kwargs, tf32)
    if mismatches:
        raise AssertionError("\n".join(mismatches))


@pytest.fixture
def gpu_benchmark(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Provide a pytest fixture like pytest-benchmark's `benchmark` that measures a call's time on the GPU.

    A test calls it as `gpu_benchmark(function, *args, **kwargs)`. Import it in the test file that uses it.
    """
    request.applymarker(_benchmarks.MARK)
    benchmark = request.getfixturevalue("benchmark")

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, record its device time with pytest-benchmark, and return its result."""
        call = functools.partial(function, *args, **kwargs)
        if benchmark.disabled:
            return benchmark(call)
        with _skip_if_interpreter_cannot_run():
            result = call()
            measurement = _Meter(lambda: call, _get_backend()).measure()
        _benchmarks.replay_samples(benchmark, measurement)
        return result

    return run


def correctness_tests(near: str) -> Callable[..., None]:
    """Make a test for each correctness case of the project that holds the file `near`. Assign it to a `test_` name."""
    spec, parametrize = _load_cases(near, "correctness")

    def test(case: _case.Case) -> None:
        """Run every check on one correctness case, allowing for the manifest's known failures."""
        outcome = _get_worker(spec).carry_out(_requests.Check(case, seed=0))
        result = _allowing_for_known_failures(case, outcome.reply.result, spec.device, every_check_ran=True)
        _skip_or_fail_unless_passed(dataclasses.replace(outcome, reply=_replace(outcome.reply, result=result)))

    return parametrize(test)


def perf_tests(near: str) -> Callable[..., None]:
    """Make a test for each perf case of the project that holds the file `near`. Assign it to a `test_` name.

    Its samples go to pytest-benchmark's table, and are compared with no baseline.
    """
    spec, parametrize = _load_cases(near, "perf")

    def test(case: _case.Case, benchmark: Any) -> None:
        """Time one perf case, and hand its samples to pytest-benchmark."""
        outcome = _get_worker(spec).carry_out(_requests.Measure(case, seed=0))
        if _does_not_exist(case, outcome.reply.result):
            pytest.skip(outcome.reply.result.message)
        _skip_or_fail_unless_passed(outcome)
        _benchmarks.replay_result(benchmark, outcome.reply.result)

    return _benchmarks.MARK(parametrize(test))


def _load_cases(near: str, kind: _case.Kind) -> tuple[_requests.WorkerSpec, pytest.MarkDecorator]:
    """Load the kernelgate project that holds the file `near`, to run its "correctness" or "perf" cases under pytest.

    Return the settings for the worker that runs them, and a `parametrize` mark with the cases of that `kind`.
    """
    project = _projects.load(*_projects.locate(Path(near).parent), _backends.device_kinds())
    spec = _requests.WorkerSpec(project.tree, _devices.available_device())
    selected = _on_device(_Selection([kind]).pick(project.cases), spec.device)
    cases = [case for case in selected if not case.test_file]
    return spec, pytest.mark.parametrize("case", cases, ids=[case.id for case in cases])


def _skip_or_fail_unless_passed(outcome: _worker.RequestOutcome) -> None:
    """Skip the current test if its case was skipped, and fail it if the case failed."""
    if outcome.reply.result.verdict == "skipped":
        pytest.skip(outcome.reply.result.message)
    outcome.raise_if_wrong()


@contextlib.contextmanager
def _skip_if_interpreter_cannot_run() -> Iterator[None]:
    """Skip the current test if the block launches a kernel that Triton's interpreter cannot run faithfully."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        _interpreter.install_after_kernels()
    _interpreter.log.unsupported_reason = None
    try:
        yield
    finally:
        if reason := _interpreter.log.unsupported_reason:
            pytest.skip(reason)


@functools.cache
def _get_backend() -> _devices.Backend:
    """Return the backend of the available device, which is created once for the process."""
    return _devices.backend_class(_devices.available_device())()


# A worker sets up the whole process, so all tests of a project share one.
_get_worker = functools.cache(_worker.Worker)
