"""FP8 (e4m3) weights, with a scale for each block, row or matrix. Activations are e4m3 too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from moe_kernels import expect, fp8
from moe_kernels.formats.base import Format, Scales, Weights, interleaved, uneven_scales
from moe_kernels.fp8 import cdiv, stored_width

if TYPE_CHECKING:
    from moe_kernels.cpu.vectors import Kernel, Row, Vectors

BLOCK_WIDTHS = (128, 64, 32)
AVX2_LANES = 8


@dataclass(frozen=True)
class E4m3(Format):
    """Scales are floats or UE8M0. With no `block_shape`, either of the other two is accepted."""

    dtype = fp8.E4M3
    quantizes_activations: ClassVar[bool] = True
    block_shape: tuple[int, int] | None = None
    per_row: bool = False

    @property
    def name(self) -> str:
        if self.block_shape is None:
            return "fp8_channel" if self.per_row else "fp8_tensor"
        rows, columns = self.block_shape
        if rows != columns:
            return f"fp8_block{rows}x{columns}"
        return "fp8_block" if rows == 128 else f"fp8_block{rows}"

    def validate(self, name: str, weights: Weights) -> None:
        block = self.block_shape
        if block is not None and (len(block) != 2 or block[0] < 1 or block[1] not in BLOCK_WIDTHS):
            raise ValueError(f"block_shape is {block}; it needs to be (rows, 32 or 64 or 128)")
        super().validate(name, weights)
        expect.on_device(f"{name}_scale", self.scales(name, weights).grid, weights.values.device)

    def check_values(self, name: str, weights: Weights) -> None:
        scales = self.scales(name, weights)
        used = cdiv(weights.values.shape[2], scales.width)  # a packed word may have spare bytes
        expect.finite(f"{name}_scale", fp8.scale_to_float(scales.grid)[..., :used])

    def scales(self, name: str, weights: Weights) -> Scales:
        count, rows, columns = weights.values.shape
        scale = checked_scale_dtype(f"{name}_scale", weights.scale)
        shape = tuple(scale.shape)
        if self.block_shape is None:
            if shape in ((count,), (count, 1), (count, 1, 1)) and scale.dtype != torch.int32:
                return Scales(scale.view(count, 1, 1), rows, columns)
            if shape in ((count, rows), (count, rows, 1)) and scale.dtype != torch.int32:
                return Scales(scale.view(count, rows, 1), 1, columns)
            raise ValueError(
                f"{name}_scale is {scale.dtype} of shape {list(shape)}; with no block_shape it "
                f"needs to be unpacked, and {[count]}, {[count, rows]} or {[count, rows, 1]}"
            )

        height, width = self.block_shape
        whole = (count, cdiv(rows, height), stored_width(cdiv(columns, width), scale.dtype))
        if up_shift := -(rows // 2) % height if weights.halves else 0:
            halves = (count, 2 * cdiv(rows // 2, height), whole[2])
            if shape == halves == whole:
                raise ValueError(
                    f"{name}_scale of shape {list(shape)} does not tell whether gate and up share "
                    f"a block of {height} rows; block_shape needs to divide the intermediate size "
                    f"{rows // 2}"
                )
            if shape == halves:
                return Scales(scale, height, width, up_shift)
        if shape != whole:
            raise ValueError(
                f"{name}_scale has shape {list(shape)}; {name} of shape {[count, rows, columns]} "
                f"in blocks of {[height, width]} needs {list(whole)}"
            )
        return Scales(scale, height, width)

    def quantize(self, matrices: Tensor) -> Weights:
        rows, columns = matrices.shape[-2:]
        block = self.block_shape or (1 if self.per_row else rows, columns)
        return Weights(*fp8.quantize(matrices, block))

    def dequantize(self, weights: Weights, rounded_to: torch.dtype = torch.float32) -> Tensor:
        self.validate("weights", weights)
        grid, height, width, up_shift = self.scales("weights", weights)
        if not up_shift:
            return fp8.dequantize(weights.values, grid, (height, width))
        halves = zip(weights.values.chunk(2, 1), grid.chunk(2, 1), strict=True)
        return torch.cat([fp8.dequantize(*half, (height, width)) for half in halves], 1)

    def sample(self, size: tuple[int, int, int], generator: torch.Generator) -> Weights:
        (count, rows, columns), device = size, generator.device
        values = torch.empty(size, dtype=self.dtype, device=device)
        for expert in values:  # one at a time: a float32 copy of all may not fit
            drawn = 64 * torch.randn(rows, columns, generator=generator, device=device)
            expert.copy_(drawn.clamp(-fp8.E4M3_MAX, fp8.E4M3_MAX))
        grid: tuple[int, ...] = (rows, 1) if self.per_row else ()
        if self.block_shape:
            grid = tuple(map(cdiv, (rows, columns), self.block_shape))
        return Weights(values, uneven_scales((count, *grid), generator) * (columns**-0.5 / 80))

    @property
    def decoding(self) -> Format:
        return E4m3()

    def step(self, lanes: int, dot: bool) -> int:
        return (4 if dot or lanes == AVX2_LANES else 2) * lanes

    def order(self, kernel: "Kernel") -> list[int]:
        columns = interleaved(kernel.step)
        if kernel.lanes == AVX2_LANES:
            return columns[0::2] + columns[1::2]
        return columns if kernel.dot else super().order(kernel)

    def factors(self, kernel: "Kernel") -> tuple[float, float]:
        if kernel.lanes == AVX2_LANES:  # in two parts, so that neither nears the end of float32
            return -(2.0**52), 2.0**52
        return 1.0 if kernel.dot else 256.0, 1.0

    def decode(self, vectors: "Vectors", row: "Row") -> Iterator[list[Any]]:
        """The values alone. The product scales each group's sum."""
        kernel = vectors.kernel
        convert = _look_up if kernel.dot else _shift if kernel.lanes == AVX2_LANES else _widen
        yield convert(vectors, vectors.load(row.values, vectors.integers(8, kernel.step)))


