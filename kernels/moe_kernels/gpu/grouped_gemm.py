"""A batch's two grouped products, as persistent kernels. `grouped_tile.py` has their arithmetic.

Programs share out items, each of which is a token tile of the table and some of its expert's
weights. If a `Tile` has a tail, a kernel holds its work twice, once for each height, and an item
runs the one that its row count asks for. So an expert's tail follows its other tiles closely, and
finds their weights in L2.

The loops over items forbid hoisting (`disable_licm`), because the sums leave no registers for it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.arithmetic import encode
from moe_kernels.gpu.grouped_tile import (
    down_from_chip,
    down_from_memory,
    gate_and_up,
    input_rows,
    output_rows,
    routing_weights,
    store_inner,
)
from moe_kernels.gpu.launch import begin, launch
from moe_kernels.gpu.operands import (
    INPUT_SCALE_ARGUMENTS,
    Matrices,
    input_scale_arguments,
    layer_of,
    matrices,
)
from moe_kernels.gpu.schedule import my_items, split_item
from moe_kernels.gpu.sort import SortedRows
from moe_kernels.gpu.table import count_tiles, has_height, read_tile
from moe_kernels.gpu.weights import Weights, descriptor_of, weights_of

MAX_SUBTILE = 128  # rows of `w2`
_GATE_UP_UNSPECIALIZED = (*INPUT_SCALE_ARGUMENTS, "input_weights", "a2_scale", "capacity")


def gate_up(
    x: Tensor, x_scale: Tensor | None, rows: SortedRows, experts: Experts, tile: tiles.Tile
) -> tuple[Tensor, Tensor | None]:
    """The activated first product as the second takes it, and its scales if it has any."""
    layer = layer_of(experts)
    inner = x.new_empty((rows.size, layer.intermediate))
    inner_scale = None
    if layer.inner_scaled:
        groups = cdiv(layer.intermediate, layer.group)
        inner_scale = x.new_empty((rows.size, groups), dtype=torch.float32)
    launch(
        gate_up_kernel,
        (tiles.persistent_programs(x.device, tile.occupancy),),
        x.device,
        **_schedule_arguments(rows.tables.gate_up, rows, experts, tile),
        **_gate_up_arguments(x, x_scale, rows, experts, tile),
        inner=inner,
        inner_scale=inner_scale,
    )
    return inner, inner_scale


def down(
    inner: Tensor,
    inner_scale: Tensor | None,
    rows: SortedRows,
    experts: Experts,
    out: Tensor,
    tile: tiles.Tile,
    first_column: int = 0,
) -> None:
    """Fill `out` with the second product's columns from `first_column` on."""
    width = tile.rows if tile.rows <= MAX_SUBTILE else tile.rows // 2
    columns = out.shape[-1]
    launch(
        down_kernel,
        (tiles.persistent_programs(out.device, tile.occupancy),),
        out.device,
        **_schedule_arguments(rows.tables.down, rows, experts, tile),
        **_down_arguments(rows, experts, out, width),
        inner=inner,
        inner_scale=inner_scale,
        first_tile=first_column // tile.rows,
        COLUMNS=columns,
        WIDTH=width,
        SPAN=tiles.span(columns, experts.intermediate, layer_of(experts).group, tile),
    )


def fused_mlp(
    x: Tensor,
    x_scale: Tensor | None,
    rows: SortedRows,
    experts: Experts,
    out: Tensor,
    plan: tiles.Plan,
) -> None:
    """Both products in one launch."""
    launch(
        fused_mlp_kernel,
        (tiles.persistent_programs(x.device, plan.gate_up.occupancy),),
        x.device,
        **_schedule_arguments(rows.tables.gate_up, rows, experts, plan.gate_up),
        **_gate_up_arguments(x, x_scale, rows, experts, plan.gate_up),
        **_down_arguments(rows, experts, out, plan.down.rows),
        DOWN_TILE=plan.down,
    )


def _schedule_arguments(
    table: Tensor, rows: SortedRows, experts: Experts, tile: tiles.Tile
) -> dict[str, Any]:
    return {
        "table": table,
        "order": rows.order,
        "capacity": rows.capacity,
        "LAYER": layer_of(experts),
        "TILE": tile,
        "num_warps": tile.warps,
    }


