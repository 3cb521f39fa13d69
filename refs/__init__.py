"""Plain PyTorch references for the operators in `kernels`, written to be checked against the formula by eye."""

from .hstu import delta_hstu_mha, hstu_mha
from .multi_token_attention import MultiTokenAttention, multi_token_attention
from .prefill import context_attention_unpadded
from .softmax import softmax
from .sparsemax import Sparsemax, sparsemax

__all__ = [
    "MultiTokenAttention",
    "Sparsemax",
    "context_attention_unpadded",
    "delta_hstu_mha",
    "hstu_mha",
    "multi_token_attention",
    "softmax",
    "sparsemax",
]
