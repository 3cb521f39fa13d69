"""An operator's arguments, and faithful copies of them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from ..records.case import argument_of
from .nested import leaves, map_leaves


@dataclass(frozen=True)
class Inputs:
    values: dict[str, Any]
    positional: bool
    # What an adopted case knows of the call that these were taken from.
    adopted: Any = None

    @property
    def as_made(self) -> dict[str, Any] | tuple[Any, ...]:
        return tuple(self.values.values()) if self.positional else self.values

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        named = (leaf for name, value in self.values.items() for leaf in leaves(value, name))
        return {name: leaf for name, leaf in named if isinstance(leaf, torch.Tensor)}

    @property
    def differentiable(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    @property
    def stored_bytes(self) -> int:
        storages = [tensor.untyped_storage() for tensor in self.tensors.values()]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def tensors_of(self, arguments: Collection[str]) -> dict[str, torch.Tensor]:
        """The tensors in these arguments, be they lists of tensors."""
        return {name: tensor for name, tensor in self.tensors.items() if argument_of(name) in arguments}

    def pass_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.values.values()) if self.positional else function(**self.values)

    def replacing(self, change: Callable[[str, Any], Any], kind: type = torch.Tensor) -> Self:
        """Make a copy with each value of this kind changed. One tensor that is passed twice stays one."""
        done: dict[int, Any] = {}

        def once(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, kind):
                return leaf
            if id(leaf) not in done:
                done[id(leaf)] = change(name, leaf)
            return done[id(leaf)]

        values = {name: map_leaves(once, value, name) for name, value in self.values.items()}
        return type(self)(values, self.positional, self.adopted)

    def with_data(self, make: Callable[[str, torch.Tensor], torch.Tensor]) -> Self:
        """Make a copy with new leaf tensors, which need gradients where the old ones did."""
        return self.replacing(lambda name, old: make(name, old.detach()).requires_grad_(old.requires_grad))

    def copy(self, clone: Callable[[str, torch.UntypedStorage], torch.UntypedStorage] | None = None) -> Self:
        """Copy to new memory with the same strides, offsets and shared buffers: kernels are sensitive to all three."""
        storages: dict[int, torch.UntypedStorage] = {}

        def duplicate(name: str, tensor: torch.Tensor) -> torch.Tensor:
            original = tensor.untyped_storage()
            if original.data_ptr() not in storages or not original.nbytes():
                storages[original.data_ptr()] = clone(name, original) if clone else original.clone()
            return viewing(storages[original.data_ptr()], like=tensor)

        return self.with_data(duplicate).with_own_generators()

    def with_own_generators(self) -> Self:
        """Make a copy that draws the same random numbers from any generator among the arguments, and leaves it be."""
        if not any(isinstance(value, torch.Generator) for value in self.values.values()):
            return self
        return self.replacing(lambda _, generator: generator.clone_state(), kind=torch.Generator)

    def writable(self, arguments: Collection[str]) -> Self:
        """Turn these arguments into the activations they would be, since autograd forbids writing to a leaf."""
        names = self.tensors_of(arguments).keys() & self.differentiable.keys()
        return self.replacing(lambda name, leaf: _Alias.apply(leaf) if name in names else leaf) if names else self


def viewing(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0).set_(storage, int(like.storage_offset()), like.shape, like.stride())


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
