"""What the 4-bit formats share. Codes become floats by their bits, since a conversion is slow."""

import triton
import triton.language as tl


@triton.jit
def codes_of(stored: tl.tensor) -> tl.tensor:
    """Two 16-bit codes for each byte along the last axis, the low four bits first."""
    wide = stored.to(tl.uint16)
    return tl.interleave(wide & 15, wide >> 4)


@triton.jit
def e2m1_levels(stored: tl.tensor) -> tl.tensor:
    """The value of each code, in bf16.

    An e2m1's exponent and mantissa, placed at the border of bf16's, give its value times 2 ** −126.
    That holds for its one subnormal too.
    """
    codes = codes_of(stored)
    tiny = ((codes & 7) << 6 | (codes & 8) << 12).to(tl.bfloat16, bitcast=True)
    return tiny * tl.full((), 2.0**126, tl.bfloat16)
