"""How a kernel is handed `w13` or `w2`, and the one way in which it multiplies by a tile of them.

Decode and batches both call `add_product`. Its `rows` are a vector of any rows of one expert, or a
scalar that stands for the consecutive rows from it on. Such a run is called a subtile.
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
from moe_kernels.formats import Scales
from moe_kernels.gpu.arithmetic import accumulate, by_row
from moe_kernels.gpu.formats import unpack
from moe_kernels.gpu.operands import (
    Matrices,
    layer_of,
    load_group,
    load_scale,
    loadable,
    row_pointers,
)


@dataclass(frozen=True)
class FormatConstants(Constant):
    """The compile-time part of `w13` or `w2`.

    Attributes:
        rows, columns: The matrix's size, in stored elements.
        scale_height, scale_width: The weights under one of the scales that multiply sums. The
            height is zero without such scales, and the width where a row has only one.
        up_row, up_shift: Where the second half of `w13` starts, and `Scales.up_shift`.
        packing: The module of `gpu.formats` that unpacks a tile, if it needs that.
        group_size: The packed weights under one of the scales that multiply weights.
    """

    rows: int
    columns: int
    scale_height: int = 0
    scale_width: int = 0
    up_row: int = 0
    up_shift: int = 0
    packing: str = ""
    group_size: int = 0


class Weights(NamedTuple):
    """Whatever the format lacks is None."""

    matrix: Matrices
    scales: Any  # they multiply sums
    group_scales: Any  # they multiply packed weights
    zero_points: Any
    bias: Any
    format: Any


def weights_of(experts: Experts, name: str) -> Weights:
    stored, format = experts.weights(name), experts.format
    (_, rows, columns), bias = stored.values.shape, getattr(experts, f"{name}_bias")
    scales, group_scales, packed = format.scales(name, stored), None, ("", 0)
    if scales and format.bits < 8:
        group_scales, packed = scales.grid, (format.name.partition("_")[0], scales.width)
        scales = None
    if stored.global_scale is not None:
        grid = stored.global_scale.view(len(stored.values), -1, 1)
        scales = Scales(grid, rows // grid.shape[1], columns)
    sum_scales, height, width, up_shift = scales or (None, 0, 0, 0)
    width = width if format.block_shape else 0
    up_row = rows // 2 if stored.halves else 0
    biases = None if bias is None else bias[:, :, None]
    return Weights(
        matrix=_fixed(stored.values),
        scales=_fixed(sum_scales),
        group_scales=_fixed(group_scales),
        zero_points=_fixed(stored.zero_point),
        bias=_fixed(biases),
        format=_format(rows, columns, height, width, up_row, up_shift, *packed),
    )


def descriptor_of(experts: Experts, name: str, rows: int) -> TensorDescriptor | None:
    """One step of a subtile of `rows` rows for the copy engine (TMA), if it can address that."""
    values = getattr(experts, name)
    columns = layer_of(experts).group * values.shape[2] // experts.format.columns(values)
    size = values.dtype.itemsize
    aligned = all(step > 0 and step * size % 16 == 0 for step in values.stride()[:2])
    if not aligned or values.stride(2) != 1 or values.data_ptr() % 16 or rows > 256:
        return None
    return TensorDescriptor(values, list(values.shape), list(values.stride()), [1, rows, columns])


def _fixed(tensor: Tensor | None) -> Any:
    """Strides are compile-time, so that a tile's addresses are immediates and need no registers."""
    return None if tensor is None else Matrices(loadable(tensor), *_constants(*tensor.stride()))


@functools.cache
def _format(*fields: Any) -> Any:
    return tl.constexpr(FormatConstants(*fields))


@functools.cache
def _constants(*values: int) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, values))


