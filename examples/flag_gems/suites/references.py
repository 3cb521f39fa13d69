import torch
from torch import Tensor


def group_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of rows by its own matrix, as `torch._grouped_mm` does for a few dtypes and layouts."""
    groups = a.tensor_split(ends[:-1].tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(groups, b, strict=True)])


def chunk_local_cumsum(g: Tensor, chunk_size: int) -> Tensor:
    return torch.cat([chunk.float().cumsum(1) for chunk in g.split(chunk_size, dim=1)], dim=1)
