"""How a kernel is handed a layer's matrices, and how it reads tiles and scales from them."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_kernels.config import Experts
from moe_kernels.constant import Constant
from moe_kernels.scales import input_scales, weight_scales

INPUT_SCALE_ARGUMENTS = ("x_scale", "scale_expert_stride", "scale_row_stride", "scale_stride")


@dataclass(frozen=True)
class LayerConstants(Constant):
    """The compile-time part of an `Experts`."""

    hidden: int
    intermediate: int
    group: int
    quantized: bool
    inner_scaled: bool
    activation: str
    limit: float
    ue8m0: bool


class Matrices(NamedTuple):
    """A tensor of [experts, rows, columns]. One that all experts share has expert stride zero."""

    data: Any
    expert_stride: Any
    row_stride: Any
    stride: Any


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


def matrices(tensor: Tensor) -> Matrices:
    return Matrices(tensor, *_strides(tensor))


def layer_of(experts: Experts) -> LayerConstants:
    return LayerConstants(
        experts.hidden,
        experts.intermediate,
        experts.group,
        experts.quantized,
        experts.quantized or experts.w2.dtype == torch.float16,
        experts.activation,
        float(experts.swiglu_limit or 0),
        experts.ue8m0_activations,
    )


def weights_of(experts: Experts, name: str) -> Weights:
    """Strides are compile-time, so that a tile's addresses are immediates and need no registers."""
    values = getattr(experts, name)
    matrix = Matrices(values, *_constants(*values.stride()))
    if not experts.quantized:
        return Weights(matrix, Matrices(None, *_constants(0, 0, 0)), _format(*values.shape[1:]))
    grid, height, width, up_shift = weight_scales(experts, name)
    scales = Matrices(_loadable(grid), *_constants(*grid.stride()))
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


def input_scale_arguments(x: Tensor, x_scale: Tensor | None, experts: Experts) -> dict[str, Any]:
    """A kernel's `INPUT_SCALE_ARGUMENTS`, and `X_GROUP`: how many values of `x` share a scale.

    They are not a `Matrices` because Triton specializes on every integer in a tuple, and these
    strides may follow the token count.
    """
    values: tuple[Any, ...] = (None, 0, 0, 0)
    width = experts.group
    if x.dtype.itemsize == 1:
        scales = input_scales(x, x_scale, experts)
        values, width = (_loadable(scales.grid), *_strides(scales.grid)), scales.width
    return dict(zip(INPUT_SCALE_ARGUMENTS, values, strict=True), X_GROUP=width)


@functools.cache
def _format(*fields: int) -> Any:
    return tl.constexpr(Format(*fields))


@functools.cache
def _constants(*values: int) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, values))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.ndim == 3 else (0, *tensor.stride())


def _loadable(scale: Tensor) -> Tensor:
    return scale.view(torch.uint8) if scale.dtype == torch.float8_e8m0fnu else scale


@triton.jit
def row_pointers(matrix: Matrices, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where `rows` start. These are the offsets that can pass 2 ** 31."""
    base = matrix.data + tl.cast(expert, tl.int64) * matrix.expert_stride
    return base + rows.to(tl.int64) * matrix.row_stride


@triton.jit
def load_group(
    starts: tl.tensor,
    stride: tl.tensor,
    group: tl.tensor,
    present: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    FOLD: tl.constexpr = 1,
    skew: tl.tensor = None,
) -> tl.tensor:
    """[rows, GROUP]: the `group + skew`-th run of columns of the rows at `starts`.

    `skew` gives each row a value below `FOLD`. Rows not `present` and columns past the end read as
    zero; `present` may be None.
    """
    columns = tl.arange(0, GROUP)[None, :]
    if FOLD > 1:
        starts += (skew * GROUP).to(tl.int64) * stride
    first = tl.cast(group * GROUP, tl.int64)
    pointers = (starts[:, None] + columns.to(tl.int64) * stride) + first * stride
    if COLUMNS % (GROUP * FOLD) != 0:
        if FOLD > 1:
            inside = columns < (COLUMNS - (group + skew) * GROUP)[:, None]
        else:
            inside = columns < COLUMNS - group * GROUP
        if present is not None:
            inside &= present[:, None]
        values = tl.load(pointers, inside, other=0.0)
    elif present is not None:
        values = tl.load(pointers, present[:, None], other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def load_scale(
    starts: tl.tensor, stride: tl.tensor, index: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """The `index`-th scale of the rows at `starts`, as float32. `present` may be None."""
    STORED: tl.constexpr = starts.dtype.element_ty
    PACKED: tl.constexpr = STORED.is_int32()
    word = index // 4 if PACKED else index
    pointers = starts + tl.cast(word, tl.int64) * stride
    scale = tl.load(pointers) if present is None else tl.load(pointers, present, other=0)
    if PACKED:
        scale = (scale >> (index % 4 * 8)) & 0xFF
    if STORED.is_int():  # UE8M0: a bare exponent, of which zero is subnormal
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def weight_scale(
    weights: Weights, expert: tl.tensor, rows: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """The scale of one row or a vector of them, in their `group`-th run of columns."""
    FORMAT: tl.constexpr = weights.format.value
    if FORMAT.up_shift != 0:
        rows += tl.where(rows >= FORMAT.up_row, FORMAT.up_shift, 0)
    starts = row_pointers(weights.scales, expert, rows // FORMAT.scale_height)
    return load_scale(starts, weights.scales.stride, group if FORMAT.scale_width else 0, None)
