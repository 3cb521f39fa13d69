"""The `streams` check: calls the kernel on a side stream while a stream is delayed.

Work that strays to another stream then runs too early, or too late.
"""

from collections.abc import Iterator

import torch

from ..harness.blame import error_context
from ..records.faults import FaultKind
from .oracle.observation import Tensors, is_expanded
from .trial import Fault, NotApplicable, Trial

# In seconds. The delay must outlast the host's part of the call.
_SHORTEST_DELAY = 0.002
_LONGEST_DELAY = 0.05


def check(trial: Trial) -> Iterator[Fault]:
    """Check that the kernel keeps its work on the current CUDA stream, and yield a fault if it does not.

    It is called on a side stream twice: while that is still producing the inputs, and while the default stream is busy.
    """
    streams, synchronize = trial.subject.backend.streams, trial.subject.backend.synchronize
    if not streams:
        raise NotApplicable("streams need a GPU")
    seconds = min(max(trial.quickest_call_seconds, _SHORTEST_DELAY), _LONGEST_DELAY)

    def delay_inputs(tensors: Tensors) -> None:
        """Fill the float tensors with NaN, and have the current stream restore their values only after a delay."""
        synchronize()  # they were made on another stream
        floats = [tensor.data for tensor in tensors.values() if tensor.is_floating_point() and not is_expanded(tensor)]
        originals = [tensor.clone() for tensor in floats]
        for tensor in floats:
            tensor.fill_(torch.nan)
        synchronize()
        streams.delay(seconds)
        for tensor, original in zip(floats, originals, strict=True):
            tensor.copy_(original)

    def delay_default_stream(_: Tensors) -> None:
        """Keep the default stream busy for a while, so that any work launched on it runs late."""
        synchronize()
        with streams.on_default():
            streams.delay(seconds)

    for delay, circumstance in (
        (delay_inputs, "on a side stream that is still producing its inputs"),
        (delay_default_stream, "on a side stream, while the default stream is busy"),
    ):
        call = trial.prepare_call()
        with error_context(circumstance=circumstance), streams.on_side():
            call.forward(just_before=delay).backward(just_before=delay)
        if detail := trial.describe_errors(call.finish()):
            yield Fault(FaultKind.WRONG_STREAM, f"{circumstance}, {detail}", call)
            return
