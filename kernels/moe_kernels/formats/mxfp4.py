"""MXFP4: e2m1 values, with a power of two for each 32 of them, stored as a UE8M0 byte."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from moe_kernels import fp8
from moe_kernels.formats.base import Weights
from moe_kernels.formats.four_bit import E2M1, FourBit, pack, to_e2m1


@dataclass(frozen=True)
class Mxfp4(FourBit):
    levels: ClassVar[tuple[float, ...]] = E2M1
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.uint8, torch.float8_e8m0fnu)
    group_size = 32

    @property
    def name(self) -> str:
        return "mxfp4"

    def scale_to_float(self, scale: Tensor) -> Tensor:
        return fp8.unpack_ue8m0(scale)

    def quantize(self, matrices: Tensor) -> Weights:
        """By the OCP's rule: a group's largest value gets e2m1's top exponent, or saturates."""
        groups = self.groups(matrices)
        exponents = groups.abs().amax(3).view(torch.int32) >> 23
        scale = (exponents - 2).clamp(min=1).to(torch.uint8)
        codes = to_e2m1(groups / self.scale_to_float(scale)[..., None])
        return Weights(pack(codes.flatten(2)), scale)

    def sample(self, size: tuple[int, int, int], generator: torch.Generator) -> Weights:
        values, grid = self.sample_codes(size, generator)
        middle = 127 + round(math.log2(size[2] ** -0.5 / 4))
        scale = values.new_empty(grid).random_(middle - 1, middle + 2, generator=generator)
        return Weights(values, scale)
