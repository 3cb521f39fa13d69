"""Runs a case once and notes what its kernel, its input maker and its judges each use of the project."""

import re
from collections.abc import Callable
from contextlib import suppress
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
from ..checks.oracle.observation import Observation, gradients
from ..harness.blame import Raised, Skip, acting
from ..harness.footprint import FootprintTracer
from ..harness.inputs import Inputs
from ..harness.nested import output_tensors
from ..harness.subject import Subject
from ..records.adoption import THE_TESTS_OWN, is_test_code
from ..records.case import TestFile
from ..records.requests import Party, Trace
from ..records.tree import Footprint, Usage

_CALLS_A_CUSTOM_OPERATOR = re.compile(rb"torch\.ops\b")
_HIDES_A_CALL = re.compile(
    rb"torch\.ops\b|\b(getattr|vars|globals|eval|exec|__import__|getfixturevalue|importorskip)\("
    rb"|\b(importlib|pkgutil|runpy|subprocess|multiprocessing|os\.system|inspect)\b"
)


class _Role:
    """Some of an operator's functions, and the code that ran on their behalf."""

    def __init__(self, subject: Subject, tracer: FootprintTracer, party: Party, paths: dict[str, str | None]) -> None:
        self._tracer = tracer
        self._paths = {key: path for key, path in paths.items() if path}
        with tracer.recording():
            self.roots: list[object] = [subject.load(party, key, path) for key, path in self._paths.items()]
        self.ran: set[CodeType] = set()

    def usage(self) -> Usage:
        return self._tracer.summarize_usage(self._paths.values(), self.roots, self.ran)


def footprint(request: Trace, backend: Backend, tracer: FootprintTracer) -> Footprint:
    """Raises if a function cannot be imported, or the call fails. A call that cannot be made here is left out."""
    case, operator = request.case, request.case.operator
    with tracer.recording():
        subject = open_subject(replace(case, requires=[]), backend, request.seed, tracer.importer)
    kernel = _Role(subject, tracer, "kernel", {"kernel": operator.kernel.path})
    inputs = _Role(subject, tracer, "input maker", {"inputs": operator.inputs, "work": operator.work})
    # Only pytest can import what a test's own reference needs, and that has to wait for the test's run.
    reference = None if case.is_adopted and not _is_a_library_path(operator.reference) else operator.reference
    judging = {"reference": reference, "truth": operator.truth, "comparer": operator.comparer}
    judges = _Role(subject, tracer, "reference", judging | {f"checks.{k}": v for k, v in operator.checks.items()})
    if request.runs:
        with suppress(Skip):
            try:
                subject = open_subject(case, backend, request.seed, tracer.importer, is_timed=case.kind == "perf")
                _run(subject, tracer, kernel, inputs, judges)
            except Raised:
                if not interpreter.log.unfaithful:
                    raise
        interpreter.log.unfaithful = None
    return Footprint(kernel.usage(), inputs.usage(), judges.usage())


def footprint_of_tests(file: TestFile, tracer: FootprintTracer) -> Footprint:
    """Follow what a file's tests and fixtures refer to, without running them. Raises where that may not be all."""
    with acting("input maker"), tracer.recording():
        modules, roots = pytest_runs.roots_of(tracer.importer, file)
    usage = tracer.summarize_usage([f"{module}:" for module in modules], roots, set())
    for path in {*usage.functions, *filter(is_test_code, usage.imported.values())}:
        hiding = _HIDES_A_CALL if is_test_code(path) else _CALLS_A_CUSTOM_OPERATOR
        if hiding.search((tracer.importer.side.root / path).read_bytes()):
            raise Skip(f"{path} may call code that it does not name")
    return Footprint(usage, usage, usage)


def _is_a_library_path(path: str | None) -> bool:
    return path not in (None, THE_TESTS_OWN) and not is_test_code(f"{str(path).partition(':')[0].replace('.', '/')}.py")


def _run(subject: Subject, tracer: FootprintTracer, kernel: _Role, inputs: _Role, judges: _Role) -> None:
    with tracer.recording(inputs.ran):
        made = subject.make_inputs()
    launches = watching_launches(lambda function, *_: kernel.roots.append(function))
    # One config is enough to see which code runs, and spares compiling the others.
    # Compiled by torch, the project's functions would not be seen to run.
    eagerly = torch.compiler.set_stance("force_eager")
    with eagerly, tracer.recording(kernel.ran), acting("kernel"), forcing_config(0), launches:
        given = made.copy()
        seen = forward_and_backward(subject.bind(given), given)
    is_small = all(each.numel() <= subject.backend.most_elements_checked_whole for each in made.tensors.values())
    # The reference of a large case may not fit. What it refers to is then followed without running it.
    if subject.case.kind == "correctness" and is_small and subject.case.has_reference:
        try:
            with tracer.recording(judges.ran):
                _judge(subject, made, seen)
        except Raised as raised:
            if not raised.out_of_memory:
                raise


def _judge(subject: Subject, made: Inputs, seen: Observation) -> None:
    reference, given = subject.reference(), made.copy()
    with acting("reference"):
        expected = forward_and_backward(lambda: reference(given.writable(subject.written_arguments)), given)
        with suppress(Raised):  # it expects float64, and only the path that it takes matters here
            for name, actual in seen.items():
                if actual is not None and (wanted := expected.get(name)) is not None:
                    Comparer(subject, made).objection(name, actual, wanted.double())


def forward_and_backward(call: Callable[[], Any], inputs: Inputs) -> Observation:
    outputs = output_tensors(call())
    incoming = {name: torch.ones_like(output) for name, output in outputs.items() if output.requires_grad}
    return {**outputs, **gradients(outputs, inputs, incoming)}
