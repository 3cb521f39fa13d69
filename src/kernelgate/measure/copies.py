"""Counts the bytes that a kernel's wrapper copies with torch."""

from collections.abc import Mapping
from typing import Any

import torch

from ..harness.watching import OperationWatcher

_COPYING_OPERATIONS = frozenset(
    {"clone", "_to_copy", "copy_", "cat", "stack", "repeat", "constant_pad_nd", "flip", "roll"}
)


class CopyCounter(OperationWatcher):
    """A dispatch mode that adds up the size of the results of torch's copying operations."""

    bytes_copied = 0

    def on_result(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        """Add the result's size to `bytes_copied` if the operation is a copy, and return the result unchanged."""
        if operation in _COPYING_OPERATIONS and isinstance(result, torch.Tensor):
            self.bytes_copied += result.numel() * result.element_size()
        return result
