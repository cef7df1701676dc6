"""Some rows of a weight matrix times some tokens, cut into tiles that suit the caches.

A token is a packed row: its values as operands, padded with zeros to whole groups, and then in FP8
a float32 scale for each group. A panel is the weight rows of one tile, up to `PANEL_COLUMNS` wide.
It stays in L1 while all the tokens pass it, and meanwhile the next is prefetched.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64, uint8
from torch import Tensor

from moe_kernels.cpu.native import LINE, native, native_for, pointer
from moe_kernels.cpu.tile import Tile, Variant, converter, prefetcher, step_of, tile_product
from moe_kernels.cpu.vectors import Kernel
from moe_kernels.formats import Scales
from moe_kernels.fp8 import cdiv

PANEL_COLUMNS = 2048
AHEAD = 16384  # bytes between a panel and what is prefetched while it is multiplied, at least
NEAR = 1024  # bytes by which a streaming row's prefetch leads it
PACKED_BYTES = 384 * 1024  # of the tokens that pass a panel, so that they stay in L2
FEWEST_TOKENS, MOST_TOKENS = 12, 192  # that pass a panel, if there are so many
ITEMS_PER_THREAD = 4  # at least, so that the threads finish together
STREAMING_ROWS = 4
MOST_ROWS = 512  # in one call of `multiply`
SUMS_STRIDE = 4 * MOST_ROWS + LINE  # with room for a last tile's repeated rows

# Strides are in bytes. Scales are float32, and lie as `scales.Scales` says.
MATRIX = np.dtype(
    [
        (name, int64)
        for name in (
            *("data", "expert_stride", "row_stride", "columns", "group"),
            *("scales", "scale_expert_stride", "scale_row_stride", "scale_stride"),
            *("scale_height", "up_row", "up_shift"),
        )
    ]
)


class Product(NamedTuple):
    """Native functions. See their definitions in `product_for`."""

    multiply: Any
    pack: Any


def matrix_fields(
    weights: Tensor, group: int, scales: Scales | None, up_row: int = 0
) -> tuple[int, ...]:
    """A `MATRIX` for [experts, rows, columns] with dense rows. The caller keeps it alive."""
    size, (expert_stride, row_stride, _) = weights.itemsize, weights.stride()
    fields = (weights.data_ptr(), expert_stride * size, row_stride * size, weights.shape[2], group)
    if scales is None:
        return (*fields, 0, 0, 0, 0, weights.shape[1], 0, 0)
    by_expert, by_row, by_group = scales.grid.stride()
    strides = (4 * by_expert, 4 * by_row, 4 * by_group if scales.grid.shape[2] > 1 else 0)
    return (*fields, scales.grid.data_ptr(), *strides, scales.height, up_row, scales.up_shift)


def packed_bytes(kernel: Kernel, columns: int) -> int:
    """The stride of packed rows: an odd number of lines, so that they spread over L1's sets."""
    groups = -(-columns // kernel.group)
    return (-(-groups * (kernel.group * kernel.operand_size + 4) // LINE) | 1) * LINE


def rows_per_item(rows: int, threads: int, multiple: int, matrices: int = 1) -> int:
    """Even shares of a matrix, small enough that each thread gets several of those of all."""
    wanted = 1 if threads == 1 else cdiv(threads * ITEMS_PER_THREAD, matrices)
    return cdiv(rows, max(wanted, cdiv(rows, MOST_ROWS)) * multiple) * multiple


@native
def tokens_per_pass(tokens: int, packed_stride: int) -> int:
    """Even shares of `tokens`, each for one call of `multiply`."""
    passes = -(-tokens // max(min(PACKED_BYTES // packed_stride, MOST_TOKENS), FEWEST_TOKENS))
    return -(-tokens // passes)


def panel_bytes(kernel: Kernel) -> int:
    """The scratch memory that `multiply` needs."""
    return (kernel.rows + 1) * (PANEL_COLUMNS * kernel.operand_size + LINE)


@functools.cache
def product_for(kernel: Kernel) -> Product:
    ROWS, TOKENS, GROUP, STEP = kernel.rows, kernel.tokens, kernel.group, kernel.step
    WEIGHT_SIZE, OPERAND_SIZE = kernel.dtype.itemsize, kernel.operand_size
    SCALED, DECODES = kernel.scaled, kernel.decodes
    PANEL_STRIDE = PANEL_COLUMNS * OPERAND_SIZE + LINE
    prefetch = prefetcher(kernel)
    decode, pack_steps = converter(kernel, weights=True), converter(kernel, weights=False)
    FEW = ROWS * TOKENS // STREAMING_ROWS
    few, many = Variant(STREAMING_ROWS, FEW, not DECODES, True), Variant(ROWS, TOKENS, True, False)
    for_few, for_many = tile_product(kernel, few), tile_product(kernel, many)
    FEW_STEP, MANY_STEP = (step_of(kernel, variant) * WEIGHT_SIZE for variant in (few, many))

    @native_for(kernel)
    def pack(values: int, scale: float32, packed: int, group: int, columns: int) -> None:
        """Put a group of rounded float32 `values`, and their scale, into a packed row."""
        pack_steps((values, packed + group * GROUP * OPERAND_SIZE, GROUP // STEP))
        if SCALED:
            pointer(packed + -(-columns // GROUP) * GROUP * OPERAND_SIZE, float32)[group] = scale

    @native_for(kernel)
    def decode_panel(weights: int, row_stride: int, rows: int, columns: int, panel: int) -> None:
        """A last, partial group goes through a copy, so that nothing is read past the row."""
        whole, spare = columns // GROUP * GROUP, panel + ROWS * PANEL_STRIDE
        for row in range(rows):
            source, target = weights + row * row_stride, panel + row * PANEL_STRIDE
            decode((source, target, whole // STEP))
            if whole < columns:
                rest = pointer(source + whole * WEIGHT_SIZE, uint8)
                for i in range(GROUP * WEIGHT_SIZE):
                    pointer(spare, uint8)[i] = 0
                for i in range((columns - whole) * WEIGHT_SIZE):
                    pointer(spare, uint8)[i] = rest[i]
                decode((spare, target + whole * OPERAND_SIZE, GROUP // STEP))

    @native_for(kernel)
    def multiply_block(
        weights: int,
        rows: int,
        matrix: Any,
        scales: int,
        inputs: int,
        tokens: int,
        sums: int,
        panel: int,
    ) -> None:
        """Rows that share their scales."""
        columns, row_stride = matrix.columns, matrix.row_stride
        # Few tokens are bound by memory, which is fastest when each row of a tile walks through a
        # long run of it. For more, weights are decoded once, and the next panel is prefetched.
        streaming = tokens <= FEW and columns % GROUP == 0
        copied = not streaming and (DECODES or columns % GROUP != 0)
        tile_rows, tile_tokens = (STREAMING_ROWS, FEW) if streaming else (ROWS, TOKENS)
        tiles, panels = -(-tokens // tile_tokens), -(-rows // tile_rows)
        spacing = panels if streaming else 1
        ahead_stride = -(-(FEW_STEP if streaming else ROWS * MANY_STEP) // tiles)
        for index in range(panels):
            row = index if streaming else index * ROWS
            last_row = min(tile_rows - 1, (rows - 1 - row) // spacing)
            if streaming and index == panels - 1:  # start the runs of the block that follows
                for run in range(STREAMING_ROWS):
                    for line in range(0, NEAR, LINE):
                        prefetch((weights + (rows + run * spacing) * row_stride + line,))
            ahead = weights + row * row_stride + max(ROWS * row_stride, AHEAD)
            for column in range(0, columns, PANEL_COLUMNS):
                width, group = min(PANEL_COLUMNS, columns - column), column // GROUP
                source = weights + row * row_stride + column * WEIGHT_SIZE
                stride = spacing * row_stride
                if copied:
                    decode_panel(source, stride, last_row + 1, width, panel)
                    source, stride = panel, PANEL_STRIDE
                if streaming:
                    ahead = NEAR
                for token in range(0, tokens, tile_tokens):
                    tile = Tile(
                        weights=source,
                        row_stride=stride,
                        last_row=last_row,
                        weight_scales=scales + group * matrix.scale_stride,
                        scale_stride=matrix.scale_stride,
                        inputs=inputs + 8 * token,
                        tokens=min(tile_tokens, tokens - token),
                        column=column,
                        groups=-(-width // GROUP),
                        group_columns=matrix.group,
                        input_scales=-(-columns // GROUP) * GROUP * OPERAND_SIZE + 4 * group,
                        sums=sums + token * SUMS_STRIDE + 4 * row,
                        sums_stride=SUMS_STRIDE,
                        spacing=4 * spacing,
                        ahead=ahead,
                        ahead_stride=ahead_stride,
                    )
                    ahead = for_few(tile) if streaming else for_many(tile)

    @native_for(kernel)
    def multiply(
        matrix: Any,
        expert: int,
        first: int,
        count: int,
        inputs: int,
        tokens: int,
        sums: int,
        panel: int,
    ) -> None:
        """Up to `MOST_ROWS` rows from `first` on, times the packed rows named at `inputs`.

        `sums` is float32 [tokens, rows], with `SUMS_STRIDE`.
        """
        by_row = SCALED and matrix.scale_height == 1 and matrix.scale_stride == 0
        scales = matrix.scales + expert * matrix.scale_expert_stride
        one = panel + (ROWS + 1) * PANEL_STRIDE - 4
        pointer(one, float32)[0] = 1
        row = first
        while row < first + count:
            rows, block_scales = first + count - row, one
            if SCALED and not by_row:
                shifted = row + (matrix.up_shift if row >= matrix.up_row else 0)
                block, within = divmod(shifted, matrix.scale_height)
                rows = min(rows, matrix.scale_height - within)
                block_scales = scales + block * matrix.scale_row_stride
            weights = matrix.data + expert * matrix.expert_stride + row * matrix.row_stride
            target = sums + 4 * (row - first)
            multiply_block(weights, rows, matrix, block_scales, inputs, tokens, target, panel)
            row += rows
        if by_row:
            for token in range(tokens):
                for i in range(count):
                    scale = pointer(scales + (first + i) * matrix.scale_row_stride, float32)[0]
                    pointer(sums + token * SUMS_STRIDE, float32)[i] *= scale

    return Product(multiply, pack)
