"""Every accepted layout of scales, reduced to one: a grid of blocks over a matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.fp8 import SCALE_DTYPES, cdiv, stored_width

DISPATCH_GROUP = 128  # DeepEP quantizes in these groups whatever the weights' blocks


class Scales(NamedTuple):
    """Element [..., r, c] of a matrix has the scale [..., r // height, c // width] of `grid`.

    Where `w13`'s up rows start a block of their own, they count from `intermediate + up_shift`.
    """

    grid: Tensor
    height: int
    width: int
    up_shift: int = 0


def weight_scales(experts: Experts, name: str) -> Scales:
    """The scales of `experts.w13` or `experts.w2`, by that name. Only makes views."""
    count, rows, columns = getattr(experts, name).shape
    scale = getattr(experts, f"{name}_scale")
    _check_dtype(f"{name}_scale", scale)
    shape = tuple(scale.shape)
    if experts.block_shape is None:
        if shape in ((count,), (count, 1), (count, 1, 1)) and scale.dtype != torch.int32:
            return Scales(scale.view(count, 1, 1), rows, columns)
        if shape in ((count, rows), (count, rows, 1)) and scale.dtype != torch.int32:
            return Scales(scale.view(count, rows, 1), 1, columns)
        raise ValueError(
            f"{name}_scale is {scale.dtype} of shape {list(shape)}; with no block_shape it needs "
            f"to be unpacked, and {[count]}, {[count, rows]} or {[count, rows, 1]}"
        )

    height, width = experts.block_shape
    whole = (count, cdiv(rows, height), stored_width(cdiv(columns, width), scale.dtype))
    up_shift = -experts.intermediate % height if name == "w13" else 0
    if up_shift:
        halves = (count, 2 * cdiv(experts.intermediate, height), whole[2])
        if shape == halves == whole:
            raise ValueError(
                f"w13_scale of shape {list(shape)} does not tell whether gate and up share a "
                f"block of {height} rows; block_shape needs to divide the intermediate size "
                f"{experts.intermediate}"
            )
        if shape == halves:
            return Scales(scale, height, width, up_shift)
    if shape != whole:
        raise ValueError(
            f"{name}_scale has shape {list(shape)}; {name} of shape {[count, rows, columns]} in "
            f"blocks of {[height, width]} needs {list(whole)}"
        )
    return Scales(scale, height, width)


def input_scales(x: Tensor, x_scale: Tensor | None, experts: Experts) -> Scales:
    """The scales of an `x` that arrived in FP8: `x_scale`, or else the static `a13_scale`."""
    scale = experts.a13_scale if x_scale is None else x_scale
    if scale is None:
        raise ValueError(f"x_scale is None; x of dtype {x.dtype} needs it, or a13_scale")
    _check_dtype("x_scale", scale)
    *rows, hidden = x.shape
    for width in (experts.group, DISPATCH_GROUP):
        if scale.shape == (*rows, stored_width(cdiv(hidden, width), scale.dtype)):
            return Scales(scale, 1, width)
    if scale.dtype != torch.int32:
        if scale.shape == (*rows, 1):
            return Scales(scale, 1, hidden)
        if scale.shape == tuple(rows):
            return Scales(scale[..., None], 1, hidden)
        if scale.numel() == 1 or scale.shape == (*rows[:-1], 1, 1):
            return Scales(scale.expand(*rows, 1), 1, hidden)
    needed = [*rows, stored_width(cdiv(hidden, experts.group), scale.dtype)]
    raise ValueError(
        f"x_scale has shape {list(scale.shape)}; x of shape {list(x.shape)} needs {needed}, or "
        "one unpacked scale per token or for all"
    )


def _check_dtype(name: str, scale: Tensor | None) -> None:
    if scale is None or scale.dtype not in SCALE_DTYPES:
        got = "is None" if scale is None else f"has dtype {scale.dtype}"
        raise ValueError(f"{name} {got}; FP8 values need scales in one of {SCALE_DTYPES}")
