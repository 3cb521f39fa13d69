"""Wraps every private part of torch that kernelgate uses, so that a new torch release breaks only this module."""

import importlib
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device
import torch.utils._triton
from torch.utils import _python_dispatch, _pytree

# Nested containers

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Tensors and modules

# The class behind `torch.Generator`, which stays real while the emulated GPU replaces that name.
RealGenerator = torch._C.Generator
# The attributes in which a `torch.nn.Module` keeps its parameters, buffers and submodules, each as a dict.
MODULE_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
# What `torch.no_grad` calls, as a `__torch_function__` mode sees it.
SET_GRAD_ENABLED = torch._C._set_grad_enabled


def version_counter(tensor: torch.Tensor) -> int:
    """Return how often torch has modified a tensor in place. An inference tensor has no counter, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def is_zero_without_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is one of the zeros without a storage that autograd gives, as for `sgn`."""
    return tensor._is_zerotensor()


def torch_function_disabled() -> AbstractContextManager[Any]:
    """Return a context in which no `__torch_function__` mode or override is called."""
    return torch._C.DisableTorchFunction()


# Operators and the dispatcher

TorchDispatchMode = _python_dispatch.TorchDispatchMode
# One overload of an operator, such as `torch.ops.aten.add.Tensor`.
OpOverload = torch._ops.OpOverload
# All the overloads of an operator, such as `torch.ops.aten.add`.
OpOverloadPacket = torch._ops.OpOverloadPacket
SCALED_MM = torch.ops.aten._scaled_mm.default
# The module whose frames lie between a call of `torch.ops.x.y` or `torch.ops.load_library` and the compiled code.
OPS_MODULE_NAME = "torch._ops"

_CPU_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def schema_arguments(operator: Any) -> list[Any]:
    """Return the formal arguments of an operator overload. Each has a `name` and an `is_write` flag."""
    return list(operator._schema.arguments)


def is_mutating(operator: Any) -> bool:
    """Return whether an operator overload writes to any of its arguments."""
    return bool(operator._schema.is_mutable)


def unqualified_name(operator: Any) -> str:
    """Return an operator overload's name without its namespace and overload, such as `add`."""
    return str(operator._opname)


def qualified_name(packet: Any) -> str:
    """Return an overload packet's name with its namespace, such as `aten::add`."""
    return str(packet._qualified_op_name)


def list_operator_names() -> list[str]:
    """Return the name of every operator overload that is registered with the dispatcher."""
    return torch._C._dispatch_get_all_op_names()


def is_known_to_dispatcher(operator: Any) -> bool:
    """Return whether the dispatcher has any kernel for an operator overload. Some exist only in TorchScript."""
    return torch._C._dispatch_has_kernel(operator.name())


def has_kernel_for_key(operator: Any, dispatch_key: Any) -> bool:
    """Return whether an operator overload has a kernel for a dispatch key, such as "AutocastCUDA"."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), dispatch_key)


def find_custom_op_definitions(names: Collection[str]) -> list[object]:
    """Return the definition of each `torch.library.custom_op` whose name, without its namespace, is in `names`."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return [definition for name, definition in definitions.items() if name.partition("::")[2] in names]


def _find_custom_op_definition(operator: Any) -> Any:
    """Return the definition of an operator overload that `torch.library.custom_op` made, and None for any other."""
    return torch._library.custom_ops.OPDEFS.get(operator.name())


def has_fake_implementation(operator: Any) -> bool:
    """Return whether an operator overload has a fake or meta implementation, or returns nothing and needs none."""
    if torch._library.utils.can_generate_trivial_fake_impl(operator):
        return True
    if definition := _find_custom_op_definition(operator):
        return definition._abstract_fn is not None
    return has_kernel_for_key(operator, "Meta")


def has_backward_formula(operator: Any, device_type: str) -> bool:
    """Return whether an operator overload has registered how it is differentiated on a type of device."""
    if definition := _find_custom_op_definition(operator):
        return definition._backward_fn is not None
    return any(has_kernel_for_key(operator, key) for key in ("Autograd", f"Autograd{device_type.upper()}"))


def is_traced_tensor(value: object) -> bool:
    """Return whether a value is a tensor without data, such as torch.compile passes when it traces an operator."""
    return torch._subclasses.fake_tensor.is_fake(value)


def is_opcheck_verdict(frame: FrameType) -> bool:
    """Return whether a frame is one in which `torch.library.opcheck` raises what it has found."""
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in (
        ("torch._subclasses.schema_check_mode", "__torch_dispatch__"),
        ("torch._subclasses.fake_utils", "__torch_dispatch__"),
        ("torch._subclasses.fake_utils", "_check_alias_info"),
        ("torch.testing._internal.optests.autograd_registration", "autograd_registration_check"),
    )


def is_tracing_frame(frame: FrameType) -> bool:
    """Return whether a frame belongs to torch's fake tensors or to the tracer of AOTAutograd."""
    module_name = frame.f_globals.get("__name__", "")
    return module_name in ("torch._subclasses.fake_tensor", "torch._functorch.aot_autograd")


def is_higher_order_frame(frame: FrameType) -> bool:
    """Return whether a frame belongs to one of torch's higher-order operators, as behind `wrap_triton`."""
    return bool(frame.f_globals.get("__name__", "").startswith("torch._higher_order_ops"))


