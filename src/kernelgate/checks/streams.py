"""A call on a side stream. Work that strays to another stream then runs too early, or too late."""

from collections.abc import Iterator

import torch

from ..harness.blame import during
from .oracle.observation import Tensors
from .trial import Fault, NotApplicable, Trial

# The delay must outlast the host's part of the call.
_SHORTEST_DELAY, _LONGEST_DELAY = 0.002, 0.05


def check(trial: Trial) -> Iterator[Fault]:
    streams, synchronize = trial.subject.backend.streams, trial.subject.backend.synchronize
    if not streams:
        raise NotApplicable("streams need a GPU")
    seconds = min(max(trial.quickest_call, _SHORTEST_DELAY), _LONGEST_DELAY)

    def arrive_late(tensors: Tensors) -> None:
        synchronize()  # they were made on another stream
        floats = [each.data for each in tensors.values() if each.is_floating_point() and 0 not in each.stride()]
        values = [each.clone() for each in floats]
        for each in floats:
            each.fill_(torch.nan)
        synchronize()
        streams.delay(seconds)
        for each, value in zip(floats, values, strict=True):
            each.copy_(value)

    def hold_up_the_default_stream(_: Tensors) -> None:
        synchronize()
        with streams.on_default():
            streams.delay(seconds)

    for delay, how in (
        (arrive_late, "on a side stream that is still producing its inputs"),
        (hold_up_the_default_stream, "on a side stream, while the default stream is busy"),
    ):
        call = trial.begin()
        with during(circumstance=how), streams.on_side():
            call.forward(delay).backward(just_before=delay)
        if detail := trial.objection(call.finish()):
            yield Fault("works on the wrong stream", f"{how}, {detail}", call)
            return
