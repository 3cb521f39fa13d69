"""A call on a side stream. Work that strays to another stream then runs too early, or too late."""

import functools
from collections.abc import Iterator

import torch

from ..harness.blame import during
from .oracle.observation import Tensors
from .rig.trial import Fault, NotApplicable, Trial

_CYCLES_A_SECOND = 2e9
# The delay must outlast the host's part of the call.
_SHORTEST_DELAY, _LONGEST_DELAY = 0.002, 0.05


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """One for all cases, as each stream gets a memory pool and library workspaces of its own."""
    return torch.cuda.Stream()


def check(trial: Trial) -> Iterator[Fault]:
    if trial.subject.device.type != "cuda":
        raise NotApplicable("streams need a GPU")
    cycles = int(_CYCLES_A_SECOND * min(max(trial.quickest_call, _SHORTEST_DELAY), _LONGEST_DELAY))

    def arrive_late(tensors: Tensors) -> None:
        torch.cuda.synchronize()  # they were made on another stream
        floats = [each.data for each in tensors.values() if each.is_floating_point() and 0 not in each.stride()]
        values = [each.clone() for each in floats]
        for each in floats:
            each.fill_(torch.nan)
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        for each, value in zip(floats, values, strict=True):
            each.copy_(value)

    def hold_up_the_default_stream(_: Tensors) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(cycles)

    for delay, how in (
        (arrive_late, "on a side stream that is still producing its inputs"),
        (hold_up_the_default_stream, "on a side stream, while the default stream is busy"),
    ):
        call = trial.begin()
        with during(circumstance=how), torch.cuda.stream(_side_stream()):
            call.forward(delay).backward(just_before=delay)
        if detail := trial.objection(call.finish()):
            yield Fault("works on the wrong stream", f"{how}, {detail}", call)
            return
