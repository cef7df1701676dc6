"""int4 tiles."""

import triton
import triton.language as tl

from moe_kernels.gpu.formats.four_bit import codes_of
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
    zeros = tl.full(scales.shape, 8, tl.uint16)
    if zero_points is not None:
        starts = row_pointers(zero_points, expert, rows // 2)[:, None]
        pairs = tl.load(starts + groups.to(tl.int64) * zero_points.stride)
        zeros = (pairs >> (rows % 2 * 4)[:, None] & 15).to(tl.uint16)
    # Scales of the operands' type multiply two weights in one instruction.
    EXACT: tl.constexpr = DTYPE if scales.dtype == DTYPE else tl.float32
    levels = _offset(codes_of(stored), EXACT) - _offset(zeros, EXACT)[:, :, None]
    return levels * scales.to(EXACT)[:, :, None]


@triton.jit
def _offset(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each code plus the power of two at which a 16-bit float's last bit stands for one."""
    if tl.float16 == DTYPE:
        values = (codes | 0x6400).to(tl.float16, bitcast=True)
    else:
        values = (codes | 0x4300).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)
