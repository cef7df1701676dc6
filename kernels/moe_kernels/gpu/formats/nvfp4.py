"""NVFP4 tiles. The global scale multiplies the sums, as an FP8 tensor's scale does."""

import triton
import triton.language as tl

from moe_kernels.gpu.formats.four_bit import e2m1_levels


@triton.jit
def unpack(stored: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """An e2m1 times an e4m3 has six significant bits, so every weight is exact in bf16."""
    return e2m1_levels(stored) * scales.to(tl.float32).to(tl.bfloat16)[:, :, None]
