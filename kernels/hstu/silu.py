"""SiLU in the fewest instructions: with tensor cores this fast, they decide the kernels' time.

The kernels hold each score s as u = −s·log₂e, so that σ(s) = 1 / (1 + 2^u). They use u·σ/4 for silu(s), and apply the
missing constant once, to the result. The 4 costs nothing, and keeps the weights within fp16's range.
"""

import math

import triton
import triton.language as tl

from .._launch import Tile

TO_EXPONENT = tl.constexpr(-1 / math.log(2))
TO_SILU = tl.constexpr(-4 * math.log(2))
# An exponent at which σ is exactly 0, and with it the SiLU and its slope.
HIDDEN = tl.constexpr(200.0)


@triton.jit
def silu_and_slope(exponents: Tile) -> tuple[Tile, Tile]:
    """silu(s) / TO_SILU, and the derivative of silu(s).

    The hardware's tanh is quicker still, but its error is absolute: a row whose scores are all very negative then comes
    out wrong, even in 16 bits.
    """
    root = tl.rsqrt(4.0 + 4.0 * tl.exp2(exponents))  # one instruction, where a division takes six
    quarter = root * root
    silu, sigmoid = exponents * quarter, 4.0 * quarter
    return silu, sigmoid + silu * (TO_SILU - (4 * TO_SILU) * quarter)
