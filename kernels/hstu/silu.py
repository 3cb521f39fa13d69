import triton
import triton.language as tl

from .._launch import Tile

_MINUS_2_LOG2_E = tl.constexpr(-2.8853900817779268)


@triton.jit
def silu_and_slope(half: Tile, TANH: tl.constexpr) -> tuple[Tile, Tile]:
    """s·σ(s) and its derivative, from s/2.

    σ(s) = (1 + tanh(s/2)) / 2 takes one special-function instruction instead of two, but its error is absolute: it
    loses the tiny values at very negative s. Callers allow it only for 16-bit results, and only in fully visible
    tiles, where a row sums dozens of terms.
    """
    if TANH:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
        silu = half * tanh + half
        sigmoid = 0.5 * tanh + 0.5
    else:
        sigmoid = 1.0 / (1.0 + tl.exp2(half * _MINUS_2_LOG2_E))
        silu = 2.0 * half * sigmoid
    return silu, sigmoid + silu * (1.0 - sigmoid)
