"""Computes a digest of all that a call asks of the device. Two revisions with one digest take the same time there."""

import hashlib
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..backends.base import Prepare
from ..backends.triton.launches import resolve_grid, watching_launches
from ..backends.triton.ptx import code_hash, describe_ptxas_options
from ..harness.inputs import Inputs
from ..harness.refusal import is_code_under_test
from ..harness.subject import Subject
from ..harness.torch_internals import tree_leaves
from ..harness.tracing import profiling
from ..harness.watching import OperationWatcher
from .digests import checksum

_MAX_LISTED_INTEGERS = 1 << 20
_GRAPH_REPLAY = ("torch.cuda.graphs", "replay")


class _DeviceWorkLog(OperationWatcher):
    """A dispatch mode that lists a call's torch operations and Triton launches, each with its arguments."""

    def __init__(self, device: torch.device, input_storages: set[StorageWeakRef]) -> None:
        super().__init__(device)
        self.steps: list[object] = []
        self.triton_kernel_names: set[str] = set()
        # Tensors that are neither inputs nor made in the call, such as a cached table.
        self.outside_tensors: list[torch.Tensor] = []
        # Whether the call has run code that can queue work under torch's names, and with arguments that are not seen.
        self.has_met_opaque_code = False
        self._known_storages = input_storages
        self._streams: dict[object, int] = {}

    def record_launch(self, function: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Append a Triton launch to the log of one call's work on the device, by which two revisions are compared.

        The log gets the stream, the `compiled` code with ptxas's options and its shared memory, the arguments and the
        grid.
        """
        self.triton_kernel_names.add(compiled.name)
        self._record_outside_tensors((args, kwargs))
        keywords = kwargs | {"grid": resolve_grid(function, args, kwargs)}
        code = code_hash(compiled), describe_ptxas_options(compiled), compiled.metadata.shared
        self.steps.append((self._number_stream(), code, _describe_argument(args), _describe_argument(keywords)))

    def on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Notice the replay of a CUDA graph, and a call into a compiled extension. For `sys.setprofile`."""
        if event == "c_call":
            caller, callee = frame.f_globals.get("__name__", ""), function.__module__ or "builtins"
            is_extension_call = is_code_under_test(caller) and is_code_under_test(callee)
            self.has_met_opaque_code |= is_extension_call or (caller, function.__name__) == _GRAPH_REPLAY

    def on_result(self, operation: str, result: Any, keywords: object) -> Any:
        """Note the storages of a torch operation's result as known, and return the result unchanged.

        That keeps them from being taken later for tensors that existed before the call, such as a cached table.
        """
        self._known_storages.update(_storages_in(result))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Add a torch operation and its arguments to `steps`, and run it."""
        self.steps.append((self._number_stream(), str(func), _describe_argument(args), _describe_argument(kwargs)))
        self._record_outside_tensors((args, kwargs))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _number_stream(self) -> int:
        """Return a number for the current stream that two processes can compare: its place in the order of use."""
        stream = torch.cuda.current_stream().cuda_stream if self._device.type == "cuda" else None
        return self._streams.setdefault(stream, len(self._streams))

    def _record_outside_tensors(self, arguments: object) -> None:
        """Record the tensors among an operation's arguments that are neither the kernel's inputs nor made in its call.

        A cached table is an example. Each storage is added to `outside_tensors` once.
        """
        for tensor in _strided_tensors_in(arguments):
            storage = StorageWeakRef(tensor.untyped_storage())
            if storage not in self._known_storages:
                self._known_storages.add(storage)
                self.outside_tensors.append(tensor)


def digest_device_work(subject: Subject, inputs: Inputs, prepare: Prepare) -> str:
    """Call the kernel, and return a hash of all that it asks of the device, to show if two revisions do the same work.

    The hash covers the inputs, and each Triton launch and torch operation with its arguments. `subject` is the loaded
    test case, and `prepare()` returns the call to make. Return "" if the device has no timer, or if the call runs
    anything else, such as an extension, a custom operator or a graph.
    """
    if not subject.backend.timer:
        return ""
    written = inputs.tensors_of(subject.written_arguments)
    steps: list[object] = []
    for name, tensor in inputs.tensors.items():
        steps.append((_describe_argument(tensor), name in written or _describe_values(tensor)))

    log = _DeviceWorkLog(subject.device, _storages_in(inputs.tensors))
    call = prepare()
    with watching_launches(log.record_launch), profiling(log.on_profile_event), log:
        call()
    if log.has_met_opaque_code or log.has_met_custom_operator:
        return ""
    steps += log.steps
    steps += [_describe_values(tensor) for tensor in log.outside_tensors if not tensor.is_floating_point()]

    [sample] = subject.backend.timer.sample(prepare, 1, 0.0)
    if sample.non_torch_kernels is None or not sample.non_torch_kernels <= log.triton_kernel_names:
        return ""
    kernel_names = [name for name, _ in sample.parts]
    return hashlib.sha256(repr((steps, kernel_names)).encode()).hexdigest()


def _strided_tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors with an ordinary, strided layout inside a nested container."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _storages_in(value: object) -> set[StorageWeakRef]:
    """Return weak references to the storages of the strided tensors inside a nested container."""
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in _strided_tensors_in(value)}


def _describe_argument(value: Any) -> object:
    """Return a description of an argument that two processes can compare, such as a tensor's dtype, shape and strides.

    An unknown object is described by its `repr`, so that by default its address makes two descriptions differ.
    """
    if isinstance(value, torch.Tensor):
        # A table that the host has worked out, such as a plan of tiles, is known only by its values.
        table = value.is_cpu and not value.is_floating_point() and _describe_values(value)
        return value.dtype, value.shape, value.stride(), value.storage_offset() % 128, table
    if isinstance(value, dict):
        return {key: _describe_argument(item) for key, item in value.items()}
    if hasattr(value, "block_shape"):  # a tensor descriptor
        return _describe_argument(vars(value))
    if isinstance(value, tuple | list):
        return [_describe_argument(item) for item in value]
    return repr(value)


def _describe_values(tensor: torch.Tensor) -> object:
    """Return a small integer tensor's values as a list, and any other tensor's checksum.

    A kernel's work may depend on the values.
    """
    if tensor.is_floating_point() or tensor.numel() > _MAX_LISTED_INTEGERS:
        return checksum(tensor)
    return tensor.tolist()
