import torch
import triton
import triton.language as tl


@triton.jit
def _kl_div(log_q_ptr: tl.tensor, p_ptr: tl.tensor, out_ptr: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, total = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        log_q = tl.load(log_q_ptr + row * cols + col, mask=col < cols, other=0.0)
        p = tl.load(p_ptr + row * cols + col, mask=col < cols, other=0.0)
        total += tl.where(p > 0, p * (tl.log(tl.maximum(p, 1e-30)) - log_q), 0.0)
    tl.store(out_ptr + row, tl.sum(total))


def kl_div(log_q: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """Each row's divergence, from log-probabilities and probabilities."""
    out = log_q.new_empty(len(log_q))
    _kl_div[(len(log_q),)](log_q.contiguous(), p.contiguous(), out, log_q.shape[1], 128)
    return out
