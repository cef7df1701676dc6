"""MXFP4 tiles."""

import triton
import triton.language as tl

from moe_kernels.gpu.formats.four_bit import e2m1_levels
from moe_kernels.gpu.operands import from_ue8m0


@triton.jit
def unpack(stored: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Every weight is exact in bf16."""
    return e2m1_levels(stored) * from_ue8m0(scales).to(tl.bfloat16)[:, :, None]
