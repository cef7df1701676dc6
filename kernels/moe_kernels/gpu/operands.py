"""How a kernel is handed a layer's constants and tensors, and how it reads groups and scales."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.constant import Constant
from moe_kernels.plans import step_columns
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
    """The compile-time part of an `Experts`.

    Attributes:
        group: The columns in one step of a product. Scaled activations have a scale for each step.
        inner_scaled: The intermediate has such scales: in FP8, and in fp16 against overflow.
        limit, gate_cap, up_cap: Zero for none.
    """

    hidden: int
    intermediate: int
    group: int
    fp8_activations: bool
    inner_scaled: bool
    ue8m0: bool
    gated: bool
    interleaved: bool
    up_first: bool
    activation: str
    limit: float
    alpha: float
    beta: float
    gate_cap: float
    up_cap: float
    weights_on_input: bool


_constants_of = functools.cache(LayerConstants)


class Matrices(NamedTuple):
    """A tensor of [experts, rows, columns]. One that all experts share has expert stride zero."""

    data: Any
    expert_stride: Any
    row_stride: Any
    stride: Any


def matrices(tensor: Tensor) -> Matrices:
    return Matrices(tensor, *_strides(tensor))


def layer_of(experts: Experts) -> LayerConstants:
    return _constants_of(
        hidden=experts.hidden,
        intermediate=experts.intermediate,
        group=step_columns(experts.format, experts.operand_dtype, experts.group),
        fp8_activations=experts.fp8_activations,
        inner_scaled=experts.fp8_activations or experts.operand_dtype == torch.float16,
        ue8m0=experts.ue8m0_activations,
        gated=experts.gated,
        interleaved=experts.interleaved,
        up_first=experts.up_first,
        activation=experts.activation,
        limit=float(experts.swiglu_limit or 0),
        alpha=float(experts.swiglu_alpha),
        beta=float(experts.swiglu_beta),
        gate_cap=float(experts.gate_cap or 0),
        up_cap=float(experts.up_cap or 0),
        weights_on_input=experts.weights_on_input,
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
    return from_ue8m0(scale) if STORED.is_int() else scale.to(tl.float32)


@triton.jit
def from_ue8m0(scale: tl.tensor) -> tl.tensor:
    """A bare exponent as float32, in which the exponent zero gives a subnormal."""
    return tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
