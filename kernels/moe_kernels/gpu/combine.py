"""A batch's last launch: add up each token's expert outputs, in the order of its choices.

Those outputs are stored in the result's type. In fp16 either the weighted or the unweighted value
can overflow alone, so there a weight below 1 is applied before the store, and any other here.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.launch import begin, launch, next_power_of_two
from moe_kernels.gpu.operands import Matrices, matrices, row_pointers
from moe_kernels.gpu.sort import SortedRows

VALUES = 1024  # of the result, for each program


def combine(
    outputs: Tensor, rows: SortedRows, experts: Experts, out: Tensor, swizzled: bool = False
) -> None:
    """`outputs` has the sorted rows, with as many columns as `out`."""
    assert rows.weights is not None
    tokens, hidden = out.shape
    columns = min(next_power_of_two(hidden), VALUES)
    launch(
        combine_kernel,
        (cdiv(tokens, VALUES // columns) * cdiv(hidden, columns),),
        out.device,
        outputs=outputs,
        weights=None if experts.weights_on_input else rows.weights,
        inverse_order=rows.inverse_order,
        out=matrices(out),
        tokens=tokens,
        HIDDEN=hidden,
        TOP_K=rows.weights.shape[1],
        TOKENS=VALUES // columns,
        COLUMNS=columns,
        SWIZZLED=swizzled,
    )


@triton.jit(do_not_specialize=["weights", "tokens"])
def combine_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    inverse_order: tl.tensor,
    out: Matrices,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWIZZLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    BLOCKS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // BLOCKS * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = tl.minimum(token, tokens - 1).to(tl.int64) * TOP_K + choice
        row = tl.load(inverse_order + pair).to(tl.int64)
        written = row >= 0
        inside = written & (columns < HIDDEN)
        values = tl.load(outputs + row * HIDDEN + columns, inside, other=0.0).to(tl.float32)
        if weights is not None:
            weight = tl.where(written, tl.load(weights + pair).to(tl.float32), 0.0)
            if outputs.dtype.element_ty == tl.float16:
                weight = tl.where(applied_early(weight), 1.0, weight)
            values *= weight
        total += values
    total = total.to(out.data.dtype.element_ty)
    if SWIZZLED:
        total = swizzle_columns(total)
    targets = row_pointers(out, 0, token) + columns.to(tl.int64) * out.stride
    tl.store(targets, total, (token < tokens) & (columns < HIDDEN))


@triton.jit
def swizzle_columns(values: tl.tensor) -> tl.tensor:
    """Transpose every 32 columns as a 4 × 4 matrix of pairs. Doing it twice undoes it.

    The matrix instruction leaves a thread with every fourth pair of columns. In this order they are
    neighbours, so the thread stores 16 bytes at once with no trip through shared memory.
    """
    pairs = tl.reshape(values, (values.shape[0], values.shape[1] // 32, 4, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), values.shape)


@triton.jit
def applied_early(weight: tl.tensor) -> tl.tensor:
    return tl.abs(weight) < 1.0
