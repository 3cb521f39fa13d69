"""Multi-token attention: causal softmax or sparsemax of the scores, a 2-D convolution, and the causal mask again.

The probabilities are never stored. One pass keeps two numbers a row, from which the convolution and the gradients
rebuild each probability as they load its score. Tiles above the diagonal are not computed.
"""

from .function import multi_token_attention
from .module import MultiTokenAttention

__all__ = ["MultiTokenAttention", "multi_token_attention"]
