"""Triton operators. Each has a plain PyTorch twin of the same name in `refs`."""

from .multi_token_attention import MultiTokenAttention, multi_token_attention
from .softmax import Softmax, softmax
from .sparsemax import Sparsemax, sparsemax

__all__ = ["MultiTokenAttention", "Softmax", "Sparsemax", "multi_token_attention", "softmax", "sparsemax"]
