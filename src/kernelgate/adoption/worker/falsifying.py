"""Makes an operator's results wrong on purpose, to see whether its test notices."""

from typing import Any

import torch

from ...checks.oracle.observation import are_bitwise_equal
from ...harness.inputs import Inputs
from ...harness.nested import map_leaves
from ...records.adoption import Falsification
from .listening import CallListener, WatchedCall

_FACTORS = {"scaled": 1.05, "zeros": 0.0}


class Falsifier(CallListener):
    """Corrupts the tensors that one operator returns, with their gradients, and those that it writes in place."""

    def __init__(self, falsification: Falsification) -> None:
        self._kernel_path = falsification.kernel
        self._factor = _FACTORS[falsification.wrong]
        self._inputs_before: dict[str, torch.Tensor] = {}
        self.has_changed_any_value = False

    def before_call(self, call: WatchedCall, inputs: Inputs) -> None:
        """Copy the operator's input tensors, so that those which it writes can be found afterwards."""
        if call.path == self._kernel_path:
            self._inputs_before = {name: tensor.detach().clone() for name, tensor in inputs.tensors.items()}

    def after_call(self, call: WatchedCall, inputs: Inputs, returned: Any) -> Any:
        """Corrupt the inputs that the operator wrote, and return its result with every tensor corrupted."""
        if call.path != self._kernel_path:
            return returned
        before = self._inputs_before
        written = [tensor for name, tensor in inputs.tensors.items() if not are_bitwise_equal(tensor, before[name])]
        for tensor in written:
            tensor.data.copy_(self._corrupt(tensor.detach()))
        corrupted_storages = {tensor.untyped_storage().data_ptr() for tensor in written}

        def corrupt_output(_: str, leaf: Any) -> Any:
            """Return a corrupted copy of a returned tensor, unless its memory has been corrupted in place already."""
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage().data_ptr() not in corrupted_storages:
                return self._corrupt(leaf)
            return leaf

        return map_leaves(corrupt_output, returned, "")

    def _corrupt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a wrong copy of a tensor: zeroed or scaled. Integers get 1 added instead of scaling; bools flip."""
        if tensor.is_floating_point() or self._factor == 0:
            wrong = (tensor.double() * self._factor).to(tensor.dtype)
        elif tensor.dtype == torch.bool:
            wrong = ~tensor
        else:
            wrong = tensor + 1  # an index that is 5% off is hardly ever another index
        self.has_changed_any_value |= not are_bitwise_equal(tensor.detach(), wrong.detach())
        return wrong
