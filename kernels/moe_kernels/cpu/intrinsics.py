"""The two ways in which tiles walk over the weights, and their helpers, as Numba intrinsics.

Each takes tuples of integers. Addresses and strides are in bytes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from moe_kernels.cpu import tile
from moe_kernels.cpu.native import LINE
from moe_kernels.cpu.tile import Grid, Source, Tokens
from moe_kernels.cpu.vectors import I32, I64, SPAN_BYTES, Kernel, Row, Vectors

RUNS = 4
# Bytes by which a run's prefetch leads it, by the bits of a weight. Decoding spaces the prefetches
# out, so that narrow weights need a longer lead to keep memory busy.
LEADS = {4: 2560, 8: 2048, 16: 1280, 32: 1280}
GROUPS_AHEAD = 128  # likewise for a row's scales and zero points


class Runs(NamedTuple):
    """Some rows of a matrix, cut into `RUNS` runs. A tile has one row of each."""

    weights: Any  # the first row's first column
    row_stride: Any
    first: Any  # the first row's number in the matrix
    rows: Any
    columns: Any
    span: Any  # the columns whose sums are added across the lanes together


class Panel(NamedTuple):
    """Neighbouring rows that are operands already."""

    weights: Any  # the first row, at `column`
    row_stride: Any
    last_row: Any  # counted from the first; rows of the tile that would lie past it repeat it
    column: Any  # unless it is zero, the sums are added to
    width: Any
    scales: Any  # in FP8, the first of those that the rows share
    later: Any  # the panel to prefetch
    offsets: Any  # an array with the place in it at which each tile starts
    ahead_stride: Any  # from each turn of the loop to the next
    ahead_gap: Any  # between the addresses of one turn


def stream(most_tokens: int, vectors: Vectors, runs: Runs, tokens: Tokens, grid: Grid) -> None:
    """All the rows of `runs`, decoded in registers.

    The loops are inside the branch on the number of tokens, so that little is left between tiles.
    """
    builder, kernel = vectors.builder, vectors.kernel
    length = vectors.divide(builder.add(runs.rows, I64(RUNS - 1)), RUNS)
    last_start = builder.sub(runs.rows, length)  # a run that would pass the end overlaps another
    starts = [vectors.smaller(builder.mul(I64(run), length), last_start) for run in range(RUNS)]

    def steps_of(row: Row, turn: Any) -> Iterator[list[Any]]:
        return kernel.format.decode(vectors, tile.advance(vectors, row, turn))

    def prefetch(rows: list[Row], turn: Any) -> None:
        for row in rows:
            values = tile.advance(vectors, row, turn).values
            vectors.prefetch(vectors.offset(values, LEADS[kernel.format.bits]))

    def span_of(number: Any, column: Any, width: Any) -> Row:
        skipped = vectors.divide(builder.mul(column, I64(kernel.format.bits)), 8)
        values = vectors.offset(builder.add(runs.weights, skipped), number, runs.row_stride)
        row = tile.locate(vectors, grid, values, builder.add(runs.first, number), column)
        return _prepared(vectors, row, width)

    for count in vectors.branch_on(tokens.number, range(1, most_tokens + 1)):
        packed = tile.packed_rows(vectors, tokens, I64(0), count)
        with cgutils.for_range(builder, length) as loop:
            numbers = [builder.add(start, loop.index) for start in starts]
            nothing = vectors.floats(RUNS)([-0.0] * RUNS)  # adding to it changes no bit
            totals = [cgutils.alloca_once_value(builder, nothing) for _ in packed]
            with cgutils.for_range_slice(builder, I64(0), runs.columns, runs.span) as (column, _):
                width = vectors.smaller(runs.span, builder.sub(runs.columns, column))
                rows = [span_of(number, column, width) for number in numbers]
                source = Source(rows, kernel.turn, kernel.step, steps_of, partial(prefetch, rows))
                sums = tile.multiply(vectors, source, grid, tokens, packed, column, width)
                for total, added in zip(totals, sums, strict=True):
                    builder.store(builder.fadd(added, builder.load(total)), total)
            for token, total in enumerate(totals):
                target = vectors.offset(tokens.sums, token, tokens.sums_stride)
                for run, number in enumerate(numbers):
                    value = builder.extract_element(builder.load(total), I64(run))
                    vectors.store(vectors.offset(target, number, 4), value)


def pass_panel(prefetches: int, vectors: Vectors, panel: Panel, tokens: Tokens, grid: Grid) -> None:
    """All the tokens, a tile at a time. A tile prefetches so many rows of a later panel.

    Rows past the last write garbage that is never read.
    """
    builder, kernel = vectors.builder, vectors.kernel
    step = operand_columns(kernel)
    numbers = (vectors.smaller(I64(row), panel.last_row) for row in range(kernel.rows))
    rows = [Row(vectors.offset(panel.weights, n, panel.row_stride), panel.scales) for n in numbers]

    def steps_of(row: Row, turn: Any) -> Iterator[list[Any]]:
        yield vectors.operands(vectors.offset(row.values, turn, vectors.vector_bytes), step)

    def prefetch(start: Any, turn: Any) -> None:
        ahead = vectors.offset(start, turn, panel.ahead_stride)
        for row in range(prefetches):
            vectors.prefetch(vectors.offset(ahead, row, panel.ahead_gap))

    def multiply(number: Any, count: int) -> None:
        """The tile of this number, which has so many tokens."""
        first = builder.mul(number, I64(kernel.tokens))
        offset = vectors.load(vectors.offset(panel.offsets, number, 8), I64)
        ahead = builder.add(panel.later, offset)
        source = Source(rows, step, step, steps_of, partial(prefetch, ahead))
        packed = tile.packed_rows(vectors, tokens, first, count)
        results = tile.multiply(vectors, source, grid, tokens, packed, panel.column, panel.width)
        for token, sums in enumerate(results):
            if kernel.scaled:  # a tile may end with its block, where the next one's sums start
                last = vectors.splat(builder.trunc(panel.last_row, I32), kernel.rows)
                real = builder.icmp_signed("<=", last.type(list(range(kernel.rows))), last)
                sums = builder.select(real, sums, sums.type(None))
            target = vectors.offset(tokens.sums, vectors.offset(first, token), tokens.sums_stride)
            total = builder.fadd(sums, vectors.load(target, sums.type))
            is_first = builder.icmp_signed("==", panel.column, I64(0))
            vectors.store(target, builder.select(is_first, sums, total))

    with cgutils.for_range(builder, full := vectors.divide(tokens.number, kernel.tokens)) as loop:
        multiply(loop.index, kernel.tokens)
    left = builder.urem(tokens.number, I64(kernel.tokens))
    for count in vectors.branch_on(left, range(1, kernel.tokens)):
        multiply(full, count)


def operand_columns(kernel: Kernel) -> int:
    return 4 * kernel.lanes // kernel.operand_size


def decode(vectors: Vectors, part: tuple[Any, ...], grid: Grid) -> None:
    """Turn some weights of one row into operands."""
    kernel, (values, number, column, width, target) = vectors.kernel, part
    row = _prepared(vectors, tile.locate(vectors, grid, values, number, column), width)
    with cgutils.for_range(vectors.builder, vectors.divide(width, kernel.turn)) as loop:
        steps = kernel.format.decode(vectors, tile.advance(vectors, row, loop.index))
        place = vectors.offset(target, loop.index, kernel.turn * kernel.operand_size)
        vectors.store_operands(place, [operand for step in steps for operand in step])


def pack(vectors: Vectors, source: Any, target: Any) -> None:
    """Turn a group of float32 into operands."""
    kernel = vectors.kernel
    for column in range(0, kernel.group, kernel.step):
        operands = vectors.pack(vectors.offset(source, column, 4))
        vectors.store_operands(vectors.offset(target, column, kernel.operand_size), operands)


def intrinsic_of(kernel: Kernel, emit: Callable[..., None]) -> Any:
    """A Numba intrinsic. `emit` gets a `Vectors`, and then each integer or tuple of integers."""

    @intrinsic
    def function(_: Any, *kinds: Any) -> Any:
        def build(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
            values = cgutils.unpack_tuple(builder, arguments[0])
            emit(Vectors(builder, kernel), *map(partial(_unpacked, builder), kinds, values))

        found = {each for k in kinds for each in (k if isinstance(k, types.BaseTuple) else [k])}
        if found == {types.int64}:
            return types.void(types.StarArgTuple.from_types(kinds)), build

    return function


def _unpacked(builder: ir.IRBuilder, kind: Any, value: Any) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return value
    fields = cgutils.unpack_tuple(builder, value)
    return kind.instance_class(*fields) if isinstance(kind, types.BaseNamedTuple) else fields


def _prepared(vectors: Vectors, row: Row, width: Any) -> Row:
    """`row` with what its format works out beforehand for a span of `width` columns."""
    builder, kernel = vectors.builder, vectors.kernel
    if not kernel.weight_group:
        return row
    most = SPAN_BYTES // kernel.operand_size // kernel.weight_group
    size = kernel.scale_dtype.itemsize
    for line in range(0, most * size, LINE):  # the CPU does not notice so thin a stream
        vectors.prefetch(vectors.offset(row.scale, line + GROUPS_AHEAD * size))
    if "zero_point" in kernel.format.parts:
        vectors.prefetch(vectors.offset(row.zero_point, GROUPS_AHEAD))
    groups, parts = vectors.divide(width, kernel.weight_group), []
    for first in range(0, most, 16):
        later = tile.advance(vectors, row, I64(first * kernel.weight_group // kernel.turn))
        parts.append(kernel.format.prepare(vectors, later, builder.sub(groups, I64(first))))
    places = []
    for results in zip(*parts, strict=True):
        room = cgutils.alloca_once(builder, results[0].type, len(results))
        places.append(builder.ptrtoint(room, I64))
        vectors.store_operands(places[-1], list(results))
    return row._replace(prepared=tuple(places))
