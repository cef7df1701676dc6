"""How a CPU multiplies, and how each weight format becomes the vectors that it multiplies.

Operands are bf16 where the CPU has a bf16 dot product and the weights are exact in bf16. Elsewhere
they are float32, in whatever vectors the CPU has. Sums are always float32.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from moe_kernels.fp8 import E4M3

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()


@dataclass(frozen=True)
class Kernel:
    """The compile-time part of a product.

    Attributes:
        dtype: The weights'.
        group: Consecutive columns that are rounded together, and in FP8 share a scale.
        lanes: The float32 values in a vector.
        dot: Whether operands are bf16.
        rows, tokens: The size of a tile, whose sums fill most of the vector registers.
    """

    dtype: torch.dtype
    group: int
    lanes: int
    dot: bool
    rows: int
    tokens: int

    @property
    def scaled(self) -> bool:
        return self.dtype == E4M3

    @property
    def operand_size(self) -> int:
        return 2 if self.dot else 4

    @property
    def step(self) -> int:
        """The columns that are decoded at once."""
        return self.lanes * (4 if self.dot and self.scaled else 2 if self.dot or self.scaled else 1)

    @property
    def decodes(self) -> bool:
        """Whether the weights are anything but operands already."""
        return self.dtype != (torch.bfloat16 if self.dot else torch.float32)


@functools.cache
def kernel_for(dtype: torch.dtype, group: int, features: str | None = None) -> Kernel:
    """`features` are LLVM's. The default is those that Numba compiles for."""
    features = features or cpu_target.target_context.codegen().magic_tuple()[2]
    has = {name[1:] for name in features.split(",") if name.startswith("+")}
    lanes = 16 if "avx512bw" in has else 8 if "avx2" in has else 4
    exact = dtype == torch.bfloat16 or (dtype == E4M3 and "avx512vbmi" in has and group >= 64)
    registers = 32 if has & {"avx512bw", "neon"} else 16
    dot = exact and lanes == 16 and "avx512bf16" in has
    rows, tokens = (8, 3) if registers == 32 and dtype != E4M3 else (4, 3)
    return Kernel(dtype, group, lanes, dot, rows, tokens)


class Vectors:
    """Emits one kernel's vector instructions. Addresses are 64-bit integers."""

    def __init__(self, builder: ir.IRBuilder, kernel: Kernel) -> None:
        self.builder, self.kernel = builder, kernel
        self.sums = ir.VectorType(FLOAT, kernel.lanes)
        self.operand = ir.VectorType(I16, 2 * kernel.lanes) if kernel.dot else self.sums
        self.vector_bytes = 4 * kernel.lanes

    def offset(self, address: Any, index: Any, size: Any = 1) -> Any:
        index, size = (I64(n) if isinstance(n, int) else n for n in (index, size))
        return self.builder.add(address, self.builder.mul(index, size))

    def load(self, address: Any, kind: ir.Type) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, address: Any, value: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def call(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def pick(self, first: Any, second: Any, lanes: Any) -> Any:
        lanes = list(lanes)
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))

    def splat(self, value: Any) -> Any:
        one = self.builder.insert_element(self.sums(None), value, I32(0))
        return self.pick(one, one, [0] * self.kernel.lanes)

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
        """So many columns of what `decode` or `pack` gave."""
        count = columns * self.kernel.operand_size // self.vector_bytes
        places = (self.offset(address, index, self.vector_bytes) for index in range(count))
        return [self.load(place, self.operand) for place in places]

    def store_operands(self, address: Any, operands: list[Any]) -> None:
        for index, operand in enumerate(operands):
            self.store(self.offset(address, index, self.vector_bytes), operand)

    def decode(self, address: Any) -> list[Any]:
        """One step of weights as operands."""
        builder, kernel = self.builder, self.kernel
        if not kernel.decodes:
            return self.operands(address, kernel.step)
        if kernel.dtype == E4M3:
            stored = self.load(address, ir.VectorType(I8, kernel.step))
            return self._look_up_e4m3(stored) if kernel.dot else self._widen_e4m3(stored)
        if kernel.dtype == torch.float16:
            stored = self.load(address, ir.VectorType(ir.HalfType(), kernel.lanes))
            return [builder.fpext(stored, self.sums)]
        stored = self.load(address, ir.VectorType(I16, kernel.lanes))
        words = builder.zext(stored, ir.VectorType(I32, kernel.lanes))
        return [builder.bitcast(builder.shl(words, _all(words, 16)), self.sums)]

    def pack(self, address: Any) -> list[Any]:
        """One step of float32 activations, already rounded, as operands that match `decode`'s."""
        kernel = self.kernel
        if not kernel.dot:
            values = self.operands(address, kernel.step)
            return (
                [self.builder.fmul(v, _all(v, 256.0)) for v in values] if kernel.scaled else values
            )
        halves = self.load(address, ir.VectorType(I16, 2 * kernel.step))
        orders = _INTERLEAVED if kernel.scaled else [range(kernel.step)]
        return [self.pick(halves, halves, (2 * i + 1 for i in order)) for order in orders]

    def _look_up_e4m3(self, stored: Any) -> list[Any]:
        """The two bytes of each magnitude's bf16 come from two tables that stay in registers."""
        builder = self.builder
        low, high = (
            self.call(
                "llvm.x86.avx512.vpermi2var.qi.512",
                stored.type,
                *(stored.type(table[:64]), stored, stored.type(table[64:])),
            )
            for table in _BF16_BYTES
        )
        high = builder.or_(high, builder.and_(stored, _all(stored, -128)))
        pairs = ([i + side for i in order for side in (0, 64)] for order in _INTERLEAVED)
        return [builder.bitcast(self.pick(low, high, lanes), self.operand) for lanes in pairs]

    def _widen_e4m3(self, stored: Any) -> list[Any]:
        """e4m3 is float16 with one exponent bit fewer, so a shift gives 1/256 of each value.

        `pack` makes up for that. The spare bit is set only for NaN, by the carry out of its ones.
        """
        builder, lanes = self.builder, self.kernel.lanes
        bits = builder.sext(stored, ir.VectorType(I16, 2 * lanes))
        bits = builder.and_(builder.shl(bits, _all(bits, 7)), _all(bits, ~0x4000))
        carry = builder.and_(builder.add(bits, _all(bits, 0x80)), _all(bits, 0x4000))
        halves = builder.bitcast(builder.or_(bits, carry), ir.VectorType(ir.HalfType(), 2 * lanes))
        parts = (self.pick(halves, halves, range(first, first + lanes)) for first in (0, lanes))
        return [builder.fpext(part, self.sums) for part in parts]


class _BFloat(ir.Type):
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _all(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


_BF16_VECTOR = ir.VectorType(_BFloat(), 32)
_MAGNITUDES = torch.arange(128, dtype=torch.uint8, device="cpu").view(E4M3)
_BF16_BYTES = _MAGNITUDES.to(torch.bfloat16).abs().view(torch.int8).view(128, 2).T.tolist()
# The columns of the two operands that x86's interleaving makes of 64. It works within 16 bytes.
_INTERLEAVED = [[i for i in range(64) if i // 8 % 2 == half] for half in (0, 1)]
