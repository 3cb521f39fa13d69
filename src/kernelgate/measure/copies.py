"""Counts the bytes that a kernel's wrapper copies with torch."""

from collections.abc import Mapping
from typing import Any

import torch

from ..harness.watching import Watcher

_COPIES = frozenset({"clone", "_to_copy", "copy_", "cat", "stack", "repeat", "constant_pad_nd", "flip", "roll"})


class Copies(Watcher):
    bytes = 0

    def after(self, operation: str, result: Any, keywords: Mapping[str, Any]) -> Any:
        if operation in _COPIES and isinstance(result, torch.Tensor):
            self.bytes += result.numel() * result.element_size()
        return result
