"""kernelgate inside a project's own pytest files. Nothing here acts until it is imported and used."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace as _replace

from . import backends as _backends
from .backends import base as _devices
from .backends.triton import interpreter as _interpreter
from .checks import standalone as _standalone
from .judging.case import does_not_exist as _does_not_exist
from .judging.known_failures import allowing_for_known_failures as _allowing_for_known_failures
from .manifest import project as _projects
from .manifest.selection import Selection as _Selection
from .manifest.selection import on_device as _on_device
from .measure.measurement import Meter as _Meter
from .records import case as _case
from .records import requests as _requests
from .records.tree import Tree as _Tree
from .run import benchmarks as _benchmarks
from .worker import worker as _worker

__all__ = ["assert_matches", "correctness_tests", "gpu_benchmark", "perf_tests"]


def assert_matches(
    kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, tf32: bool = False, **kwargs: Any
) -> None:
    """Call both on copies of the arguments, and compare outputs and gradients within the derived limits."""
    __tracebackhide__ = True
    with _skipping_what_the_interpreter_cannot_run():
        objections = _standalone.objections(kernel, reference, args, kwargs, tf32)
    if objections:
        raise AssertionError("\n".join(objections))


@pytest.fixture
def gpu_benchmark(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Time a call on the device, as pytest-benchmark's `benchmark` does on the host. Import it where it is used."""
    request.applymarker(_benchmarks.MARK)
    benchmark = request.getfixturevalue("benchmark")

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(function, *args, **kwargs)
        if benchmark.disabled:
            return benchmark(call)
        with _skipping_what_the_interpreter_cannot_run():
            result = call()
            measurement = _Meter(lambda: call, _backend()).measure()
        _benchmarks.replay_samples(benchmark, measurement)
        return result

    return run


def correctness_tests(near: str) -> Callable[..., None]:
    """Make a test for each correctness case of the project that holds the file `near`. Assign it to a `test_` name."""
    spec, parametrize = _collect(near, "correctness")

    def test(case: _case.Case) -> None:
        outcome = _worker_for(spec).carry_out(_requests.Check(case, seed=0))
        result = _allowing_for_known_failures(case, outcome.reply.result, spec.device, every_check_ran=True)
        _end_as(dataclasses.replace(outcome, reply=_replace(outcome.reply, result=result)))

    return parametrize(test)


def perf_tests(near: str) -> Callable[..., None]:
    """Make a test for each perf case. Its samples go to pytest-benchmark's table, and meet no baseline."""
    spec, parametrize = _collect(near, "perf")

    def test(case: _case.Case, benchmark: Any) -> None:
        outcome = _worker_for(spec).carry_out(_requests.Measure(case, seed=0))
        if _does_not_exist(case, outcome.reply.result):
            pytest.skip(outcome.reply.result.message)
        _end_as(outcome)
        _benchmarks.replay(benchmark, outcome.reply.result)

    return _benchmarks.MARK(parametrize(test))


def _collect(near: str, kind: _case.Kind) -> tuple[_requests.WorkerSpec, pytest.MarkDecorator]:
    project = _projects.load(*_projects.locate(Path(near).parent), _backends.kinds())
    spec = _requests.WorkerSpec(_Tree(str(project.root), project.pythonpath), _devices.available_device())
    cases = [it for it in _on_device(_Selection([kind]).pick(project.cases), spec.device) if not it.test_file]
    return spec, pytest.mark.parametrize("case", cases, ids=[case.id for case in cases])


def _end_as(outcome: _worker.Outcome) -> None:
    if outcome.reply.result.verdict == "skipped":
        pytest.skip(outcome.reply.result.message)
    outcome.raise_if_wrong()


@contextlib.contextmanager
def _skipping_what_the_interpreter_cannot_run() -> Iterator[None]:
    if os.environ.get("TRITON_INTERPRET") == "1":
        _interpreter.install()
    _interpreter.log.unfaithful = None
    try:
        yield
    finally:
        if reason := _interpreter.log.unfaithful:
            pytest.skip(reason)


@functools.cache
def _backend() -> _devices.Backend:
    return _devices.backend_class(_devices.available_device())()


_worker_for = functools.cache(_worker.Worker)
