"""The reference for sparsemax, by sorting."""

import torch


def sparsemax(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Compute y_j = max(x_j − τ, 0) along `dim`, where τ makes y sum to 1.

    With x sorted downwards into z, and C_r = z_1 + … + z_r: k = max{r : 1 + r·z_r > C_r} and τ = (C_k − 1) / k.
    """
    x = input.movedim(dim, -1).to(torch.promote_types(input.dtype, torch.float32))
    row_max = x.detach().amax(dim=-1, keepdim=True)
    all_masked = row_max == -torch.inf  # such a row gives zeros
    x = x - row_max.masked_fill(all_masked, 0)  # y is the same, and large inputs no longer swallow the 1

    z = x.sort(dim=-1, descending=True).values
    cumulative = z.cumsum(dim=-1)
    r = torch.arange(1, x.shape[-1] + 1, device=x.device)
    k = (1 + r * z > cumulative).sum(dim=-1, keepdim=True).clamp(min=1)
    tau = (cumulative.gather(-1, k - 1) - 1) / k
    y = torch.relu(x - tau.masked_fill(all_masked, 0))  # unlike clamp, relu gives an entry exactly at τ no gradient
    return y.to(input.dtype).movedim(-1, dim)


class Sparsemax(torch.nn.Module):
    """`sparsemax` as a module."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Compute sparsemax along this module's `dim`."""
        return sparsemax(input, self.dim)
