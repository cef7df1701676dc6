"""How a CPU multiplies, and the vector instructions that the formats decode their weights with.

Operands are bf16 where the CPU has a bf16 dot product and the weights are exact in bf16. Elsewhere
they are float32, in whatever vectors the CPU has. Sums are always float32.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from moe_kernels.formats import Format
from moe_kernels.formats.base import interleaved
from moe_kernels.formats.four_bit import FourBit
from moe_kernels.fp8 import E4M3

I8, I32, I64 = map(ir.IntType, (8, 32, 64))
FLOAT = ir.FloatType()
SPAN_BYTES = 2048  # of operands in a row, whose sums are added across the lanes together
_BYTE_SHUFFLES = {"avx2": "llvm.x86.avx2.pshuf.b", "neon": "llvm.aarch64.neon.tbl1.v16i8"}


@dataclass(frozen=True)
class Kernel:
    """The compile-time part of a product.

    Attributes:
        format: The weights'.
        dtype: The type that activations are rounded to.
        scale_dtype: That of the scales that `format` decodes weights with.
        group: Consecutive activations that are rounded together, and in FP8 share a scale.
        lanes: The float32 values in a vector.
        dot: Whether operands are bf16.
        rows, tokens: The size of a tile, whose sums fill most of the vector registers.
        byte_shuffle: LLVM's name for the instruction that looks bytes up in a vector, if any.
    """

    format: Format
    dtype: torch.dtype
    scale_dtype: torch.dtype
    group: int
    lanes: int
    dot: bool
    rows: int
    tokens: int
    byte_shuffle: str | None

    @property
    def scaled(self) -> bool:
        """Whether each group's sum is multiplied by the scales of its weights and activations."""
        return self.dtype == E4M3

    @property
    def weight_group(self) -> int:
        """Consecutive weights that are decoded with one scale, or zero if they need none."""
        return self.format.group_size if isinstance(self.format, FourBit) else 0

    @property
    def operand_size(self) -> int:
        return 2 if self.dot else 4

    @property
    def step(self) -> int:
        """The columns that are decoded at once."""
        return self.format.step(self.lanes, self.dot)

    @property
    def turn(self) -> int:
        """The columns in one call of the format's `decode`."""
        return max(self.step, self.weight_group)

    @property
    def unit(self) -> int:
        """A product's width is padded to a multiple of this."""
        return self.group if self.scaled else self.turn

    @property
    def decodes(self) -> bool:
        """Whether the weights are anything but operands already."""
        return self.format.dtype != (torch.bfloat16 if self.dot else torch.float32)


@functools.cache
def kernel_for(
    format: Format,
    dtype: torch.dtype,
    group: int,
    scale_dtype: torch.dtype = torch.float32,
    features: str | None = None,
) -> Kernel:
    """`features` are LLVM's. The default is those that Numba compiles for."""
    features = features or cpu_target.target_context.codegen().magic_tuple()[2]
    has = {name[1:] for name in features.split(",") if name.startswith("+")}
    lanes = 16 if "avx512bw" in has else 8 if "avx2" in has else 4
    exact = dtype == torch.bfloat16 or (dtype == E4M3 and "avx512vbmi" in has and group >= 64)
    registers = 32 if has & {"avx512bw", "neon"} else 16
    dot = exact and lanes == 16 and "avx512bf16" in has
    rows, tokens = (8, 3) if registers == 32 and dtype != E4M3 else (4, 3)
    shuffle = next((name for feature, name in _BYTE_SHUFFLES.items() if feature in has), None)
    return Kernel(format.decoding, dtype, scale_dtype, group, lanes, dot, rows, tokens, shuffle)


class Row(NamedTuple):
    """The addresses of some weights of one row, and of their first scale and zero point."""

    values: Any
    scale: Any = None
    zero_point: Any = None
    zero_shift: Any = None  # where in its byte the zero point is
    tables: Any = None  # `four_bit.tables`
    prepared: tuple[Any, ...] = ()  # the first group's word in each result of `Format.prepare`


