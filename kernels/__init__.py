"""Triton operators. Each has a plain PyTorch twin of the same name in `refs`."""

from .softmax import Softmax, softmax

__all__ = ["Softmax", "softmax"]
