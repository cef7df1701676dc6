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
from moe_kernels.cpu.vectors import FLOAT, I32, I64, Kernel, Row, Vectors

REDUCED = 4  # rows whose sums are added across the lanes together
UNROLLED_TOKENS = 3  # up to so many, counting instructions matters
SCALES_AHEAD = 256  # bytes by which the prefetch of a row's scales leads them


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


class Tile(NamedTuple):
    """Addresses and strides are in bytes."""

    weights: Any  # the first row's first column
    row_stride: Any
    row: Any  # the first, in the matrix
    spacing: Any  # from each of the tile's rows to the next
    last_row: Any  # counted from the first; rows of the tile that would lie past it repeat it
    column: Any  # the first
    width: Any
    group_columns: Any  # not a constant, or LLVM would unroll float32's long loop, and spill
    scales: Any  # in FP8, the first of those that a tile of neighbouring rows shares
    inputs: Any  # an array with the address of each token's packed row
    tokens: Any
    input_scales: Any  # where a packed row's scales start
    sums: Any  # [tokens, rows], added to unless `column` is zero
    sums_stride: Any
    ahead: Any  # the first address to prefetch
    ahead_stride: Any  # from each turn of the loop to the next
    ahead_gap: Any  # between the addresses of one turn


class Variant(NamedTuple):
    """
    Attributes:
        rows, tokens: The most that a tile has.
        streaming: The tile's rows are far apart. It decodes them itself, and prefetches each
            `ahead` bytes before it. Otherwise they are neighbours, and are operands already.
        prefetches: The rows of a later panel that a tile which is not streaming can prefetch.
    """

    rows: int
    tokens: int
    streaming: bool
    prefetches: int = 0


def tile_product(kernel: Kernel, variant: Variant) -> Any:
    """A Numba intrinsic that takes a `Tile` and a `Grid`."""
    return _intrinsic(kernel, partial(emit_tile, variant))


def emit_tile(variant: Variant, vectors: Vectors, *fields: Any) -> None:
    builder, count = vectors.builder, len(Tile._fields)
    tile, grid = Tile(*fields[:count]), Grid(*fields[count:])
    done = builder.append_basic_block()
    switch = builder.switch(tile.tokens, done)
    for tokens in range(1, variant.tokens + 1):
        switch.add_case(I64(tokens), case := builder.append_basic_block())
        builder.position_at_end(case)
        _multiply(vectors, tile, grid, variant._replace(tokens=tokens))
        builder.branch(done)
    builder.position_at_end(done)


def operand_columns(kernel: Kernel) -> int:
    return 4 * kernel.lanes // kernel.operand_size


def decoder(kernel: Kernel) -> Any:
    """A Numba intrinsic that turns some weights of one row into operands.

    It takes (address, row, column, count, target) and a `Grid`.
    """

    def emit(vectors: Vectors, *fields: Any) -> None:
        values, number, column, width, target = fields[:5]
        row = _locate(vectors, Grid(*fields[5:]), values, number, column)
        with cgutils.for_range(vectors.builder, _divide(vectors, width, kernel.turn)) as loop:
            steps = kernel.format.decode(vectors, _advance(vectors, row, loop.index))
            place = vectors.offset(target, loop.index, kernel.turn * kernel.operand_size)
            vectors.store_operands(place, [operand for step in steps for operand in step])

    return _intrinsic(kernel, emit)


def packer(kernel: Kernel) -> Any:
    """A Numba intrinsic that packs a group of float32, from (source,) to (target,)."""

    def emit(vectors: Vectors, source: Any, target: Any) -> None:
        for column in range(0, kernel.group, kernel.step):
            operands = vectors.pack(vectors.offset(source, column, 4))
            vectors.store_operands(vectors.offset(target, column, kernel.operand_size), operands)

    return _intrinsic(kernel, emit)


def prefetcher(kernel: Kernel) -> Any:
    """A Numba intrinsic that takes (address,) and ()."""
    return _intrinsic(kernel, Vectors.prefetch)


