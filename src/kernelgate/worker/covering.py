"""Calls a kernel once, and notes what the call reaches of the project's wrappers and Triton functions."""

import ast
import inspect
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch

from ..backends.triton import interpreter
from ..backends.triton.autotuning import forcing_config
from ..backends.triton.interpreter.lanes import watching_lanes
from ..backends.triton.launches import constants_of, watching_launches
from ..backends.triton.tuners import called_by
from ..checks.call import Call
from ..checks.oracle.observation import Observation
from ..checks.oracle.stand_in import reference_for
from ..harness import sites
from ..harness.blame import TooLarge
from ..harness.guards import Fills
from ..harness.importing import Importer
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..records.coverage import Reach, Site
from ..records.requests import Cover

_MOST_BYTES_EXPLORED = 64 << 20


def cover(request: Cover, subject: Subject, importer: Importer) -> Reach:
    """Raises if the input maker, the reference or the kernel refuses the case."""
    inputs = subject.make_inputs()
    if request.seconds and inputs.stored_bytes > _MOST_BYTES_EXPLORED:
        raise TooLarge("it is too large to explore")
    return covered_call(subject, inputs, importer, request.seconds)[0]


def covered_call(
    subject: Subject, inputs: Inputs, importer: Importer, seconds: float | None = None
) -> tuple[Reach, Call, Observation]:
    """Also give the call, and what the reference gave."""
    reference, tracer = reference_for(subject, inputs), _Tracer(importer, seconds)
    with forcing_config(0):
        expected = reference.yardstick()
        with watching_launches(tracer.note_launch), tracer.tracing():
            call = Call(subject, inputs, reference.incoming, Fills()).forward().backward().finish()
    maker = subject.operator.inputs
    return tracer.reach(_defaults_of(subject.load("input maker", "inputs", maker)) if maker else {}), call, expected


class _Tracer:
    def __init__(self, importer: Importer, seconds: float | None) -> None:
        self._importer, self._seconds, self._deadline = importer, seconds, 0.0
        self._is_own: dict[str, bool] = {}
        self._reached: set[Site] = set()
        self._tiles: set[int] = set()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        earlier, self._deadline = sys.gettrace(), time.monotonic() + (self._seconds or 0)
        # Compiled by torch, the project's functions would not be seen to run.
        with (
            torch.compiler.set_stance("force_eager"),
            watching_lanes(self._note_lanes) if interpreter.is_installed() else nullcontext(),
        ):
            sys.settrace(self._enter)
            try:
                yield
            finally:
                sys.settrace(earlier)

    def note_launch(self, kernel: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tiles.update(it for it in constants_of(kernel, args, kwargs).values() if type(it) is int)
        for function in [] if interpreter.is_installed() else called_by(kernel):
            if self._owns(function.__code__.co_filename, function.__globals__):
                self._note_function(function.__code__.co_filename, function.__code__.co_firstlineno, function.__name__)

    def reach(self, defaults: dict[str, Any]) -> Reach:
        possible: set[Site] = set()
        sources: defaultdict[str, dict[int, str]] = defaultdict(dict)
        numbers, tested = set(), defaultdict(list)
        for file, function in self._functions():
            source, path = sites.source_of(file), self._path(file)
            lines = range(function.lineno, (function.end_lineno or 0) + 1)
            sources[path] |= {line: source.lines[line - 1].rstrip() for line in lines}
            if sites.is_kernel(function):
                possible.add((path, function.lineno, "launch"))
            if interpreter.is_installed() or not sites.is_kernel(function):  # a GPU does not show a kernel's lines
                possible.update((path, *site) for site in sites.sites_in(function))
            numbers |= sites.numbers_in(function, source)
            for name, value in sites.tested_in(function):
                tested[name].append(value)
        reached = {(self._path(file), line, what) for file, line, what in self._reached} & possible
        tiles, numbers = ({it for it in each if abs(it) < 2**31} for each in (self._tiles, numbers))
        return Reach(possible, reached, sources, defaults, tiles, numbers, tested)

    def _functions(self) -> list[tuple[str, sites.Function]]:
        """List the functions that ran, and those in the same files that they name."""
        ran = {(file, sites.source_of(file).function_at(line)) for file, line, _ in self._reached}
        found = [(file, function) for file, function in ran if function]
        others = [(file, it) for file in {file for file, _ in found} for it in sites.source_of(file).module.body]
        for _, function in found:  # it grows
            names = sites.names_in(function)
            found += [
                (file, it)
                for file, it in others
                if isinstance(it, sites.Function) and it.name in names and (file, it) not in found
            ]
        return sorted(found, key=lambda each: (each[0], each[1].lineno))

    def _enter(self, frame: FrameType, *_: Any) -> Any:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if name.startswith(("<", "__annotate__")) or not self._owns(file, frame.f_globals):
            return None
        if self._seconds and interpreter.is_installed() and time.monotonic() > self._deadline:
            raise TooLarge("it is too slow to explore")
        self._note_function(file, frame.f_code.co_firstlineno, name)
        statements, turns = sites.source_of(file).statements, Counter[int]()
        last: ast.stmt | None = None

        def step(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            now = statements.get(frame.f_lineno) if event == "line" else None
            if event == "exception" or (now and now is last):
                return step
            if isinstance(last, ast.If):
                self._reached.add((file, last.lineno, "true" if now is last.body[0] else "false"))
            elif isinstance(last, ast.For | ast.While):
                turns[last.lineno] = turns[last.lineno] + 1 if now is last.body[0] else 0
                self._reached.update([(file, last.lineno, "second turn")] * (turns[last.lineno] == 2))
            self._reached.update([(file, now.lineno, "line")] if now else [])
            last = now
            return step

        return step

    def _note_function(self, file: str, first_line: int, name: str) -> None:
        """Note a function's start. Its code begins at its first decorator."""
        named = (it.lineno for it in sites.source_of(file).functions if it.name == name and it.lineno >= first_line)
        self._reached.add((file, min(named, default=first_line), "launch"))

    def _note_lanes(self, what: str) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and not self._is_own.get(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and (statement := sites.source_of(frame.f_code.co_filename).statements.get(frame.f_lineno)):
            self._reached.add((frame.f_code.co_filename, statement.lineno, what))

    def _owns(self, file: str, namespace: dict[str, Any]) -> bool:
        if file not in self._is_own:
            self._is_own[file] = os.path.isfile(file) and self._importer.is_own(namespace.get("__name__", ""), file)
        return self._is_own[file]

    def _path(self, file: str) -> str:
        return self._importer.side.path_of(file) or file


def _defaults_of(maker: Callable[..., Any]) -> dict[str, Any]:
    def spelled(value: Any) -> Any:
        if isinstance(value, list | tuple) and all(type(each) is int for each in value):
            return list(value)
        return None if isinstance(value, list) else value

    defaults = {
        name: spelled(it.default) for name, it in inspect.signature(maker).parameters.items() if name != "device"
    }
    return {name: value for name, value in defaults.items() if type(value) in (bool, int, float, str, list)}
