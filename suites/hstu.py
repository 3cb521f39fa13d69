"""HSTU's input makers, its count of work, and the peers that it is timed against."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import refs

from .compiling import compile_for_each_shape


def generate_lengths(
    batch: int, max_seq_len: int, sparsity: float, sampling_exponent: float, generator: torch.Generator
) -> torch.Tensor:
    """Draw `batch` uniform sequence lengths that fill `sparsity` of `max_seq_len` on average.

    A `sampling_exponent` below 2 cuts most long ones short.
    """
    if not 0 <= sparsity <= 1 or 0 < 2 * sparsity * max_seq_len < 1:
        raise ValueError(f"sparsity must be 0, or from 1/(2·{max_seq_len}) to 1, got {sparsity}")
    if sparsity in (0, 1):
        lengths = torch.full((batch,), int(sparsity) * max_seq_len)
    elif sparsity >= 0.5:
        lengths = torch.randint(int((2 * sparsity - 1) * max_seq_len), max_seq_len, (batch,), generator=generator)
    else:
        lengths = torch.randint(int(2 * sparsity * max_seq_len), (batch,), generator=generator)
    threshold = int(max_seq_len ** (sampling_exponent / 2))
    cut = torch.rand(batch, generator=generator) < 1 - max_seq_len**sampling_exponent / lengths.double() ** 2
    return torch.where(cut & (lengths > threshold), threshold, lengths)


def _draw_workload(draw: int, delta: bool) -> dict[str, Any]:
    """Draw random keyword arguments for `inputs` from the ranges of TorchEasyRec's test, with `draw` as the seed."""
    rng = random.Random(draw)
    history = rng.choice([20, 100, 128, 256])
    return {
        "length_seed": draw,
        "batch": rng.randint(4, 8),
        "heads": rng.randint(1, 4),
        "max_history": history,
        "qk_dim": rng.choice([16, 32, 64, 128]),
        "v_dim": rng.choice([16, 32, 64, 128]),
        "target_size": rng.choice([0, 20, 512]),
        "max_attn_len": rng.choice([0, rng.randint(1, history // 5)]),
        "contextual_seq_len": rng.choice([0, 10]),
        "scaling_seqlen": rng.choice([-1, 512, 2048]),
        "delta_size": rng.choice([20, 512]) if delta else 0,
    }


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    max_seq_len: int = 256,
    batch: int = 512,
    heads: int = 4,
    qk_dim: int = 128,
    v_dim: int = 128,
    sparsity: float = 0.95,
    sampling_exponent: float = 2.0,
    lengths: Sequence[int] | None = None,
    max_history: int = 0,
    length_seed: int = 1001,
    target_size: int = 20,
    delta_size: int = 0,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    causal: bool = True,
    scaling_seqlen: int = -1,
    sort_by_length: bool = True,
    index_dtype: torch.dtype = torch.int64,
    token_padding: int = 0,
    draw: int | None = None,
) -> dict[str, Any]:
    """Make random arguments for `hstu_mha`, or for `delta_hstu_mha` if `delta_size` is set, which adds to every length.

    Lengths are listed; or are the context, up to `max_history` tokens and the targets; or come from `generate_lengths`.
    They follow `length_seed` alone, so that a case is the same amount of work under any seed. q, k and v are slices of
    one buffer, whose tokens lie `token_padding` unused elements apart. `draw` numbers a random workload, which takes
    the place of all the other values.
    """
    if draw is not None:
        return inputs(dtype, device, **_draw_workload(draw, delta=delta_size > 0))
    generator = torch.Generator().manual_seed(length_seed)
    batch = batch if lengths is None else len(lengths)
    targets = torch.randint(min(target_size, 1), target_size + 1, (batch,), generator=generator)
    if lengths is not None:
        sizes = torch.tensor(lengths)
    elif max_history:
        sizes = contextual_seq_len + torch.randint(max_history + 1, (batch,), generator=generator)
        max_seq_len = contextual_seq_len + max_history
        if not delta_size:  # otherwise the targets are among the new tokens
            sizes = sizes + targets
            max_seq_len += target_size
    else:
        sizes = generate_lengths(batch, max_seq_len, sparsity, sampling_exponent, generator)
    sizes = sizes + delta_size
    targets = targets.clamp(max=delta_size) if delta_size else targets.minimum(sizes)

    tokens = int(sizes.sum())
    width = heads * (2 * qk_dim + v_dim)
    buffer = torch.empty(tokens, width + token_padding, dtype=dtype, device=device)[:, :width].normal_()
    q, k, v = buffer.unflatten(1, (heads, -1)).split([qk_dim, qk_dim, v_dim], dim=2)
    shared = {
        "max_seq_len": max_seq_len + delta_size,
        "alpha": qk_dim**-0.5,  # scores of unit variance reach both sides of the SiLU's bend
        "seq_offsets": F.pad(sizes.cumsum(0), (1, 0)).to(device, index_dtype),
        "num_targets": targets.to(device, index_dtype) if target_size else None,
        "max_attn_len": min(max_attn_len, max_seq_len + delta_size),
        "contextual_seq_len": contextual_seq_len,
        "scaling_seqlen": scaling_seqlen,
    }
    if delta_size:
        delta_q = torch.randn(batch * delta_size, heads, qk_dim, dtype=dtype, device=device)
        return {**shared, "delta_q": delta_q, "k": k, "v": v}
    return {
        **shared,
        **{name: x.detach().requires_grad_() for name, x in (("q", q), ("k", k), ("v", v))},
        "causal": causal,
        "min_full_attn_seq_len": min_full_attn_seq_len,
        "sort_by_length": sort_by_length,
    }


def delta_inputs(delta_size: int = 256, all_targets: bool = True, **workload: Any) -> dict[str, Any]:
    """Make random arguments for `delta_hstu_mha`, from the same values as `inputs` takes.

    With `all_targets`, every new token is a target, as when candidates are ranked.
    """
    arguments = inputs(delta_size=delta_size, **workload)
    if all_targets and "draw" not in workload:
        arguments["num_targets"] = torch.full_like(arguments["seq_offsets"][1:], delta_size)
    return arguments


def count_visible_pairs(inputs: dict[str, Any]) -> int:
    """Count the query-key pairs of one head that HSTU's mask lets through.

    They are counted a query at a time, since the mask itself can have 10^10 entries.
    """
    sizes = inputs["seq_offsets"].cpu().long().diff()
    targets = torch.zeros_like(sizes) if inputs["num_targets"] is None else inputs["num_targets"].cpu().long()
    window, context = inputs["max_attn_len"], inputs["contextual_seq_len"]
    min_full = inputs.get("min_full_attn_seq_len", 0)
    length, target_count, end = (x.repeat_interleave(sizes) for x in (sizes, targets, sizes.cumsum(0)))
    query = torch.arange(len(length)) - (end - length)
    shift = max(context - 1, 0)
    target_position = (length - shift - target_count).clamp(min=0)
    position = (query - shift).clamp(min=0).minimum(target_position)

    def tokens_before(bound: torch.Tensor) -> torch.Tensor:
        """Return how many tokens of each query's sequence have a position below `bound`."""
        return torch.where(bound <= 0, 0, torch.where(bound > target_position, length, bound + shift))

    reach = length
    if window:
        ignores_window = (position >= target_position - min_full) & (min_full > 0)
        reach = torch.where(ignores_window, length, window)
    beyond = position
    if not inputs.get("causal", True):
        beyond = torch.where(position == target_position, target_position, position + reach + 1)
    if context:
        beyond = torch.where(position == 0, beyond.maximum(target_position), beyond)
    low, high = tokens_before(position - reach), tokens_before(beyond)
    keys = high - low + (query >= high)
    if "delta_q" in inputs:
        keys = keys[query >= length - len(inputs["delta_q"]) // len(sizes)]
    return int(keys.sum())


def work(inputs: dict[str, Any], mode: str) -> tuple[int, int]:
    """Return the least FLOPs and bytes moved that HSTU attention needs in this mode.

    Only visible pairs count, and the backward pass is allowed one recomputation of the scores.
    """
    q, k, v = inputs["q" if "q" in inputs else "delta_q"], inputs["k"], inputs["v"]
    heads, qk_dim, v_dim = q.shape[1], q.shape[2], v.shape[2]
    operand_bytes = q.nbytes + k.nbytes + v.nbytes
    out_bytes = q.nbytes // qk_dim * v_dim
    multiplies_per_pair, bytes_moved = {
        "forward": (qk_dim + v_dim, operand_bytes + out_bytes),
        "backward": (3 * qk_dim + 2 * v_dim, 2 * operand_bytes + out_bytes),
        "full": (4 * qk_dim + 3 * v_dim, 3 * operand_bytes + 2 * out_bytes),
    }[mode]
    return 2 * heads * count_visible_pairs(inputs) * multiplies_per_pair, bytes_moved


def compiled(**arguments: Any) -> Callable[..., torch.Tensor]:
    """Return the reference for these arguments under torch.compile, as a peer to time."""
    return compile_for_each_shape(refs.delta_hstu_mha if "delta_q" in arguments else refs.hstu_mha)


def dense_cudnn(**arguments: Any) -> Callable[..., torch.Tensor]:
    """Return a peer that runs cuDNN's softmax attention at full length, on a random batch sized to the same FLOPs.

    It is a yardstick, and not the same function.
    """
    k, v, length = arguments["k"], arguments["v"], arguments["max_seq_len"]
    if "delta_q" in arguments:
        queries, causal = len(arguments["delta_q"]) // (len(arguments["seq_offsets"]) - 1), False
    else:
        queries, causal = length, arguments["causal"]
    pairs_per_sequence = length * (length + 1) // 2 if causal else queries * length
    batch = max(round(count_visible_pairs(arguments) / pairs_per_sequence), 1)
    dense_q, dense_k, dense_v = (
        torch.randn(batch, k.shape[1], rows, size, dtype=k.dtype, device=k.device, requires_grad=k.requires_grad)
        for rows, size in ((queries, k.shape[2]), (length, k.shape[2]), (length, v.shape[2]))
    )

    def attend(**_: Any) -> torch.Tensor:
        """Run cuDNN attention on the prepared dense batch, ignoring the arguments."""
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(dense_q, dense_k, dense_v, is_causal=causal)

    return attend
