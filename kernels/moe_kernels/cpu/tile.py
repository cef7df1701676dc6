"""The innermost product: a few weight rows times a few tokens, with every sum in a register.

Vectors run along the columns, so weights are read as the checkpoint has them and no token is
padding. A sum is the same sequence of operations in every tile, so a token's bits depend neither on
the other tokens nor on the threads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from moe_kernels.cpu.native import LINE
from moe_kernels.cpu.vectors import FLOAT, I64, Kernel, Vectors

PREFETCHES = 3  # lines in each turn of the innermost loop, unless it is streaming
REDUCED = 4  # rows whose sums are added across the lanes together


class Tile(NamedTuple):
    """Addresses and strides are in bytes."""

    weights: Any  # the first row's first column
    row_stride: Any
    last_row: Any  # later rows of the tile repeat it
    weight_scales: Any  # the first group's scale, for all the rows
    scale_stride: Any
    inputs: Any  # an array with the address of each token's packed row
    tokens: Any
    column: Any  # the first
    groups: Any
    group_columns: Any  # not a constant, or LLVM would unroll the loop and run out of registers
    input_scales: Any  # where a packed row's scales start
    sums: Any  # [tokens, rows], added to unless `column` is zero
    sums_stride: Any
    spacing: Any  # between the tile's rows, in the sums
    ahead: Any  # the first address to prefetch
    ahead_stride: Any


class Variant(NamedTuple):
    """
    Attributes:
        rows, tokens: The most that a tile has.
        decoded: The weights are operands already.
        streaming: The tile's rows are far apart, and each is prefetched `ahead` of itself.
            Otherwise they are neighbours, and `ahead` is an address.
    """

    rows: int
    tokens: int
    decoded: bool
    streaming: bool


def tile_product(kernel: Kernel, variant: Variant) -> Any:
    """A Numba intrinsic that takes a `Tile`, and returns the next address to prefetch."""
    return _intrinsic(kernel, partial(emit_tile, variant), types.int64)


def emit_tile(variant: Variant, vectors: Vectors, *fields: Any) -> Any:
    builder, tile = vectors.builder, Tile(*fields)
    ahead, done = cgutils.alloca_once_value(builder, tile.ahead), builder.append_basic_block()
    switch = builder.switch(tile.tokens, done)
    for tokens in range(1, variant.tokens + 1):
        switch.add_case(I64(tokens), case := builder.append_basic_block())
        builder.position_at_end(case)
        _multiply(vectors, tile, variant._replace(tokens=tokens), ahead)
        builder.branch(done)
    builder.position_at_end(done)
    return builder.load(ahead)


def step_of(kernel: Kernel, variant: Variant) -> int:
    """The columns in each turn of the innermost loop."""
    return 4 * kernel.lanes // kernel.operand_size if variant.decoded else kernel.step


def converter(kernel: Kernel, weights: bool) -> Any:
    """A Numba intrinsic that takes (source, target, steps), and turns so many steps into operands.

    The source is weights, or else float32 activations.
    """
    source_bytes = kernel.step * (kernel.dtype.itemsize if weights else 4)

    def emit(vectors: Vectors, source: Any, target: Any, steps: Any) -> None:
        convert = vectors.decode if weights else vectors.pack
        with cgutils.for_range(vectors.builder, steps) as loop:
            operands = convert(vectors.offset(source, loop.index, source_bytes))
            place = vectors.offset(target, loop.index, kernel.step * kernel.operand_size)
            vectors.store_operands(place, operands)

    return _intrinsic(kernel, emit)


def prefetcher(kernel: Kernel) -> Any:
    """A Numba intrinsic that takes (address,)."""
    return _intrinsic(kernel, Vectors.prefetch)


def _intrinsic(kernel: Kernel, emit: Callable[..., Any], result: Any = types.void) -> Any:
    @intrinsic
    def function(_: Any, fields: Any) -> Any:
        def build(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            return emit(Vectors(builder, kernel), *cgutils.unpack_tuple(builder, arguments[0]))

        return (result(fields), build) if set(fields) == {types.int64} else None

    return function


def _multiply(vectors: Vectors, tile: Tile, variant: Variant, ahead: Any) -> None:
    builder, kernel, zero = vectors.builder, vectors.kernel, vectors.sums(None)
    step = step_of(kernel, variant)
    numbers = [_smaller(builder, I64(row), tile.last_row) for row in range(variant.rows)]
    rows = [vectors.offset(tile.weights, number, tile.row_stride) for number in numbers]
    packed = [vectors.load(vectors.offset(tile.inputs, i, 8), I64) for i in range(variant.tokens)]
    inputs = [vectors.offset(row, tile.column, kernel.operand_size) for row in packed]

    def zeros() -> list[list[Any]]:
        return [[cgutils.alloca_once_value(builder, zero) for _ in rows] for _ in inputs]

    def add_columns(sums: list[list[Any]], start: Any, stop: Any) -> None:
        with cgutils.for_range_slice(builder, start, stop, I64(step)) as (column, _):
            x = [
                vectors.operands(vectors.offset(at, column, kernel.operand_size), step)
                for at in inputs
            ]
            for row, first in enumerate(rows):
                if variant.decoded:
                    w = vectors.operands(vectors.offset(first, column, kernel.operand_size), step)
                else:
                    w = vectors.decode(vectors.offset(first, column, kernel.dtype.itemsize))
                for parts, of_token in zip(x, sums, strict=True):
                    total = builder.load(of_token[row])
                    for left, right in zip(w, parts, strict=True):
                        total = vectors.multiply_add(left, right, total)
                    builder.store(total, of_token[row])
            place = builder.load(ahead)
            lines = [I64(line * LINE) for line in range(PREFETCHES)]
            for start in rows if variant.streaming else lines:
                vectors.prefetch(builder.add(start, place))
            builder.store(builder.add(place, tile.ahead_stride), ahead)

    totals, width = zeros(), builder.mul(tile.groups, tile.group_columns)
    if not kernel.scaled:
        add_columns(totals, I64(0), width)
    else:  # a fresh sum for each group, which is then scaled and added to the total
        with cgutils.for_range_slice(builder, I64(0), width, tile.group_columns) as (start, group):
            add_columns(sums := zeros(), start, builder.add(start, tile.group_columns))
            for row, fresh, kept in zip(packed, sums, totals, strict=True):
                scale = _group_scale(vectors, tile, row, group)
                for value, total in zip(fresh, kept, strict=True):
                    added = vectors.multiply_add(builder.load(value), scale, builder.load(total))
                    builder.store(added, total)

    is_first = builder.icmp_signed("==", tile.column, I64(0))
    for token, kept in enumerate(totals):
        sums, results = vectors.offset(tile.sums, token, tile.sums_stride), []
        for row in range(0, variant.rows, REDUCED):
            four = _add_lanes(vectors, [builder.load(t) for t in kept[row : row + REDUCED]])
            if variant.streaming:
                places = (
                    vectors.offset(sums, n, tile.spacing) for n in numbers[row : row + REDUCED]
                )
                results += [
                    (at, builder.extract_element(four, I64(i))) for i, at in enumerate(places)
                ]
            else:
                results.append((vectors.offset(sums, row, 4), four))
        # All loads come first, because repeated rows share a place.
        added = [builder.fadd(value, vectors.load(at, value.type)) for at, value in results]
        for (at, value), total in zip(results, added, strict=True):
            vectors.store(at, builder.select(is_first, value, total))


def _group_scale(vectors: Vectors, tile: Tile, packed: Any, group: Any) -> Any:
    of_weights = vectors.offset(tile.weight_scales, group, tile.scale_stride)
    of_input = vectors.offset(vectors.builder.add(packed, tile.input_scales), group, 4)
    first, second = (vectors.splat(vectors.load(at, FLOAT)) for at in (of_weights, of_input))
    return vectors.builder.fmul(first, second)


def _add_lanes(vectors: Vectors, rows: list[Any]) -> Any:
    """A vector with the sum of each of four vectors: transpose within 16 bytes, then fold."""
    builder, lanes = vectors.builder, vectors.kernel.lanes

    def merge(first: Any, second: Any, *patterns: tuple[int, ...]) -> Any:
        quads = range(0, lanes, REDUCED)
        picked = (vectors.pick(first, second, (q + i for q in quads for i in p)) for p in patterns)
        return builder.fadd(*picked)

    by_one = ((0, lanes, 1, lanes + 1), (2, lanes + 2, 3, lanes + 3))
    by_two = ((0, 1, lanes, lanes + 1), (2, 3, lanes + 2, lanes + 3))
    total = merge(merge(*rows[:2], *by_one), merge(*rows[2:], *by_one), *by_two)
    while (half := total.type.count // 2) >= REDUCED:
        total = builder.fadd(*(vectors.pick(total, total, range(i, i + half)) for i in (0, half)))
    return total


def _smaller(builder: ir.IRBuilder, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_signed("<", first, second), first, second)
