"""Lets plain pytest, or an editor, collect a manifest's cases and run them in its own process."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace as _replace

from .compare.known_failures import allowing_for_known_failures as _allowing_for_known_failures
from .manifest import project as _projects
from .manifest.selection import Selection as _Selection
from .manifest.selection import on_device as _on_device
from .records import case as _case
from .records import task as _task
from .runner import benchmarks as _benchmarks
from .worker import bench as _bench
from .worker.item import raise_for as _raise_for

__all__ = ["correctness_tests", "perf_tests"]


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
    cases = _on_device(_Selection([kind]).pick(project.cases), launch.device)
    return launch, pytest.mark.parametrize("case", cases, ids=[case.id for case in cases])


_bench_for = functools.cache(_bench.Bench)