def _gate_up_arguments(
    x: Tensor, x_scale: Tensor | None, rows: SortedRows, experts: Experts, tile: tiles.Tile
) -> dict[str, Any]:
    return {
        "x": matrices(x),
        **input_scale_arguments(x, x_scale, experts),
        "input_weights": rows.weights if experts.weights_on_input else None,
        "w13": weights_of(experts, "w13"),
        "w13_descriptor": descriptor_of(experts, "w13", tile.rows // 2),
        "a2_scale": experts.a2_scale,
        "TOP_K": 1 if rows.weights is None else rows.weights.shape[1],
    }


def _down_arguments(rows: SortedRows, experts: Experts, out: Tensor, width: int) -> dict[str, Any]:
    weighs_early = out.dtype == torch.float16 and not experts.weights_on_input
    return {
        "w2": weights_of(experts, "w2"),
        "w2_descriptor": descriptor_of(experts, "w2", width),
        "output_weights": rows.weights if weighs_early else None,
        "out": matrices(out),
    }


@triton.jit(do_not_specialize=[*_GATE_UP_UNSPECIALIZED])
def gate_up_kernel(
    table: tl.tensor,
    order: tl.tensor,
    capacity: tl.tensor,
    x: Matrices,
    x_scale: tl.tensor,
    scale_expert_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    input_weights: tl.tensor,
    w13: Weights,
    w13_descriptor: tl.tensor,
    a2_scale: tl.tensor,
    inner: tl.tensor,
    inner_scale: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    X_GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An item has the gate and up rows of the same features, so it can activate and quantize."""
    begin(PDL)
    FEATURES: tl.constexpr = TILE.rows // 2
    WEIGHT_TILES: tl.constexpr = (LAYER.intermediate + FEATURES - 1) // FEATURES
    scale_strides = (scale_expert_stride, scale_row_stride, scale_stride)
    token_tiles = count_tiles(table)
    start, stop, step = my_items(token_tiles * WEIGHT_TILES)
    for item in tl.range(start, stop, step, disable_licm=True):
        token_tile, weight_tile = split_item(item, token_tiles, WEIGHT_TILES)
        tile, feature = read_tile(table, token_tile), weight_tile * FEATURES
        for tail in tl.static_range(2 if TILE.tail else 1):
            if has_height(tile, TILE, tail):
                token = input_rows(order, capacity, tile, TILE.tail if tail else TILE.tokens, TOP_K)
                factor = None
                if input_weights is not None:
                    factor = routing_weights(input_weights, order, tile, token.shape[0])
                activated = gate_and_up(
                    x, x_scale, scale_strides, token, factor,
                    w13, w13_descriptor, tile.expert, feature,
                    LAYER, TILE, X_GROUP,
                )  # fmt: skip
                store_inner(activated, a2_scale, inner, inner_scale, tile, feature, LAYER)


@triton.jit(do_not_specialize=["capacity", "output_weights", "first_tile"])
def down_kernel(
    table: tl.tensor,
    order: tl.tensor,
    capacity: tl.tensor,
    inner: tl.tensor,
    inner_scale: tl.tensor,
    w2: Weights,
    w2_descriptor: tl.tensor,
    output_weights: tl.tensor,
    out: Matrices,
    first_tile: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An item has `SPAN` weight tiles. `out` has the `COLUMNS` from weight tile `first_tile` on."""
    begin(PDL)
    WEIGHT_TILES: tl.constexpr = (COLUMNS + TILE.rows - 1) // TILE.rows
    tl.static_assert(WEIGHT_TILES % SPAN == 0)
    first_column = first_tile * TILE.rows if LAYER.hidden > COLUMNS else 0
    token_tiles = count_tiles(table)
    start, stop, step = my_items(token_tiles * (WEIGHT_TILES // SPAN))
    for item in tl.range(start, stop, step, disable_licm=True):
        token_tile, span = split_item(item, token_tiles, WEIGHT_TILES // SPAN)
        tile, column = read_tile(table, token_tile), first_column + span * SPAN * TILE.rows
        for tail in tl.static_range(2 if TILE.tail else 1):
            if has_height(tile, TILE, tail):
                targets = output_rows(out, capacity, tile, TILE.tail if tail else TILE.tokens)
                factor = None
                if output_weights is not None:
                    factor = routing_weights(output_weights, order, tile, targets.shape[0])
                down_from_memory(
                    inner, inner_scale, w2, w2_descriptor, tile, column,
                    factor, targets - first_column * out.stride, out.stride,
                    LAYER, TILE, WIDTH, SPAN,
                )  # fmt: skip


@triton.jit(do_not_specialize=[*_GATE_UP_UNSPECIALIZED, "output_weights"])
def fused_mlp_kernel(
    table: tl.tensor,
    order: tl.tensor,
    capacity: tl.tensor,
    x: Matrices,
    x_scale: tl.tensor,
    scale_expert_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    input_weights: tl.tensor,
    w13: Weights,
    w13_descriptor: tl.tensor,
    a2_scale: tl.tensor,
    w2: Weights,
    w2_descriptor: tl.tensor,
    output_weights: tl.tensor,
    out: Matrices,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    DOWN_TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    X_GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An item has all of its expert's weights, so the intermediate never leaves the chip."""
    begin(PDL)
    tl.static_assert(TILE.rows == 2 * LAYER.group, "the intermediate is made a group at a time")
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    scale_strides = (scale_expert_stride, scale_row_stride, scale_stride)
    start, stop, step = my_items(count_tiles(table))
    for item in tl.range(start, stop, step, disable_licm=True):
        tile = read_tile(table, item)
        for tail in tl.static_range(2 if TILE.tail else 1):
            if has_height(tile, TILE, tail):
                token = input_rows(order, capacity, tile, TILE.tail if tail else TILE.tokens, TOP_K)
                factor = None
                if input_weights is not None:
                    factor = routing_weights(input_weights, order, tile, token.shape[0])
                inner = ()
                for group in tl.static_range(GROUPS):
                    feature = group * LAYER.group
                    activated = gate_and_up(
                        x, x_scale, scale_strides, token, factor,
                        w13, w13_descriptor, tile.expert, feature,
                        LAYER, TILE, X_GROUP,
                    )  # fmt: skip
                    rounded = encode(activated, a2_scale, x.data.dtype.element_ty, LAYER)
                    inner += (rounded,)  # type: ignore[assignment]

                targets, factor = output_rows(out, capacity, tile, token.shape[0]), None
                if output_weights is not None:
                    factor = routing_weights(output_weights, order, tile, token.shape[0])
                down_from_chip(
                    inner, w2, w2_descriptor, tile, factor, targets, out.stride, LAYER, DOWN_TILE
                )
