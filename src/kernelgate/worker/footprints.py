"""Finds what a case's kernel, its input maker and its judges each use of the project, or what a test file uses.

The judges are the reference, the truth, the comparer and the project's own checks.
"""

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
from ..harness.indirect_calls import find_indirect_call
from ..harness.inputs import Inputs
from ..harness.nested import output_tensors
from ..harness.subject import Subject
from ..records.adoption import REFERENCE_FROM_TEST, is_test_code
from ..records.case import Case, TestFile
from ..records.requests import Party, TraceFootprint
from ..records.tree import Footprint, Usage


@dataclass
class _FunctionGroup:
    """An operator's kernel, its input maker or its judges, with the code that ran on their behalf."""

    import_paths: list[str]
    # The objects from which references are followed.
    roots: list[object]
    ran: set[CodeType] = field(default_factory=set)

    def summarize_usage(self, tracer: FootprintTracer) -> Usage:
        """Return the project's functions, modules and files that this group of functions ran, read or refers to.

        A group is an operator's kernel, its input maker, or its reference with the other code that judges results.
        """
        return tracer.summarize_usage(self.import_paths, self.roots, self.ran)


def trace_case(request: TraceFootprint, backend: Backend, tracer: FootprintTracer) -> Footprint:
    """Return the project's functions and files that a test case depends on, to tell whether a change affects it.

    They are listed apart for its kernel, its input maker, and its reference with the other code that judges results.
    Those are imported, and also called once if the request says so. Raise if one cannot be imported, or the call fails.
    A call that cannot be made on this machine is left out.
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
    """Return the project's functions and files that a test file's tests and fixtures refer to, without running them.

    Raise Skip if they may call code that they do not name, as through `getattr` or a subprocess.
    """
    with running_code_of("input maker"), tracer.recording():
        modules, roots = pytest_runs.find_test_entry_points(tracer.importer, file)
    usage = tracer.summarize_usage([f"{module}:" for module in modules], roots, set())
    for path in {*usage.functions, *filter(is_test_code, usage.imported.values())}:
        source = (tracer.importer.side.root / path).read_bytes()
        reached = usage.functions.get(path, set()) | usage.on_import.get(path, set())
        if name := find_indirect_call(source, reached, is_test_code(path), tracer.importer.is_own_package):
            raise Skip(f"{path} may call any code through `{name}`")
    return Footprint(usage, usage, usage)


def run_forward_and_backward(call: Callable[[], Any], inputs: Inputs) -> Observation:
    """Make a call, backpropagate ones through its outputs, and return the outputs and the inputs' gradients by name."""
    outputs = output_tensors(call())
    incoming = {name: torch.ones_like(output) for name, output in outputs.items() if output.requires_grad}
    return {**outputs, **compute_gradients(outputs, inputs, incoming)}


def _import_group(
    subject: Subject, tracer: FootprintTracer, party: Party, paths_by_key: dict[str, str | None]
) -> _FunctionGroup:
    """Import some of an operator's functions while `tracer` records what runs, and return them as a _FunctionGroup.

    `paths_by_key` maps manifest keys to import paths, and a path of None is passed over. `subject` is the test case
    that loads them. A failure is blamed on `party`, such as "kernel" or "reference".
    """
    paths = {key: path for key, path in paths_by_key.items() if path}
    with tracer.recording():
        functions: list[object] = [subject.load(party, key, path) for key, path in paths.items()]
    return _FunctionGroup(list(paths.values()), functions)


def _judge_import_paths(case: Case) -> dict[str, str | None]:
    """Return the import paths of the functions that decide whether a case's results are right, by their manifest keys.

    Those are the reference, the exact reference (`truth`), the custom comparison (`comparer`) and the project's own
    checks. One that the case lacks, or that cannot be imported yet, is None.
    """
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
    """Run a test case once under `tracer`, to learn which of the project's functions each of its parts executes.

    The code that runs is added to `maker` for making the inputs, to `kernel` for the kernel, and to `judges` for the
    reference and the comparison. The reference and the comparison run only for a small correctness case.
    """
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
    """Run a case's reference and its custom comparison function, only so that a tracer sees which code they execute.

    `actual` holds the kernel's outputs and gradients by name. The outcome of the comparison is discarded.
    """
    reference, given = subject.reference(), inputs.copy()
    with running_code_of("reference"):
        expected = run_forward_and_backward(lambda: reference(given.writable(subject.written_arguments)), given)
        with suppress(ProjectError):  # the comparer expects float64, and only the path that it takes matters here
            for name, actual_tensor in actual.items():
                expected_tensor = expected.get(name)
                if actual_tensor is not None and expected_tensor is not None:
                    Comparer(subject, inputs).find_objection(name, actual_tensor, expected_tensor.double())
