"""Feeds samples from another clock to pytest-benchmark, so that its tables and JSON show device time."""

from typing import Any

import msgspec
import pytest

from ..records.measurement import Measurement
from ..records.result import Result


class ReplayClock:
    """The `timer` of a benchmark. It moves only when a sample is replayed."""

    __name__ = "kernelgate"

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now


CLOCK = ReplayClock()
MARK = pytest.mark.benchmark(timer=CLOCK)


def replay(benchmark: Any, result: Result) -> None:
    """Feed a result to `benchmark`, the fixture of a test that carries `MARK`."""
    assert result.measurement is not None
    benchmark.group = f"{result.op} {result.mode}"
    benchmark.params = {**result.params, "mode": result.mode}
    peers = {name: msgspec.to_builtins(it.measurement.metrics) for name, it in result.peers.items() if it.measurement}
    benchmark.extra_info.update(hardware=result.hardware, peers=peers)
    replay_samples(benchmark, result.measurement)


def replay_samples(benchmark: Any, measurement: Measurement) -> None:
    samples = iter(measurement.samples_us)

    def elapse() -> None:
        CLOCK.now += next(samples) / 1e6

    CLOCK.now = 0.0
    benchmark.extra_info.update(timed=measurement.main_metric, metrics=msgspec.to_builtins(measurement.metrics))
    benchmark.pedantic(elapse, rounds=len(measurement.samples_us), iterations=1)