def _intrinsic(kernel: Kernel, emit: Callable[..., None]) -> Any:
    """It takes two tuples of integers, and `emit` gets the fields of both."""

    @intrinsic
    def function(_: Any, first: Any, second: Any) -> Any:
        def build(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
            fields = (field for part in arguments for field in cgutils.unpack_tuple(builder, part))
            emit(Vectors(builder, kernel), *fields)

        return (types.void(first, second), build) if {*first, *second} == {types.int64} else None

    return function


def _locate(vectors: Vectors, grid: Grid, values: Any, number: Any, column: Any) -> Row:
    """The row of this number, from `column` on. `values` is that column's address."""
    builder, kernel = vectors.builder, vectors.kernel
    if kernel.scaled:
        shift = builder.select(builder.icmp_signed("<", number, grid.up_row), I64(0), grid.up_shift)
        shifted, height = (builder.trunc(n, I32) for n in (builder.add(number, shift), grid.height))
        block = builder.zext(builder.udiv(shifted, height), I64)
        first = vectors.offset(grid.scales, block, grid.row_stride)
        group = _divide(vectors, column, kernel.group)
        return Row(values, vectors.offset(first, group, grid.group_stride))
    if not kernel.weight_group:
        return Row(values)
    group = _divide(vectors, column, kernel.weight_group)
    scales = vectors.offset(grid.scales, number, grid.row_stride)
    zero_points = vectors.offset(
        grid.zero_points, _divide(vectors, number, 2), grid.zero_row_stride
    )
    row = Row(
        values,
        vectors.offset(scales, group, kernel.scale_dtype.itemsize),
        vectors.offset(zero_points, group),
        builder.mul(builder.and_(number, I64(1)), I64(4)),
        grid.tables,
    )
    # There are too few of these for the CPU to notice that they are read in order.
    vectors.prefetch(vectors.offset(row.scale, SCALES_AHEAD))
    if "zero_point" in kernel.format.parts:
        vectors.prefetch(vectors.offset(row.zero_point, SCALES_AHEAD))
    return row


def _advance(vectors: Vectors, row: Row, turns: Any) -> Row:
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
    )


