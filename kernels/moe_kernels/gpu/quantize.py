"""Quantizing a layer's input to FP8, as a side job of whichever launch comes first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.fp8 import E4M3, cdiv
from moe_kernels.gpu.arithmetic import encode
from moe_kernels.gpu.operands import Matrices, load_group, row_pointers

VALUES_PER_WARP = 1024


def quantized_like(
    x: Tensor, experts: Experts, warps: int
) -> tuple[Tensor | None, Tensor | None, int]:
    """Room for `x` in FP8, and the programs per matrix that fill it, if it needs quantizing."""
    if not experts.fp8_activations or x.dtype == E4M3:
        return None, None, 0
    groups = cdiv(experts.hidden, experts.group)
    scale = x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)
    programs = cdiv(x.shape[-2] * groups * experts.group, warps * VALUES_PER_WARP)
    return x.new_empty(x.shape, dtype=E4M3), scale, programs


@triton.jit
def quantize(
    x: Matrices,
    static_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    LAYER: tl.constexpr,
    VALUES: tl.constexpr,
    expert: tl.tensor = 0,
    first_row: tl.tensor = 0,
) -> None:
    """Quantize the `block`-th `VALUES` of `x[expert, :rows]`, to rows from `first_row` on."""
    GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
    COUNT: tl.constexpr = VALUES // LAYER.group
    index = block * COUNT + tl.arange(0, COUNT)
    row, group = index // GROUPS, index % GROUPS
    starts = row_pointers(x, expert, row)
    source = load_group(starts, x.stride, 0, row < rows, LAYER.hidden, LAYER.group, GROUPS, group)
    encoded, scales = encode(source, static_scale, values.dtype.element_ty, LAYER)

    target = (first_row + row).to(tl.int64)
    columns = group[:, None] * LAYER.group + tl.arange(0, LAYER.group)[None, :]
    inside = (row < rows)[:, None] & (columns < LAYER.hidden)
    tl.store(values + target[:, None] * LAYER.hidden + columns, encoded, inside)
    tl.store(scale + target * GROUPS + group, scales, row < rows)
