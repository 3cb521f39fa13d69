"""Lists the mutations of an operator's Triton functions, and identifies the code that the operator launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..backends.triton import interpreter, launch_records
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.launches import watching_launches
from ..backends.triton.mutants import find_kernel, mutations_of
from ..backends.triton.ptx import code_hash
from ..backends.triton.tuners import kernel_and_callees
from ..harness.blame import running_code_of
from ..harness.importing import Importer
from ..harness.subject import Subject
from ..records.coverage import CompiledCode, Mutation
from .footprints import run_forward_and_backward


class _CapturedLaunch(NamedTuple):
    """One launch of a Triton kernel: its Python function, its compiled code on a GPU, and its arguments."""

    function: Callable[..., Any]
    compiled: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def list_mutations(subject: Subject, importer: Importer) -> list[Mutation]:
    """Return the deliberate small bugs that mutation testing can insert into a test case's Triton functions.

    The kernel is called once, to learn which of the project's Triton functions it launches and which those call.
    """
    kernels = dict.fromkeys(launch.function for launch in _capture_launches(subject))
    functions = dict.fromkeys(function for kernel in kernels for function in kernel_and_callees(kernel))
    mutations: list[Mutation] = []
    for function in functions:
        if importer.is_own(function.__module__):
            file = function.__code__.co_filename
            mutations += mutations_of(function, importer.side.path_of(file) or file)
    return mutations


def identify_launched_code(subject: Subject) -> CompiledCode:
    """Call a test case's kernel, and return the hashes of the compiled Triton code that it launches.

    They show whether a bug that mutation testing inserts changes that code. Triton's interpreter compiles nothing, so
    there the serialised launches are returned instead, to be compiled later.
    """
    launches = _capture_launches(subject)
    if not interpreter.is_installed():
        return CompiledCode(sorted({code_hash(launch.compiled) for launch in launches}), [])
    records = set()
    for launch in launches:
        options = {name: value for name, value in launch.kwargs.items() if name not in ("grid", "warmup")}
        if kernel := find_kernel(launch.function.__module__, launch.function.__qualname__):
            records.add(launch_records.record(kernel, launch.args, options))
    return CompiledCode([], sorted(filter(None, records)))


def _capture_launches(subject: Subject) -> list[_CapturedLaunch]:
    """Run the kernel forward and backward with each autotuner's first config, and return its Triton launches."""
    inputs = subject.make_inputs()
    launches: list[_CapturedLaunch] = []
    with (
        running_code_of("kernel"),
        forcing_config(0),
        watching_launches(lambda *launch: launches.append(_CapturedLaunch(*launch))),
    ):
        run_forward_and_backward(subject.bind(inputs), inputs)
    return launches
