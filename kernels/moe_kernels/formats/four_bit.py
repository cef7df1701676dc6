"""What the 4-bit formats share: two codes to a byte, and a scale for each group of a row.

A weight is `(levels[code] − zero point) × scale`. The even column is a byte's low four bits.
Activations are not quantized, and each weight is rounded to their type before it multiplies them.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from moe_kernels import expect
from moe_kernels.formats.base import Format, Scales, Weights

if TYPE_CHECKING:
    from moe_kernels.cpu.vectors import Row, Vectors

STEP = 32  # columns that the kernels decode at once
E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
E2M1_MAX = 6.0


class FourBit(Format):
    """
    Attributes:
        levels: What the 16 codes stand for. Each is a multiple of a half.
        group_size: Consecutive weights of a row under one scale.
        scale_dtypes: The types that scales may have.
    """

    dtype = torch.uint8
    levels: ClassVar[tuple[float, ...]]
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]]
    group_size: int
    zero_points: bool = False

    @property
    def bits(self) -> int:
        return 4

    @abstractmethod
    def scale_to_float(self, scale: Tensor) -> Tensor: ...

    def validate(self, name: str, weights: Weights) -> None:
        super().validate(name, weights)
        (count, rows, _), device = weights.values.shape, weights.values.device
        groups = self.count_groups(name, self.columns(weights.values))
        grid = (count, rows, groups)
        expect.tensor(f"{name}_scale", weights.scale, self.scale_dtypes, grid, device)

    def count_groups(self, name: str, columns: int) -> int:
        if columns % (multiple := max(self.group_size, STEP)):
            raise ValueError(
                f"{name} has rows of {columns} weights; {self.name} needs a multiple of {multiple}"
            )
        return columns // self.group_size

    def check_values(self, name: str, weights: Weights) -> None:
        for expert in range(len(weights.values)):  # all of them in float32 would be large
            one = weights.of_expert(expert)
            scale = self.scale_to_float(self.scales(name, one).grid)
            super().check_values(name, one._replace(scale=scale))

    def scales(self, name: str, weights: Weights) -> Scales:
        assert weights.scale is not None
        return Scales(weights.scale, 1, self.group_size)

    def dequantize(self, weights: Weights, rounded_to: torch.dtype = torch.float32) -> Tensor:
        self.validate("weights", weights)
        levels = torch.tensor(self.levels, dtype=torch.float32, device=weights.values.device)
        pairs = torch.cartesian_prod(levels, levels).flip(1)  # what each byte stands for
        groups = torch.embedding(pairs, weights.values.int()).flatten(2)
        groups = groups.unflatten(2, (-1, self.group_size))
        if weights.zero_point is not None:
            groups -= unpack(weights.zero_point.mT).mT[:, : groups.shape[1], :, None]
        groups *= self.scale_to_float(self.scales("weights", weights).grid)[..., None]
        return groups.flatten(2).to(rounded_to).float()

    def groups(self, matrices: Tensor) -> Tensor:
        """Float32 [experts, rows, groups, group_size], for `quantize`."""
        shape = ("experts", "rows", "columns")
        expect.tensor("matrices", matrices, expect.FLOATS, shape, matrices.device)
        expect.finite("matrices", matrices)
        count = self.count_groups("matrices", matrices.shape[2])
        return matrices.float().unflatten(2, (count, self.group_size))

    def sample_codes(
        self, size: tuple[int, int, int], generator: torch.Generator
    ) -> tuple[Tensor, tuple[int, int, int]]:
        """Random bytes, and the shape of their scales."""
        count, rows, columns = size
        grid = (count, rows, self.count_groups("the sample", columns))
        values = torch.empty(count, rows, columns // 2, dtype=self.dtype, device=generator.device)
        values.view(torch.int64).random_(-(2**63), None, generator=generator)
        return values, grid

    def uses_tables(self, scale_dtype: torch.dtype) -> bool:
        """Whether `decode` reads `tables`, where the CPU has a bf16 dot product."""
        return scale_dtype.itemsize == 1 or scale_dtype == torch.bfloat16

    def step(self, lanes: int, dot: bool) -> int:
        return STEP

    def order(self, lanes: int, dot: bool) -> list[int]:
        apart = 4 if dot else 2  # the codes in a word, or in a byte
        return [column for first in range(apart) for column in range(first, STEP, apart)]

    def decode(self, vectors: "Vectors", row: "Row") -> Iterator[list[Any]]:
        steps = range(vectors.kernel.turn // STEP)
        addresses = [vectors.offset(row.values, step, STEP // 2) for step in steps]
        if vectors.kernel.dot:
            table = self._table(vectors, row)
            yield from ([self._look_up(vectors, table, address)] for address in addresses)
        else:
            yield from (self._compute(vectors, row, address) for address in addresses)

    def _scale_addresses(self, vectors: "Vectors", row: "Row") -> list[Any]:
        """Those of a step's first and last group."""
        last = max(STEP // self.group_size - 1, 0)
        return [row.scale, vectors.offset(row.scale, last)]

    def _table(self, vectors: "Vectors", row: "Row") -> Any:
        """The 16 bf16 weights that the first group's codes stand for, and then the last's."""
        stored = vectors.integers(8 * vectors.kernel.scale_dtype.itemsize, 1).element

        def half(address: Any) -> Any:
            index = vectors.builder.zext(vectors.load(address, stored), row.tables.type)
            return vectors.load(vectors.offset(row.tables, index, 32), vectors.integers(16, 16))

        first, last = map(half, self._scale_addresses(vectors, row))
        return vectors.pick(first, last, range(32))

    def _look_up(self, vectors: "Vectors", table: Any, address: Any) -> Any:
        """Each quarter of a vector gets all eight words, and shifts another code to the bottom.

        The permutation reads five bits of a word. The fifth chooses the half of the table.
        """
        builder, words = vectors.builder, vectors.load(address, vectors.integers(16, 8))
        words = vectors.pick(words, words, [i % 8 for i in range(STEP)])
        codes = builder.lshr(words, words.type([i // 8 * 4 for i in range(STEP)]))
        if self.group_size < STEP:
            in_last = codes.type([16 * (i % 8 >= 4) for i in range(STEP)])
            codes = builder.or_(builder.and_(codes, vectors.all(codes, 15)), in_last)
        return vectors.call("llvm.x86.avx512.permvar.hi.512", table.type, table, codes)

    def _scale(self, vectors: "Vectors", address: Any) -> Any:
        """The scale that is stored at `address`, as a float32 vector of one lane."""
        return vectors.row_of(_every_scale(self, self.scale_dtypes[0]), vectors.load_byte(address))

    def _levels(self, vectors: "Vectors", row: "Row", codes: Any) -> Any:
        """Float32 levels less the zero point, for 16 codes."""
        doubled = vectors.look_up([int(2 * level) for level in self.levels], codes)
        levels = vectors.builder.sitofp(doubled, vectors.floats(16))
        return vectors.builder.fmul(levels, vectors.all(levels, 0.5))

    def _compute(self, vectors: "Vectors", row: "Row", address: Any) -> list[Any]:
        """One step as float32 operands, on any CPU."""
        builder, stored = vectors.builder, vectors.load(address, vectors.integers(8, 16))
        first, last = (self._scale(vectors, at) for at in self._scale_addresses(vectors, row))
        scale, operands = vectors.pick(first, last, [0] * 8 + [1] * 8), []
        for shift in (0, 4):
            codes = builder.lshr(stored, vectors.all(stored, shift))
            levels = self._levels(vectors, row, builder.and_(codes, vectors.all(codes, 15)))
            operands += vectors.split(vectors.rounded(builder.fmul(levels, scale)))
        return operands


@functools.cache
def tables(format: FourBit, scale_dtype: torch.dtype) -> Tensor:
    """For each stored scale of up to 16 bits, the bf16 weights that the 16 codes stand for.

    The scales of a real matrix are close together, so only a few kilobytes of it are ever read.
    With zero points a row runs from −16 to 15, and each zero point has its 16 weights within it.
    """
    levels = range(-16, 16) if format.zero_points else format.levels
    return (
        _every_scale(format, scale_dtype) * torch.tensor(levels, device="cpu").float()
    ).bfloat16()


def _every_scale(format: FourBit, dtype: torch.dtype) -> Tensor:
    """A column with the value of each pattern of bits."""
    patterns = torch.arange(256**dtype.itemsize, device="cpu")
    stored = patterns.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    return format.scale_to_float(stored)[:, None]


def pack(codes: Tensor) -> Tensor:
    """Integers from 0 to 15, two to a byte along the last dimension. An odd one is padded."""
    codes = torch.nn.functional.pad(codes.to(torch.uint8), (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def to_e2m1(values: Tensor) -> Tensor:
    """The codes of the nearest values, saturating. A tie goes to the even code."""
    sizes = values.new_tensor(E2M1[:8])
    middles, magnitudes = (sizes[1:] + sizes[:-1]) / 2, values.abs().contiguous()
    down, up = (
        torch.bucketize(magnitudes, middles, out_int32=True, right=r) for r in (False, True)
    )
    return torch.where(down % 2 == 0, down, up) + 8 * values.signbit().int()
