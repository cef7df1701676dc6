"""What the 4-bit formats share. Codes become floats by their bits, since a conversion is slow."""

import triton
import triton.language as tl


@triton.jit
def spread(stored: tl.tensor) -> tl.tensor:
    """A word for each byte, with one code at the bottom of each half and junk above it.

    One instruction then works on both codes, and they end in one register, as a product takes them.
    """
    return stored.to(tl.uint32) * 0x1001


@triton.jit
def halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The two 16-bit floats in each word, side by side along the last axis."""
    low, high = words.to(tl.uint16), (words >> 16).to(tl.uint16)
    return tl.interleave(low, high).to(DTYPE, bitcast=True)


@triton.jit
def e2m1_levels(stored: tl.tensor) -> tl.tensor:
    """The value of each code, in bf16.

    An e2m1's exponent and mantissa, placed at the border of bf16's, give its value times 2 ** −126.
    That holds for its one subnormal too.
    """
    codes = spread(stored)
    tiny = halves((codes << 6) & 0x01C001C0 | (codes << 12) & 0x80008000, tl.bfloat16)
    return tiny * tl.full((), 2.0**126, tl.bfloat16)
