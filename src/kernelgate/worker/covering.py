"""Calls a kernel once, and records what the call reaches of the project's wrappers and Triton functions."""

import ast
import inspect
import math
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from ..backends.triton import interpreter
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.interpreter.budget import InterpreterBudget, limited_to
from ..backends.triton.interpreter.mask_coverage import watching_masks
from ..backends.triton.launches import constexpr_arguments, watching_launches
from ..backends.triton.mutants import is_rejected_by_triton
from ..backends.triton.tuners import kernel_and_callees
from ..checks.call import KernelCall
from ..checks.oracle.kernel_as_reference import make_reference
from ..harness import sites
from ..harness.blame import ProjectError, Skip, TooLarge
from ..harness.call_graph import walk
from ..harness.guards import FillBytes
from ..harness.importing import Importer
from ..harness.sites import FunctionNode
from ..harness.subject import Subject
from ..harness.tracing import TraceFunction, tracing_frames
from ..records.coverage import CallCoverage, Site
from ..records.requests import MeasureCoverage
from ..records.result import Reason

_MAX_EXPLORED_BYTES = 64 << 20


def measure_coverage(request: MeasureCoverage, subject: Subject, importer: Importer) -> CallCoverage:
    """Run a test case's kernel forward and backward, and return which lines, branches and mask outcomes it reaches.

    The reference is called first. Raise if it, the input maker or the kernel refuses the case. If the request has a
    time limit, raise TooLarge for a case that is too large, or too much work for the interpreter. That work is counted
    and not timed, so that a busy machine drops no more cases than an idle one. Such a request is skipped as EMPTY
    if Triton rejects a kernel that is launched for an empty input.
    """
    inputs = subject.make_inputs()
    if request.seconds and inputs.stored_bytes > _MAX_EXPLORED_BYTES:
        raise TooLarge("it is too large to explore")
    has_empty_input = any(not tensor.numel() for tensor in inputs.tensors.values())
    reference = make_reference(subject, inputs)
    tracer = _CoverageTracer(importer, request.seconds)
    with forcing_config(0):
        reference.compute_yardstick()
        try:
            with watching_launches(tracer.record_launch), tracer.tracing():
                KernelCall(subject, inputs, reference.incoming, FillBytes()).forward().backward().finish()
        except ProjectError as raised:
            if request.seconds and has_empty_input and is_rejected_by_triton(raised.error):
                raise Skip(f"with an empty input, {raised}", Reason.EMPTY) from None
            raise
    operator = subject.operator
    if not operator.inputs:
        return tracer.summarize({}, [])
    maker = subject.load_input_maker()
    specification = [maker]
    if operator.reference:
        specification.append(subject.load("reference", "reference", operator.reference))
    return tracer.summarize(_find_plain_defaults(maker), specification)


