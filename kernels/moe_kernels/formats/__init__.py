"""The weight formats, by name. Each is a module with a subclass of `Format`, listed here."""

import re

import torch

from moe_kernels.formats.base import Format, Scales, Weights
from moe_kernels.formats.e4m3 import E4m3
from moe_kernels.formats.int4 import GROUP_SIZES, Int4
from moe_kernels.formats.mxfp4 import Mxfp4
from moe_kernels.formats.nvfp4 import Nvfp4
from moe_kernels.formats.plain import Plain

__all__ = ["FORMATS", "PACKED", "Format", "Scales", "Weights", "named", "told_by"]

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        *(E4m3((side, side)) for side in (128, 64, 32)),
        E4m3(per_row=True),
        E4m3(),
        *(Plain(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)),
        *(Int4(size, zero_points) for zero_points in (False, True) for size in GROUP_SIZES),
        Mxfp4(),
        Nvfp4(),
    )
}
# Bytes do not tell which of these they hold, so `Experts.weight_format` names it.
PACKED = tuple(name for name, format in FORMATS.items() if format.bits < 8)


def named(name: str) -> Format:
    """One of `FORMATS`, or FP8 in other blocks, such as `fp8_block64x128`."""
    if name in FORMATS:
        return FORMATS[name]
    if sides := re.fullmatch(r"fp8_block(\d+)x(\d+)", name):
        return E4m3((int(sides[1]), int(sides[2])))
    raise ValueError(f"weight_format is {name!r}; it needs to be one of {', '.join(FORMATS)}")


def told_by(weights: Weights, block_shape: tuple[int, int] | None) -> Format:
    """The format of weights that are not packed."""
    if weights.values.dtype != E4m3.dtype:
        return Plain(weights.values.dtype)
    if block_shape is not None:
        return E4m3(tuple(block_shape))  # type: ignore[arg-type]
    scale = weights.scale
    return E4m3(per_row=scale is not None and scale.ndim > 1 and scale.shape[1] > 1)
