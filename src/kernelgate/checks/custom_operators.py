"""Puts the custom operators that a kernel calls through `torch.library.opcheck`.

A wrong registration does no harm in eager mode, and gives wrong results or errors under torch.compile. The test of
schemas is part of the `side-effects` check, and the other tests are part of `autograd`.

opcheck reports any exception as a failure. Here one counts only if opcheck raised it as its verdict, or if the
operator's own code raised it while being traced. Any other shows a limit of the test, and is only remarked on.
"""

import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ..backends.triton import interpreter
from ..backends.triton.emulated_gpu import is_emulation_wrapper
from ..backends.triton.traced_launches import intercepting_traced_launches
from ..harness import settings, torch_internals
from ..harness.blame import ProjectError, Skip, describe_exception, error_context, marked_as_compiling, running_code_of
from ..harness.inputs import Inputs
from ..records.faults import FaultKind
from ..records.result import Finding
from ..shortening import first_line, shorten
from .trial import Fault, Trial

# The namespaces of torch's own operators, which are not the project's to mend.
_TORCH_NAMESPACES = frozenset(
    """aten prim prims profiler debugprims rngprims inductor inductor_prims export streams sparse mkl mkldnn onednn
    quantized _quantized quantized_decomposed torch_attn
    c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor fsdp symm_mem""".split()  # noqa: SIM905
)
# opcheck compares values by fixed tolerances, which atomic sums exceed. The other checks judge values.
_ANY_ERROR = 1e30
_MAX_REMARK_CAUSE = 200


@dataclass(frozen=True)
class CustomCall:
    """A call of a custom operator, with copies of its arguments."""

    operator: Any
    # Under the names "args" and "kwargs".
    arguments: Inputs
    # It was made where autograd records, and so not from inside a `torch.autograd.Function`.
    is_grad_enabled: bool


class _CustomCallRecorder(torch_internals.TorchDispatchMode):
    """Records the first call of each custom operator. Those that one makes inside itself are never traced."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, CustomCall] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile compile under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run an operation, after copying its arguments if it is a custom operator that has plain tensors only."""
        kwargs = kwargs or {}
        is_custom = isinstance(func, torch_internals.OpOverload) and func.namespace not in _TORCH_NAMESPACES
        if is_custom and func not in self.calls and not types:
            arguments = Inputs({"args": tuple(args), "kwargs": kwargs}, positional=False)
            if all(tensor.layout == torch.strided for tensor in arguments.tensors.values()):
                self.calls[func] = CustomCall(func, arguments.copy(), torch.is_grad_enabled())
        return func(*args, **kwargs)


class _TracedLaunch(Exception):
    """A Triton kernel was to be launched on traced tensors."""

    def __init__(self, may_be_wrapped: bool) -> None:
        super().__init__("Triton's interpreter cannot trace an autotuned kernel")
        # The operator may have used `wrap_triton`, so that a GPU would have traced the launch.
        self.may_be_wrapped = may_be_wrapped


def list_custom_calls(trial: Trial) -> list[CustomCall]:
    """Return the first call of each custom operator that the kernel makes, in its forward or its backward pass."""
    guards = trial.first_call.guards
    if guards and not guards.has_met_custom_operator:
        return []
    call = trial.prepare_call(fills=None)
    with _CustomCallRecorder() as recorder:
        call.forward().backward().finish()
    return list(recorder.calls.values())


def check_schemas(trial: Trial) -> Iterator[Fault | Finding]:
    """Yield a fault for each custom operator that writes to, or returns, an argument against its schema."""
    # Without guard zones, a kernel that is wrong or strays could take the process down.
    if trial.is_large or not trial.is_right or trial.first_call.stray_writes:
        return
    for call in list_custom_calls(trial):
        if outcome := _run_test(call, "test_schema", "side-effects", FaultKind.WRONG_SCHEMA):
            yield outcome


def check_registrations(calls: list[CustomCall], device: torch.device) -> Iterator[Fault | Finding]:
    """Yield a fault for each custom operator whose fake implementation or backward pass is registered wrongly."""
    lack_fakes = [str(call.operator) for call in calls if not torch_internals.has_fake_implementation(call.operator)]
    if lack_fakes:
        remark = f"torch.compile cannot trace {', '.join(lack_fakes)}, for want of a fake implementation"
        yield Finding("autograd", "passed", remark)
    for call in calls:
        if outcome := _check_registration(call, device, lack_fakes):
            yield outcome


