"""What a program does with one token tile of a batch. `grouped_gemm.py` has the kernels.

A product is made of subtiles, which are runs of consecutive weight rows. The widest tiles are two
subtiles. They share the tokens' loads, and a group's unscaled result takes half as many registers
as it would for one subtile of twice the width.
"""

import triton
import triton.language as tl

from moe_kernels import tiles
from moe_kernels.gpu.arithmetic import activate, encode, open_gate
from moe_kernels.gpu.combine import applied_early
from moe_kernels.gpu.operands import Matrices, load_group, load_scale, row_pointers
from moe_kernels.gpu.table import TokenTile
from moe_kernels.gpu.weights import FormatConstants, Weights, add_product, finish_rows

MMA_ROWS = tl.constexpr(tiles.MMA_ROWS)


@triton.jit
def gate_and_up(
    x: Matrices,
    x_scale: tl.tensor,
    scale_strides: tl.tuple,
    token: tl.tensor,
    factor: tl.tensor,
    w13: Weights,
    descriptor: tl.tensor,
    expert: tl.tensor,
    feature: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    X_GROUP: tl.constexpr,
) -> tl.tensor:
    """The activated first product of the rows `token` of `x`, from `feature` on.

    `factor` is None, or has the routing weights that multiply the input.
    """
    TOKENS: tl.constexpr = token.shape[0]
    WIDTH: tl.constexpr = TILE.rows // 2
    GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
    starts = row_pointers(x, expert, token)
    scale_offsets = expert.to(tl.int64) * scale_strides[0] + token.to(tl.int64) * scale_strides[1]
    first_row = 2 * feature if LAYER.interleaved else feature
    second_row = first_row + (WIDTH if LAYER.interleaved else LAYER.intermediate)

    first, second = _start_subtile(w13, TOKENS, WIDTH), _start_subtile(w13, TOKENS, WIDTH)
    for group in tl.range(0, GROUPS, num_stages=TILE.stages):
        values = load_group(starts, x.stride, group, None, LAYER.hidden, LAYER.group)
        scale = None
        if x_scale is not None:
            index = group * LAYER.group // X_GROUP
            scale = load_scale(x_scale + scale_offsets, scale_strides[2], index, None)
        first = _add_group(first, values, scale, w13, descriptor, expert, first_row, group)
        if LAYER.gated:
            second = _add_group(second, values, scale, w13, descriptor, expert, second_row, group)

    first = _finish_subtile(first, w13, expert, first_row, TOKENS, factor)
    if LAYER.gated:
        second = _finish_subtile(second, w13, expert, second_row, TOKENS, factor)
    if not LAYER.gated:
        activated = open_gate(first, LAYER)
    elif LAYER.interleaved:  # each subtile has both rows of half of the features
        halves = tl.join(_activate_pairs(first, LAYER), _activate_pairs(second, LAYER))
        activated = tl.reshape(tl.permute(halves, (0, 2, 1)), (TOKENS, WIDTH))
    else:
        activated = activate(first, second, LAYER)
    if LAYER.intermediate % WIDTH != 0:
        exists = feature + tl.arange(0, WIDTH)[None, :] < LAYER.intermediate
        activated = tl.where(exists, activated, 0.0)
    return activated


@triton.jit
def store_inner(
    activated: tl.tensor,
    a2_scale: tl.tensor,
    inner: tl.tensor,
    inner_scale: tl.tensor,
    tile: TokenTile,
    feature: tl.tensor,
    LAYER: tl.constexpr,
) -> None:
    """Round the activated product as the down product takes it, and write it to the tile's rows."""
    TOKENS: tl.constexpr = activated.shape[0]
    WIDTH: tl.constexpr = activated.shape[1]
    tl.static_assert(WIDTH % LAYER.group == 0, "a scale needs all the values of its group")
    PER_TILE: tl.constexpr = WIDTH // LAYER.group
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    by_group = tl.reshape(activated, (TOKENS * PER_TILE, LAYER.group))
    values, scales = encode(by_group, a2_scale, inner.dtype.element_ty, LAYER)

    row = tl.arange(0, TOKENS)[:, None]
    features = feature + tl.arange(0, WIDTH)[None, :]
    targets = tile.first.to(tl.int64) + row
    tl.store(
        inner + targets * LAYER.intermediate + features,
        tl.reshape(values, (TOKENS, WIDTH)),
        (row < tile.count) & (features < LAYER.intermediate),
    )
    if inner_scale is not None:
        groups = feature // LAYER.group + tl.arange(0, PER_TILE)[None, :]
        tl.store(
            inner_scale + targets * GROUPS + groups,
            tl.reshape(scales, (TOKENS, PER_TILE)),
            (row < tile.count) & (groups < GROUPS),
        )


