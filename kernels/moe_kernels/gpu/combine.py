"""A batch's last launch: add up each token's expert outputs, in the order of its slots.

Those outputs are stored in the result's type. In fp16 either the weighted or the unweighted value
can overflow alone, so there a weight below 1 is applied before the store, and any other here.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.launch import begin, launch
from moe_kernels.gpu.operands import Matrices, matrices, row_pointers

COLUMNS = tl.constexpr(1024)


def combine(outputs: Tensor, weights: Tensor, local: Tensor, out: Tensor) -> None:
    tokens, hidden = out.shape
    grid = (tokens * cdiv(hidden, COLUMNS.value),)
    arguments = (outputs, weights, local, matrices(out), hidden, weights.shape[1])
    launch(combine_kernel, grid, out.device, *arguments)


@triton.jit(do_not_specialize=["weights"])
def combine_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    local: tl.tensor,
    out: Matrices,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    BLOCKS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        written = tl.load(local + pair) >= 0
        weight = tl.where(written, tl.load(weights + pair).to(tl.float32), 0.0)
        if outputs.dtype.element_ty == tl.float16:
            weight = tl.where(applied_early(weight), 1.0, weight)
        values = tl.load(outputs + pair * HIDDEN + columns, written & (columns < HIDDEN), other=0.0)
        total += values.to(tl.float32) * weight
    targets = row_pointers(out, 0, token) + columns.to(tl.int64) * out.stride
    tl.store(targets, total, columns < HIDDEN)


@triton.jit
def applied_early(weight: tl.tensor) -> tl.tensor:
    return tl.abs(weight) < 1.0
