"""A batch's two grouped products, as persistent kernels.

Rows are grouped by expert, `counts[e]` to each, with no padding in between. With an `order`, row r
is the pair `order[r]`. Without one, input and output are [experts, capacity, hidden].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.arithmetic import activate, encode
from moe_kernels.gpu.combine import applied_early
from moe_kernels.gpu.launch import begin, launch, next_power_of_two
from moe_kernels.gpu.operands import (
    INPUT_SCALE_ARGUMENTS,
    Matrices,
    Weights,
    descriptor_of,
    input_scale_arguments,
    layer_of,
    load_group,
    load_scale,
    matrices,
    row_pointers,
    weights_of,
)
from moe_kernels.gpu.schedule import expert_sizes, locate, my_items, split_item
from moe_kernels.gpu.strip import add_group, finish_strip, start_strip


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
    launch(
        gate_up_kernel,
        (tiles.persistent_programs(x.device, tile.occupancy),),
        x.device,
        x=matrices(x),
        **input_scale_arguments(x, x_scale, experts),
        w13=weights_of(experts, "w13"),
        descriptor=descriptor_of(experts.w13, tile.rows // 2, layer.group),
        a2_scale=experts.a2_scale,
        inner=inner,
        inner_scale=inner_scale,
        counts=counts,
        num_local=len(counts),
        capacity=x.shape[1] if order is None else rows,
        order=order,
        LAYER=layer,
        TILE=tile,
        BINS=_bins(counts),
        TOP_K=top_k,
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
    """Write the second product to `out`, in the rows that `inner` has or by expert."""
    layer = layer_of(experts)
    width = tile.rows if tile.rows <= 128 else tile.rows // 2
    launch(
        down_kernel,
        (tiles.persistent_programs(out.device, tile.occupancy),),
        out.device,
        inner=inner,
        inner_scale=inner_scale,
        w2=weights_of(experts, "w2"),
        descriptor=descriptor_of(experts.w2, width, layer.group),
        weights=weights,
        out=matrices(out),
        counts=counts,
        num_local=len(counts),
        capacity=out.shape[-2],
        order=order,
        LAYER=layer,
        TILE=tile,
        BINS=_bins(counts),
        WIDTH=width,
        SPAN=tiles.span(layer.hidden, layer.intermediate, layer.group, tile),
        num_warps=tile.warps,
    )


def _bins(counts: Tensor) -> int:
    return max(32, next_power_of_two(len(counts)))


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
    descriptor: tl.tensor,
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
    TOKENS: tl.constexpr = TILE.tokens
    WIDTH: tl.constexpr = TILE.rows // 2
    TILES: tl.constexpr = (LAYER.intermediate + WIDTH - 1) // WIDTH
    GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
    sizes, token_tiles = expert_sizes(counts, num_local, capacity, TOKENS, BINS)
    start, stop, step = my_items(token_tiles * TILES)
    for item in tl.range(start, stop, step, disable_licm=True):  # hoisting would spill
        token_tile, tile = split_item(item, token_tiles, TILES)
        expert, first, offset, count = locate(sizes, token_tile, TOKENS)
        row = tl.minimum(tl.arange(0, TOKENS), count - 1)  # a short tile repeats its last row
        token = offset + row if order is None else tl.load(order + first + row) // TOP_K
        starts = row_pointers(x, expert, token)
        scale_offsets = expert.to(tl.int64) * scale_expert_stride
        scale_offsets += token.to(tl.int64) * scale_row_stride
        gate_row = tile * WIDTH
        up_row = LAYER.intermediate + gate_row

        gate, up = start_strip(TOKENS, WIDTH), start_strip(TOKENS, WIDTH)
        for group in tl.range(0, GROUPS, num_stages=TILE.stages):
            values = load_group(starts, x.stride, group, None, LAYER.hidden, LAYER.group)
            scale = None
            if x_scale is not None:
                index = group * LAYER.group // X_GROUP
                scale = load_scale(x_scale + scale_offsets, scale_stride, index, None)
            gate = add_group(gate, values, scale, w13, descriptor, expert, gate_row, group, WIDTH)
            up = add_group(up, values, scale, w13, descriptor, expert, up_row, group, WIDTH)
        gate = finish_strip(gate, w13, expert, gate_row, TOKENS, WIDTH)
        up = finish_strip(up, w13, expert, up_row, TOKENS, WIDTH)
        activated = activate(gate, up, LAYER)
        _store_inner(activated, a2_scale, inner, inner_scale, first, count, gate_row, LAYER)


@triton.jit
def _store_inner(
    activated: tl.tensor,
    a2_scale: tl.tensor,
    inner: tl.tensor,
    inner_scale: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    feature: tl.tensor,
    LAYER: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = activated.shape[0]
    WIDTH: tl.constexpr = activated.shape[1]
    PER_TILE: tl.constexpr = WIDTH // LAYER.group
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    features = feature + tl.arange(0, WIDTH)[None, :]
    if LAYER.intermediate % WIDTH != 0:
        activated = tl.where(features < LAYER.intermediate, activated, 0.0)
    by_group = tl.reshape(activated, (TOKENS * PER_TILE, LAYER.group))
    values, scales = encode(by_group, a2_scale, inner.dtype.element_ty, LAYER)

    row = tl.arange(0, TOKENS)[:, None]
    targets = first.to(tl.int64) + row
    tl.store(
        inner + targets * LAYER.intermediate + features,
        tl.reshape(values, (TOKENS, WIDTH)),
        (row < count) & (features < LAYER.intermediate),
    )
    if inner_scale is not None:
        groups = feature // LAYER.group + tl.arange(0, PER_TILE)[None, :]
        tl.store(
            inner_scale + targets * GROUPS + groups,
            tl.reshape(scales, (TOKENS, PER_TILE)),
            (row < count) & (groups < GROUPS),
        )


@triton.jit(do_not_specialize=["weights", "counts", "num_local", "capacity"])
def down_kernel(
    inner: tl.tensor,
    inner_scale: tl.tensor,
    w2: Weights,
    descriptor: tl.tensor,
    weights: tl.tensor,
    out: Matrices,
    counts: tl.tensor,
    num_local: tl.tensor,
    capacity: tl.tensor,
    order: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An item is a token tile times `SPAN` weight tiles, each of one or two strips."""
    begin(PDL)
    TOKENS: tl.constexpr = TILE.tokens
    SPANS: tl.constexpr = (LAYER.hidden + TILE.rows - 1) // TILE.rows // SPAN
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    sizes, token_tiles = expert_sizes(counts, num_local, capacity, TOKENS, BINS)
    start, stop, step = my_items(token_tiles * SPANS)
    for item in tl.range(start, stop, step, disable_licm=True):  # hoisting would spill
        token_tile, span = split_item(item, token_tiles, SPANS)
        expert, first, offset, count = locate(sizes, token_tile, TOKENS)
        row = tl.arange(0, TOKENS)
        present, sources = row < count, first.to(tl.int64) + row
        starts = inner + sources * LAYER.intermediate
        targets = row_pointers(out, expert, offset + row if order is None else sources)
        factor = None
        if weights is not None and out.data.dtype.element_ty == tl.float16:
            weight = tl.load(weights + tl.load(order + sources, present, other=0)).to(tl.float32)
            factor = tl.where(applied_early(weight), weight, 1.0)

        # One flat loop, so that the next tile's copies are in flight while this one is stored.
        left, right = start_strip(TOKENS, WIDTH), start_strip(TOKENS, WIDTH)
        for index in tl.range(0, SPAN * GROUPS, num_stages=TILE.stages):
            at = (span * SPAN + index // GROUPS) * TILE.rows
            group = index % GROUPS
            values = load_group(starts, 1, group, present, LAYER.intermediate, LAYER.group)
            scale = None
            if inner_scale is not None:
                scale = load_scale(inner_scale + sources * GROUPS, 1, group, present)
            left = add_group(left, values, scale, w2, descriptor, expert, at, group, WIDTH)
            if TILE.rows > WIDTH:
                beside = at + WIDTH
                right = add_group(
                    right, values, scale, w2, descriptor, expert, beside, group, WIDTH
                )
            if SPAN > 1 and group == GROUPS - 1:
                _store(left, right, w2, expert, at, factor, targets, out, present, TILE, WIDTH)
                left, right = start_strip(TOKENS, WIDTH), start_strip(TOKENS, WIDTH)
        if SPAN == 1:
            at = span * TILE.rows
            _store(left, right, w2, expert, at, factor, targets, out, present, TILE, WIDTH)


@triton.jit
def _store(
    left: tl.tensor,
    right: tl.tensor,
    w2: Weights,
    expert: tl.tensor,
    at: tl.tensor,
    factor: tl.tensor,
    targets: tl.tensor,
    out: Matrices,
    present: tl.tensor,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = w2.format.value.rows
    for strip in tl.static_range(TILE.rows // WIDTH):
        first = at + strip * WIDTH
        values = finish_strip(right if strip else left, w2, expert, first, TILE.tokens, WIDTH)
        if factor is not None:
            values *= factor[:, None]
        columns = first + tl.arange(0, WIDTH)[None, :]
        inside = present[:, None]
        if HIDDEN % TILE.rows != 0:
            inside &= columns < HIDDEN
        tl.store(targets[:, None] + columns.to(tl.int64) * out.stride, values, inside)