def _check_registration(call: CustomCall, device: torch.device, lack_fakes: list[str]) -> Fault | Finding | None:
    """Run opcheck's tests of autograd and tracing on a call, up to the first that does not pass, and return why.

    `lack_fakes` names those of the kernel's custom operators that have no fake implementation.
    """
    has_formula = torch_internals.has_backward_formula(call.operator, device.type)
    if call.is_grad_enabled and not has_formula:
        kind = FaultKind.WRONG_AUTOGRAD_REGISTRATION
        if outcome := _run_test(call, "test_autograd_registration", "autograd", kind, with_gradients=True):
            return outcome
    if str(call.operator) in lack_fakes:
        return None
    if outcome := _run_test(call, "test_faketensor", "autograd", FaultKind.WRONG_FAKE):
        return outcome
    # The backward pass may call an operator that lacks a fake, which has been remarked on.
    with_gradients = has_formula and not lack_fakes
    with marked_as_compiling():
        return _run_test(call, "test_aot_dispatch_dynamic", "autograd", FaultKind.UNTRACEABLE, with_gradients)


def _run_test(
    call: CustomCall, test: str, check: str, kind: FaultKind, with_gradients: bool = False
) -> Fault | Finding | None:
    """Run one of opcheck's tests on a call. Return None if it passes, and a fault of this `kind` if it fails.

    If the test cannot be carried out, return a remark for the `check`. The arguments keep their `requires_grad` only
    `with_gradients`.
    """
    error = _find_opcheck_error(call, test, with_gradients)
    if error is None:
        return None
    if isinstance(error, _TracedLaunch) and not error.may_be_wrapped:
        problem = "it launches a Triton kernel while it is traced; use a custom operator or `wrap_triton` for that"
    elif _is_operators_fault(error):
        problem = describe_exception(error)
    else:
        cause = shorten(first_line(str(error).strip()), _MAX_REMARK_CAUSE)
        return Finding(check, "passed", f"opcheck's {test} could not judge {call.operator}: {cause}")
    return Fault(kind, f"{call.operator} fails opcheck's {test}: {problem}", severity={str(call.operator): 1})


def _find_opcheck_error(call: CustomCall, test: str, with_gradients: bool) -> BaseException | None:
    """Run one of opcheck's tests on copies of a call's arguments, and return the exception that ends it, or None."""
    arguments = call.arguments.copy()
    if not with_gradients:
        arguments = arguments.map_values(lambda _, tensor: tensor.detach())
    args, kwargs = arguments.values.values()

    def on_traced_launch(may_be_wrapped: bool) -> None:
        """Leave out a launch where only shapes matter. Where the trace would be run without it, stop the test."""
        if test != "test_faketensor":
            raise _TracedLaunch(may_be_wrapped)

    unsupported_before = interpreter.log.unsupported_reason
    # What opcheck imports and compiles may freeze torch's backend flags, and choose another ptxas.
    with settings.preserved(), warnings.catch_warnings(action="ignore"), intercepting_traced_launches(on_traced_launch):
        try:
            with error_context(circumstance=f"in opcheck's {test} of {call.operator}"), running_code_of("kernel"):
                torch.library.opcheck(call.operator, args, kwargs, test_utils=test, rtol=_ANY_ERROR, atol=_ANY_ERROR)
        except ProjectError as raised:
            error = raised.error.__cause__ or raised.error
            cause = ProjectError("kernel", error)
            if cause.is_fatal or cause.is_timeout:
                raise cause from error
            return error
        except Skip as skip:
            return skip
        finally:
            # The kernel's own calls have run, so what the interpreter lacks here is only what tracing needs.
            interpreter.log.unsupported_reason = unsupported_before
    return None


def _is_operators_fault(error: BaseException) -> bool:
    """Return whether an exception is opcheck's verdict, or comes from the operator's own code while that is traced."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if torch_internals.is_opcheck_verdict(frames[-1]):
        return True
    if is_emulation_wrapper(torch.empty):  # a traced tensor does not pass for one on the emulated GPU
        return False
    tracing_from = next((depth for depth, frame in enumerate(frames) if torch_internals.is_tracing_frame(frame)), None)
    if tracing_from is None:
        return False
    traced = frames[tracing_from:]
    packages = set(map(_get_package, traced))
    if packages & {"kernelgate", "triton"} or any(map(torch_internals.is_higher_order_frame, traced)):
        return False
    return bool(packages - {"torch", "functorch", "sympy", *sys.stdlib_module_names})


def _get_package(frame: FrameType) -> str:
    """Return the name of the top-level package whose code a frame runs. Generated code, such as a trace, is torch's."""
    return str(frame.f_globals.get("__name__") or "torch").partition(".")[0]
