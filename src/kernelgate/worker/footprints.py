"""Finds what a case's kernel, its input maker and its judges each use of the project, or what a test file uses.

The judges are the reference, the truth, the comparer and the project's own checks.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from msgspec.structs import replace

from ..adoption.worker import pytest_runs
from ..adoption.worker.subject import open_subject
from ..backends.base import Backend
from ..backends.triton import interpreter
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.launches import watching_launches
from ..checks.oracle.comparer import Comparer
from ..checks.oracle.observation import Observation, compute_gradients
from ..harness.blame import ProjectError, Skip, running_code_of
from ..harness.footprint import FootprintTracer
from ..harness.inputs import Inputs
from ..harness.nested import output_tensors
from ..harness.subject import Subject
from ..records.adoption import REFERENCE_FROM_TEST, is_test_code
from ..records.case import Case, TestFile
from ..records.requests import Party, TraceFootprint
from ..records.tree import Footprint, Usage

# What may call code that it does not name, in a library's module and in a test's.
_INDIRECT_CALL_IN_LIBRARY = re.compile(rb"torch\.ops\b")
_INDIRECT_CALL_IN_TEST = re.compile(
    rb"torch\.ops\b|\b(getattr|vars|globals|eval|exec|__import__|getfixturevalue|importorskip)\("
    rb"|\b(importlib|pkgutil|runpy|subprocess|multiprocessing|os\.system|inspect)\b"
)


@dataclass
class _FunctionGroup:
    """An operator's kernel, its input maker or its judges, with the code that ran on their behalf."""

    import_paths: list[str]
    # The objects from which references are followed.
    roots: list[object]
    ran: set[CodeType] = field(default_factory=set)

    def summarize_usage(self, tracer: FootprintTracer) -> Usage:
        """Return the functions, modules and files of the project that this group uses."""
        return tracer.summarize_usage(self.import_paths, self.roots, self.ran)


def trace_case(request: TraceFootprint, backend: Backend, tracer: FootprintTracer) -> Footprint:
    """Import a case's functions, call them once if the request says so, and return what they use of the project.

    Raise if a function cannot be imported, or the call fails. A call that cannot be made here is left out.
    """
    case, operator = request.case, request.case.operator
    with tracer.recording():
        subject = open_subject(replace(case, requires=[]), backend, request.seed, tracer.importer)
    kernel = _import_group(subject, tracer, "kernel", {"kernel": operator.kernel.path})
    maker = _import_group(subject, tracer, "input maker", {"inputs": operator.inputs, "work": operator.work})
    judges = _import_group(subject, tracer, "reference", _judge_import_paths(case))
    if request.runs:
        with suppress(Skip):
            try:
                subject = open_subject(case, backend, request.seed, tracer.importer, is_timed=case.kind == "perf")
                _run_and_record(subject, tracer, kernel, maker, judges)
            except ProjectError:
                if not interpreter.log.unsupported_reason:
                    raise
        interpreter.log.unsupported_reason = None
    return Footprint(kernel.summarize_usage(tracer), maker.summarize_usage(tracer), judges.summarize_usage(tracer))


def trace_test_file(file: TestFile, tracer: FootprintTracer) -> Footprint:
    """Return what a file's tests and fixtures refer to in the project, without running them.

    Raise Skip if they may call code that they do not name.
    """
    with running_code_of("input maker"), tracer.recording():
        modules, roots = pytest_runs.find_test_entry_points(tracer.importer, file)
    usage = tracer.summarize_usage([f"{module}:" for module in modules], roots, set())
    for path in {*usage.functions, *filter(is_test_code, usage.imported.values())}:
        indirect_call = _INDIRECT_CALL_IN_TEST if is_test_code(path) else _INDIRECT_CALL_IN_LIBRARY
        if indirect_call.search((tracer.importer.side.root / path).read_bytes()):
            raise Skip(f"{path} may call code that it does not name")
    return Footprint(usage, usage, usage)


def run_forward_and_backward(call: Callable[[], Any], inputs: Inputs) -> Observation:
    """Make a call, backpropagate ones through its outputs, and return the outputs and the inputs' gradients by name."""
    outputs = output_tensors(call())
    incoming = {name: torch.ones_like(output) for name, output in outputs.items() if output.requires_grad}
    return {**outputs, **compute_gradients(outputs, inputs, incoming)}


def _import_group(
    subject: Subject, tracer: FootprintTracer, party: Party, paths_by_key: dict[str, str | None]
) -> _FunctionGroup:
    """Import the functions at these paths while the tracer records, and return them as a group. None is passed over."""
    paths = {key: path for key, path in paths_by_key.items() if path}
    with tracer.recording():
        functions: list[object] = [subject.load(party, key, path) for key, path in paths.items()]
    return _FunctionGroup(list(paths.values()), functions)


def _judge_import_paths(case: Case) -> dict[str, str | None]:
    """Return the import paths of a case's reference, truth, comparer and own checks, by their keys in the manifest."""
    operator = case.operator
    reference = operator.reference
    if case.is_adopted and not _is_in_library_code(reference):
        reference = None  # only pytest can import what a test's own reference needs, which must wait for the test's run
    own_checks = {f"checks.{name}": path for name, path in operator.checks.items()}
    return {"reference": reference, "truth": operator.truth, "comparer": operator.comparer, **own_checks}


def _is_in_library_code(import_path: str | None) -> bool:
    """Return whether an import path names a function in a module that is not test code."""
    if import_path is None or import_path == REFERENCE_FROM_TEST:
        return False
    module = import_path.partition(":")[0]
    return not is_test_code(f"{module.replace('.', '/')}.py")


def _run_and_record(
    subject: Subject, tracer: FootprintTracer, kernel: _FunctionGroup, maker: _FunctionGroup, judges: _FunctionGroup
) -> None:
    """Run a case's input maker, kernel and judges once each, and record the code that each runs in its group."""
    with tracer.recording(maker.ran):
        inputs = subject.make_inputs()
    with (
        torch.compiler.set_stance("force_eager"),  # compiled, the project's functions would not be seen to run
        tracer.recording(kernel.ran),
        running_code_of("kernel"),
        forcing_config(0),  # one config is enough to see which code runs, and spares compiling the others
        watching_launches(lambda function, *_: kernel.roots.append(function)),
    ):
        given = inputs.copy()
        actual = run_forward_and_backward(subject.bind(given), given)
    max_elements = subject.backend.max_elements_checked_in_full
    is_small = all(tensor.numel() <= max_elements for tensor in inputs.tensors.values())
    # The reference of a large case may not fit. What it refers to is then followed without running it.
    if subject.case.kind == "correctness" and is_small and subject.case.has_reference:
        try:
            with tracer.recording(judges.ran):
                _run_reference_and_comparer(subject, inputs, actual)
        except ProjectError as raised:
            if not raised.is_out_of_memory:
                raise


def _run_reference_and_comparer(subject: Subject, inputs: Inputs, actual: Observation) -> None:
    """Run the reference, and the comparer on its results and the kernel's, only so that their code is seen to run."""
    reference, given = subject.reference(), inputs.copy()
    with running_code_of("reference"):
        expected = run_forward_and_backward(lambda: reference(given.writable(subject.written_arguments)), given)
        with suppress(ProjectError):  # the comparer expects float64, and only the path that it takes matters here
            for name, actual_tensor in actual.items():
                expected_tensor = expected.get(name)
                if actual_tensor is not None and expected_tensor is not None:
                    Comparer(subject, inputs).find_objection(name, actual_tensor, expected_tensor.double())
