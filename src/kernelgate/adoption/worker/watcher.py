"""Follows the calls that a test or a program makes, and shows its operators' calls to a listener."""

import gc
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any
from unittest.mock import patch

import torch
from pytest_benchmark.fixture import BenchmarkFixture

from ...backends.triton import stand_in
from ...backends.triton.autotuning import forcing_config
from ...backends.triton.launches import constants_of, sizes_of, uses_tf32, watching_launches
from ...harness.blame import begin_another_call
from ...harness.inputs import Inputs
from ...harness.nested import leaves
from ...harness.sides import file_of, is_compiled
from .callees import Callee, Directory
from .references.tape import Step, Tape, Value
from .rewriting import Rewriting

# pytest leaves this module's frames out of its messages.
__tracebackhide__ = True


@dataclass(frozen=True)
class Launch:
    name: str
    # Of a Triton kernel: its constexpr arguments, and the whole numbers among its others.
    constants: tuple[tuple[str, bool | int | str | None], ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()
    uses_tf32: bool = False


@dataclass(eq=False)
class Call:
    """One call of something that has an import path. It is an operator's if kernels were launched under it."""

    path: str
    # It counts that path's calls, from 1.
    number: int
    callee: Callee
    # The names of the arguments that were passed by position.
    positional: list[str]
    launches: dict[Launch, None] = field(default_factory=dict)
    # The calls that launched kernels inside it, where it was looked into.
    inner: list["Call"] = field(default_factory=list)
    # On a tape: its input tensors, and what it returned or wrote, by name.
    given: dict[str, Value] = field(default_factory=dict)
    results: dict[str, Value] = field(default_factory=dict)


class Listener:
    """It is told of each call. `inputs` hold the caller's own tensors."""

    # Whether the test is to go on past failed comparisons.
    forgives = False

    def before(self, call: Call, inputs: Inputs) -> None:
        """Be told that a call is about to be made."""

    def after(self, call: Call, inputs: Inputs, returned: Any) -> Any:
        """Give what the caller is to get."""
        return returned


class Watcher:
    """A test's own functions are looked into. With `looks_deep`, so are all others, as a model's layers lie deep.

    It spares the autotuning and torch.compile, unless the test's own verdict counts and it must run `as_it_is`.
    """

    def __init__(
        self,
        directory: Directory,
        listener: Listener,
        tape: Tape | None = None,
        looks_deep: bool = False,
        as_it_is: bool = False,
    ) -> None:
        self._directory, self._listener, self._tape = directory, listener, tape
        self._looks_deep, self._as_it_is = looks_deep, as_it_is
        self._rewriting, self._thread = Rewriting(), threading.get_ident()
        self._numbers: Counter[str] = Counter()
        self._open_calls: list[Call] = []
        self._launches, self._is_shut = 0, False
        # Compiling one kernel calls into Triton's extension many thousand times, and an answer takes the disk.
        self._extensions: dict[str, bool] = {}
        self.outermost: list[Call] = []

    @property
    def forgives(self) -> bool:
        """Be told that an assertion has failed, and say whether the test is to go on."""
        if self._tape:
            self._tape.has_failed = True
        return self._listener.forgives

    @contextmanager
    def watching(self, functions: Iterable[Any] = ()) -> Iterator[None]:
        """Watch these functions' calls, and those of code that is rewritten already."""
        call_module = torch.nn.Module.__call__

        def module_called(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_listening():
                return call_module(module, *args, **kwargs)
            return self._call(Callee.of(module), partial(call_module, module), *args, **kwargs)

        with ExitStack() as entered:
            if not self._as_it_is:
                entered.enter_context(forcing_config(0))
                entered.enter_context(torch.compiler.set_stance("force_eager"))
            entered.enter_context(watching_launches(self._note_triton_launch))
            entered.enter_context(patch.object(torch.nn.Module, "__call__", module_called))
            entered.enter_context(self._rewriting.calling(self))
            for function in _with_those_wrapped(functions):
                self._look_into(Callee.of(function))
            entered.enter_context(self._tape or nullcontext())
            yield

    def in_a_function(self) -> AbstractContextManager[None]:
        """Mark the call of a function that was made by code which is not watched."""
        return self._on_the_tape(self._tape, is_open=True)

    def watched(self, callee: Any) -> Any:
        if not self._is_listening() or isinstance(callee, type | torch.nn.Module) or stand_in.is_a_replacement(callee):
            return callee
        if isinstance(callee, BenchmarkFixture):  # switched off, it would only call its first argument
            return lambda function, /, *args, **kwargs: callee(self.watched(function), *args, **kwargs)
        if isinstance(callee, partial) and not self._directory.operator_path(callee):
            return partial(self.watched(callee.func), *callee.args, **callee.keywords)
        if isinstance(callee, FunctionType) and hasattr(callee, "_torchdynamo_orig_callable"):
            if self._as_it_is:
                return callee
            # It runs eagerly here, so an operator that a test compiles is that operator.
            inner = inspect.unwrap(callee, stop=lambda it: bool(self._directory.operator_path(it)))
            callee = inner if self._directory.operator_path(inner) else callee
        described = Callee.of(callee)
        is_python = isinstance(described.identity, FunctionType) or inspect.ismethod(described.identity)
        # The tape sees torch's own functions, and the standard library's may look at their caller's frame.
        if not self._directory.operator_path(described.identity) and not (is_python and self._is_of_note(described)):
            return callee
        return partial(self._call, described, callee)

    def _is_listening(self) -> bool:
        """Whether calls are of interest now. Those inside an operator, another thread or torch.compile are not."""
        return not torch.compiler.is_compiling() and not self._is_shut and threading.get_ident() == self._thread

    def _is_of_note(self, callee: Callee) -> bool:
        function = inspect.unwrap(callee.identity)
        return (self._tape is not None and self._tape.is_recording) or not self._directory.is_platform(function)

    def _call(self, callee: Callee, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tape = self._tape if self._tape and self._tape.is_recording else None
        every_arg, launches = (*callee.owner, *args), self._launches
        step = tape.begin(callee.identity, callee.name, callee.function, every_arg, kwargs) if tape else None
        path, is_open = self._directory.operator_path(callee.identity), self._look_into(callee)
        call, inputs = self._begin(path, callee, every_arg, kwargs) if path else (None, None)
        seen = (len(tape.comparisons), len(tape.read_out)) if tape else (0, 0)
        try:
            with self._inside(call, is_open), self._on_the_tape(tape, is_open):
                returned = run(*args, **kwargs)
        except AssertionError as failure:
            is_a_comparison = tape and step and not is_open and tape.note_comparison(step, every_arg, kwargs, failure)
            if is_a_comparison and self.forgives:
                return None
            raise
        if tape and step:
            step.launches = self._launches > launches
            compares_inside = any(pair.is_explicit or pair.agrees for pair in tape.comparisons[seen[0] :])
            # A test's function is one step too, unless what matters happened inside it.
            if not is_open or not (step.launches or compares_inside or _has_a_closure(callee)):
                del tape.read_out[seen[1] :]
                tape.end(step, every_arg, kwargs, returned)
                tape.note_comparison(step, every_arg, kwargs, returned)
        return self._end(call, inputs, returned, step) if call and inputs else returned

    def _begin(self, path: str, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Inputs]:
        self._numbers[path] += 1
        call = Call(path, self._numbers[path], callee, callee.names_for(len(args)))
        inputs = Inputs(dict(zip(call.positional, args, strict=True)) | kwargs, positional=False)
        with torch._C.DisableTorchFunction():
            self._listener.before(call, inputs)
        return call, inputs

    def _end(self, call: Call, inputs: Inputs, returned: Any, step: Step | None) -> Any:
        if call.launches:
            begin_another_call()  # the time limit is for one call, and a test may make many
        if call.launches and inputs.tensors:
            (self._open_calls[-1].inner if self._open_calls else self.outermost).append(call)
        else:
            (self._open_calls[-1].inner if self._open_calls else self.outermost).extend(call.inner)
        if self._tape and step:
            args, kwargs = step.arguments
            before = Inputs(dict(zip(call.positional, args, strict=True)) | kwargs, positional=False)
            named = (each for name, value in before.values.items() for each in leaves(value, name))
            call.given = {name: value for name, value in named if isinstance(value, Value) and name in inputs.tensors}
            tensors = {name: it for name, it in leaves(returned, "output") if isinstance(it, torch.Tensor)}
            now = {name: self._tape.value_now(tensor) for name, tensor in (tensors | inputs.tensors).items()}
            call.results = {name: value for name, value in now.items() if value and value.step is step}
        with torch._C.DisableTorchFunction():
            return self._listener.after(call, inputs, returned)

    def _look_into(self, callee: Callee) -> bool:
        """Rewrite a function, with its decorators, if its calls are to be seen. Say whether they are."""
        function, is_open = callee.declaration, False
        while isinstance(function, FunctionType):
            if self._directory.is_test_code(function) or (
                self._looks_deep and not self._directory.is_platform(function)
            ):
                self._rewriting.rewrite(function)
                is_open = True
            function = getattr(function, "__wrapped__", None)
        return is_open

    @contextmanager
    def _inside(self, call: Call | None, is_open: bool) -> Iterator[None]:
        if not call:
            yield
            return
        # Someone else's model may hold the project's layers, but in a test the project's outermost call is wanted.
        is_own = self._directory.is_own(call.path.partition(":")[0])
        self._is_shut, profiler = is_own and not is_open, sys.getprofile()
        self._open_calls.append(call)
        if listens := is_own and not profiler:
            sys.setprofile(self._note_compiled_call)
        try:
            yield
        finally:
            if listens:
                sys.setprofile(None)
            self._open_calls.pop()
            self._is_shut = False

    @staticmethod
    def _on_the_tape(tape: Tape | None, is_open: bool) -> AbstractContextManager[None]:
        return nullcontext() if not tape else tape.in_a_function() if is_open else tape.paused()

    def _note_triton_launch(self, kernel: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        constants = constants_of(kernel, args, kwargs).items()
        plain = tuple((name, value) for name, value in constants if isinstance(value, int | str | None))
        sizes = tuple(sizes_of(kernel, args, kwargs).items())
        self._note(Launch(f"{kernel.__module__}:{kernel.__name__}", plain, sizes, uses_tf32(compiled)))

    def _note_compiled_call(self, frame: FrameType, event: str, function: Any) -> None:
        """Take a call of a custom operator, or into the project's own extension, for a launch."""
        if (
            event == "call"
            and frame.f_code.co_name == "run"
            and frame.f_globals.get("__name__", "").startswith("triton.")
        ):
            sys.setprofile(None)  # this launch makes the call an operator's, and listening would only slow it
        if event != "c_call":
            return
        if frame.f_globals.get("__name__") == "torch._ops":
            name = str(frame.f_locals.get("self")) if frame.f_code.co_name == "__call__" else ""
            if name and not name.startswith(("aten.", "prims.", "profiler.")):
                self._note(Launch(name))
        elif (module := getattr(function, "__module__", None)) and self._is_an_extension(module, function):
            self._note(Launch(f"{module}:{function.__name__}"))

    def _is_an_extension(self, module: str, function: Any) -> bool:
        """Whether a module is the project's compiled code, which may be installed beside its package."""
        if module not in self._extensions:
            self._extensions[module] = is_compiled(file_of(sys.modules.get(module)) or "") and (
                self._directory.is_own(module) or ("." not in module and not self._directory.is_platform(function))
            )
        return self._extensions[module]

    def _note(self, launch: Launch) -> None:
        self._launches += 1
        for call in self._open_calls:
            call.launches[launch] = None


def _has_a_closure(callee: Callee) -> bool:
    """Whether a function may use tensors that are not among its arguments."""
    return bool(set(inspect.unwrap(callee.declaration).__code__.co_freevars) - {"__class__"})


def _with_those_wrapped(functions: Iterable[Any]) -> list[Any]:
    """Add the functions that these hold. A decorator that makes many tests of one need not say which it wraps."""
    found = [getattr(each, "__func__", each) for each in functions]
    for function in found:  # it grows
        if isinstance(function, FunctionType):
            held = [it for cell in function.__closure__ or () for it in gc.get_referents(cell)]
            held += [*(function.__defaults__ or ()), getattr(function, "__wrapped__", None)]
            held = [it.__func__ if isinstance(it, MethodType) else it for it in held]
            found += [it for it in held if isinstance(it, FunctionType) and it not in found]
    return found
