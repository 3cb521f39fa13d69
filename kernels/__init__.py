"""Triton operators. Each has a plain PyTorch reference of the same name in `refs`."""

from .hstu import delta_hstu_mha, hstu_mha
from .multi_token_attention import MultiTokenAttention, multi_token_attention
from .prefill import context_attention_unpadded
from .softmax import Softmax, softmax
from .sparsemax import Sparsemax, sparsemax

__all__ = [
    "MultiTokenAttention",
    "Softmax",
    "Sparsemax",
    "context_attention_unpadded",
    "delta_hstu_mha",
    "hstu_mha",
    "multi_token_attention",
    "softmax",
    "sparsemax",
]
