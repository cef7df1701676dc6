"""Some rows of a weight matrix times some tokens, cut into tiles that suit the caches.

A token is a packed row: its values as operands, padded with zeros to whole groups, and then in FP8
a float32 scale for each group. A panel is the weight rows of one tile, up to `SPAN_BYTES` wide.
It stays in L1 while all the tokens pass it, and meanwhile a later one is prefetched.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32, int64, uint8
from torch import Tensor

from moe_kernels.cpu import intrinsics
from moe_kernels.cpu.arithmetic import (
    ONE,
    TYPE_CODES,
    add_row,
    fill_row,
    multiply_rows,
    read_row,
    scale_row,
    size_of,
)
from moe_kernels.cpu.intrinsics import LEADS, RUNS, Panel, Runs
from moe_kernels.cpu.native import LINE, native, native_for, pointer
from moe_kernels.cpu.plan import At, Field
from moe_kernels.cpu.tile import Grid, Tokens
from moe_kernels.cpu.vectors import SPAN_BYTES, Kernel, Vectors
from moe_kernels.formats import Format, Weights, four_bit
from moe_kernels.fp8 import cdiv

PANEL_STRIDE = SPAN_BYTES + LINE  # between decoded rows, so that they spread over L1's sets
WIDEST_UNIT = 128  # columns; every kernel's `unit` divides it
AHEAD = 12288  # bytes between a panel and the one that is prefetched meanwhile, at least
PACKED_BYTES = 384 * 1024  # of the tokens that pass a panel, so that they stay in L2
MOST_TOKENS = 192  # that pass a panel
ITEMS_PER_THREAD = 4  # at least, so that the threads finish together
L1_WAY = 4096  # bytes after which addresses fall into the same set of L1 again
STREAMING_TOKENS = 6  # in one tile, at most
MOST_SUMS = 2**17  # rows times tokens in an item, so that they stay in L2
ITEM_ROWS = (512, 8192)  # the least and the most that `MOST_SUMS` may limit an item to
_ONE = torch.ones(1, dtype=torch.float32, device="cpu")

# Strides are in bytes. `Grid` describes the scales that change along a row. The outer scales are
# the others, which multiply whole sums: float32, one for each `outer_height` rows.
MATRIX = np.dtype(
    [
        (name, int64)
        for name in (
            *("data", "expert_stride", "row_stride", "rows", "columns", "group"),
            *("scales", "scale_expert_stride", "scale_row_stride", "group_stride"),
            *("scale_height", "up_row", "up_shift"),
            *("zero_points", "zero_expert_stride", "zero_row_stride", "tables"),
            *("outer", "outer_expert_stride", "outer_height", "bias", "bias_type"),
        )
    ]
)


class Work(NamedTuple):
    """The arguments of `multiply`."""

    expert: int
    first: int  # row
    rows: int
    inputs: int  # the address of an array with the address of each token's packed row
    tokens: int
    sums: int  # float32 [tokens, rows]
    sums_stride: int
    panel: int  # scratch memory of `panel_bytes`
    following: int  # the address of the weights that will be multiplied next


class Product(NamedTuple):
    """Native functions. See their definitions in `product_for`."""

    multiply: Any
    pack: Any
    pack_row: Any


def matrix_fields(
    name: str, format: Format, weights: Weights, kernel: Kernel, bias: Tensor | None = None
) -> tuple[Field, ...]:
    """A `MATRIX` for the argument `name`, whose rows are dense.

    The other tensors are contiguous. Scales are float32, but for those of 4-bit groups.
    """
    values, scales = weights.values, format.scales(name, weights)
    rows, columns = values.shape[1], format.columns(values)
    grid: tuple[Field, ...] = (_ONE.data_ptr(), 0, 0, 0, rows, 0, 0)
    outer: tuple[Field, ...] = (0, 0, 0)
    if scales is not None and (format.block_shape or not format.quantizes_activations):
        shifts = (scales.height, rows // 2, scales.up_shift)
        grid = (At(f"{name}_scale"), *_strides(scales.grid), *shifts)
    elif scales is not None:
        outer = (At(f"{name}_scale"), _strides(scales.grid)[0], scales.height)
    if (scale := weights.global_scale) is not None:
        outer = (At(f"{name}_global_scale"), _strides(scale)[0], rows // scale[0].numel())
    zeros = weights.zero_point
    tables = four_bit.tables(kernel).data_ptr() if four_bit.uses_tables(kernel) else 0  # they stay
    fields: list[Field] = [At(name), *_strides(values)[:2], rows, columns, kernel.group, *grid]
    fields += [0, 0, 0] if zeros is None else [At(f"{name}_zero_point"), *_strides(zeros)[:2]]
    fields += [tables, *outer]
    fields += [0, 0] if bias is None else [At(f"{name}_bias"), TYPE_CODES[bias.dtype]]
    return tuple(fields)


def _strides(tensor: Tensor) -> list[int]:
    return [stride * tensor.itemsize for stride in tensor.stride()]


def packed_bytes(kernel: Kernel, columns: int) -> int:
    """The stride of packed rows: an odd number of lines, so that they spread over L1's sets."""
    groups = cdiv(columns, kernel.group)
    return (cdiv(groups * (kernel.group * kernel.operand_size + 4), LINE) | 1) * LINE


