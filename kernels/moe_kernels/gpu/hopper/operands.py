"""Which tensors the Gluon kernels take. The plain Triton kernels take all the others."""

import torch
import triton.language as tl
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.fp8 import E4M3

GROUP = tl.constexpr(tiles.SPECIALIZED_BLOCK)  # the side of a weight block, and a line of L2


def takes(x: Tensor, x_scale: Tensor | None, experts: Experts, out: Tensor) -> bool:
    """Everything must be dense and aligned, with float32 scales for each block or group."""
    matrices, scales = [experts.w13, experts.w2], [experts.w13_scale, experts.w2_scale]
    if x.dtype == E4M3:
        if x_scale is None or x_scale.shape != (len(x), experts.hidden // GROUP.value):
            return False
        matrices.append(x)
        scales.append(x_scale)
    return (
        all(matrix.is_contiguous() and matrix.data_ptr() % 16 == 0 for matrix in matrices)
        and all(s is not None and s.dtype == torch.float32 and s.is_contiguous() for s in scales)
        and experts.a2_scale is None
        and out.dtype != torch.float16  # which needs the care that `combine.py` describes
    )
