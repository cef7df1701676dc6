"""How a kernel is handed a layer's constants and tensors, and how it reads groups and scales."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.constant import Constant
from moe_kernels.scales import input_scales

INPUT_SCALE_ARGUMENTS = ("x_scale", "scale_expert_stride", "scale_row_stride", "scale_stride")
TRITON_TYPES = {
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
}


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


def input_scale_arguments(x: Tensor, x_scale: Tensor | None, experts: Experts) -> dict[str, Any]:
    """A kernel's `INPUT_SCALE_ARGUMENTS`, and `X_GROUP`: how many values of `x` share a scale.

    They are not a `Matrices` because Triton specializes on every integer in a tuple, and these
    strides may follow the token count.
    """
    values: tuple[Any, ...] = (None, 0, 0, 0)
    width = experts.group
    if x.dtype.itemsize == 1:
        scales = input_scales(x, x_scale, experts)
        values, width = (loadable(scales.grid), *_strides(scales.grid)), scales.width
    return dict(zip(INPUT_SCALE_ARGUMENTS, values, strict=True), X_GROUP=width)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.ndim == 3 else (0, *tensor.stride())


def loadable(scale: Tensor) -> Tensor:
    """Triton has no type for UE8M0, so `load_scale` reads its bytes."""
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