def sums_bytes(rows: int) -> int:
    """The stride of sums, likewise. It leaves room for a last tile's or a last group's padding."""
    return (cdiv(4 * (rows + WIDEST_UNIT), LINE) | 1) * LINE


def rows_per_item(rows: int, tokens: int, threads: int, multiple: int, matrices: int = 1) -> int:
    """Even shares of a matrix, small enough that each thread gets several of those of all.

    Otherwise they are as large as the sums allow, because memory is fastest in long runs.
    """
    wanted = 1 if threads == 1 else cdiv(threads * ITEMS_PER_THREAD, matrices)
    most = min(max(MOST_SUMS // tokens, ITEM_ROWS[0]), ITEM_ROWS[1])
    return cdiv(rows, max(wanted, cdiv(rows, most)) * multiple) * multiple


def most_per_pass(tokens: int, packed_stride: int) -> int:
    """The most tokens in one call of `multiply`."""
    return min(PACKED_BYTES // min(packed_stride, SPAN_BYTES), MOST_TOKENS, tokens)


@native
def even_share(total: int, most: int) -> int:
    return -(-total // -(-total // most))


def panel_bytes(kernel: Kernel) -> int:
    """The scratch memory that `multiply` needs: a panel, a spare row, and the tiles' offsets."""
    return (kernel.rows + 2) * PANEL_STRIDE


@native
def address_of_row(matrix: Any, expert: int, row: int) -> int:
    return matrix.data + expert * matrix.expert_stride + row * matrix.row_stride


@native
def add_bias(matrix: Any, work: Work, spare: int) -> None:
    """`spare` is room for one more row of sums."""
    if matrix.bias:
        source = matrix.bias + (work.expert * matrix.rows + work.first) * size_of(matrix.bias_type)
        read_row(source, matrix.bias_type, spare, work.rows)
        for token in range(work.tokens):
            add_row(spare, float32(1), work.sums + token * work.sums_stride, work.rows)


@native
def _apply_outer_scales(matrix: Any, work: Work) -> None:
    scales, height = matrix.outer + work.expert * matrix.outer_expert_stride, matrix.outer_height
    for token in range(work.tokens):
        sums, stop = work.sums + token * work.sums_stride, work.first + work.rows
        if height == 1:
            multiply_rows(scales + 4 * work.first, sums, work.rows)
            continue
        for block in range(work.first // height, -(-stop // height)):
            first, last = max(block * height, work.first), min(block * height + height, stop)
            scale = pointer(scales, float32)[block]
            scale_row(sums + 4 * (first - work.first), scale, last - first)


@native
def _grid_of(matrix: Any, expert: int) -> Grid:
    return Grid(
        matrix.scales + expert * matrix.scale_expert_stride,
        matrix.scale_row_stride,
        matrix.scale_height,
        matrix.up_row,
        matrix.up_shift,
        matrix.group_stride,
        matrix.zero_points + expert * matrix.zero_expert_stride,
        matrix.zero_row_stride,
        matrix.tables,
    )


@functools.cache
def product_for(kernel: Kernel) -> Product:
    ROWS, TOKENS, GROUP, UNIT = kernel.rows, kernel.tokens, kernel.group, kernel.unit
    BITS, OPERAND_SIZE = kernel.format.bits, kernel.operand_size
    SCALED, DECODES = kernel.scaled, kernel.decodes
    SCALE_FACTOR = float32(kernel.format.factors(kernel)[1])
    PANEL_UNITS = SPAN_BYTES // OPERAND_SIZE // WIDEST_UNIT
    TURN_BYTES = intrinsics.operand_columns(kernel) * BITS // 8
    FEW, NEAR = min(ROWS * TOKENS // RUNS, STREAMING_TOKENS), LEADS[BITS]
    PREFETCHES = cdiv(ROWS, cdiv(FEW + 1, TOKENS))  # so that the fewest tiles cover a panel
    make = functools.partial(intrinsics.intrinsic_of, kernel)
    prefetch, decode, pack_group = map(make, (Vectors.prefetch, intrinsics.decode, intrinsics.pack))
    for_few = make(functools.partial(intrinsics.stream, FEW))
    for_many = make(functools.partial(intrinsics.pass_panel, PREFETCHES))

    @native_for(kernel)
    def tokens_of(matrix: Any, work: Work, row: int) -> Tokens:
        return Tokens(
            inputs=work.inputs,
            number=work.tokens,
            input_scales=-(-matrix.columns // GROUP) * GROUP * OPERAND_SIZE,
            group_columns=matrix.group,
            sums=work.sums + 4 * row,
            sums_stride=work.sums_stride,
        )

    @native_for(kernel)
    def pack(values: int, scale: float32, packed: int, group: int, columns: int) -> None:
        """Put a group of rounded float32 `values`, and their scale, into a packed row."""
        pack_group(values, packed + group * GROUP * OPERAND_SIZE)
        if SCALED:
            scales = packed + -(-columns // GROUP) * GROUP * OPERAND_SIZE
            pointer(scales, float32)[group] = scale * SCALE_FACTOR

    @native_for(kernel)
    def pack_row(values: int, columns: int, packed: int) -> None:
        """A whole row that needs no scales. `values` has room for a last group's padding."""
        fill_row(values + 4 * columns, 0, -columns % GROUP)
        for column in range(0, columns, GROUP):
            pack(values + 4 * column, ONE, packed, column // GROUP, columns)

    @native_for(kernel, forceinline=True)
    def decode_row(
        source: int, row: int, column: int, width: int, target: int, spare: int, grid: Grid
    ) -> None:
        """A last, partial unit goes through a copy, so that nothing is read past the row."""
        whole = width // UNIT * UNIT
        decode((source, row, column, whole, target), grid)
        if whole < width:
            rest = pointer(source + whole * BITS // 8, uint8)
            for i in range(UNIT * BITS // 8):
                pointer(spare, uint8)[i] = rest[i] if i < (width - whole) * BITS // 8 else 0
            decode((spare, row, column + whole, int64(UNIT), target + whole * OPERAND_SIZE), grid)

    @native_for(kernel)
    def stream(matrix: Any, work: Work, span: int) -> None:
        """Few tokens wait for memory, which is fastest when each row walks through a long run."""
        weights = address_of_row(matrix, work.expert, work.first)
        runs = Runs(weights, matrix.row_stride, work.first, work.rows, matrix.columns, span)
        for_few(runs, tokens_of(matrix, work, 0), _grid_of(matrix, work.expert))
        run_bytes = -(-work.rows // RUNS) * matrix.row_stride
        for line in range(0, NEAR, LINE):  # start the runs that follow
            for run in range(RUNS):
                prefetch(work.following + run * run_bytes + line)

    @native_for(kernel)
    def share_prefetches(offsets: int, tiles: int, width: int, row_stride: int) -> tuple[int, int]:
        """Write where each tile starts. Returns `Panel.ahead_stride` and `Panel.ahead_gap`."""
        if tiles > ROWS and width == row_stride:  # one run of memory, which all share evenly
            for tile in range(tiles):
                pointer(offsets, int64)[tile] = tile * ROWS * width // tiles
            return -(-TURN_BYTES * ROWS // tiles), 0
        # Either each tile prefetches several rows, or several share one row.
        together, sharing = -(-ROWS // tiles), max(tiles // ROWS, 1)
        for tile in range(tiles):
            row = min(tile // sharing * min(together, PREFETCHES), ROWS - 1)
            pointer(offsets, int64)[tile] = row * row_stride + tile % sharing * -(-width // sharing)
        return -(-TURN_BYTES // sharing), row_stride if together > 1 else 0

    @native_for(kernel)
    def pass_panels(matrix: Any, work: Work, start: int, stop: int, span: int) -> None:
        """More tokens pass each panel of these columns, which is decoded once for all of them."""
        grid, row_stride = _grid_of(matrix, work.expert), matrix.row_stride
        weights = address_of_row(matrix, work.expert, work.first) + start * BITS // 8
        span_bytes = min(span, stop - start) * BITS // 8
        spans = 1 if DECODES else -(-(stop - start) // span)
        following = weights + spans * span_bytes if stop < matrix.columns else work.following
        lead, offsets = -(-AHEAD // (ROWS * span_bytes)), work.panel + (ROWS + 1) * PANEL_STRIDE
        tiles = -(-work.tokens // TOKENS)
        turn_bytes, gap = share_prefetches(offsets, tiles, span_bytes, row_stride)
        row, part = 0, 0
        while row < work.rows:
            column = start + part * span
            rows, width, scales = min(ROWS, work.rows - row), min(span, stop - column), grid.scales
            if SCALED:  # a tile's rows share their scales
                number = work.first + row
                number += matrix.up_shift if number >= matrix.up_row else 0
                block, within = divmod(number, matrix.scale_height)
                scales += block * grid.row_stride + column // GROUP * grid.group_stride
                rows = min(rows, matrix.scale_height - within)
                if matrix.up_shift and work.first + row < matrix.up_row:
                    rows = min(rows, matrix.up_row - work.first - row)
            source, stride = weights + row * row_stride + part * span_bytes, row_stride
            if DECODES or width % UNIT:
                spare = work.panel + ROWS * PANEL_STRIDE
                for i in range(rows):
                    target, number = work.panel + i * PANEL_STRIDE, work.first + row + i
                    decode_row(source + i * stride, number, column, width, target, spare, grid)
                source, stride = work.panel, PANEL_STRIDE
            down, across = divmod(part + lead, spans)
            later = weights + (row + down * ROWS) * row_stride
            if row + down * ROWS >= work.rows:
                later = following + (row + down * ROWS - work.rows) * row_stride
            panel = Panel(
                weights=source,
                row_stride=stride,
                last_row=rows - 1,
                column=column,
                width=-(-width // UNIT) * UNIT,
                scales=scales,
                later=later + across * span_bytes,
                offsets=offsets,
                ahead_stride=turn_bytes,
                ahead_gap=gap,
            )
            for_many(panel, tokens_of(matrix, work, row), grid)
            row, part = (row, part + 1) if part + 1 < spans else (row + rows, 0)

    @native_for(kernel)
    def multiply(matrix: Any, work: Work) -> None:
        """Both ways cut a row into the same spans of columns, and so give the same bits."""
        span = even_share(-(-matrix.columns // WIDEST_UNIT), PANEL_UNITS) * WIDEST_UNIT
        if work.tokens <= FEW and matrix.columns % UNIT == 0:
            stream(matrix, work, span)
        else:
            # Rows that lie whole ways apart share their sets of L1, and prefetching the panel below
            # would evict them. The panel beside them has the other sets, so it comes next.
            band = span if DECODES or matrix.row_stride % L1_WAY else 2 * span
            for start in range(0, matrix.columns, band):
                pass_panels(matrix, work, start, min(start + band, matrix.columns), span)
        if matrix.outer:
            _apply_outer_scales(matrix, work)

    return Product(multiply, pack, pack_row)