def redispatch_to_backend(operator: Any, device_type: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call an operator overload's kernel for a device type directly, past autograd and the dispatch modes."""
    dispatch_key = getattr(torch._C.DispatchKey, device_type.upper())
    return operator.redispatch(torch._C.DispatchKeySet(dispatch_key), *args, **kwargs)


def count_dispatch_modes() -> int:
    """Return how many dispatch modes are active."""
    return torch._C._len_torch_dispatch_stack()


def scoped_library(namespace: str, kind: str) -> AbstractContextManager[torch.library.Library]:
    """Return a context that yields a `torch.library.Library`, and removes its registrations at the end."""
    library: AbstractContextManager[torch.library.Library] = torch.library._scoped_library(namespace, kind)
    return library


def cpu_autocast_excluded() -> AbstractContextManager[Any]:
    """Return a context in which the dispatcher skips the CPU's autocast kernels."""
    return torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST_KEYS)


def register_torchscript_builtin(function: Callable[..., Any], operator_name: str) -> None:
    """Make TorchScript compile calls of `function` as the operator with this name, such as `aten::zeros`."""
    torch.jit._builtins._register_builtin(function, operator_name)


def compiled_operator_namespace(frame: FrameType) -> str | None:
    """Return the namespace of the operator whose compiled code a frame calls, or None if it calls no operator."""
    if frame.f_globals.get("__name__") != OPS_MODULE_NAME:
        return None
    operator = frame.f_locals.get("self")
    if isinstance(operator, OpOverloadPacket):
        return qualified_name(operator).partition("::")[0]
    return operator.namespace if isinstance(operator, OpOverload) else None


def is_compiled_operator_call(frame: FrameType) -> bool:
    """Return whether a frame calls an operator that is not torch's own, and that no `custom_op` defines in Python."""
    if frame.f_code.co_name != "__call__" or compiled_operator_namespace(frame) in (None, "aten", "prim", "prims"):
        return False
    operator = frame.f_locals["self"]
    name = qualified_name(operator) if isinstance(operator, OpOverloadPacket) else operator.name()
    return not name.startswith("profiler::") and name not in torch._library.custom_ops.OPDEFS


def is_missing_formula(error: BaseException) -> bool:
    """Return whether an exception comes from the backward pass of a `custom_op` that has registered none."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__") == "torch._library.autograd"


def is_autograd_frame(frame: FrameType) -> bool:
    """Return whether a frame is the one that starts autograd's engine, or belongs to a compiled backward pass."""
    module_name = frame.f_globals.get("__name__", "")
    return bool(module_name.startswith(("torch.autograd", "torch._functorch._aot_autograd")))


def is_assertion_helper(frame: FrameType) -> bool:
    """Return whether a frame has the name of a function that raises for `torch._check` or `torch._assert`."""
    return frame.f_code.co_name in ("_check_with", "_assert")


# Devices

# The function mode behind `with torch.device(...)` and `torch.set_default_device`.
DeviceContext = torch.utils._device.DeviceContext


def active_device_contexts() -> list[Any]:
    """Return the `DeviceContext` modes that are active, the innermost last."""
    return [mode for mode in torch.overrides._get_current_function_mode_stack() if isinstance(mode, DeviceContext)]


def cache_device_constructors() -> None:
    """Make torch fill its cached set of the factory functions, such as `torch.zeros`, that obey a default device.

    torch builds that set only once, from the functions that it sees then, so call this before replacing any of them.
    """
    torch.utils._device._device_constructors()


def spin_gpu(cycles: int) -> None:
    """Queue a kernel that keeps the current CUDA stream busy for this many clock cycles."""
    torch.cuda._sleep(cycles)


# Backend flags


def get_tf32() -> tuple[bool, bool]:
    """Return whether TF32 is allowed in matrix products, and whether it is in cuDNN's convolutions."""
    convolutions = torch._C._get_fp32_precision_getter("cuda", "conv")
    return torch.backends.cuda.matmul.fp32_precision == "tf32", convolutions == "tf32"


def set_tf32(allowed: tuple[bool, bool]) -> None:
    """Allow or forbid TF32, in matrix products and in cuDNN's convolutions respectively.

    Both of torch's interfaces are set, since its getters raise once the two disagree.
    """
    in_matmuls, in_convolutions = allowed
    for backend in ("generic", "cuda", "mkldnn"):
        torch._C._set_fp32_precision_setter(backend, "all", "none")
    torch.set_float32_matmul_precision("high" if in_matmuls else "highest")
    torch._C._set_cudnn_allow_tf32(in_convolutions)


def is_cudnn_enabled() -> bool:
    """Return whether torch may use cuDNN."""
    return torch._C._get_cudnn_enabled()


def set_cudnn_enabled(enabled: bool) -> None:
    """Switch cuDNN on or off. Unlike the public flag, this works while the backend flags are frozen."""
    torch._C._set_cudnn_enabled(enabled)


def set_flags_frozen(frozen: bool) -> None:
    """Forbid or allow assignments to the flags under `torch.backends`. torch has no public way to allow them again."""
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen


# torch.compile

# The module whose `has_triton` tells torch.compile and libraries whether Triton can be used.
triton_support = torch.utils._triton


def import_dynamo() -> ModuleType:
    """Import and return Dynamo, the front end of torch.compile. The first import takes seconds."""
    return importlib.import_module("torch._dynamo")


def add_compile_callbacks(on_start: Callable[..., None], on_end: Callable[..., None]) -> None:
    """Have torch.compile call `on_start` before each compilation, and `on_end` after it."""
    dynamo = import_dynamo()
    dynamo.on_compile_start(on_start)
    dynamo.on_compile_end(on_end)


def has_compiled_a_graph() -> bool:
    """Return whether torch.compile has captured any graph in this process."""
    from torch._dynamo.utils import counters

    return bool(counters["stats"])


def is_compile_wrapper(function: object) -> bool:
    """Return whether a function is one that `torch.compile` returned."""
    return hasattr(function, "_torchdynamo_orig_callable")