def checked_scale_dtype(name: str, scale: Tensor | None) -> Tensor:
    if scale is None or scale.dtype not in fp8.SCALE_DTYPES:
        got = "is None" if scale is None else f"has dtype {scale.dtype}"
        raise ValueError(f"{name} {got}; FP8 values need scales in one of {fp8.SCALE_DTYPES}")
    return scale


def read_scale(
    name: str, stored: Tensor, size: Sequence[int] = (), block_shape: Sequence[int] = ()
) -> Tensor:
    """A checkpoint's scales as float32, refused by name unless all are finite.

    With a weight's `size` and `block_shape`, they also need to be that weight's grid of blocks.
    """
    scale = fp8.scale_to_float(stored) if stored.dtype in fp8.SCALE_DTYPES else stored.float()
    if block_shape:
        rows, columns = map(cdiv, size, block_shape)
        needed = (rows, stored_width(columns, stored.dtype))
        if stored.shape == (rows, 1, columns, 1):  # as ModelOpt exports them
            scale = scale.reshape(rows, columns)
        elif stored.shape[-2:] != needed:
            raise ValueError(
                f"{name} has shape {list(stored.shape)}; a weight of {list(size)} in blocks of "
                f"{list(block_shape)} needs {list(needed)}"
            )
        scale = scale[..., :columns]
    expect.finite(name, scale)
    return scale


def refined_block(block_shape: Sequence[int], hidden: int, shard: int) -> tuple[int, int] | None:
    """The largest blocks within `block_shape`'s that no rank shares with another.

    Each inherits its parent's scale. None if they would be finer than the kernels take.
    """
    if not any(shard % side for side in block_shape):
        return block_shape[0], block_shape[1]
    side = math.gcd(*block_shape, shard, hidden)
    return (side, side) if side in BLOCK_WIDTHS else None


def _look_up(vectors: "Vectors", stored: Any) -> list[Any]:
    """The two bytes of each magnitude's bf16 come from two tables that stay in registers."""
    builder = vectors.builder
    magnitudes = torch.arange(128, dtype=torch.uint8, device="cpu").view(fp8.E4M3)
    low, high = (
        vectors.call(
            "llvm.x86.avx512.vpermi2var.qi.512",
            stored.type,
            *(stored.type(table[:64]), stored, stored.type(table[64:])),
        )
        for table in magnitudes.bfloat16().abs().view(torch.int8).view(128, 2).T.tolist()
    )
    high = builder.or_(high, builder.and_(stored, vectors.all(stored, -128)))
    orders = (interleaved(64)[first : first + 32] for first in (0, 32))
    pairs = ([i + side for i in order for side in (0, 64)] for order in orders)
    return [builder.bitcast(vectors.pick(low, high, lanes), vectors.operand) for lanes in pairs]


def _shift(vectors: "Vectors", stored: Any) -> list[Any]:
    """AVX2 converts float16 slowly, so there the bits are shifted into a bf16's places.

    That gives each value times -2 ** -104. It leans on x86's look-up, which reads a code's lowest
    four bits, and gives zero if its highest is set.
    """
    builder, every = vectors.builder, vectors.all
    codes = builder.or_(stored, every(stored, -0x80))  # with 16 added to the exponent
    is_nan = builder.sext(builder.icmp_signed("==", codes, every(codes, -1)), codes.type)
    # Zero and the subnormal values are among the smallest 16, and only those look up a correction.
    smallest = torch.arange(16, dtype=torch.uint8, device="cpu").view(fp8.E4M3).float()
    normalized = ((smallest * 2.0**-104).view(torch.int32) >> 20).tolist()
    corrections = codes.type([code - 0x80 - i for i, code in enumerate(normalized)] * 2)
    codes = builder.add(codes, vectors.look_up(corrections, builder.sub(codes, every(codes, 16))))
    signs = builder.or_(vectors.look_up(every(stored, 8), stored), is_nan)
    words = vectors.interleave(codes, signs)
    return vectors.from_halves(builder.shl(words, every(words, 4)))


def _widen(vectors: "Vectors", stored: Any) -> list[Any]:
    """e4m3 is float16 with one exponent bit fewer, so a shift gives 1/256 of each value.

    The spare bit is set only for NaN, by the carry of its ones.
    """
    builder, lanes, every = vectors.builder, vectors.kernel.lanes, vectors.all
    bits = builder.sext(stored, vectors.integers(16, 2 * lanes))
    bits = builder.and_(builder.shl(bits, every(bits, 7)), every(bits, ~0x4000))
    carry = builder.and_(builder.add(bits, every(bits, 0x80)), every(bits, 0x4000))
    halves = vectors.split(builder.or_(bits, carry))
    return [vectors.widen(half, torch.float16) for half in halves]
