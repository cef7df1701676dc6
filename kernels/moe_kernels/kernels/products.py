"""A batch's two grouped products, as persistent kernels.

Rows are grouped by expert, `counts[e]` to each, with no padding in between. With an `order`, row r
is the pair `order[r]`. Without one, the tensors are [experts, capacity, hidden].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.kernels.arithmetic import accumulate, activate, encode
from moe_kernels.kernels.combine import weight_before_rounding
from moe_kernels.kernels.launch import begin, launch, my_items, next_power_of_two
from moe_kernels.kernels.operands import (
    INPUT_SCALE_ARGUMENTS,
    Matrices,
    Weights,
    input_scale_arguments,
    layer_of,
    load_group,
    load_scale,
    matrices,
    row_pointers,
    weight_scale,
    weights_of,
)

MMA_ROWS = tl.constexpr(tiles.MMA_ROWS)
BAND = tl.constexpr(8)  # token tiles that sweep the weights together, to share them in L2
STEPS_PER_ITEM = 16


def gate_up(
    x: Tensor,
    x_scale: Tensor | None,
    counts: Tensor,
    order: Tensor | None,
    top_k: int,
    experts: Experts,
    tile: tiles.Tile,
) -> tuple[Tensor, Tensor | None]:
    """The activated first product in the weights' type, and its scales if it has any."""
    layer = layer_of(experts)
    rows = x.shape[0] * x.shape[1] if order is None else len(order)
    inner = x.new_empty((rows, layer.intermediate), dtype=experts.w2.dtype)
    inner_scale = None
    if layer.inner_scaled:
        groups = cdiv(layer.intermediate, layer.group)
        inner_scale = x.new_empty((rows, groups), dtype=torch.float32)
    x_group, scales = input_scale_arguments(x, x_scale, experts)
    launch(
        gate_up_kernel,
        (tiles.machine_of(x.device).sms * tile.occupancy,),
        x.device,
        *(matrices(x), *scales, weights_of(experts, "w13"), experts.a2_scale, inner, inner_scale),
        *(counts, len(counts), x.shape[1] if order is None else rows, order),
        *(layer, tile, next_power_of_two(len(counts)), top_k, x_group),
        num_warps=tile.warps,
    )
    return inner, inner_scale


