import triton
import triton.language as tl

from .._launch import Tile

_MINUS_LOG2_E = tl.constexpr(-1.4426950408889634)


@triton.jit
def silu_and_slope(scores: Tile) -> tuple[Tile, Tile]:
    """s·σ(s) and its derivative.

    The hardware's tanh would save an instruction, but its error is absolute: a row whose scores are all very negative
    then comes out wrong, even in 16 bits.
    """
    sigmoid = 1.0 / (1.0 + tl.exp2(scores * _MINUS_LOG2_E))
    silu = scores * sigmoid
    return silu, sigmoid + silu * (1.0 - sigmoid)
