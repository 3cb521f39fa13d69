import torch
from conch.reference.embedding import rotary_embedding as rotary
from conch.reference.quantization.fp8 import scaled_fp8_quant
from conch.reference.quantization.int8 import scaled_int8_quant
from torch import Tensor


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor
) -> tuple[Tensor, Tensor]:
    """Calls conch's reference, which must be told the rotated size."""
    return rotary.rotary_embedding(positions, query, key, cos_sin_cache, cos_sin_cache.shape[-1], head_size)


def fp8_quant(input_tensor: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Calls conch's reference, and returns the scale too, as the kernel does."""
    return scaled_fp8_quant(input_tensor, scale), scale


def int8_quant(input_tensor: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Calls conch's reference, and returns the scale too, as the kernel does."""
    return scaled_int8_quant(input_tensor, scale), scale


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_lens: Tensor
) -> Tensor:
    _, heads, size = query.shape
    keys, values = (
        cache[block_table].flatten(1, 2).repeat_interleave(heads // cache.shape[2], dim=2)
        for cache in (key_cache, value_cache)
    )
    scores = torch.einsum("bhd,bthd->bht", query, keys).float() * size**-0.5
    unused = torch.arange(keys.shape[1], device=query.device) >= seq_lens[:, None, None]
    values = values.masked_fill(unused[:, 0, :, None, None], 0)  # the rest of a page may hold NaN
    shares = scores.masked_fill(unused, -torch.inf).softmax(-1).to(query.dtype)
    return torch.einsum("bht,bthd->bhd", shares, values)


def mixed_precision_gemm(
    x: Tensor, w_q_packed: Tensor, w_s: Tensor, w_zp: None, weight_size_bits: int, weight_bias: int, group_size: int
) -> Tensor:
    shifts = torch.arange(0, 32, weight_size_bits, device=x.device)
    codes = (w_q_packed[:, None] >> shifts[:, None]).flatten(0, 1) & (2**weight_size_bits - 1)
    return x @ ((codes - weight_bias).to(x.dtype) * w_s.repeat_interleave(group_size, dim=0))
