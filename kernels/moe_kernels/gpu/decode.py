"""Decode's two products, for any format and any strides. `expert_list.py` has the launch before.

1. Each program takes some gate and up rows of one listed expert.
2. Each program takes some rows of `w2` and a run of (expert, group) steps. The last to finish a
   tile adds up the partial sums, in a fixed order.

The second product quantizes its input as it reads it, since no program holds a whole group of it
when it writes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.arithmetic import activate, encode, open_gate
from moe_kernels.gpu.expert_list import MAX_TOKENS, ExpertList, chose, expert_of
from moe_kernels.gpu.launch import begin, launch, next_power_of_two
from moe_kernels.gpu.operands import (
    INPUT_SCALE_ARGUMENTS,
    TRITON_TYPES,
    Matrices,
    input_scale_arguments,
    layer_of,
    load_group,
    load_scale,
    matrices,
    row_pointers,
)
from moe_kernels.gpu.prefetch import count_lines, prefetch_lines
from moe_kernels.gpu.schedule import my_items, uniform
from moe_kernels.gpu.weights import Weights, add_product, finish_rows, weights_of

COLUMNS = tl.constexpr(tiles.DECODE_TOKENS)  # of the matrix instruction
PREFETCH_LINES = tl.constexpr(256)  # per program; in all, a few microseconds of bandwidth


def decode(listed: ExpertList, experts: Experts, out: Tensor, plan: tiles.Plan) -> None:
    tokens, layer, device = len(out), layer_of(experts), out.device
    machine, gate_up, down = tiles.machine_of(device), plan.gate_up, plan.down
    row_tiles, parts = cdiv(layer.hidden, down.rows), tiles.parts(layer.hidden, down, machine)
    arrivals = out.new_empty(next_power_of_two(row_tiles), dtype=torch.int32)
    inner = out.new_empty((listed.slots, tokens, layer.intermediate), dtype=torch.float32)
    w2 = weights_of(experts, "w2")
    features = gate_up.rows // (1 + layer.gated) * gate_up.tokens // COLUMNS.value
    most_items = listed.slots * cdiv(layer.intermediate, features)
    launch(
        decode_gate_up_kernel,
        (min(tiles.persistent_programs(device, gate_up.occupancy), most_items),),
        device,
        x=matrices(listed.x),
        **input_scale_arguments(listed.x, listed.x_scale, experts),
        w13=weights_of(experts, "w13"),
        w2=w2,
        entries=listed.entries,
        slot_weights=listed.weights,
        tokens=tokens,
        inner=inner,
        arrivals=arrivals,
        LAYER=layer,
        TILE=gate_up,
        FEATURES=features,
        ARRIVALS=len(arrivals),
        PREFETCH=plan.prefetch,
        num_warps=gate_up.warps,
    )
    launch(
        decode_down_kernel,
        (row_tiles, parts),
        device,
        entries=listed.entries,
        slot_weights=listed.weights,
        inner=inner,
        a2_scale=experts.a2_scale,
        w2=w2,
        partials=out.new_empty((parts, tokens, layer.hidden), dtype=torch.float32),
        arrivals=arrivals,
        out=matrices(out),
        tokens=tokens,
        LAYER=layer,
        TILE=down,
        PARTS=parts,
        DTYPE=TRITON_TYPES[listed.x.dtype],
        num_warps=down.warps,
    )


@triton.jit(do_not_specialize=[*INPUT_SCALE_ARGUMENTS, "tokens"])
def decode_gate_up_kernel(
    x: Matrices,
    x_scale: tl.tensor,
    scale_expert_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    w13: Weights,
    w2: Weights,
    entries: tl.tensor,
    slot_weights: tl.tensor,
    tokens: tl.tensor,
    inner: tl.tensor,
    arrivals: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    FEATURES: tl.constexpr,
    X_GROUP: tl.constexpr,
    ARRIVALS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An item is `FEATURES` features of one listed expert, for all the tokens that chose it."""
    begin(PDL)
    if tl.program_id(0) == 0:  # the next launch counts its arrivals from zero
        tl.store(arrivals + tl.arange(0, ARRIVALS), 0)
    TILES: tl.constexpr = (LAYER.intermediate + FEATURES - 1) // FEATURES
    # The grid is no larger than the list's room, so the first entry can be read beside the count.
    entry = tl.load(entries + 1 + tl.program_id(0) // TILES)
    start, stop, step = my_items(uniform(tl.load(entries)) * TILES)
    for item in range(start, stop, step):
        following = tl.load(entries + 1 + (item + step) // TILES, item + step < stop, other=0)
        slot, feature = item // TILES, item % TILES * FEATURES
        sums = _first_product(
            x, x_scale, scale_row_stride, scale_stride,
            w13, entry, slot_weights + slot * MAX_TOKENS, feature,
            LAYER, TILE, X_GROUP,
        )  # fmt: skip
        if PREFETCH and PDL and item + step >= stop:
            # Ask for the start of this item's share of `w2`, so that memory works between launches.
            first_line = item % TILES * tl.cdiv(count_lines(w2), TILES)
            prefetch_lines(w2, expert_of(entry), first_line, PREFETCH_LINES)
        if LAYER.gated:
            first, second = tl.split(tl.reshape(sums, (TILE.tokens, FEATURES, 2)))
            activated = activate(first, second, LAYER)
        else:
            activated = open_gate(sums, LAYER)
        rows = tl.arange(0, TILE.tokens)[:, None]
        features = feature + tl.arange(0, FEATURES)[None, :]
        tl.store(
            inner + (slot * tokens + rows) * LAYER.intermediate + features,
            activated,
            chose(entry, rows) & (features < LAYER.intermediate),
        )
        entry = following


@triton.jit
def _first_product(
    x: Matrices,
    x_scale: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    w13: Weights,
    entry: tl.tensor,
    token_weights: tl.tensor,
    feature: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    X_GROUP: tl.constexpr,
) -> tl.tensor:
    """One expert's [tokens, rows] sums from `feature` on, with each feature's two side by side.

    A single token's experts have too few 64-row tiles to occupy every multiprocessor, and leave
    most of the instruction's columns empty. So K is split within the tile: its rows and columns are
    cut into FOLD bands that each read another group, and the blocks on the diagonal are summed.
    """
    FOLD: tl.constexpr = COLUMNS // TILE.tokens
    tl.static_assert(FOLD * TILE.tokens == COLUMNS, "the bands must fill the instruction's columns")
    BAND: tl.constexpr = TILE.rows // FOLD
    GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
    row = tl.arange(0, TILE.rows)
    column = tl.arange(0, COLUMNS)
    row_band, column_band, token = row // BAND, column // TILE.tokens, column % TILE.tokens
    w_rows = tl.minimum(feature + row % BAND // (2 if LAYER.gated else 1), LAYER.intermediate - 1)
    if LAYER.interleaved:
        w_rows = 2 * w_rows + row % 2
    elif LAYER.gated:
        w_rows += row % 2 * LAYER.intermediate
    expert = expert_of(entry)
    x_starts = row_pointers(x, 0, token)
    present = chose(entry, token)

    total = tl.full((TILE.rows, COLUMNS), 0.0, tl.float32)
    for group in tl.range(0, GROUPS, FOLD, num_stages=TILE.stages):
        values = load_group(
            x_starts, x.stride, group, present,
            LAYER.hidden, LAYER.group, FOLD, column_band,
        )  # fmt: skip
        scale = None
        if LAYER.fp8_activations:
            index = tl.minimum(group + column_band, GROUPS - 1) * LAYER.group // X_GROUP
            starts = x_scale + token.to(tl.int64) * scale_row_stride
            scale = load_scale(starts, scale_stride, index, present)
        total = add_product(
            total, values, scale, w13, expert, w_rows, group,
            WEIGHTS_FIRST=True, FOLD=FOLD, skew=row_band,
        )  # fmt: skip
    factor = None
    if LAYER.weights_on_input:
        factor = tl.load(token_weights + token, present, other=0.0)
    total = finish_rows(
        total, w13, expert, w_rows, WEIGHTS_FIRST=True, factor=factor, biased=row_band == 0
    )

    if FOLD > 1:
        total = tl.where(row_band[:, None] == column_band[None, :], total, 0.0)
        total = tl.sum(tl.sum(tl.reshape(total, (FOLD, BAND, FOLD, TILE.tokens)), 2), 0)
    return tl.trans(total)


@triton.jit(do_not_specialize=["a2_scale", "tokens"])
def decode_down_kernel(
    entries: tl.tensor,
    slot_weights: tl.tensor,
    inner: tl.tensor,
    a2_scale: tl.tensor,
    w2: Weights,
    partials: tl.tensor,
    arrivals: tl.tensor,
    out: Matrices,
    tokens: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    DTYPE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`PARTS` programs share each tile of `w2`'s rows. `DTYPE` is the operands' type."""
    tl.static_assert(TILE.tokens == COLUMNS, "only the first product folds its tile")
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    tile, part = tl.program_id(0), tl.program_id(1)
    first_row = tile * TILE.rows
    rows = first_row + tl.arange(0, TILE.rows)
    token = tl.arange(0, COLUMNS)
    # The list is two launches old, so it may be read before the wait for the last one.
    steps = tl.load(entries, cache_modifier=".cg") * GROUPS
    begin(PDL)

    total = tl.full((TILE.rows, COLUMNS), 0.0, tl.float32)
    first, last = steps * part // PARTS, steps * (part + 1) // PARTS
    # Half of the stages go to reading the entries, which the other addresses depend on.
    for step in tl.range(first, last, num_stages=2 * TILE.stages - 1):
        slot, group = step // GROUPS, step % GROUPS
        entry = tl.load(entries + 1 + slot)
        expert, present = expert_of(entry), chose(entry, token)
        starts = inner + (slot * tokens + token) * LAYER.intermediate
        values = load_group(starts, 1, group, present, LAYER.intermediate, LAYER.group)
        values, scale = encode(values, a2_scale, DTYPE, LAYER)
        product = add_product(
            tl.zeros_like(total), values, scale if LAYER.inner_scaled else None,
            w2, expert, first_row, group, WEIGHTS_FIRST=True,
        )  # fmt: skip
        product = finish_rows(product, w2, expert, first_row, WEIGHTS_FIRST=True, biased=group == 0)
        if not LAYER.weights_on_input:
            weight = tl.load(slot_weights + slot * MAX_TOKENS + token, present, other=0.0)
            product *= weight[None, :]
        # Not a product with zero: a weight that is not finite must spoil only its own tokens.
        total = tl.where(present[None, :], total + product, total)

    total = tl.trans(total)
    inside = (token < tokens)[:, None] & (rows < LAYER.hidden)[None, :]
    targets = row_pointers(out, 0, token)[:, None] + rows.to(tl.int64)[None, :] * out.stride
    if PARTS == 1:
        tl.store(targets, total, inside)
    else:
        partial = partials + token[:, None] * LAYER.hidden + rows[None, :]
        tl.store(partial + part * tokens * LAYER.hidden, total, inside)
        # One thread counts the arrival. The barrier puts every thread's stores before its release.
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") == PARTS - 1:
            total = tl.zeros_like(total)
            for other in tl.static_range(PARTS):
                theirs = partial + other * tokens * LAYER.hidden
                total += tl.load(theirs, inside, other=0.0, cache_modifier=".cg")
            tl.store(targets, total, inside)
