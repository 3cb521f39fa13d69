"""The reference for multi-token attention."""

from collections.abc import Sequence

import torch

from .sparsemax import sparsemax


def multi_token_attention(
    scores: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    sparse: bool = False,
) -> torch.Tensor:
    """Compute tril(conv2d(P)), where P is the causal softmax or sparsemax of the scores.

    P[i, 0..i] comes from scores[i, 0..i], and the rest of P is 0.
    """
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    visible = scores.masked_fill(future, -torch.inf)
    normalized = sparsemax(visible) if sparse else torch.softmax(visible, dim=-1)
    probabilities = normalized.tril()  # matters only in a row that is NaN
    return torch.nn.functional.conv2d(probabilities, weight, bias, stride, padding, dilation, groups).tril()


class MultiTokenAttention(torch.nn.Module):
    """`multi_token_attention` as a module. The weight starts uniform in ±1/√(inputs of one filter), the bias at 0."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
    ) -> None:
        """Create a weight and a bias with `torch.nn.Conv2d`'s shapes. `sparse` picks sparsemax over softmax."""
        super().__init__()
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.groups = groups
        self.sparse = sparse
        kernel_h, kernel_w = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
        weight = torch.empty(out_channels, in_channels // groups, kernel_h, kernel_w)
        bound = weight[0].numel() ** -0.5
        self.weight = torch.nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = torch.nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        """Apply multi-token attention to `scores`, with this module's weight, bias and options."""
        return multi_token_attention(
            scores, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups, self.sparse
        )