def down(
    inner: Tensor,
    inner_scale: Tensor | None,
    counts: Tensor,
    order: Tensor | None,
    weights: Tensor | None,
    experts: Experts,
    out: Tensor,
    tile: tiles.Tile,
) -> None:
    """Write the second product to `out`: [pairs, hidden], or [experts, capacity, hidden]."""
    # A narrow shard has too few steps to fill a pipeline, so an item spans several weight tiles.
    row_tiles = cdiv(experts.hidden, tile.rows)
    most = max(1, STEPS_PER_ITEM // cdiv(experts.intermediate, experts.group))
    span = max(span for span in range(1, most + 1) if row_tiles % span == 0)
    launch(
        down_kernel,
        (tiles.machine_of(out.device).sms * tile.occupancy,),
        out.device,
        *(inner, inner_scale, weights_of(experts, "w2"), weights, matrices(out)),
        *(counts, len(counts), out.shape[-2], order),
        *(layer_of(experts), tile, next_power_of_two(len(counts)), span),
        num_warps=tile.warps,
    )


@triton.jit(
    do_not_specialize=[*INPUT_SCALE_ARGUMENTS, "a2_scale", "counts", "num_local", "capacity"]
)
def gate_up_kernel(
    x: Matrices,
    x_scale: tl.tensor,
    scale_expert_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    w13: Weights,
    a2_scale: tl.tensor,
    inner: tl.tensor,
    inner_scale: tl.tensor,
    counts: tl.tensor,
    num_local: tl.tensor,
    capacity: tl.tensor,
    order: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    TOP_K: tl.constexpr,
    X_GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile holds the gate and up rows of the same features, so it can activate and quantize."""
    begin(PDL)
    FEATURES: tl.constexpr = TILE.rows // 2
    TILES: tl.constexpr = (LAYER.intermediate + FEATURES - 1) // FEATURES
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    PER_TILE: tl.constexpr = FEATURES // LAYER.group
    sizes, ends, token_tiles = _cut(counts, num_local, capacity, TILE.tokens, BINS)
    start, stop, step = my_items(token_tiles * TILES)
    for item in range(start, stop, step):
        token_tile, tile = _swizzle(item, token_tiles, TILES)
        expert, base, rows, present = _locate(sizes, ends, token_tile, TILE.tokens)
        tokens = rows if order is None else tl.load(order + base + rows, present, other=0) // TOP_K
        scale_offsets = expert.to(tl.int64) * scale_expert_stride
        scale_offsets += tokens.to(tl.int64) * scale_row_stride
        feature = tile * FEATURES
        gate, up = _two_products(
            row_pointers(x, expert, tokens), x.stride, x_scale, scale_offsets, scale_stride,
            present, w13, expert, feature, LAYER.intermediate, LAYER, TILE, X_GROUP,
        )  # fmt: skip

        features = feature + tl.arange(0, FEATURES)[None, :]
        values = activate(gate, up, LAYER)
        if LAYER.intermediate % FEATURES != 0:
            values = tl.where(features < LAYER.intermediate, values, 0.0)
        values = tl.reshape(values, (TILE.tokens * PER_TILE, LAYER.group))
        values, scale = encode(values, a2_scale, inner.dtype.element_ty, LAYER)
        targets = (base + rows).to(tl.int64)[:, None]
        tl.store(
            inner + targets * LAYER.intermediate + features,
            tl.reshape(values, (TILE.tokens, FEATURES)),
            present[:, None] & (features < LAYER.intermediate),
        )
        if inner_scale is not None:
            groups = tile * PER_TILE + tl.arange(0, PER_TILE)[None, :]
            tl.store(
                inner_scale + targets * GROUPS + groups,
                tl.reshape(scale, (TILE.tokens, PER_TILE)),
                present[:, None] & (groups < GROUPS),
            )


@triton.jit(do_not_specialize=["weights", "counts", "num_local", "capacity"])
def down_kernel(
    inner: tl.tensor,
    inner_scale: tl.tensor,
    w2: Weights,
    weights: tl.tensor,
    out: Matrices,
    counts: tl.tensor,
    num_local: tl.tensor,
    capacity: tl.tensor,
    order: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    HALF: tl.constexpr = TILE.rows // 2
    SPANS: tl.constexpr = (LAYER.hidden + TILE.rows - 1) // TILE.rows // SPAN
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    sizes, ends, token_tiles = _cut(counts, num_local, capacity, TILE.tokens, BINS)
    start, stop, step = my_items(token_tiles * SPANS)
    for item in range(start, stop, step):
        token_tile, span = _swizzle(item, token_tiles, SPANS)
        expert, base, rows, present = _locate(sizes, ends, token_tile, TILE.tokens)
        sources = (base + rows).to(tl.int64)
        factor = tl.full((TILE.tokens,), 1.0, tl.float32)
        if order is not None:
            rows = tl.load(order + sources, present, other=0)
            factor = weight_before_rounding(tl.load(weights + rows, present, other=0.0))
        targets = row_pointers(out, expert, rows)[:, None]

        for tile in tl.range(0, SPAN, flatten=True, num_stages=TILE.stages):
            first = (span * SPAN + tile) * TILE.rows
            halves = _two_products(
                inner + sources * LAYER.intermediate, 1, inner_scale, sources * GROUPS, 1,
                present, w2, expert, first, HALF, LAYER, TILE, LAYER.group,
            )  # fmt: skip
            for half in tl.static_range(2):
                columns = first + half * HALF + tl.arange(0, HALF)[None, :]
                inside = present[:, None]
                if LAYER.hidden % TILE.rows != 0:
                    inside &= columns < LAYER.hidden
                values = halves[half] * factor[:, None]
                tl.store(targets + columns.to(tl.int64) * out.stride, values, inside)


@triton.jit
def _two_products(
    x_starts: tl.tensor,
    x_stride: tl.tensor,
    x_scale: tl.tensor,
    scale_offsets: tl.tensor,
    scale_stride: tl.tensor,
    present: tl.tensor,
    weights: Weights,
    expert: tl.tensor,
    first: tl.tensor,
    APART: tl.constexpr,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    X_GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens times the weight rows from `first`, and times those from `first + APART`.

    Each is [tokens, TILE.rows / 2]. Two products of half the width share the tokens' loads like a
    whole one, but need only half as many registers for a group's unscaled result.
    """
    FORMAT: tl.constexpr = weights.format.value
    HALF: tl.constexpr = TILE.rows // 2
    GROUPS: tl.constexpr = (FORMAT.columns + LAYER.group - 1) // LAYER.group
    WEIGHTS_FIRST: tl.constexpr = TILE.tokens < MMA_ROWS
    ONE_SCALE: tl.constexpr = FORMAT.scale_height % HALF == 0 and APART % HALF == 0
    # Rows past the end repeat the last, so that the loop needs no mask for them.
    rows_a = tl.minimum(first + tl.arange(0, HALF), FORMAT.rows - 1)
    rows_b = tl.minimum(first + APART + tl.arange(0, HALF), FORMAT.rows - 1)
    starts_a = row_pointers(weights.matrix, expert, rows_a)
    starts_b = row_pointers(weights.matrix, expert, rows_b)
    if ONE_SCALE:
        rows_a = first
        rows_b = tl.minimum(first + APART, FORMAT.rows - 1)

    a = tl.zeros((HALF, TILE.tokens) if WEIGHTS_FIRST else (TILE.tokens, HALF), tl.float32)
    b = tl.zeros_like(a)
    for group in tl.range(0, GROUPS, num_stages=TILE.stages):
        x = load_group(x_starts, x_stride, group, present, FORMAT.columns, LAYER.group)
        w_a = load_group(starts_a, weights.matrix.stride, group, None, FORMAT.columns, LAYER.group)
        w_b = load_group(starts_b, weights.matrix.stride, group, None, FORMAT.columns, LAYER.group)
        scale, scale_a, scale_b = None, None, None
        if x_scale is not None:
            index = group * LAYER.group // X_GROUP
            scale = load_scale(x_scale + scale_offsets, scale_stride, index, present)
        if FORMAT.scale_width > 0:
            scale_a = weight_scale(weights, expert, rows_a, group)
            scale_b = weight_scale(weights, expert, rows_b, group)
        a = accumulate(a, x, scale, w_a, scale_a, WEIGHTS_FIRST)
        b = accumulate(b, x, scale, w_b, scale_b, WEIGHTS_FIRST)

    if WEIGHTS_FIRST:
        a, b = tl.trans(a), tl.trans(b)
    if LAYER.quantized and FORMAT.scale_width == 0:
        a *= weight_scale(weights, expert, rows_a, 0)
        b *= weight_scale(weights, expert, rows_b, 0)
    return a, b


@triton.jit
def _cut(
    counts: tl.tensor,
    num_local: tl.tensor,
    capacity: tl.tensor,
    TOKENS: tl.constexpr,
    BINS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's rows, the token tile at which each expert ends, and the number of tiles."""
    expert = tl.arange(0, BINS)
    sizes = tl.load(counts + expert, expert < num_local, other=0)
    sizes = tl.minimum(tl.maximum(sizes, 0), capacity).to(tl.int32)
    ends = tl.cumsum(tl.cdiv(sizes, TOKENS), 0)
    return sizes, ends, tl.max(ends)


@triton.jit
def _locate(
    sizes: tl.tensor, ends: tl.tensor, token_tile: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, the rows of earlier experts, its rows in its expert, and which exist."""
    earlier = ends <= token_tile
    expert = tl.sum(earlier.to(tl.int32))
    base = tl.sum(tl.where(earlier, sizes, 0))
    size = tl.sum(tl.where(tl.arange(0, sizes.shape[0]) == expert, sizes, 0))
    rows = (token_tile - tl.max(tl.where(earlier, ends, 0))) * TOKENS + tl.arange(0, TOKENS)
    return expert, base, rows, rows < size


@triton.jit
def _swizzle(
    item: tl.tensor, token_tiles: tl.tensor, WEIGHT_TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """An item's token tile and weight tile."""
    first = item // (BAND * WEIGHT_TILES) * BAND
    within = item % (BAND * WEIGHT_TILES)
    height = tl.minimum(token_tiles - first, BAND)
    return first + within % height, within // height