def _multiply(vectors: Vectors, tile: Tile, grid: Grid, variant: Variant) -> None:
    builder, kernel, size = vectors.builder, vectors.kernel, vectors.kernel.operand_size
    step = kernel.step if variant.streaming else operand_columns(kernel)
    turn = kernel.turn if variant.streaming else step
    spaced = (builder.mul(I64(row), tile.spacing) for row in range(variant.rows))
    numbers = [_smaller(builder, number, tile.last_row) for number in spaced]
    rows = [Row(vectors.offset(tile.weights, number, tile.row_stride)) for number in numbers]
    if variant.streaming:
        places = (builder.add(tile.row, number) for number in numbers)
        rows = [
            _locate(vectors, grid, row.values, place, tile.column)
            for row, place in zip(rows, places, strict=True)
        ]
    else:
        rows = [row._replace(scale=tile.scales) for row in rows]
    packed = [vectors.load(vectors.offset(tile.inputs, i, 8), I64) for i in range(variant.tokens)]
    inputs = [vectors.offset(row, tile.column, size) for row in packed]

    def zeros() -> list[list[Any]]:
        zero = vectors.sums(None)
        return [[cgutils.alloca_once_value(builder, zero) for _ in rows] for _ in inputs]

    def steps_of(row: Row, index: Any) -> Any:
        if variant.streaming:
            return kernel.format.decode(vectors, _advance(vectors, row, index))
        return iter([vectors.operands(vectors.offset(row.values, index, turn * size), step)])

    def add_turn(sums: list[list[Any]], index: Any) -> None:
        weights = [steps_of(row, index) for row in rows]
        for column in range(0, turn, step):
            place = vectors.offset(I64(column * size), index, turn * size)
            x = [vectors.operands(builder.add(at, place), step) for at in inputs]
            for row, w in enumerate(map(next, weights)):
                for parts, of_token in zip(x, sums, strict=True):
                    total = builder.load(of_token[row])
                    for left, right in zip(w, parts, strict=True):
                        total = vectors.multiply_add(left, right, total)
                    builder.store(total, of_token[row])

    def prefetch(index: Any) -> None:
        if variant.streaming:
            places = [builder.add(_advance(vectors, r, index).values, tile.ahead) for r in rows]
        else:
            ahead = vectors.offset(tile.ahead, index, tile.ahead_stride)
            places = [vectors.offset(ahead, i, tile.ahead_gap) for i in range(variant.prefetches)]
        for place in places:
            vectors.prefetch(place)

    in_a_line = max(8 * LINE // (turn * kernel.format.bits), 1)  # turns, of the stored weights

    def add_run(sums: list[list[Any]], number: Any, turns: int) -> None:
        """The run of this number, unrolled: loops this short cost as much as their products."""
        for later in range(turns):
            add_turn(sums, index := vectors.offset(I64(later), number, turns))
            if later % in_a_line == 0:
                prefetch(index)

    def add_runs(sums: list[list[Any]], start: Any, stop: Any, turns: int = 1) -> None:
        with cgutils.for_range(builder, stop, start) as loop:
            add_run(sums, loop.index, turns)

    totals = zeros()
    if not kernel.scaled:
        turns, done = _divide(vectors, tile.width, turn), I64(0)
        if kernel.dot and in_a_line > 1 and variant.tokens <= UNROLLED_TOKENS:
            add_runs(totals, done, lines := _divide(vectors, turns, in_a_line), in_a_line)
            done = builder.mul(lines, I64(in_a_line))
        add_runs(totals, done, turns)
    else:  # a fresh sum for each group, which is then scaled and added to the total
        turns = _divide(vectors, tile.group_columns, turn)
        with cgutils.for_range(builder, _divide(vectors, tile.width, kernel.group)) as group:
            sums = zeros()
            if kernel.dot:
                add_run(sums, group.index, kernel.group // turn)
            else:
                start = builder.mul(group.index, turns)
                add_runs(sums, start, builder.add(start, turns))
            places = (vectors.offset(row.scale, group.index, grid.group_stride) for row in rows)
            of_rows = [vectors.splat(vectors.load(at, FLOAT), kernel.lanes) for at in places]
            for row, fresh, kept in zip(packed, sums, totals, strict=True):
                at = vectors.offset(builder.add(row, tile.input_scales), group.index, 4)
                of_input = vectors.splat(vectors.load(at, FLOAT), kernel.lanes)
                for value, of_row, total in zip(fresh, of_rows, kept, strict=True):
                    scale = builder.fmul(of_row, of_input)
                    added = vectors.multiply_add(builder.load(value), scale, builder.load(total))
                    builder.store(added, total)

    for token, kept in enumerate(totals):
        sums = _add_lanes(vectors, [builder.load(total) for total in kept])
        _store(
            vectors,
            tile,
            variant,
            numbers,
            vectors.offset(tile.sums, token, tile.sums_stride),
            sums,
        )


def _store(
    vectors: Vectors, tile: Tile, variant: Variant, numbers: list[Any], target: Any, sums: Any
) -> None:
    """Write or add one token's sums. Rows past a tile's last write garbage that is never read."""
    builder = vectors.builder
    if variant.streaming:
        places = (vectors.offset(target, number, 4) for number in numbers)
        results = [(at, builder.extract_element(sums, I64(i))) for i, at in enumerate(places)]
    else:
        if vectors.kernel.scaled:  # a tile may end with its block, where the next one's sums start
            last = vectors.splat(builder.trunc(tile.last_row, I32), variant.rows)
            real = builder.icmp_signed("<=", last.type(list(range(variant.rows))), last)
            sums = builder.select(real, sums, sums.type(None))
        results = [(target, sums)]
    # All loads come first, because repeated rows share a place.
    is_first = builder.icmp_signed("==", tile.column, I64(0))
    added = [builder.fadd(value, vectors.load(at, value.type)) for at, value in results]
    for (at, value), total in zip(results, added, strict=True):
        vectors.store(at, builder.select(is_first, value, total))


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


def _divide(vectors: Vectors, number: Any, by: int) -> Any:
    return vectors.builder.udiv(number, I64(by))


def _smaller(builder: ir.IRBuilder, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_signed("<", first, second), first, second)
