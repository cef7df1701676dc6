"""How a tile of each packed format becomes a matrix operand. Modules are named as in `formats`.

Each has one function, `unpack`, which the one here calls. Formats that the matrix
instructions take as they are stored, FP8 and the floats, need none.
"""

import triton
import triton.language as tl

from moe_kernels.gpu.formats import int4, mxfp4, nvfp4
from moe_kernels.gpu.operands import Matrices


@triton.jit
def unpack(
    stored: tl.tensor,
    scales: tl.tensor,
    zero_points: Matrices,
    expert: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, groups, weights] in `DTYPE`, from their bytes and their [rows, groups] `scales`."""
    if FORMAT.packing == "int4":
        weights = int4.unpack(stored, scales, zero_points, expert, rows, groups, DTYPE)
    elif FORMAT.packing == "mxfp4":
        weights = mxfp4.unpack(stored, scales)
    else:
        tl.static_assert(FORMAT.packing == "nvfp4", "a packed format needs its line here")
        weights = nvfp4.unpack(stored, scales)
    return weights.to(DTYPE)
