"""SiLU in the fewest instructions: with tensor cores this fast, they decide the kernels' time.

The kernels hold each score s as u = −s·log₂e, so that σ(s) = 1 / (1 + 2^u). They use u·σ/4 for silu(s) and a quarter of
its slope, and apply the missing constants once, to the results. The 4 costs nothing, and keeps the weights within
fp16's range.
"""

import math

import triton
import triton.language as tl

from .._launch import Tile

TO_EXPONENT = tl.constexpr(-1 / math.log(2))
TO_SILU = tl.constexpr(-4 * math.log(2))
TO_SLOPE = tl.constexpr(4.0)
# An exponent at which σ is exactly 0, and with it the SiLU and its slope.
MASKED_EXPONENT = tl.constexpr(200.0)


@triton.jit
def silu_and_slope(exponents: Tile, HAS_PTX: tl.constexpr) -> tuple[Tile, Tile]:
    """Return silu(s) / TO_SILU and its derivative / TO_SLOPE, for scores s given as `exponents` = s·TO_EXPONENT.

    The hardware's tanh is quicker still, but its error is absolute: a row whose scores are all very negative then comes
    out wrong, even in 16 bits.
    """
    divisor = 4.0 + 4.0 * tl.exp2(exponents)
    if HAS_PTX:
        quarter = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1)
    else:
        root = tl.rsqrt(divisor)  # with the product it takes two instructions, where a division takes six
        quarter = root * root
    silu = exponents * quarter
    return silu, quarter + silu * (TO_SILU / 4 - TO_SILU * quarter)
