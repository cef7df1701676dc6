"""A tile of tokens times a strip of `WIDTH` consecutive weight rows, one group at a time.

The widest tiles are two strips. They share the tokens' loads as one product would, but a group's
unscaled result takes half as many registers.
"""

import triton
import triton.language as tl

from moe_kernels import tiles
from moe_kernels.gpu.arithmetic import accumulate
from moe_kernels.gpu.operands import Weights, load_group, row_pointers, weight_scale

MMA_ROWS = tl.constexpr(tiles.MMA_ROWS)


@triton.jit
def start_strip(TOKENS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """An empty sum. Few tokens go on the matrix instruction's short axis."""
    return tl.zeros((WIDTH, TOKENS) if TOKENS < MMA_ROWS else (TOKENS, WIDTH), tl.float32)


@triton.jit
def add_group(
    total: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    weights: Weights,
    descriptor: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    group: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Add the product of `x`, one group of each token, and the strip that starts at row `first`."""
    FORMAT: tl.constexpr = weights.format.value
    GROUP: tl.constexpr = x.shape[1]
    if descriptor is None:
        starts = row_pointers(weights.matrix, expert, _rows(first, FORMAT, WIDTH))
        w = load_group(starts, weights.matrix.stride, group, None, FORMAT.columns, GROUP)
    else:
        w = tl.reshape(descriptor.load([expert, first, group * GROUP]), (WIDTH, GROUP))
    w_scale = None
    if FORMAT.scale_width > 0:
        w_scale = _scale(weights, expert, first, group, WIDTH)
    return accumulate(total, x, x_scale, w, w_scale, x.shape[0] < MMA_ROWS)


@triton.jit
def finish_strip(
    total: tl.tensor,
    weights: Weights,
    expert: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The sum as [tokens, rows], times the scales that hold for a whole row."""
    FORMAT: tl.constexpr = weights.format.value
    if TOKENS < MMA_ROWS:
        total = tl.trans(total)
    if FORMAT.scale_height > 0 and FORMAT.scale_width == 0:
        total *= _scale(weights, expert, first, 0, WIDTH)
    return total


@triton.jit
def _rows(first: tl.tensor, FORMAT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last, so that no load needs a mask for them."""
    return tl.minimum(first + tl.arange(0, WIDTH), FORMAT.rows - 1)


@triton.jit
def _scale(
    weights: Weights, expert: tl.tensor, first: tl.tensor, group: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """A scalar if the whole strip lies in one block, else a scale for each row."""
    FORMAT: tl.constexpr = weights.format.value
    if FORMAT.scale_height % WIDTH == 0 and (FORMAT.up_row + FORMAT.up_shift) % WIDTH == 0:
        scale = weight_scale(weights, expert, tl.minimum(first, FORMAT.rows - 1), group)
    else:
        scale = weight_scale(weights, expert, _rows(first, FORMAT, WIDTH), group)
    return scale