@triton.jit
def add_product(
    total: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    weights: Weights,
    expert: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    WEIGHTS_FIRST: tl.constexpr,
    descriptor: tl.tensor = None,
    FOLD: tl.constexpr = 1,
    skew: tl.tensor = None,
) -> tl.tensor:
    """Add the product of `x` [tokens, k] and the `group`-th run of k columns of some weight rows.

    A `descriptor` copies subtiles by TMA. `FOLD` and `skew` are those of `load_group`, and the
    layout of `total` is that of `accumulate`. Scales of whole rows are left to `finish_rows`.
    """
    FORMAT: tl.constexpr = weights.format.value
    GROUP: tl.constexpr = x.shape[1]
    WIDTH: tl.constexpr = total.shape[0 if WEIGHTS_FIRST else 1]
    w = _load_tile(weights, descriptor, expert, rows, group, WIDTH, GROUP, x.dtype, FOLD, skew)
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
    factor: tl.tensor = None,
    biased: tl.tensor = None,
) -> tl.tensor:
    """A sum of `add_product`s, times the scales of whole rows and each token's `factor`, plus bias.

    Of several sums that will be added up, only one may get the bias. `biased` then says if this one
    does, for all rows or for each.
    """
    FORMAT: tl.constexpr = weights.format.value
    WIDTH: tl.constexpr = total.shape[0 if WEIGHTS_FIRST else 1]
    if FORMAT.scale_height > 0 and FORMAT.scale_width == 0:
        total *= by_row(_scale(weights, expert, rows, 0, WIDTH), WEIGHTS_FIRST)
    if factor is not None:
        total *= tl.expand_dims(factor, 0 if WEIGHTS_FIRST else 1)
    if weights.bias is not None:
        bias = tl.load(row_pointers(weights.bias, expert, _each(rows, FORMAT, WIDTH)))
        if biased is not None:
            bias = tl.where(biased, bias, 0.0)
        total += by_row(bias.to(tl.float32), WEIGHTS_FIRST)
    return total


@triton.jit
def _load_tile(
    weights: Weights,
    descriptor: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    FOLD: tl.constexpr,
    skew: tl.tensor,
) -> tl.tensor:
    """[WIDTH, GROUP] weights in `DTYPE`. Past the end of a row they are finite, if the row is."""
    FORMAT: tl.constexpr = weights.format.value
    STORED: tl.constexpr = GROUP // 2 if FORMAT.group_size else GROUP
    each = _each(rows, FORMAT, WIDTH)
    if descriptor is None:
        starts, stride = row_pointers(weights.matrix, expert, each), weights.matrix.stride
        tile = load_group(starts, stride, group, None, FORMAT.columns, STORED, FOLD, skew)
    else:
        tile = tl.reshape(descriptor.load([expert, rows, group * STORED]), (WIDTH, STORED))
    if FORMAT.group_size > 0:
        # A step has several of the format's groups, or a part of one.
        GROUPS: tl.constexpr = max(GROUP // FORMAT.group_size, 1)
        step = (group + skew)[:, None] if FOLD > 1 else group
        groups = step * GROUP // FORMAT.group_size + tl.arange(0, GROUPS)[None, :]
        if FORMAT.columns % (STORED * FOLD) != 0:
            groups = tl.minimum(groups, 2 * FORMAT.columns // FORMAT.group_size - 1)
        starts = row_pointers(weights.group_scales, expert, each)[:, None]
        scales = tl.load(starts + groups.to(tl.int64) * weights.group_scales.stride)
        tile = tl.reshape(tile, (WIDTH, GROUPS, STORED // GROUPS))
        tile = unpack(tile, scales, weights.zero_points, expert, each, groups, FORMAT, DTYPE)
    return tl.reshape(tile, (WIDTH, GROUP))


@triton.jit
def _each(rows: tl.tensor, FORMAT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`rows` as a vector. A subtile repeats the matrix's last row, so that no load needs a mask."""
    each = rows
    if len(rows.shape) == 0:
        each = rows + tl.arange(0, WIDTH)
        if FORMAT.rows % (2 * WIDTH) != 0:  # subtiles come in pairs
            each = tl.minimum(each, FORMAT.rows - 1)
    return each


@triton.jit
def _scale(
    weights: Weights, expert: tl.tensor, rows: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Each row's `index`-th scale. It is a scalar for a subtile that lies in one block."""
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
