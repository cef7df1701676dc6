"""int4 tiles."""

import triton
import triton.language as tl

from moe_kernels.gpu.formats.four_bit import halves, spread
from moe_kernels.gpu.operands import Matrices, row_pointers


@triton.jit
def unpack(
    stored: tl.tensor,
    scales: tl.tensor,
    zero_points: Matrices,
    expert: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Each weight is rounded once, when it is multiplied by its scale."""
    # Under these bits a code stands for itself plus 1024 or 128.
    HALF: tl.constexpr = tl.float16 if tl.float16 == DTYPE else tl.bfloat16
    BITS: tl.constexpr = 0x6400 if tl.float16 == DTYPE else 0x4300
    codes = halves(spread(stored) & 0x000F000F | BITS * 0x10001, HALF)
    if zero_points is None:
        levels = codes - ((1024 if tl.float16 == DTYPE else 128) + 8)
    else:
        starts = row_pointers(zero_points, expert, rows // 2)[:, None]
        pointers, even = starts + groups.to(tl.int64) * zero_points.stride, (rows % 2 == 0)[:, None]
        # Two loads and no shift by the row: Triton keeps a tile in the operand's registers only if
        # it is made of nothing but loaded values and constants.
        zeros = tl.load(pointers, even, other=0) & 15 | tl.load(pointers, ~even, other=0) >> 4
        levels = codes - (zeros.to(tl.uint16) | BITS).to(HALF, bitcast=True)[:, :, None]
    if scales.dtype != DTYPE:
        levels, scales = levels.to(tl.float32), scales.to(tl.float32)
    return levels * scales[:, :, None]
