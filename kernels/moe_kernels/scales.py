"""Every accepted layout of scales, reduced to one: a grid of blocks over a matrix."""

import torch
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.formats import Scales
from moe_kernels.formats.e4m3 import checked_scale_dtype
from moe_kernels.fp8 import cdiv, stored_width

DISPATCH_GROUP = 128  # DeepEP quantizes in these groups whatever the weights' blocks


def input_scales(x: Tensor, x_scale: Tensor | None, experts: Experts) -> Scales:
    """The scales of an `x` that arrived in FP8: `x_scale`, or else the static `a13_scale`."""
    scale = experts.a13_scale if x_scale is None else x_scale
    if scale is None:
        raise ValueError(f"x_scale is None; x of dtype {x.dtype} needs it, or a13_scale")
    checked_scale_dtype("x_scale", scale)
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
