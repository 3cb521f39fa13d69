"""Multi-token attention as a `torch.nn.Module`."""

import torch

from .function import multi_token_attention
from .geometry import IntOrPair, as_pair, require_groups


class MultiTokenAttention(torch.nn.Module):
    """`multi_token_attention` as a module. The weight starts uniform in ±1/√(inputs of one filter), the bias at 0."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
    ) -> None:
        """Create a weight and a bias with `torch.nn.Conv2d`'s shapes. `sparse` picks sparsemax over softmax."""
        super().__init__()
        require_groups(groups, in_channels, out_channels)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.sparse = sparse
        self.kernel_size = as_pair("kernel_size", kernel_size, least=1)
        self.stride = as_pair("stride", stride, least=1)
        self.padding = as_pair("padding", padding, least=0)
        self.dilation = as_pair("dilation", dilation, least=1)
        self.weight = torch.nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias = torch.nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight uniformly from ±1/√(inputs of one filter), and zero the bias."""
        bound = self.weight[0].numel() ** -0.5
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        """Apply multi-token attention to `scores`, with this module's weight, bias and options."""
        return multi_token_attention(
            scores, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups, self.sparse
        )

    def extra_repr(self) -> str:
        """Return the settings to show in the module's repr."""
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, groups={self.groups}, bias={self.bias is not None}, "
            f"sparse={self.sparse}"
        )
