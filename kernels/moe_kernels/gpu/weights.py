"""How a kernel is handed `w13` or `w2`, and the one way in which it multiplies by a tile of them.

Decode and batches both call `add_product`. Its `rows` are a vector of any rows of one expert, or a
scalar that stands for the consecutive rows from it on. Such a run is called a strip.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_kernels.config import Experts
from moe_kernels.constant import Constant
from moe_kernels.gpu.arithmetic import accumulate, by_row
from moe_kernels.gpu.operands import Matrices, load_group, load_scale, loadable, row_pointers
from moe_kernels.scales import weight_scales


@dataclass(frozen=True)
class Format(Constant):
    """The compile-time part of `w13` or `w2`.

    `scale_height` is zero without scales, and `scale_width` where a row has only one.
    """

    rows: int
    columns: int
    scale_height: int = 0
    scale_width: int = 0
    up_row: int = 0
    up_shift: int = 0


class Weights(NamedTuple):
    matrix: Matrices
    scales: Matrices
    format: Any


def weights_of(experts: Experts, name: str) -> Weights:
    """Strides are compile-time, so that a tile's addresses are immediates and need no registers."""
    values = getattr(experts, name)
    matrix = Matrices(values, *_constants(*values.stride()))
    if not experts.quantized:
        return Weights(matrix, Matrices(None, *_constants(0, 0, 0)), _format(*values.shape[1:]))
    grid, height, width, up_shift = weight_scales(experts, name)
    scales = Matrices(loadable(grid), *_constants(*grid.stride()))
    width = width if experts.block_shape else 0
    up_row = experts.intermediate if name == "w13" else 0
    return Weights(matrix, scales, _format(*values.shape[1:], height, width, up_row, up_shift))


def descriptor_of(values: Tensor, rows: int, columns: int) -> TensorDescriptor | None:
    """Tiles of [experts, rows, columns] for the copy engine (TMA), if it can address them."""
    size = values.dtype.itemsize
    aligned = all(step > 0 and step * size % 16 == 0 for step in values.stride()[:2])
    if not aligned or values.stride(2) != 1 or values.data_ptr() % 16 or rows > 256:
        return None
    return TensorDescriptor(values, list(values.shape), list(values.stride()), [1, rows, columns])


@functools.cache
def _format(*fields: int) -> Any:
    return tl.constexpr(Format(*fields))


@functools.cache
def _constants(*values: int) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, values))


@triton.jit
def add_product(
    total: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    weights: Weights,
    descriptor: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    WEIGHTS_FIRST: tl.constexpr,
    FOLD: tl.constexpr = 1,
    skew: tl.tensor = None,
) -> tl.tensor:
    """Add the product of `x` [tokens, k] and the `group`-th run of k columns of some weight rows.

    `descriptor` is None, or copies strips. `FOLD` and `skew` are those of `load_group`, and the
    layout of `total` is that of `accumulate`. Scales of whole rows are left to `finish_rows`.
    """
    FORMAT: tl.constexpr = weights.format.value
    GROUP: tl.constexpr = x.shape[1]
    WIDTH: tl.constexpr = total.shape[0 if WEIGHTS_FIRST else 1]
    if descriptor is None:
        starts = row_pointers(weights.matrix, expert, _each(rows, FORMAT, WIDTH))
        stride = weights.matrix.stride
        w = load_group(starts, stride, group, None, FORMAT.columns, GROUP, FOLD, skew)
    else:
        w = tl.reshape(descriptor.load([expert, rows, group * GROUP]), (WIDTH, GROUP))
    w_scale = None
    if FORMAT.scale_width > 0:
        tl.static_assert(FORMAT.scale_width == GROUP, "a step must lie under one scale")
        index = group
        if FOLD > 1:
            index = tl.minimum(group + skew, (FORMAT.columns - 1) // GROUP)
        w_scale = _scale(weights, expert, rows, index, WIDTH)
    return accumulate(total, x, x_scale, w, w_scale, WEIGHTS_FIRST)


@triton.jit
def finish_rows(
    total: tl.tensor,
    weights: Weights,
    expert: tl.tensor,
    rows: tl.tensor,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    """A sum of `add_product`s, times the scales that hold for a whole row."""
    FORMAT: tl.constexpr = weights.format.value
    WIDTH: tl.constexpr = total.shape[0 if WEIGHTS_FIRST else 1]
    if FORMAT.scale_height > 0 and FORMAT.scale_width == 0:
        total *= by_row(_scale(weights, expert, rows, 0, WIDTH), WEIGHTS_FIRST)
    return total


@triton.jit
def _each(rows: tl.tensor, FORMAT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`rows` as a vector. A strip repeats the matrix's last row, so that no load needs a mask."""
    each = rows
    if len(rows.shape) == 0:
        each = rows + tl.arange(0, WIDTH)
        if FORMAT.rows % (2 * WIDTH) != 0:  # strips come in pairs
            each = tl.minimum(each, FORMAT.rows - 1)
    return each


@triton.jit
def _scale(
    weights: Weights, expert: tl.tensor, rows: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Each row's `index`-th scale. It is a scalar for a strip that lies in one block."""
    FORMAT: tl.constexpr = weights.format.value
    ALIGNED: tl.constexpr = (FORMAT.up_row + FORMAT.up_shift) % WIDTH == 0
    if len(rows.shape) == 0 and FORMAT.scale_height % WIDTH == 0 and ALIGNED:
        row = tl.minimum(rows, FORMAT.rows - 1)
    else:
        row = _each(rows, FORMAT, WIDTH)
    if FORMAT.up_shift != 0:
        row += tl.where(row >= FORMAT.up_row, FORMAT.up_shift, 0)
    starts = row_pointers(weights.scales, expert, row // FORMAT.scale_height)
    return load_scale(starts, weights.scales.stride, index, None)
