"""kernelgate inside a project's own pytest files. Nothing here acts until it is imported and used."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from msgspec.structs import replace as _replace

from .checks import standalone as _standalone
from .compare.known_failures import allowing_for_known_failures as _allowing_for_known_failures
from .harness.interpreter import fidelity as _fidelity
from .manifest import project as _projects
from .manifest.selection import Selection as _Selection
from .manifest.selection import on_device as _on_device
from .measure.measurement import Meter as _Meter
from .records import case as _case
from .records import task as _task
from .runner import benchmarks as _benchmarks
from .worker import bench as _bench
from .worker.item import raise_for as _raise_for

__all__ = ["assert_matches", "correctness_tests", "gpu_benchmark", "perf_tests"]


def assert_matches(
    kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, tf32: bool = False, **kwargs: Any
) -> None:
    """Calls both on copies of the arguments, and compares outputs and gradients within the derived limits."""
    __tracebackhide__ = True
    with _skipping_what_the_interpreter_cannot_run():
        objections = _standalone.objections(kernel, reference, args, kwargs, tf32)
    if objections:
        raise AssertionError("\n".join(objections))


@pytest.fixture
def gpu_benchmark(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Called like pytest-benchmark's `benchmark`, but it takes device time. Import it where it is used."""
    request.applymarker(_benchmarks.MARK)
    benchmark = request.getfixturevalue("benchmark")

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(function, *args, **kwargs)
        if benchmark.disabled:
            return benchmark(call)
        with _skipping_what_the_interpreter_cannot_run():
            result = call()
            measurement = _Meter(lambda: call, torch.device(_bench.available_device())).measure()
        _benchmarks.replay_samples(benchmark, measurement)
        return result

    return run


def correctness_tests(near: str) -> Callable[..., None]:
    """A test for each correctness case of the project that holds the file `near`. Assign it to a `test_` name."""
    launch, parametrize = _collect(near, "correctness")

    def test(case: _case.Case) -> None:
        outcome = _bench_for(launch).carry_out(_task.Task(case, "check", seed=0))
        result = _allowing_for_known_failures(case, outcome.reply.result, launch.device, every_check_ran=True)
        outcome.reply = _replace(outcome.reply, result=result)
        _raise_for(outcome)

    return parametrize(test)


def perf_tests(near: str) -> Callable[..., None]:
    """Likewise for perf cases, whose samples go to pytest-benchmark's table. They are not compared with a baseline."""
    launch, parametrize = _collect(near, "perf")

    def test(case: _case.Case, benchmark: Any) -> None:
        outcome = _bench_for(launch).carry_out(_task.Task(case, "measure", seed=0))
        if outcome.reply.trouble == "no gradients" and case.mode_is_implied:
            pytest.skip(outcome.reply.result.message)
        _raise_for(outcome)
        _benchmarks.replay(benchmark, outcome.reply.result)

    return _benchmarks.MARK(parametrize(test))


def _collect(near: str, kind: _case.Kind) -> tuple[_task.Launch, pytest.MarkDecorator]:
    project = _projects.load(*_projects.locate(Path(near).parent))
    launch = _task.Launch(_task.Tree(str(project.root), project.pythonpath), _bench.available_device())
    cases = [it for it in _on_device(_Selection([kind]).pick(project.cases), launch.device) if not it.test_file]
    return launch, pytest.mark.parametrize("case", cases, ids=[case.id for case in cases])


@contextlib.contextmanager
def _skipping_what_the_interpreter_cannot_run() -> Iterator[None]:
    if os.environ.get("TRITON_INTERPRET") == "1":
        _fidelity.install()
    _fidelity.ledger.unfaithful = None
    try:
        yield
    finally:
        if reason := _fidelity.ledger.unfaithful:
            pytest.skip(reason)


_bench_for = functools.cache(_bench.Bench)
