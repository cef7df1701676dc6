"""What the 4-bit formats share: two codes to a byte, and a scale for each group of a row.

A weight is `(levels[code] − zero point) × scale`. The even column is a byte's low four bits.
Activations are not quantized, and each weight is rounded to their type before it multiplies them.
"""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from moe_kernels import expect
from moe_kernels.formats.base import Format, Scales, Weights, interleaved

if TYPE_CHECKING:
    from moe_kernels.cpu.vectors import Kernel, Row, Vectors

STEP = 32  # columns that the kernels decode at once
E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
E2M1_MAX = 6.0


class FourBit(Format):
    """
    Attributes:
        levels: What the 16 codes stand for.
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

    def step(self, lanes: int, dot: bool) -> int:
        return STEP

    def order(self, kernel: "Kernel") -> list[int]:
        if kernel.dot:  # a word has four codes
            return [column for first in range(4) for column in range(first, STEP, 4)]
        codes = [16 * word + 2 * i + nibble for word, nibble in self._quarters for i in range(8)]
        columns = [codes[place] for place in interleaved(STEP)]
        return columns if kernel.dtype == torch.float16 else columns[0::2] + columns[1::2]

    def decode(self, vectors: "Vectors", row: "Row") -> Iterator[list[Any]]:
        """A code looks its weight up among the 16 that its group's scale gives."""
        steps = range(vectors.kernel.turn // STEP)
        addresses = [vectors.offset(row.values, step, STEP // 2) for step in steps]
        if vectors.kernel.dot:
            table = self._table(vectors, row)
            yield from ([self._look_up(vectors, table, address)] for address in addresses)
        else:
            groups = (self._planes(vectors, row, at) for at in self._scale_addresses(vectors, row))
            planes = [vectors.pick(a, b, range(STEP)) for a, b in zip(*groups, strict=True)]
            yield from (self._look_up_bytes(vectors, planes, address) for address in addresses)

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

    @property
    def _quarters(self) -> list[tuple[int, int]]:
        """For each quarter of a vector of codes: which eight bytes, and which half of each byte.

        Each half of the vector has a table of its own, so it has to lie in one group.
        """
        pairs = list(itertools.product((0, 1), (0, 1)))
        return pairs if self.group_size < STEP else [pair[::-1] for pair in pairs]

    def _planes(self, vectors: "Vectors", row: "Row", scale: Any, first: Any = 0) -> list[Any]:
        """Of the scale at this address, 16 bytes of each plane of `tables`, from the `first` on."""
        kernel, levels = vectors.kernel, len(_levels(self))
        stored = vectors.load(scale, vectors.integers(8 * kernel.scale_dtype.itemsize, 1).element)
        index, count = vectors.builder.zext(stored, row.tables.type), kernel.dtype.itemsize
        start = vectors.offset(vectors.offset(row.tables, index, count * levels), first)
        places = (vectors.offset(start, plane, levels) for plane in range(count))
        return [vectors.load(place, vectors.integers(8, 16)) for place in places]

    def _look_up_bytes(self, vectors: "Vectors", planes: list[Any], address: Any) -> list[Any]:
        """One step as float32 operands, put together from the bytes that each plane gives."""
        builder, (words, nibbles) = vectors.builder, zip(*self._quarters, strict=True)
        stored = vectors.load(address, vectors.integers(64, 2))
        stored = vectors.pick(stored, stored, words)
        shifted = builder.lshr(stored, stored.type([4 * nibble for nibble in nibbles]))
        codes = builder.bitcast(shifted, planes[0].type)
        codes = builder.and_(codes, vectors.all(codes, 15))
        found = [vectors.look_up(plane, codes) for plane in planes]
        halves = [vectors.interleave(*found[i : i + 2]) for i in range(0, len(found), 2)]
        if vectors.kernel.dtype == torch.float16:
            return vectors.split(vectors.widen(halves[0], torch.float16))
        return vectors.from_halves(*halves[::-1])


def uses_tables(kernel: "Kernel") -> bool:
    """Float16 has so many scales that their rows leave L1. The dot product is faster without."""
    slower = kernel.dot and kernel.scale_dtype == torch.float16
    return isinstance(kernel.format, FourBit) and kernel.scale_dtype.itemsize <= 2 and not slower


@functools.cache
def tables(kernel: "Kernel") -> Tensor:
    """For each stored scale of up to 16 bits, the weights that the 16 codes stand for.

    The scales of a real matrix are close together, so only a small part of it is ever read. The
    weights have the activations' type. With no dot product a row is stored in planes, each of which
    has one byte of every weight.
    """
    format, size = kernel.format, kernel.scale_dtype.itemsize
    assert isinstance(format, FourBit)
    patterns = torch.arange(256**size, device="cpu").to(torch.uint8 if size == 1 else torch.int16)
    scales = format.scale_to_float(patterns.view(kernel.scale_dtype))[:, None]
    weights = (scales * scales.new_tensor(_levels(format))).to(kernel.dtype)
    return weights if kernel.dot else weights[..., None].view(torch.uint8).mT.contiguous()


def _levels(format: FourBit) -> Sequence[float]:
    """Those of `tables`. Each zero point has its 16 levels among the 32."""
    return range(-16, 16) if format.zero_points else format.levels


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
