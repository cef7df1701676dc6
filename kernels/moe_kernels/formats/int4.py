"""int4 in groups, as compressed-tensors, GPTQ and AWQ quantize it.

Codes are unsigned. Zero points are uint8 [experts, rows / 2, groups], with the even row's in the
low four bits. Without them the zero point is 8.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from moe_kernels import expect
from moe_kernels.formats.base import Weights, uneven_scales
from moe_kernels.formats.four_bit import FourBit, pack, unpack, uses_tables
from moe_kernels.fp8 import cdiv

if TYPE_CHECKING:
    from moe_kernels.cpu.vectors import Row, Vectors

GROUP_SIZES = (32, 64, 128)
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # where AWQ keeps each of eight rows in an int32


@dataclass(frozen=True)
class Int4(FourBit):
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = expect.FLOATS
    group_size: int
    zero_points: bool = False

    @property
    def name(self) -> str:
        return f"int4_g{self.group_size}" + "_zp" * self.zero_points

    @property
    def levels(self) -> tuple[float, ...]:  # type: ignore[override]
        return tuple(range(16) if self.zero_points else range(-8, 8))

    @property
    def parts(self) -> tuple[str, ...]:
        return ("scale", "zero_point") if self.zero_points else ("scale",)

    def scale_to_float(self, scale: Tensor) -> Tensor:
        return scale.float()

    def validate(self, name: str, weights: Weights) -> None:
        super().validate(name, weights)
        if self.zero_points:
            count, rows, groups = self.scales(name, weights).grid.shape
            shape, device = (count, cdiv(rows, 2), groups), weights.values.device
            expect.tensor(f"{name}_zero_point", weights.zero_point, (torch.uint8,), shape, device)

    def quantize(self, matrices: Tensor) -> Weights:
        """The 16 levels span each group's range. Scales have the type of `matrices`."""
        groups = self.groups(matrices)
        low, high = groups.amin(3, keepdim=True).clamp(max=0), groups.amax(3, True).clamp(min=0)
        span = high - low if self.zero_points else 2 * torch.maximum(high, -low)
        scale = (span / 15).clamp(min=torch.finfo(matrices.dtype).tiny).to(matrices.dtype)
        zero = (-low / scale).round().clamp(0, 15) if self.zero_points else 8
        codes = pack(((groups / scale).round() + zero).clamp(0, 15).flatten(2))
        zero_point = None if isinstance(zero, int) else _pack_rows(zero[..., 0])
        return Weights(codes, scale[..., 0], zero_point)

    def sample(self, size: tuple[int, int, int], generator: torch.Generator) -> Weights:
        values, grid = self.sample_codes(size, generator)
        scale = (uneven_scales(grid, generator) * (size[2] ** -0.5 / 6)).bfloat16()
        if not self.zero_points:
            return Weights(values, scale)
        zeros = torch.randint(5, 11, grid, generator=generator, device=generator.device)
        return Weights(values, scale, _pack_rows(zeros))

    def _planes(self, vectors: "Vectors", row: "Row", scale: Any, first: Any = 0) -> list[Any]:
        builder, kernel, zero = vectors.builder, vectors.kernel, row.values.type(0)
        if self.zero_points:
            zero = builder.lshr(vectors.load_byte(row.zero_point), row.zero_shift)
            zero = builder.and_(zero, zero.type(15))
            first = builder.sub(zero.type(16), zero)
        if uses_tables(kernel):
            return super()._planes(vectors, row, scale, first)
        levels = vectors.floats(16)([float(level) for level in self.levels])
        levels = builder.fsub(levels, vectors.splat(builder.sitofp(zero, levels.type.element), 16))
        scales = vectors.splat(vectors.load(scale, levels.type.element), 16)
        weights, size = vectors.narrow(builder.fmul(levels, scales)), kernel.dtype.itemsize
        weights = builder.bitcast(weights, vectors.integers(8, 16 * size))
        return [vectors.pick(weights, weights, range(i, 16 * size, size)) for i in range(size)]

    def prepare(self, vectors: "Vectors", row: "Row", groups: Any) -> list[Any]:
        """Each group's place in `tables`, or else its scale and what is added, as float32."""
        builder, dtype = vectors.builder, vectors.kernel.scale_dtype
        if not vectors.kernel.dot or (uses_tables(vectors.kernel) and not self.zero_points):
            return []
        scales = vectors.load_first(row.scale, 8 * dtype.itemsize, groups)
        if not self.zero_points:
            return [vectors.widen(scales, dtype)]
        zeros = _zero_points(vectors, row, vectors.load_first(row.zero_point, 8, groups))
        if uses_tables(vectors.kernel):  # a row there has 64 bytes, and level zero is at byte 32
            scales, zeros = (builder.zext(v, vectors.integers(32, 16)) for v in (scales, zeros))
            middle = builder.add(builder.shl(scales, vectors.all(zeros, 6)), vectors.all(zeros, 32))
            return [builder.sub(middle, builder.add(zeros, zeros))]
        scales = vectors.widen(scales, dtype)
        added = builder.fneg(builder.uitofp(zeros, scales.type))
        # A product with an fp16 is exact, so there one multiply-add can make the weights.
        return [scales, builder.fmul(added, scales) if dtype == torch.float16 else added]

    def _table(self, vectors: "Vectors", row: "Row") -> Any:
        builder, dtype = vectors.builder, vectors.kernel.scale_dtype
        if not row.prepared:
            return super()._table(vectors, row)
        if uses_tables(vectors.kernel):
            place = builder.add(row.tables, vectors.load_word(row.prepared[0]))
            half = vectors.load(place, vectors.integers(16, 16))
            return vectors.pick(half, half, range(32))
        levels = vectors.floats(16)([float(level) for level in self.levels])
        scale, *added = map(vectors.load_splat, row.prepared)
        if added and dtype == torch.float16:
            return vectors.twice_in_bf16(vectors.multiply_add(levels, scale, *added))
        levels = builder.fadd(levels, *added) if added else levels
        return vectors.twice_in_bf16(builder.fmul(levels, scale))


