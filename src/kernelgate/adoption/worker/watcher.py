"""Intercepts the calls that a test or a script makes, and reports those that may be an operator's to a listener."""

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from pytest_benchmark.fixture import BenchmarkFixture

from ...backends.triton import emulated_gpu
from ...backends.triton.autotuning import forcing_config
from ...backends.triton.launches import constexpr_arguments, integer_arguments, uses_tf32, watching_launches
from ...harness import tracing
from ...harness.blame import restart_time_limit
from ...harness.call_graph import with_wrapped_functions
from ...harness.inputs import Inputs
from ...harness.nested import leaves
from ...harness.sides import file_of, is_compiled
from ...harness.torch_internals import OPS_MODULE_NAME, is_compile_wrapper, torch_function_disabled
from ...patching import patched
from .callees import CalleeIndex, CalleeInfo
from .listening import CallListener, WatchedCall, WatchedLaunch
from .references.tape import Tape, TapeStep, TapeValue
from .rewriting import FunctionRewriter

# pytest leaves this module's frames out of its messages.
__tracebackhide__ = True


class CallWatcher:
    """Intercepts calls, notes the kernels launched under each, and reports them to a listener and to an optional tape.

    It sees the calls that rewritten functions make. Test code is always rewritten. With `rewrites_all_code`, so is
    everything else outside the frameworks, since a model's layers lie deep.

    Autotuning and torch.compile are switched off to save time. `keeps_behaviour` leaves them on, for a test whose own
    verdict counts.
    """

    def __init__(
        self,
        callees: CalleeIndex,
        listener: CallListener,
        tape: Tape | None = None,
        *,
        rewrites_all_code: bool = False,
        keeps_behaviour: bool = False,
    ) -> None:
        self._callees = callees
        self._listener = listener
        self._tape = tape
        self._rewrites_all_code = rewrites_all_code
        self._keeps_behaviour = keeps_behaviour
        self._rewriter = FunctionRewriter()
        self._thread = threading.get_ident()
        self._call_counts: Counter[str] = Counter()
        self._call_stack: list[WatchedCall] = []
        self._launch_count = 0
        self._is_inside_operator = False
        # Compiling one kernel calls into Triton's extension many thousand times, and each answer would read the disk.
        self._is_extension_by_module: dict[str, bool] = {}
        # The calls that launched kernels and lie inside no other such call.
        self.outermost_calls: list[WatchedCall] = []

    @contextmanager
    def watch(self, functions: Iterable[Any] = ()) -> Iterator[None]:
        """Inside the block, intercept calls and kernel launches, and report possible operator calls to the listener.

        That covers the calls of any `torch.nn.Module`, and the calls made by instrumented code. `functions`, such as a
        test and its fixtures, are instrumented first.
        """
        original_call = torch.nn.Module.__call__

        def intercept_module_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """Call a module through the watcher. It replaces `torch.nn.Module.__call__`."""
            if not self._is_intercepting():
                return original_call(module, *args, **kwargs)
            return self._run_call(CalleeInfo.of(module), partial(original_call, module), *args, **kwargs)

        with ExitStack() as stack:
            if not self._keeps_behaviour:
                stack.enter_context(forcing_config(0))
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(watching_launches(self._on_triton_launch))
            stack.enter_context(patched(torch.nn.Module, __call__=intercept_module_call))
            stack.enter_context(self._rewriter.install_hook(self))
            for function in with_wrapped_functions(functions):
                self._rewrite_if_wanted(CalleeInfo.of(function))
            if self._tape:
                stack.enter_context(self._tape)
            yield

    def function_scope(self) -> AbstractContextManager[None]:
        """Return a context manager that restarts the count of recorded torch operations, for a test that pytest calls.

        Tensors are fingerprinted only in a function's first operations. It does nothing if operations are not recorded.
        """
        return _make_tape_scope(self._tape, is_rewritten=True)

    def on_failed_assertion(self) -> bool:
        """Record that an assertion of the watched test has failed, and return whether the test is to go on past it."""
        if self._tape:
            self._tape.has_test_failed = True
        return self._listener.ignores_failed_assertions

    def wrap_callee(self, callee: Any) -> Any:
        """Return what rewritten code is to call in place of `callee`: a recording wrapper, or `callee` itself."""
        if not self._is_intercepting():
            return callee
        if isinstance(callee, type | torch.nn.Module) or emulated_gpu.is_emulation_wrapper(callee):
            return callee
        if isinstance(callee, BenchmarkFixture):  # switched off, it only calls its first argument
            return lambda function, /, *args, **kwargs: callee(self.wrap_callee(function), *args, **kwargs)
        if isinstance(callee, partial) and not self._callees.get_operator_path(callee):
            return partial(self.wrap_callee(callee.func), *callee.args, **callee.keywords)
        if isinstance(callee, FunctionType) and is_compile_wrapper(callee):
            if self._keeps_behaviour:
                return callee
            callee = self._unwrap_compiled_operator(callee)
        info = CalleeInfo.of(callee)
        if self._should_record(info):
            return partial(self._run_call, info, callee)
        return callee

    def _is_intercepting(self) -> bool:
        """Return whether a call is of interest now. One inside an operator, another thread or torch.compile is not."""
        if torch.compiler.is_compiling():
            return False
        return not self._is_inside_operator and threading.get_ident() == self._thread

    def _unwrap_compiled_operator(self, compiled: FunctionType) -> Any:
        """Return the operator that a torch.compile wrapper holds, or the wrapper if it holds none.

        The wrapper runs eagerly here, so an operator that a test compiles is simply that operator.
        """
        inner = inspect.unwrap(compiled, stop=lambda function: bool(self._callees.get_operator_path(function)))
        return inner if self._callees.get_operator_path(inner) else compiled

    def _should_record(self, callee: CalleeInfo) -> bool:
        """Return whether calls of a callable are to be intercepted.

        They are if it may be an operator or may call one. While a test's operations are recorded in order to extract
        its reference, those of any Python function are.
        """
        if self._callees.get_operator_path(callee.identity):
            return True
        # The tape sees torch's built-in functions by itself, and the standard library's may inspect their caller.
        if not isinstance(callee.identity, FunctionType | MethodType):
            return False
        if self._tape is not None and self._tape.is_recording:
            return True
        return not self._callees.is_framework_code(inspect.unwrap(callee.identity))

    def _run_call(self, callee: CalleeInfo, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make an intercepted call as `run(*args, **kwargs)`, and return its result, which the listener may replace.

        The call is added to any recording of the test's operations. If `callee` may be an operator, the listener is
        told before and after.
        """
        tape = self._tape if self._tape and self._tape.is_recording else None
        all_args = (*callee.bound_args, *args)
        launches_before = self._launch_count
        step = tape.begin_step(callee.identity, callee.name, callee.function, all_args, kwargs) if tape else None
        path = self._callees.get_operator_path(callee.identity)
        is_rewritten = self._rewrite_if_wanted(callee)
        call, inputs = self._begin_call(path, callee, all_args, kwargs) if path else (None, None)
        pairs_before = len(tape.compared_pairs) if tape else 0
        reads_before = len(tape.scalar_reads) if tape else 0
        try:
            with self._push_call(call, is_rewritten), _make_tape_scope(tape, is_rewritten):
                returned = run(*args, **kwargs)
        except AssertionError as failure:
            if not (tape and step) or is_rewritten:
                raise
            if tape.record_comparison(step, all_args, kwargs, failure) and self.on_failed_assertion():
                return None
            raise
        if tape and step:
            step.launches_kernels = self._launch_count > launches_before
            compares_inside = any(pair.is_explicit or pair.agrees for pair in tape.compared_pairs[pairs_before:])
            # A rewritten function's own steps are on the tape. It becomes one step too, unless those steps matter.
            keeps_inner_steps = is_rewritten and (step.launches_kernels or compares_inside or _has_closure(callee))
            if not keeps_inner_steps:
                del tape.scalar_reads[reads_before:]
                tape.end_step(step, all_args, kwargs, returned)
                tape.record_comparison(step, all_args, kwargs, returned)
        if call and inputs:
            return self._end_call(call, inputs, returned, step)
        return returned

    def _begin_call(
        self, path: str, callee: CalleeInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[WatchedCall, Inputs]:
        """Tell the listener of a call that is about to be made. Return the call's record and its named arguments."""
        self._call_counts[path] += 1
        call = WatchedCall(path, self._call_counts[path], callee, callee.name_positional_arguments(len(args)))
        inputs = _name_arguments(call, args, kwargs)
        with torch_function_disabled():
            self._listener.before_call(call, inputs)
        return call, inputs

    def _end_call(self, call: WatchedCall, inputs: Inputs, returned: Any, step: TapeStep | None) -> Any:
        """File a finished call under its caller in the tree of calls, tell the listener, and return the call's result.

        The listener may replace that result, `returned`. `step` is the call's place in the recording of the test's
        operations, if there is one.
        """
        if call.launches:
            restart_time_limit()  # the time limit is for one call, and a test may make many
        siblings = self._call_stack[-1].inner_calls if self._call_stack else self.outermost_calls
        if call.launches and inputs.tensors:
            siblings.append(call)
        else:
            siblings.extend(call.inner_calls)
        if self._tape and step:
            _attach_tape_values(call, inputs, returned, self._tape, step)
        with torch_function_disabled():
            return self._listener.after_call(call, inputs, returned)

    def _rewrite_if_wanted(self, callee: CalleeInfo) -> bool:
        """Instrument a callable and the functions that it wraps, so that the calls which they make are intercepted.

        Only test code is instrumented, or with `rewrites_all_code`, all code outside the frameworks. Return whether any
        of the functions qualified.
        """
        function = callee.signature_source
        is_rewritten = False
        while isinstance(function, FunctionType):
            is_wanted = self._callees.is_test_code(function) or (
                self._rewrites_all_code and not self._callees.is_framework_code(function)
            )
            if is_wanted:
                self._rewriter.rewrite(function)
                is_rewritten = True
            function = getattr(function, "__wrapped__", None)
        return is_rewritten

    @contextmanager
    def _push_call(self, call: WatchedCall | None, is_rewritten: bool) -> Iterator[None]:
        """Keep a call on the call stack inside the block, so that the kernels launched there are credited to it.

        The calls inside a function of the project are not intercepted, unless it `is_rewritten`, that is, instrumented.
        """
        if not call:
            yield
            return
        # Someone else's model may hold the project's layers, but in a test the project's outermost call is wanted.
        is_project_code = self._callees.is_project_module(call.module_name)
        self._is_inside_operator = is_project_code and not is_rewritten
        self._call_stack.append(call)
        try:
            with tracing.profiling(self._on_profile_event) if is_project_code else nullcontext():
                yield
        finally:
            self._call_stack.pop()
            self._is_inside_operator = False

    def _on_triton_launch(self, kernel: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record the launch of a Triton kernel, with its constexpr and integer arguments."""
        constants = constexpr_arguments(kernel, args, kwargs).items()
        plain_constants = tuple((name, value) for name, value in constants if isinstance(value, int | str | None))
        sizes = tuple(integer_arguments(kernel, args, kwargs).items())
        name = f"{kernel.__module__}:{kernel.__name__}"
        self._record_launch(WatchedLaunch(name, plain_constants, sizes, uses_tf32(compiled)))

    def _on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Record a call of a custom operator, or into the project's extension, as a launch. For `sys.setprofile`."""
        if event == "call":
            if frame.f_code.co_name == "run" and frame.f_globals.get("__name__", "").startswith("triton."):
                tracing.stop_profiling()  # this launch makes the call an operator's, and profiling would only slow it
            return
        if event != "c_call":
            return
        if frame.f_globals.get("__name__") == OPS_MODULE_NAME:
            name = str(frame.f_locals.get("self")) if frame.f_code.co_name == "__call__" else ""
            if name and not name.startswith(("aten.", "prims.", "profiler.")):
                self._record_launch(WatchedLaunch(name))
            return
        module = getattr(function, "__module__", None)
        if module and self._is_project_extension(module, function):
            self._record_launch(WatchedLaunch(f"{module}:{function.__name__}"))

    def _is_project_extension(self, module: str, function: Any) -> bool:
        """Return whether a function's module is the project's compiled code, inside its package or installed beside."""
        if module not in self._is_extension_by_module:
            self._is_extension_by_module[module] = is_compiled(file_of(sys.modules.get(module)) or "") and (
                self._callees.is_project_module(module)
                or ("." not in module and not self._callees.is_framework_code(function))
            )
        return self._is_extension_by_module[module]

    def _record_launch(self, launch: WatchedLaunch) -> None:
        """Credit a launch to every call that is under way."""
        self._launch_count += 1
        for call in self._call_stack:
            call.launches[launch] = None


def _make_tape_scope(tape: Tape | None, is_rewritten: bool) -> AbstractContextManager[None]:
    """Return the context manager to run a called function in, which decides whether `tape` records its operations.

    Recording goes on inside a function that `is_rewritten`, that is, instrumented, and pauses inside any other. Without
    a tape, the context does nothing.
    """
    if not tape:
        return nullcontext()
    return tape.function_scope() if is_rewritten else tape.paused()


def _name_arguments(call: WatchedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """Return a call's positional and keyword arguments together, each under its name."""
    return Inputs(dict(zip(call.positional_names, args, strict=True)) | kwargs, positional=False)


def _attach_tape_values(call: WatchedCall, inputs: Inputs, returned: Any, tape: Tape, step: TapeStep) -> None:
    """Link a finished operator call to the recording of its test, so that the test's reference can be extracted.

    The records that `tape` has of the input tensors go to `call.input_values`, and those of the tensors that it
    returned or wrote go to `call.result_values`. `step` is the call's own record on the tape.
    """
    for argument_name, argument in _name_arguments(call, *step.arguments).values.items():
        for name, value in leaves(argument, argument_name):
            if isinstance(value, TapeValue) and name in inputs.tensors:
                call.input_values[name] = value
    outputs = {name: leaf for name, leaf in leaves(returned, "output") if isinstance(leaf, torch.Tensor)}
    for name, tensor in (outputs | inputs.tensors).items():
        latest = tape.get_latest_value(tensor)
        if latest and latest.step is step:
            call.result_values[name] = latest


def _has_closure(callee: CalleeInfo) -> bool:
    """Return whether a function has free variables, through which it may use tensors besides its arguments."""
    return bool(set(inspect.unwrap(callee.signature_source).__code__.co_freevars) - {"__class__"})
