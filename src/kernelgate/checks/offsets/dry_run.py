"""Calls the kernel once on a grown case, forward and backward, with hollow tensors and dry launches."""

import linecache
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...backends.triton.autotuning import forcing_config
from ...backends.triton.interpreter.dry_launches import (
    DryLaunchLog,
    GridTooLarge,
    LaunchRefused,
    LaunchTooLong,
    launching_dry,
)
from ...backends.triton.interpreter.overflows import SourceLine
from ...harness.blame import ProjectError, Skip, running_code_of
from ...harness.hollow import HollowMemory, TensorTooLarge
from ...harness.inputs import Inputs
from ...harness.nested import output_tensors
from ...harness.refusal import is_deliberate_rejection
from ...harness.subject import Subject
from ...records.safe_sizes import GrowthEnd
from ...shortening import first_line, join_some
from ..oracle.observation import compute_gradients
from .dimensions import Argument, GrowingCase, Growth

_MAX_OTHER_LINES = 8


@dataclass(frozen=True)
class DryRun:
    """What one call of a grown case has shown."""

    # None if the call is safe.
    end: GrowthEnd | None
    detail: str = ""
    log: DryLaunchLog = field(default_factory=DryLaunchLog)
    # Whether a kernel left its tensors in a way that it does not at the case's own size. Then the call is no legal one.
    has_strayed: bool = False
    # Whether the call was given up, as it took too long.
    was_too_long: bool = False


def run_at_own_size(case: GrowingCase) -> DryLaunchLog:
    """Call the kernel at the case's own size, and return what its launches show. Raise if the call does."""
    with HollowMemory() as memory, launching_dry(memory) as log:
        _call_kernel(case.subject, case.make_inputs({}))
    return log


def run_grown(case: GrowingCase, growth: Growth, own_size: DryLaunchLog, runs_programs: bool) -> DryRun:
    """Call the kernel on the grown case, and return whether that is safe.

    `own_size` is what the call shows at the case's own size. Its values are right there, so what wraps there wraps on
    purpose, as a hash does. Without `runs_programs`, only the wrapper and the grids are tried.
    """
    with HollowMemory() as memory, launching_dry(memory, runs_programs) as log:
        inputs, stop = None, None
        try:
            inputs = case.make_inputs(growth)
            _call_kernel(case.subject, inputs)
        except (Skip, ProjectError) as raised:
            stop = raised
    has_strayed = bool(log.stray_accesses - own_size.stray_accesses)
    call = _describe_call(growth, inputs) if inputs else ""
    overflowing = [line for line in log.overflows if line not in own_size.overflows]
    if isinstance(stop, GridTooLarge):
        return DryRun(GrowthEnd.GRID, f"{call}, {stop}", log)
    if stop and _is_refusal(stop):
        return DryRun(GrowthEnd.REFUSED, first_line(str(stop)), log)
    if overflowing:
        return DryRun(GrowthEnd.OVERFLOW, f"{call}, {_describe_overflows(overflowing, log)}", log, has_strayed)
    if stop:
        cause = stop.error if isinstance(stop, ProjectError) else stop
        was_too_long = isinstance(cause, LaunchTooLong | TimeoutError)
        return DryRun(GrowthEnd.UNKNOWN, first_line(str(stop)), log, has_strayed, was_too_long)
    if unreached := sorted(log.given_huge_tensor - log.reached_far_half):
        return DryRun(GrowthEnd.UNKNOWN, f"{unreached[0]} never reached the far half of a tensor", log, has_strayed)
    return DryRun(None, log=log, has_strayed=has_strayed)


def _call_kernel(subject: Subject, inputs: Inputs) -> None:
    """Run the kernel's forward and backward pass, with the first config of each autotuner."""
    with running_code_of("kernel"), forcing_config(0):
        outputs = output_tensors(subject.bind(inputs)())
        incoming = {name: torch.zeros_like(output) for name, output in outputs.items() if output.requires_grad}
        compute_gradients(outputs, inputs, incoming)


def _is_refusal(stop: Skip | ProjectError) -> bool:
    """Return whether an exception would end a real call of this size too, and is not the dry run's doing."""
    if isinstance(stop, Skip):
        return isinstance(stop, LaunchRefused | TensorTooLarge)
    return not (stop.is_timeout or stop.is_out_of_memory) and is_deliberate_rejection(stop.error)


def _describe_call(growth: Growth, inputs: Inputs) -> str:
    """Return the words that name a grown call, such as "with rows = 42,949,670, so that x is 42,949,670 × 100"."""
    name, largest = max(inputs.tensors.items(), key=lambda item: math.prod(item[1].shape))
    shape = " × ".join(f"{size:,}" for size in largest.shape)
    values = []
    for dimension, factor in growth.items():
        if isinstance(dimension, Argument):
            value = dimension.times(factor)
            values.append(f"{dimension.name} = {value:,}" if isinstance(value, int) else f"{dimension.name} = {value}")
    if values:
        return f"with {' and '.join(values)}, so that {name} is {shape}"
    return f"with {name} of {shape}"


def _describe_overflows(lines: list[SourceLine], log: DryLaunchLog) -> str:
    """Say what the first line that overflows computes and what follows from that, and name the other lines."""
    first, *others = lines
    overflow = log.overflows[first]
    text = [
        f"{overflow.kernel} computes {overflow.exact:,} in 32 bits, and so {overflow.effect}",
        f"  at {_describe_line(first)}: {linecache.getline(*first).strip()}",
    ]
    if others:
        text.append(f"  32 bits also overflow at {join_some(list(map(_describe_line, others)), _MAX_OTHER_LINES)}")
    return "\n".join(text)


def _describe_line(line: SourceLine) -> str:
    """Return a line's place as `file:number`, with the path from the project's root or from the installed packages."""
    file = Path(line.file)
    if file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    return f"{str(file).rpartition('-packages/')[2]}:{line.number}"