@triton.jit
def down_from_memory(
    inner: tl.tensor,
    inner_scale: tl.tensor,
    w2: Weights,
    descriptor: tl.tensor,
    tile: TokenTile,
    column: tl.tensor,
    factor: tl.tensor,
    targets: tl.tensor,
    stride: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Write `SPAN` weight tiles of the down product, from `column` on, to the rows at `targets`.

    `factor` is None, or has the routing weights of which `combine.py` wants some applied here.
    """
    TOKENS: tl.constexpr = targets.shape[0]
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    tl.static_assert(TILE.rows == WIDTH or TILE.rows == 2 * WIDTH, "a tile is one subtile or two")
    sources = (tile.first + held_rows(tile, TOKENS)).to(tl.int64)
    starts = inner + sources * LAYER.intermediate

    # One flat loop, so that the next weight tile's copies are in flight while this one is stored.
    left, right = _start_subtile(w2, TOKENS, WIDTH), _start_subtile(w2, TOKENS, WIDTH)
    for index in tl.range(0, SPAN * GROUPS, num_stages=TILE.stages):
        at, group = column + index // GROUPS * TILE.rows, index % GROUPS
        values = load_group(starts, 1, group, None, LAYER.intermediate, LAYER.group)
        scale = None
        if inner_scale is not None:
            scale = load_scale(inner_scale + sources * GROUPS, 1, group, None)
        left = _add_group(left, values, scale, w2, descriptor, tile.expert, at, group)
        if TILE.rows > WIDTH:
            right = _add_group(right, values, scale, w2, descriptor, tile.expert, at + WIDTH, group)
        if SPAN > 1 and group == GROUPS - 1:
            for subtile in tl.static_range(TILE.rows // WIDTH):
                total = right if subtile else left
                _store_outputs(total, w2, tile, at + subtile * WIDTH, factor, targets, stride)
            left, right = _start_subtile(w2, TOKENS, WIDTH), _start_subtile(w2, TOKENS, WIDTH)
    if SPAN == 1:
        for subtile in tl.static_range(TILE.rows // WIDTH):
            total = right if subtile else left
            _store_outputs(total, w2, tile, column + subtile * WIDTH, factor, targets, stride)


@triton.jit
def down_from_chip(
    inner: tl.tuple,
    w2: Weights,
    descriptor: tl.tensor,
    tile: TokenTile,
    factor: tl.tensor,
    targets: tl.tensor,
    stride: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the whole down product. `inner` has the values and the scales of each of its groups."""
    for column in tl.range(0, LAYER.hidden, TILE.rows, num_stages=TILE.stages):
        at = tl.cast(column, tl.int32)
        total = _start_subtile(w2, targets.shape[0], TILE.rows)
        for group in tl.static_range(len(inner)):
            values = inner[group][0]
            scale = inner[group][1] if LAYER.inner_scaled else None
            total = _add_group(total, values, scale, w2, descriptor, tile.expert, at, group)
        _store_outputs(total, w2, tile, at, factor, targets, stride)


@triton.jit
def held_rows(tile: TokenTile, TOKENS: tl.constexpr) -> tl.tensor:
    """The rows to load, counted from the tile's first. A short tile repeats its last."""
    return tl.minimum(tl.arange(0, TOKENS), tile.count - 1)


@triton.jit
def input_rows(
    order: tl.tensor,
    capacity: tl.tensor,
    tile: TokenTile,
    TOKENS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """The rows of `x` that a tile reads. In the batched layout they are among its expert's."""
    rows = tile.first + held_rows(tile, TOKENS)
    if order is None:
        tokens = rows - tile.expert * capacity
    else:
        tokens = tl.load(order + rows).to(tl.uint32) // TOP_K  # unsigned takes fewer instructions
    return tokens


@triton.jit
def output_rows(
    out: Matrices, capacity: tl.tensor, tile: TokenTile, TOKENS: tl.constexpr
) -> tl.tensor:
    """Where the tile's rows of `out` start. `capacity` is zero but for the batched layout."""
    rows = tile.first - tile.expert * capacity + tl.arange(0, TOKENS)
    return row_pointers(out, tile.expert, rows)


@triton.jit
def routing_weights(
    weights: tl.tensor, order: tl.tensor, tile: TokenTile, TOKENS: tl.constexpr
) -> tl.tensor:
    return tl.load(weights + tl.load(order + tile.first + held_rows(tile, TOKENS))).to(tl.float32)


@triton.constexpr_function
def _weights_first(tokens: int, format: FormatConstants) -> bool:
    """The matrix instruction's first axis is 64 long, and only that operand can be in registers."""
    return tokens < MMA_ROWS.value or format.group_size > 0


@triton.jit
def _start_subtile(weights: Weights, TOKENS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    WEIGHTS_FIRST: tl.constexpr = _weights_first(TOKENS, weights.format)
    return tl.zeros((WIDTH, TOKENS) if WEIGHTS_FIRST else (TOKENS, WIDTH), tl.float32)


@triton.jit
def _add_group(
    total: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    weights: Weights,
    descriptor: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    group: tl.tensor,
) -> tl.tensor:
    WEIGHTS_FIRST: tl.constexpr = _weights_first(x.shape[0], weights.format)
    return add_product(total, x, x_scale, weights, expert, first, group, WEIGHTS_FIRST, descriptor)


@triton.jit
def _finish_subtile(
    total: tl.tensor,
    weights: Weights,
    expert: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
    factor: tl.tensor = None,
) -> tl.tensor:
    """The finished sum, as [tokens, rows]."""
    WEIGHTS_FIRST: tl.constexpr = _weights_first(TOKENS, weights.format)
    total = finish_rows(total, weights, expert, first, WEIGHTS_FIRST, factor)
    return tl.trans(total) if WEIGHTS_FIRST else total


@triton.jit
def _activate_pairs(sums: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    first, second = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    return activate(first, second, LAYER)


@triton.jit
def _store_outputs(
    total: tl.tensor,
    w2: Weights,
    tile: TokenTile,
    first: tl.tensor,
    factor: tl.tensor,
    targets: tl.tensor,
    stride: tl.tensor,
) -> None:
    TOKENS: tl.constexpr = targets.shape[0]
    HIDDEN: tl.constexpr = w2.format.value.rows
    values = _finish_subtile(total, w2, tile.expert, first, TOKENS)
    if factor is not None:
        values *= tl.where(applied_early(factor), factor, 1.0)[:, None]
    columns = first + tl.arange(0, values.shape[1])[None, :]
    inside = tl.arange(0, TOKENS)[:, None] < tile.count
    if HIDDEN % (2 * values.shape[1]) != 0:
        inside &= columns < HIDDEN
    tl.store(targets[:, None] + columns.to(tl.int64) * stride, values, inside)
