"""The innermost product: a few weight rows times a few tokens, with every sum in a register.

Vectors run along the columns, so weights are read as the checkpoint has them and no token is
padding. A sum is the same sequence of operations in every tile, so a token's bits depend neither on
the other tokens nor on the threads.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numba.core import cgutils

from moe_kernels.cpu.native import LINE
from moe_kernels.cpu.vectors import I32, I64, Row, Vectors
from moe_kernels.formats.e4m3 import AVX2_LANES

REDUCED = 4  # rows whose sums are added across the lanes together
UNROLLED_TOKENS = 3  # up to so many, counting instructions matters
UNROLLED_COLUMNS = 32  # of an FP8 group in float32; it divides every group


class Grid(NamedTuple):
    """Where one expert's scales and zero points lie, as `formats.Scales` describes it."""

    scales: Any
    row_stride: Any
    height: Any
    up_row: Any  # the first row that `up_shift` applies to
    up_shift: Any
    group_stride: Any
    zero_points: Any  # with a row for each two of the scales
    zero_row_stride: Any
    tables: Any


class Tokens(NamedTuple):
    """The tokens that multiply the weights. Addresses and strides are in bytes."""

    inputs: Any  # an array with the address of each token's packed row
    number: Any
    input_scales: Any  # where in a packed row its scales start
    group_columns: Any  # not a constant, or LLVM would unroll float32's long loop, and spill
    sums: Any  # float32 [tokens, rows]
    sums_stride: Any


class Source(NamedTuple):
    """How a tile gets its weights: `turn` columns in each turn of its loop, `step` at a time.

    Attributes:
        steps_of: The operands of a row in the turn of this number.
        prefetch: Emits the prefetches for the turn of this number.
    """

    rows: list[Row]
    turn: int
    step: int
    steps_of: Callable[[Row, Any], Iterator[list[Any]]]
    prefetch: Callable[[Any], None]


def packed_rows(vectors: Vectors, tokens: Tokens, first: Any, count: int) -> list[Any]:
    """The addresses of so many tokens' rows."""
    places = (vectors.offset(tokens.inputs, vectors.offset(first, i), 8) for i in range(count))
    return [vectors.load(place, I64) for place in places]


def locate(vectors: Vectors, grid: Grid, values: Any, number: Any, column: Any) -> Row:
    """The row of this number, from `column` on. `values` is that column's address."""
    builder, kernel = vectors.builder, vectors.kernel
    if kernel.scaled:
        shift = builder.select(builder.icmp_signed("<", number, grid.up_row), I64(0), grid.up_shift)
        shifted, height = (builder.trunc(n, I32) for n in (builder.add(number, shift), grid.height))
        block = builder.zext(builder.udiv(shifted, height), I64)
        first = vectors.offset(grid.scales, block, grid.row_stride)
        group = vectors.divide(column, kernel.group)
        return Row(values, vectors.offset(first, group, grid.group_stride))
    if not kernel.weight_group:
        return Row(values)
    group = vectors.divide(column, kernel.weight_group)
    scales = vectors.offset(grid.scales, number, grid.row_stride)
    zero_points = vectors.offset(grid.zero_points, vectors.divide(number, 2), grid.zero_row_stride)
    return Row(
        values,
        vectors.offset(scales, group, kernel.scale_dtype.itemsize),
        vectors.offset(zero_points, group),
        builder.mul(builder.and_(number, I64(1)), I64(4)),
        grid.tables,
    )


