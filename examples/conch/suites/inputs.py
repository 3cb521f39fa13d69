from typing import Any

import torch
from conch.reference.embedding.rotary_embedding import compute_cos_sin_cache
from conch.third_party.vllm.quant_utils import pack_rows, quantize_weights
from conch.third_party.vllm.scalar_type import scalar_types
from torch import Tensor

_PAGE = 16  # tokens in a page of the cache


def silu_and_mul(rows: int, cols: int, **like: Any) -> dict[str, Tensor]:
    return {"x": torch.randn(rows, 2 * cols, **like)}


def fused_add_rms_norm(rows: int, cols: int, **like: Any) -> dict[str, Any]:
    x, residual = torch.randn(rows, cols, **like), torch.randn(rows, cols, **like)
    return {"x": x, "residual": residual, "weight": torch.randn(cols, **like), "epsilon": 1e-6}


def rotary_embedding(tokens: int, heads: int, size: int, rotary_size: int, **like: Any) -> dict[str, Any]:
    longest = 64
    return {
        "positions": torch.randint(longest, (tokens,), device=like["device"]),
        "query": torch.randn(tokens, heads * size, **like),
        "key": torch.randn(tokens, heads * size, **like),
        "head_size": size,
        "cos_sin_cache": compute_cos_sin_cache(10000, rotary_size, longest).to(**like),
    }


def reshape_and_cache(tokens: int, heads: int, size: int, cache: str, **like: Any) -> dict[str, Any]:
    pages, device = 3, like["device"]
    stored = torch.float8_e4m3fn if cache == "fp8" else like["dtype"]
    return {
        "key": torch.randn(tokens, heads, size, **like),
        "value": torch.randn(tokens, heads, size, **like),
        "key_cache": torch.randn(pages, _PAGE, heads, size, **like).to(stored),
        "value_cache": torch.randn(pages, _PAGE, heads, size, **like).to(stored),
        "slot_mapping": torch.randperm(pages * _PAGE, device=device)[:tokens].clone(),
        "kv_cache_dtype": cache,
        "k_scale": torch.tensor([2.0], device=device),
        "v_scale": torch.tensor([0.5], device=device),
    }


def paged_attention(lengths: list[int], heads: int, kv_heads: int, size: int, **like: Any) -> dict[str, Tensor]:
    batch, pages_each = len(lengths), -(-max(lengths) // _PAGE)
    integers = {"dtype": torch.int32, "device": like["device"]}
    return {
        "query": torch.randn(batch, heads, size, **like),
        "key_cache": torch.randn(batch * pages_each, _PAGE, kv_heads, size, **like),
        "value_cache": torch.randn(batch * pages_each, _PAGE, kv_heads, size, **like),
        "block_table": torch.randperm(batch * pages_each, **integers).view(batch, pages_each),
        "seq_lens": torch.tensor(lengths, **integers),
    }


def static_quant(rows: int, cols: int, scale: float, **like: Any) -> dict[str, Tensor]:
    return {"input_tensor": torch.randn(rows, cols, **like), "scale": torch.tensor([scale], device=like["device"])}


def scaled_gemm(
    m: int, k: int, n: int, operand_dtype: torch.dtype, dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    """Makes positional arguments, since the kernel and its reference name the output's dtype differently."""
    a, b = ((16 * torch.randn(rows, k, device=device)).clamp(-127, 127).to(operand_dtype) for rows in (m, n))
    scale_a, scale_b = ((0.5 + torch.rand(rows, 1, device=device)) / 64 for rows in (m, n))
    return a, b.T, scale_a, scale_b, dtype, torch.randn(n, dtype=dtype, device=device)


def mixed_precision_gemm(m: int, k: int, n: int, **like: Any) -> dict[str, Any]:
    kind, group_size = scalar_types.uint4b8, 128
    _, codes, scales, _ = quantize_weights(torch.randn(k, n, **like) * k**-0.5, kind, group_size)
    return {
        "x": torch.randn(m, k, **like),
        "w_q_packed": pack_rows(codes, kind.size_bits, k, n),
        "w_s": scales,
        "w_zp": None,
        "weight_size_bits": kind.size_bits,
        "weight_bias": kind.bias,
        "group_size": group_size,
    }