class Vectors:
    """Emits one kernel's vector instructions. Addresses are 64-bit integers."""

    def __init__(self, builder: ir.IRBuilder, kernel: Kernel) -> None:
        self.builder, self.kernel = builder, kernel
        self.sums = self.floats(kernel.lanes)
        self.operand = self.integers(16, 2 * kernel.lanes) if kernel.dot else self.sums
        self.vector_bytes = 4 * kernel.lanes

    @staticmethod
    def integers(bits: int, count: int) -> ir.VectorType:
        return ir.VectorType(ir.IntType(bits), count)

    @staticmethod
    def floats(count: int) -> ir.VectorType:
        return ir.VectorType(FLOAT, count)

    @staticmethod
    def all(like: Any, value: float) -> Any:
        """A constant with the type of the vector `like`."""
        return like.type([value] * like.type.count)

    def offset(self, address: Any, index: Any, size: Any = 1) -> Any:
        index, size = (I64(n) if isinstance(n, int) else n for n in (index, size))
        return self.builder.add(address, self.builder.mul(index, size))

    def divide(self, number: Any, by: int) -> Any:
        return self.builder.udiv(number, I64(by))

    def opaque(self, address: Any) -> Any:
        """The same address, from which LLVM will load again and not keep what it loaded before."""
        kind = ir.FunctionType(I64, [I64])
        return self.builder.asm(kind, "", "=r,0", [address], side_effect=True)

    def smaller(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)

    def branch_on(self, number: Any, cases: Iterable[int]) -> Iterator[int]:
        """Yields each case while the code that runs for it is being emitted."""
        builder, done = self.builder, self.builder.append_basic_block()
        switch = builder.switch(number, done)
        for case in cases:
            switch.add_case(I64(case), block := builder.append_basic_block())
            builder.position_at_end(block)
            yield case
            builder.branch(done)
        builder.position_at_end(done)

    def load(self, address: Any, kind: ir.Type) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def load_byte(self, address: Any) -> Any:
        return self.builder.zext(self.load(address, I8), I64)

    def load_floats(self, address: Any, dtype: torch.dtype, count: int) -> Any:
        return self.widen(self.load(address, self.integers(8 * dtype.itemsize, count)), dtype)

    def load_first(self, address: Any, bits: int, count: Any) -> Any:
        """16 integers, of which only the first `count` are read. The others are zero."""
        kind, lanes = self.integers(bits, 16), self.integers(32, 16)(list(range(16)))
        mask = self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, I32), 16))
        pointer = self.builder.inttoptr(address, kind.as_pointer())
        return self.call(f"llvm.masked.load.v16i{bits}.p0", kind, pointer, I32(1), mask, kind(None))

    def load_word(self, address: Any) -> Any:
        return self.builder.zext(self.load(address, I32), I64)

    def load_splat(self, address: Any) -> Any:
        """One float32 in every lane."""
        return self.splat(self.load(address, FLOAT), self.kernel.lanes)

    def store(self, address: Any, value: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def call(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def pick(self, first: Any, second: Any, lanes: Iterable[int]) -> Any:
        lanes = list(lanes)
        return self.builder.shuffle_vector(first, second, self.integers(32, len(lanes))(lanes))

    def split(self, vector: Any) -> list[Any]:
        """Into vectors of the kernel's lanes."""
        lanes = self.kernel.lanes
        starts = range(0, vector.type.count, lanes)
        return [self.pick(vector, vector, range(first, first + lanes)) for first in starts]

    def splat(self, value: Any, count: int) -> Any:
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
        return self.pick(one, one, [0] * count)

    def look_up(self, table: Any, codes: Any) -> Any:
        """32 bytes. Each half of `codes` chooses among that half of `table`."""
        name = self.kernel.byte_shuffle
        if name == _BYTE_SHUFFLES["avx2"]:
            return self.call(name, codes.type, table, codes)
        if name:
            places = (range(16), range(16, 32))
            halves = ([self.pick(v, v, lanes) for v in (table, codes)] for lanes in places)
            first, second = (self.call(name, self.integers(8, 16), *half) for half in halves)
            return self.pick(first, second, range(32))
        builder, found = self.builder, codes.type(ir.Undefined)
        for lane in range(32):
            code = builder.add(builder.extract_element(codes, I32(lane)), I8(lane & 16))
            found = builder.insert_element(found, builder.extract_element(table, code), I32(lane))
        return found

    def widen(self, bits: Any, dtype: torch.dtype) -> Any:
        """Float32 from integers that hold floats of `dtype`."""
        builder, count = self.builder, bits.type.count
        if dtype == torch.float16:
            halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), count))
            return builder.fpext(halves, self.floats(count))
        if dtype == torch.bfloat16:
            words = builder.zext(bits, self.integers(32, count))
            bits = builder.shl(words, self.all(words, 16))
        return builder.bitcast(bits, self.floats(count))

    def narrow(self, values: Any) -> Any:
        """Finite float32 values, rounded to the activations' type. A bf16 is given as its bits."""
        builder, count = self.builder, values.type.count
        if self.kernel.dtype == torch.float16:
            return builder.fptrunc(values, ir.VectorType(ir.HalfType(), count))
        if self.kernel.dtype == torch.float32:
            return values
        bits = builder.bitcast(values, self.integers(32, count))
        odd = builder.and_(builder.lshr(bits, self.all(bits, 16)), self.all(bits, 1))
        bits = builder.add(builder.add(bits, odd), self.all(bits, 0x7FFF))
        return builder.trunc(builder.lshr(bits, self.all(bits, 16)), self.integers(16, count))

    def interleave(self, low: Any, high: Any) -> Any:
        """Words from vectors of their two bytes, in the order of `interleaved`."""
        count = low.type.count
        lanes = (place + side for place in interleaved(count) for side in (0, count))
        return self.builder.bitcast(self.pick(low, high, lanes), self.integers(16, count))

    def from_halves(self, upper: Any, lower: Any = None) -> list[Any]:
        """Float32 operands from their upper and lower 16 bits, the even ones before the odd."""
        builder, kind = self.builder, self.integers(32, upper.type.count // 2)
        upper, lower = (builder.bitcast(v or upper.type(None), kind) for v in (upper, lower))
        shift, mask = self.all(upper, 16), self.all(upper, 0xFFFF)
        even = builder.or_(builder.shl(upper, shift), builder.and_(lower, mask))
        odd = builder.or_(builder.and_(upper, builder.not_(mask)), builder.lshr(lower, shift))
        return [part for v in (even, odd) for part in self.split(self.widen(v, torch.float32))]

    def twice_in_bf16(self, values: Any) -> Any:
        """An operand with these 16 float32 values, rounded, in each half."""
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        return self.builder.bitcast(self.call(name, _BF16_VECTOR, values, values), self.operand)

    def prefetch(self, address: Any) -> None:
        """For reading, into every level. It never faults, whatever the address."""
        pointer = self.builder.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        """Of two operands, or of two float32 vectors."""
        if left.type == self.sums:
            return self.call(f"llvm.fmuladd.v{self.kernel.lanes}f32", self.sums, left, right, total)
        left, right = (self.builder.bitcast(v, _BF16_VECTOR) for v in (left, right))
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", self.sums, total, left, right)

    def operands(self, address: Any, columns: int) -> list[Any]:
        """So many columns of what a format's `decode` or `pack` gave."""
        count = columns * self.kernel.operand_size // self.vector_bytes
        places = (self.offset(address, index, self.vector_bytes) for index in range(count))
        return [self.load(place, self.operand) for place in places]

    def store_operands(self, address: Any, operands: list[Any]) -> None:
        for index, operand in enumerate(operands):
            self.store(self.offset(address, index, self.vector_bytes), operand)

    def pack(self, address: Any) -> list[Any]:
        """One step of float32 activations, already rounded, as operands that match the weights'."""
        kernel = self.kernel
        order = kernel.format.order(kernel)
        if kernel.dot:  # a bf16 is the upper half of its float32
            halves = self.load(address, self.integers(16, 2 * kernel.step))
            upper, count = [2 * column + 1 for column in order], self.operand.count
            starts = range(0, kernel.step, count)
            return [self.pick(halves, halves, upper[first : first + count]) for first in starts]
        values = self.load(address, self.floats(kernel.step))
        values = self.builder.fmul(values, self.all(values, kernel.format.factors(kernel)[0]))
        return self.split(self.pick(values, values, order))


class _BFloat(ir.Type):
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


_BF16_VECTOR = ir.VectorType(_BFloat(), 32)
