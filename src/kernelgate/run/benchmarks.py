"""Feeds samples from another clock to pytest-benchmark, so that its tables and JSON show device time."""

from typing import Any

import msgspec
import pytest

from ..records.measurement import Measurement
from ..records.result import Result


class ReplayClock:
    """A timer for pytest-benchmark that advances only when a recorded sample is replayed."""

    __name__ = "kernelgate"

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        """Return the seconds of all the samples that have been replayed so far."""
        return self.now


CLOCK = ReplayClock()
MARK = pytest.mark.benchmark(timer=CLOCK)


def replay_result(benchmark: Any, result: Result) -> None:
    """Feed the timings in a finished `result` to pytest-benchmark, so that they appear in its JSON report.

    The case's parameters, and the metrics of the other implementations that were timed, go with them. `benchmark` is
    the fixture of a test that carries `MARK`, which installs a fake clock.
    """
    assert result.measurement is not None
    benchmark.group = f"{result.op} {result.mode}"
    benchmark.params = {**result.params, "mode": result.mode}
    peers = {
        name: msgspec.to_builtins(peer.measurement.metrics) for name, peer in result.peers.items() if peer.measurement
    }
    benchmark.extra_info.update(hardware=result.hardware, peers=peers)
    replay_samples(benchmark, result.measurement)


def replay_samples(benchmark: Any, measurement: Measurement) -> None:
    """Make the `benchmark` fixture record each of a measurement's samples as one round, without running a kernel."""
    samples = iter(measurement.samples_us)

    def advance_clock() -> None:
        """Move the fake clock forward by the next recorded timing, so that pytest-benchmark measures just that."""
        CLOCK.now += next(samples) / 1e6

    CLOCK.now = 0.0
    benchmark.extra_info.update(timed=measurement.main_metric, metrics=msgspec.to_builtins(measurement.metrics))
    benchmark.pedantic(advance_clock, rounds=len(measurement.samples_us), iterations=1)