def advance(vectors: Vectors, row: Row, turns: Any) -> Row:
    kernel = vectors.kernel
    row = row._replace(
        values=vectors.offset(row.values, turns, kernel.turn * kernel.format.bits // 8)
    )
    if not kernel.weight_group:
        return row
    groups = kernel.turn // kernel.weight_group
    return row._replace(
        scale=vectors.offset(row.scale, turns, groups * kernel.scale_dtype.itemsize),
        zero_point=vectors.offset(row.zero_point, turns, groups),
        prepared=tuple(vectors.offset(words, turns, 4 * groups) for words in row.prepared),
    )


def multiply(
    vectors: Vectors,
    source: Source,
    grid: Grid,
    tokens: Tokens,
    packed: list[Any],
    column: Any,
    width: Any,
) -> list[Any]:
    """For each packed row, a vector with its product with each row of weights.

    The weights begin at `column`, and `width` columns are multiplied.
    """
    builder, kernel, size = vectors.builder, vectors.kernel, vectors.kernel.operand_size
    rows, turn, step = source.rows, source.turn, source.step
    inputs = [vectors.offset(row, column, size) for row in packed]

    def zeros() -> list[list[Any]]:
        zero = vectors.sums(None)
        return [[cgutils.alloca_once_value(builder, zero) for _ in rows] for _ in inputs]

    def add_turn(sums: list[list[Any]], index: Any) -> None:
        weights = [source.steps_of(row, index) for row in rows]
        for first in range(0, turn, step):
            place = vectors.offset(I64(first * size), index, turn * size)
            starts = [builder.add(at, place) for at in inputs]
            x = [vectors.operands(start, step) for start in starts]
            for row, w in enumerate(map(next, weights)):
                if len(w) > 1 and kernel.lanes == AVX2_LANES:  # it has no registers to keep them in
                    x = [vectors.operands(vectors.opaque(start), step) for start in starts]
                for parts, of_token in zip(x, sums, strict=True):
                    total = builder.load(of_token[row])
                    for left, right in zip(w, parts, strict=True):
                        total = vectors.multiply_add(left, right, total)
                    builder.store(total, of_token[row])

    in_a_line = max(8 * LINE // (turn * kernel.format.bits), 1)  # turns, of the stored weights

    def add_run(sums: list[list[Any]], number: Any, turns: int) -> None:
        """The run of this number, unrolled: loops this short cost as much as their products."""
        for later in range(turns):
            add_turn(sums, index := vectors.offset(I64(later), number, turns))
            if later % in_a_line == 0:
                source.prefetch(index)

    def add_runs(sums: list[list[Any]], start: Any, stop: Any, turns: int = 1) -> None:
        with cgutils.for_range(builder, stop, start) as loop:
            add_run(sums, loop.index, turns)

    totals = zeros()
    if not kernel.scaled:
        turns, done = vectors.divide(width, turn), I64(0)
        if kernel.dot and in_a_line > 1 and len(packed) <= UNROLLED_TOKENS:
            add_runs(totals, done, lines := vectors.divide(turns, in_a_line), in_a_line)
            done = builder.mul(lines, I64(in_a_line))
        add_runs(totals, done, turns)
    else:  # a fresh sum for each group, which is then scaled and added to the total
        first_scale = vectors.offset(tokens.input_scales, vectors.divide(column, kernel.group), 4)
        with cgutils.for_range(builder, vectors.divide(width, kernel.group)) as group:
            sums = zeros()
            if kernel.dot:
                add_run(sums, group.index, kernel.group // turn)
            else:
                runs = vectors.divide(tokens.group_columns, UNROLLED_COLUMNS)
                start = builder.mul(group.index, runs)
                add_runs(sums, start, builder.add(start, runs), UNROLLED_COLUMNS // turn)
            places = (vectors.offset(row.scale, group.index, grid.group_stride) for row in rows)
            of_rows = [vectors.load_splat(at) for at in places]
            for row, fresh, kept in zip(packed, sums, totals, strict=True):
                at = vectors.offset(builder.add(row, first_scale), group.index, 4)
                of_input = vectors.load_splat(at)
                for value, of_row, total in zip(fresh, of_rows, kept, strict=True):
                    scale = builder.fmul(of_row, of_input)
                    added = vectors.multiply_add(builder.load(value), scale, builder.load(total))
                    builder.store(added, total)
    return [_add_lanes(vectors, [builder.load(total) for total in kept]) for kept in totals]


def _add_lanes(vectors: Vectors, rows: list[Any]) -> Any:
    """A vector with the sum of each of these: transpose fours within 16 bytes, then fold."""
    builder, lanes = vectors.builder, vectors.kernel.lanes

    def merge(first: Any, second: Any, *patterns: tuple[int, ...]) -> Any:
        quads = range(0, lanes, REDUCED)
        picked = (vectors.pick(first, second, (q + i for q in quads for i in p)) for p in patterns)
        return builder.fadd(*picked)

    by_one = ((0, lanes, 1, lanes + 1), (2, lanes + 2, 3, lanes + 3))
    by_two = ((0, 1, lanes, lanes + 1), (2, 3, lanes + 2, lanes + 3))
    pairs = [merge(*rows[row : row + 2], *by_one) for row in range(0, len(rows), 2)]
    fours = [merge(*pairs[pair : pair + 2], *by_two) for pair in range(0, len(pairs), 2)]
    total, width = vectors.pick(fours[0], fours[-1], range(len(fours) * lanes)), lanes
    while (half := width // 2) >= REDUCED:
        lower = [four * width + i for four in range(len(fours)) for i in range(half)]
        halves = (vectors.pick(total, total, (i + shift for i in lower)) for shift in (0, half))
        total, width = builder.fadd(*halves), half
    return total
