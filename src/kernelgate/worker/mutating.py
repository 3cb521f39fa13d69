"""Lists the mutations of an operator's Triton functions, and identifies the code that the operator launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..backends.triton import interpreter, recorded
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.launches import watching_launches
from ..backends.triton.planting import find_kernel, mutations_of
from ..backends.triton.ptx import code_hash
from ..backends.triton.tuners import called_by
from ..harness.blame import acting
from ..harness.importing import Importer
from ..harness.subject import Subject
from ..records.coverage import Launched, Mutation
from .footprints import run_forward_and_backward


class _CapturedLaunch(NamedTuple):
    """One launch of a Triton kernel: its Python function, its compiled code on a GPU, and its arguments."""

    function: Callable[..., Any]
    compiled: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def list_mutations(subject: Subject, importer: Importer) -> list[Mutation]:
    """Call the kernel, and return each fault that can be planted in the project's Triton functions that it uses."""
    kernels = dict.fromkeys(launch.function for launch in _capture_launches(subject))
    functions = dict.fromkeys(function for kernel in kernels for function in called_by(kernel))
    mutations: list[Mutation] = []
    for function in functions:
        if importer.is_own(function.__module__):
            file = function.__code__.co_filename
            mutations += mutations_of(function, importer.side.path_of(file) or file)
    return mutations


def identify_launched_code(subject: Subject) -> Launched:
    """Call the kernel, and return the hashes of the code that it launches, or under the interpreter, launch records."""
    launches = _capture_launches(subject)
    if not interpreter.is_installed():
        return Launched(sorted({code_hash(launch.compiled) for launch in launches}), [])
    records = set()
    for launch in launches:
        options = {name: value for name, value in launch.kwargs.items() if name not in ("grid", "warmup")}
        if kernel := find_kernel(launch.function.__module__, launch.function.__qualname__):
            records.add(recorded.record(kernel, launch.args, options))
    return Launched([], sorted(filter(None, records)))


def _capture_launches(subject: Subject) -> list[_CapturedLaunch]:
    """Run the kernel forward and backward with each autotuner's first config, and return its Triton launches."""
    inputs = subject.make_inputs()
    launches: list[_CapturedLaunch] = []
    with (
        acting("kernel"),
        forcing_config(0),
        watching_launches(lambda *launch: launches.append(_CapturedLaunch(*launch))),
    ):
        run_forward_and_backward(subject.bind(inputs), inputs)
    return launches
