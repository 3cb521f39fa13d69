"""A digest of all that a call asks of the device. Two revisions with the same one take the same time there."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ..backends.base import Prepare
from ..backends.triton.launches import code_hash, watching_launches
from ..harness.inputs import Inputs
from ..harness.subject import Subject
from ..harness.watching import Watcher
from .digests import checksum

_MOST_INTEGERS = 1 << 20


class _Operations(Watcher):
    def __init__(self, device: torch.device, steps: list[object], inputs: object) -> None:
        super().__init__(device)
        self._steps, self._known = steps, {StorageWeakRef(it.untyped_storage()) for it in _strided_among(inputs)}
        # Tensors that are neither inputs nor made in the call, such as a cached table.
        self.brought: list[torch.Tensor] = []

    def note_arguments(self, arguments: object) -> None:
        for tensor in _strided_among(arguments):
            if (storage := StorageWeakRef(tensor.untyped_storage())) not in self._known:
                self._known.add(storage)
                self.brought.append(tensor)

    def after(self, operation: str, result: Any, keywords: object) -> Any:
        self._known.update(StorageWeakRef(it.untyped_storage()) for it in _strided_among(result))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._steps.append((str(func), _form(args), _form(kwargs)))
        self.note_arguments((args, kwargs))
        return super().__torch_dispatch__(func, types, args, kwargs)


def device_work(subject: Subject, inputs: Inputs, prepare: Prepare) -> str:
    """Digest the inputs, and each launch and torch operation with its arguments. Empty if other code runs there too."""
    if not subject.backend.timer:
        return ""
    written = inputs.tensors_of(subject.written_arguments)
    steps: list[object] = [(_form(it), name in written or _values(it)) for name, it in inputs.tensors.items()]
    launched, operations = set(), _Operations(subject.device, steps, inputs.tensors)

    def note(source: Any, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        launched.add(compiled.name)
        operations.note_arguments((args, kwargs))
        grid = kwargs["grid"]
        grid = grid(dict(zip(source.__code__.co_varnames, args, strict=False)) | kwargs) if callable(grid) else grid
        steps.append((code_hash(compiled), compiled.metadata.shared, _form(args), _form(kwargs | {"grid": grid})))

    call = prepare()
    with watching_launches(note), operations:
        call()
    steps += [_values(it) for it in operations.brought if not it.is_floating_point()]
    [sample] = subject.backend.timer.sample(prepare, 1, 0.0)
    if sample.not_torchs is None or not sample.not_torchs <= launched:
        return ""
    return hashlib.sha256(repr((steps, [name for name, _ in sample.parts])).encode()).hexdigest()


def _strided_among(value: object) -> list[torch.Tensor]:
    return [it for it in tree_leaves(value) if isinstance(it, torch.Tensor) and it.layout == torch.strided]


def _form(value: Any) -> object:
    """Describe an argument. What has no form that two processes share differs by its address."""
    if isinstance(value, torch.Tensor):
        # A table that the host has worked out, such as a plan of tiles, is known only by its values.
        table = value.is_cpu and not value.is_floating_point() and _values(value)
        return value.dtype, value.shape, value.stride(), value.storage_offset() % 128, table
    if isinstance(value, dict):
        return {key: _form(each) for key, each in value.items()}
    if hasattr(value, "block_shape"):  # a descriptor
        return _form(vars(value))
    return [_form(each) for each in value] if isinstance(value, tuple | list) else repr(value)


def _values(tensor: torch.Tensor) -> object:
    """Stand for a tensor's values, on which a kernel's work may depend."""
    if tensor.is_floating_point() or tensor.numel() > _MOST_INTEGERS:
        return checksum(tensor)
    return tensor.tolist()
