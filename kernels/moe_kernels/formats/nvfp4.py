"""NVFP4: e2m1 values, with an e4m3 scale for each 16 of them and a global scale.

The global scale multiplies, as ModelOpt's does; compressed-tensors stores its reciprocal. It is
[experts], or [experts, 2] for the two halves of `w13`. The kernels apply it to the sums.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from moe_kernels import expect, fp8
from moe_kernels.formats.base import Weights, uneven_scales
from moe_kernels.formats.four_bit import E2M1, E2M1_MAX, FourBit, pack, to_e2m1


@dataclass(frozen=True)
class Nvfp4(FourBit):
    levels: ClassVar[tuple[float, ...]] = E2M1
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = (fp8.E4M3,)
    group_size = 16

    @property
    def name(self) -> str:
        return "nvfp4"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("scale", "global_scale")

    def scale_to_float(self, scale: Tensor) -> Tensor:
        return scale.float()

    def validate(self, name: str, weights: Weights) -> None:
        super().validate(name, weights)
        values, scale = weights.values, weights.global_scale
        apart = weights.halves and scale is not None and scale.ndim == 2
        shape = (len(values), 2) if apart else (len(values),)
        expect.tensor(f"{name}_global_scale", scale, expect.FLOATS, shape, values.device)

    def quantize(self, matrices: Tensor) -> Weights:
        """Each matrix's largest value becomes the largest e2m1 times the largest e4m3."""
        groups = self.groups(matrices)
        needed = groups.abs().amax(3, keepdim=True) / E2M1_MAX
        global_scale = needed.amax((1, 2), keepdim=True).clamp(min=fp8.MIN_AMAX) / fp8.E4M3_MAX
        scale = fp8.to_e4m3(needed, global_scale)
        codes = to_e2m1((groups / (scale.float() * global_scale)).nan_to_num(0, 0, 0))
        return Weights(pack(codes.flatten(2)), scale[..., 0], global_scale=global_scale.flatten())

    def dequantize(self, weights: Weights, rounded_to: torch.dtype = torch.float32) -> Tensor:
        matrices = super().dequantize(weights, rounded_to)
        assert weights.global_scale is not None
        scale = weights.global_scale.float()
        scale = scale[:, None] if scale.ndim == 1 else scale
        return (matrices.unflatten(1, (scale.shape[1], -1)) * scale[..., None, None]).flatten(1, 2)

    def sample(self, size: tuple[int, int, int], generator: torch.Generator) -> Weights:
        values, grid = self.sample_codes(size, generator)
        scale = (64 * uneven_scales(grid, generator)).clamp(max=fp8.E4M3_MAX).to(fp8.E4M3)
        global_scale = uneven_scales(size[:1], generator) * (size[2] ** -0.5 / 256)
        return Weights(values, scale, global_scale=global_scale)
