"""Makes an operator's results wrong, to see whether its test notices."""

from typing import Any

import torch

from ...checks.oracle.observation import identical
from ...harness.inputs import Inputs
from ...harness.nested import map_leaves
from ...records.adoption import Falsification
from .watcher import Call, Listener

_FACTORS = {"scaled": 1.05, "zeros": 0.0}


class Falsifier(Listener):
    """Changes the tensors that the operator returns, with their gradients, and those that it writes."""

    def __init__(self, falsification: Falsification) -> None:
        self._kernel, self._factor = falsification.kernel, _FACTORS[falsification.wrong]
        self._before: dict[str, torch.Tensor] = {}
        self.has_changed_something = False

    def before(self, call: Call, inputs: Inputs) -> None:
        if call.path == self._kernel:
            self._before = {name: tensor.detach().clone() for name, tensor in inputs.tensors.items()}

    def after(self, call: Call, inputs: Inputs, returned: Any) -> Any:
        if call.path != self._kernel:
            return returned
        written = [tensor for name, tensor in inputs.tensors.items() if not identical(tensor, self._before[name])]
        for tensor in written:
            tensor.data.copy_(self._wrong(tensor.detach()))
        storages = {tensor.untyped_storage().data_ptr() for tensor in written}

        def falsified(_: str, leaf: Any) -> Any:
            is_still_right = isinstance(leaf, torch.Tensor) and leaf.untyped_storage().data_ptr() not in storages
            return self._wrong(leaf) if is_still_right else leaf

        return map_leaves(falsified, returned, "")

    def _wrong(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._factor and not tensor.is_floating_point():  # an index that is 5% off is hardly ever another
            return self._changed(tensor, ~tensor if tensor.dtype == torch.bool else tensor + 1)
        return self._changed(tensor, (tensor.double() * self._factor).to(tensor.dtype))

    def _changed(self, right: torch.Tensor, wrong: torch.Tensor) -> torch.Tensor:
        self.has_changed_something |= not identical(right.detach(), wrong.detach())
        return wrong
