"""Asking L2 for weights that a later launch will read, so that the memory works in between."""

import triton
import triton.language as tl

from moe_kernels.gpu.operands import row_pointers
from moe_kernels.gpu.weights import Weights

LINE = tl.constexpr(128)  # bytes


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start fetching the line at each of `pointers`. It changes no result."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
        "=r,l",
        [pointers.to(tl.int64, bitcast=True)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def count_lines(weights: Weights) -> tl.tensor:
    """How many lines one expert's matrix has."""
    return weights.format.value.rows * _row_lines(weights)


@triton.jit
def prefetch_lines(
    weights: Weights, expert: tl.tensor, first: tl.tensor, LINES: tl.constexpr
) -> None:
    """Start fetching `LINES` lines of an expert's matrix, or as many as follow the `first`."""
    line = tl.minimum(first + tl.arange(0, LINES), count_lines(weights) - 1)
    PER_LINE: tl.constexpr = LINE * 8 // weights.matrix.data.dtype.element_ty.primitive_bitwidth
    starts = row_pointers(weights.matrix, expert, line // _row_lines(weights))
    prefetch(starts + (line % _row_lines(weights) * PER_LINE).to(tl.int64) * weights.matrix.stride)


@triton.jit
def _row_lines(weights: Weights) -> tl.tensor:
    BITS: tl.constexpr = weights.matrix.data.dtype.element_ty.primitive_bitwidth
    return (weights.format.value.columns * BITS // 8 + LINE - 1) // LINE