class _CoverageTracer:
    """Records the lines, branches and masks that one call reaches, within an estimated `time_limit` if interpreted."""

    def __init__(self, importer: Importer, time_limit: float | None) -> None:
        self._importer = importer
        self._budget = InterpreterBudget(time_limit or math.inf)
        self._is_project_file: dict[str, bool] = {}
        # Here a site has its file's absolute path.
        self._reached: set[Site] = set()
        self._tile_sizes: set[int] = set()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Record the lines and branches of the project's code that are reached inside the block."""
        with ExitStack() as stack:
            # Compiled, the project's functions would not be seen to run.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if interpreter.is_installed():
                stack.enter_context(watching_masks(self._record_lane_site))
                self._budget = stack.enter_context(limited_to(self._budget.seconds))
            try:
                with tracing_frames(self._trace_call):
                    yield
            finally:
                if self._budget.refusal:  # the wrapper may have caught the exception, or raised another in its place
                    raise TooLarge(self._budget.refusal)

    def record_launch(self, kernel: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note a Triton launch for coverage, and keep its integer `constexpr` arguments as likely tile sizes.

        On a GPU, where a kernel's lines cannot be traced, also mark the kernel and the functions it calls as entered.
        """
        self._tile_sizes.update(
            value for value in constexpr_arguments(kernel, args, kwargs).values() if type(value) is int
        )
        if interpreter.is_installed():  # there, tracing sees them run
            return
        for function in kernel_and_callees(kernel):
            code = function.__code__
            if self._belongs_to_project(code.co_filename, function.__globals__):
                self._record_function_entry(code.co_filename, code.co_firstlineno, function.__name__)

    def summarize(self, maker_defaults: dict[str, Any], specification: list[Callable[..., Any]]) -> CallCoverage:
        """Return the traced call's coverage: the lines and branches of the functions it used, and those it reached.

        The record also holds their source text, and values from which to propose new inputs: the code's constants, the
        tile sizes, and `maker_defaults`, the default arguments of the function that makes the inputs.
        `specification` holds that function and the reference, which may know of options that the kernel has forgotten.
        """
        possible: set[Site] = set()
        sources: defaultdict[str, dict[int, str]] = defaultdict(dict)
        numbers = set()
        used = self._find_used_functions()
        for file, function in used:
            source, path = sites.parse_source(file), self._display_path(file)
            sources[path] |= {line: source.lines[line - 1].rstrip() for line in sites.line_range(function)}
            possible.update((path, line, kind) for line, kind in _find_observable_sites(function))
            numbers |= sites.find_integers(function, source)
        compared = _find_tested_constants([*used, *_find_definitions(specification)])
        reached = {(self._display_path(file), line, kind) for file, line, kind in self._reached} & possible
        tile_sizes = set(filter(sites.fits_int32, self._tile_sizes))
        numbers = set(filter(sites.fits_int32, numbers))
        return CallCoverage(
            possible, reached, sources, maker_defaults, tile_sizes, numbers, compared, self._budget.spent
        )

    def _find_used_functions(self) -> list[tuple[str, FunctionNode]]:
        """Return a (file, syntax tree) pair for each function whose coverage is reported.

        Those are the functions that ran, and the top-level functions of the same files that they mention, directly or
        not.
        """
        files: dict[FunctionNode, str] = {}
        for file, line, _ in self._reached:
            if function := sites.parse_source(file).function_at(line):
                files[function] = file
        ran = list(files)
        top_level = []
        for file in set(files.values()):
            functions = [node for node in sites.parse_source(file).module.body if isinstance(node, FunctionNode)]
            top_level += functions
            files.update(dict.fromkeys(functions, file))

        def named_functions(caller: FunctionNode) -> list[FunctionNode]:
            """Return the top-level functions whose names `caller` mentions."""
            names = sites.find_names(caller)
            return [function for function in top_level if function.name in names]

        used = sorted(walk(ran, named_functions), key=lambda function: (files[function], function.lineno))
        return [(files[function], function) for function in used]

    def _trace_call(self, frame: FrameType, *_: Any) -> TraceFunction | None:
        """Record the entry of one of the project's functions, and return a tracer for its lines. None for other frames.

        Raise TooLarge if the interpreter has passed the time limit.
        """
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if name.startswith(("<", "__annotate__")) or not self._belongs_to_project(file, frame.f_globals):
            return None
        if self._budget.spent > self._budget.seconds:  # the budget itself stops only kernels that load something
            self._budget.raise_too_large(f"its kernels take over {self._budget.seconds:g} s")
        self._record_function_entry(file, frame.f_code.co_firstlineno, name)
        return _BranchTracer(file, sites.parse_source(file).statements, self._reached).trace_event

    def _record_function_entry(self, file: str, first_line: int, name: str) -> None:
        """Record for coverage that the function `name` in `file` was called.

        `first_line` is where its code object begins, which may be a decorator. The call is recorded on the `def` line.
        """
        functions = sites.parse_source(file).functions
        def_lines = (function.lineno for function in functions if function.name == name)
        def_line = min((line for line in def_lines if line >= first_line), default=first_line)
        self._reached.add((file, def_line, "launch"))

    def _record_lane_site(self, kind: str) -> None:
        """Record for coverage that an element of a Triton mask or `where` had the outcome `kind`, such as "mask false".

        It is credited to the innermost statement of the project's code on the call stack.
        """
        frame: FrameType | None = sys._getframe()
        while frame and not self._is_project_file.get(frame.f_code.co_filename):
            frame = frame.f_back
        if not frame:
            return
        file = frame.f_code.co_filename
        if statement := sites.parse_source(file).statements.get(frame.f_lineno):
            self._reached.add((file, statement.lineno, kind))

    def _belongs_to_project(self, file: str, namespace: dict[str, Any]) -> bool:
        """Return whether a source file, whose module has the globals `namespace`, exists and is the project's."""
        if file not in self._is_project_file:
            module = namespace.get("__name__", "")
            self._is_project_file[file] = os.path.isfile(file) and self._importer.is_own(module, file)
        return self._is_project_file[file]

    def _display_path(self, file: str) -> str:
        """Return a file's path from the project's root, or the path as it is if the file lies elsewhere."""
        return self._importer.side.path_of(file) or file


class _BranchTracer:
    """Follows one frame's statements, and adds to `reached` its lines, the sides of its `if`s and its second turns."""

    def __init__(self, file: str, statements: dict[int, ast.stmt], reached: set[Site]) -> None:
        self._file = file
        self._statements = statements
        self._reached = reached
        self._previous: ast.stmt | None = None
        # By the line of each loop, its turns since it was last entered.
        self._turns: Counter[int] = Counter()

    def trace_event(self, frame: FrameType, event: str, _: Any) -> TraceFunction:
        """Record the statement that a frame has moved on to, and which way the statement before it branched."""
        current = self._statements.get(frame.f_lineno) if event == "line" else None
        previous = self._previous
        if event == "exception" or (current and current is previous):
            return self.trace_event
        if isinstance(previous, ast.If):
            self._reached.add((self._file, previous.lineno, "true" if current is previous.body[0] else "false"))
        elif isinstance(previous, ast.For | ast.While):
            self._count_turn(previous, enters_body=current is previous.body[0])
        if current:
            self._reached.add((self._file, current.lineno, "line"))
        self._previous = current
        return self.trace_event

    def _count_turn(self, loop: ast.For | ast.While, enters_body: bool) -> None:
        """Count an iteration of a loop and record it if it is the second, or reset the count if the loop has ended."""
        turns = self._turns[loop.lineno] + 1 if enters_body else 0
        self._turns[loop.lineno] = turns
        if turns == 2:
            self._reached.add((self._file, loop.lineno, "second turn"))


def _find_observable_sites(function: FunctionNode) -> list[tuple[int, str]]:
    """Return a (line, kind) pair for each line, branch or mask outcome of a function whose coverage can be measured.

    A Triton kernel also has the kind "launch". On a GPU that is its only one, since its lines cannot be traced there.
    """
    if not sites.is_kernel(function):
        return list(sites.find_sites(function))
    launch = function.lineno, "launch"
    return [launch, *sites.find_sites(function)] if interpreter.is_installed() else [launch]


def _find_definitions(functions: list[Callable[..., Any]]) -> Iterator[tuple[str, FunctionNode]]:
    """Yield the file and the syntax tree of each of these functions that is written with `def` in a Python file."""
    for function in functions:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or not os.path.isfile(code.co_filename):
            continue
        if definition := sites.find_definition(code):
            yield code.co_filename, definition


def _find_tested_constants(functions: list[tuple[str, FunctionNode]]) -> dict[str, list[int | float | str]]:
    """Return by a variable's name the constants that these functions compare it with, or look it up among."""
    tested = defaultdict(list)
    for file, function in functions:
        keys = sites.find_lookup_keys(function, sites.parse_source(file))
        for name, value in (*sites.find_compared_constants(function), *keys):
            tested[name].append(value)
    return tested


def _find_plain_defaults(maker: Callable[..., Any]) -> dict[str, Any]:
    """Return by name the default arguments of the function `maker` that are bools, numbers, strings or integer lists.

    Those are the values that a manifest could give it for a test case. Its `device` parameter is left out.
    """
    defaults: dict[str, Any] = {}
    for name, parameter in inspect.signature(maker).parameters.items():
        value = parameter.default
        if name == "device":
            continue
        if type(value) in (bool, int, float, str):
            defaults[name] = value
        elif isinstance(value, list | tuple) and all(type(item) is int for item in value):
            defaults[name] = list(value)
    return defaults
