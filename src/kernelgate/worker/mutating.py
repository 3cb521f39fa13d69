"""Lists an operator's mutations, and the code that it launches with or without one."""

from collections.abc import Callable
from typing import Any

from ..backends.triton import interpreter, recorded
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.launches import code_hash, watching_launches
from ..backends.triton.planting import find_kernel, mutations_of
from ..backends.triton.tuners import called_by
from ..harness.blame import acting
from ..harness.importing import Importer
from ..harness.subject import Subject
from ..records.coverage import Launched, Mutation
from .footprints import forward_and_backward


def mutations(subject: Subject, importer: Importer) -> list[Mutation]:
    kernels = dict.fromkeys(function for function, *_ in _launches(subject))
    functions = dict.fromkeys(each for kernel in kernels for each in called_by(kernel))
    files = {it: it.__code__.co_filename for it in functions if importer.is_own(it.__module__)}
    return [each for it, file in files.items() for each in mutations_of(it, importer.side.path_of(file) or file)]


def launched(subject: Subject) -> Launched:
    launches = _launches(subject)
    if not interpreter.is_installed():
        return Launched(sorted({code_hash(compiled) for _, compiled, _, _ in launches}), [])
    records = set()
    for function, _, args, kwargs in launches:
        options = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        if kernel := find_kernel(function.__module__, function.__qualname__):
            records.add(recorded.record(kernel, args, options))
    return Launched([], sorted(filter(None, records)))


def _launches(subject: Subject) -> list[tuple[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]]]:
    inputs, launches = subject.make_inputs(), []
    with acting("kernel"), forcing_config(0), watching_launches(lambda *launch: launches.append(launch)):
        forward_and_backward(subject.bind(inputs), inputs)
    return launches
