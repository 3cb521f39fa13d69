"""Plain PyTorch references for the operators in `kernels`, written to be checked against the formula by eye."""

from .softmax import softmax

__all__ = ["softmax"]