def _zero_points(vectors: "Vectors", row: "Row", stored: Any) -> Any:
    """This row's halves of 16 bytes."""
    shift = vectors.splat(vectors.builder.trunc(row.zero_shift, stored.type.element), 16)
    return vectors.builder.and_(vectors.builder.lshr(stored, shift), vectors.all(stored, 15))


def from_compressed_tensors(
    packed: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> Weights:
    """From int32 [experts, rows, columns / 8], and zero points of [experts, rows / 8, groups]."""
    zeros = None if zero_point is None else _codes(zero_point.mT)[..., : packed.shape[1]].mT
    return Weights(_bytes(packed), scale, None if zeros is None else _pack_rows(zeros))


def from_gptq(qweight: Tensor, scales: Tensor, qzeros: Tensor | None, offset: int = 1) -> Weights:
    """From int32 [experts, columns / 8, rows], with the groups in order.

    GPTQ stores each zero point less `offset`, which is 0 in its second format. Pass no `qzeros` for
    a symmetric checkpoint.
    """
    zeros = None if qzeros is None else _pack_rows((_codes(qzeros).mT + offset) & 15)
    return Weights(_bytes(qweight.mT), scales.mT.contiguous(), zeros)


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Weights:
    """From int32 [experts, columns, rows / 8]."""
    codes, zeros = (_codes(packed, AWQ_ORDER).mT for packed in (qweight, qzeros))
    return Weights(pack(codes).contiguous(), scales.mT.contiguous(), _pack_rows(zeros))


def _pack_rows(codes: Tensor) -> Tensor:
    return pack(codes.mT).mT.contiguous()


def _bytes(words: Tensor) -> Tensor:
    if words.dtype != torch.int32:
        raise ValueError(f"a packed int4 tensor has dtype {words.dtype}; it needs torch.int32")
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def _codes(words: Tensor, order: Sequence[int] = range(8)) -> Tensor:
    """Each int32 of the last dimension as its eight codes."""
    return unpack(_bytes(words)).unflatten(-1, (-1, 8))[..., list(order)].flatten(-2)
