"""Decides how many timing samples a case gets, and rests the GPU between them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

# Under sustained load a card reaches its power cap and slows by over 10%. Short bursts keep it below.
_BURST_SECONDS = 0.008
_REST_SECONDS = 0.05
# A shorter call is mostly launch overhead, during which the card rests anyway.
_MIN_SECONDS_TO_NEED_RESTS = 0.0007


@dataclass(frozen=True)
class SampleBudget:
    """The time to spend on sampling, and the bounds on the number of samples."""

    seconds: float
    fewest: int
    most: int

    def samples(self, seconds_a_call: float) -> int:
        """Return how many timing samples to take: the calls that fit in this time budget, within its two bounds."""
        return min(max(int(self.seconds / max(seconds_a_call, 1e-9)), self.fewest), self.most)


def needs_rests(gpu_seconds_a_call: float) -> bool:
    """Return whether calls of this length, run back to back, could drive the GPU to its power cap."""
    return gpu_seconds_a_call >= _MIN_SECONDS_TO_NEED_RESTS


def paced(count: int, gpu_seconds_a_call: float) -> Iterator[int]:
    """Yield the numbers of `range(count)`, sleeping before each burst of calls so that the GPU does not throttle."""
    burst = max(min(int(_BURST_SECONDS / max(gpu_seconds_a_call, 1e-9)), count), 1)
    rest = max(_REST_SECONDS * min(burst * gpu_seconds_a_call / _BURST_SECONDS, 1), gpu_seconds_a_call)
    for index in range(count):
        if needs_rests(gpu_seconds_a_call) and index % burst == 0:
            time.sleep(rest)
        yield index
