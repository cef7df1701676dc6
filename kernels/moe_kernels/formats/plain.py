"""bf16, fp16 and float32 weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moe_kernels.formats.base import Format, Weights

if TYPE_CHECKING:
    from moe_kernels.cpu.vectors import Row, Vectors

NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Plain(Format):
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return NAMES[self.dtype]

    @property
    def parts(self) -> tuple[str, ...]:
        return ()

    def quantize(self, matrices: Tensor) -> Weights:
        return Weights(matrices.to(self.dtype))

    def dequantize(self, weights: Weights, rounded_to: torch.dtype = torch.float32) -> Tensor:
        self.validate("weights", weights)
        return weights.values.float()

    def sample(self, size: tuple[int, int, int], generator: torch.Generator) -> Weights:
        values = torch.empty(size, dtype=self.dtype, device=generator.device)
        return Weights(values.normal_(std=size[2] ** -0.5, generator=generator))

    def decode(self, vectors: "Vectors", row: "Row") -> Iterator[list[Any]]:
        if vectors.kernel.dot:
            yield [vectors.load(row.values, vectors.operand)]
        else:
            yield [vectors.load_floats(row.values, self.dtype, vectors.kernel.lanes)]
