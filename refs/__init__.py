"""Plain PyTorch references for the operators in `kernels`, written to be checked against the formula by eye."""

from .multi_token_attention import MultiTokenAttention, multi_token_attention
from .softmax import softmax
from .sparsemax import Sparsemax, sparsemax

__all__ = ["MultiTokenAttention", "Sparsemax", "multi_token_attention", "softmax", "sparsemax"]
