"""Up to 16 tokens, from logits to output in two launches.

1. Every program routes all the tokens and lists the distinct experts they chose, then takes its
   share of those experts' gate and up rows. One program also writes the list down.
2. Every program takes some rows of `w2` and a run of (expert, group) steps. The last to finish a
   tile adds up the partial sums, in a fixed order.

An entry of the list is `local expert << 16 | a bit for each token that chose it`. Activations are
quantized as they are read, since no program holds a whole group of them when it writes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.arithmetic import accumulate, activate, encode
from moe_kernels.gpu.launch import begin, launch, next_power_of_two
from moe_kernels.gpu.operands import (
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
from moe_kernels.gpu.routing import (
    ROUTING_ARGUMENTS,
    Router,
    by_warp,
    dense,
    layout,
    score,
    select,
    weigh,
)
from moe_kernels.gpu.schedule import my_items, uniform

COLUMNS = tl.constexpr(tiles.DECODE_TOKENS)  # of the matrix instruction
PREFETCH_LINES = tl.constexpr(256)  # per program; in all, a few microseconds of bandwidth


def decode(
    x: Tensor,
    x_scale: Tensor | None,
    router: Router,
    routing: tuple[Any, ...],
    choices: tuple[Tensor, Tensor] | None,
    experts: Experts,
    out: Tensor,
    plan: tiles.Plan,
) -> None:
    """Route by `routing`, or if that holds no logits, take the weights and ids in `choices`."""
    tokens, layer, device = x.shape[0], layer_of(experts), x.device
    machine, gate_up, down = tiles.machine_of(device), plan.gate_up, plan.down
    row_tiles, parts = cdiv(layer.hidden, down.rows), tiles.parts(layer.hidden, down, machine)
    most = min(tokens * router.top_k, router.experts)

    entries = x.new_empty(1 + most, dtype=torch.int32)
    arrivals = x.new_empty(next_power_of_two(row_tiles), dtype=torch.int32)
    shares = x.new_empty((tokens, router.experts), dtype=torch.float32)
    inner = x.new_empty((most, tokens, layer.intermediate), dtype=torch.float32)
    partials = x.new_empty((parts, tokens, layer.hidden), dtype=torch.float32)
    x_group, scales = input_scale_arguments(x, x_scale, experts)
    w2 = weights_of(experts, "w2")
    weights, ids = choices or (None, None)
    launch(
        decode_gate_up_kernel,
        (machine.sms * gate_up.occupancy,),
        device,
        *(matrices(x), *scales, experts.a13_scale, weights_of(experts, "w13"), w2),
        *(*routing, weights, ids, dense(experts.expert_map), experts.num_local, tokens),
        *(entries, shares, inner, arrivals),
        *(layer, router, gate_up, x_group, len(arrivals), plan.prefetch),
        num_warps=gate_up.warps,
    )
    launch(
        decode_down_kernel,
        (row_tiles, parts),
        device,
        *(entries, shares, inner, experts.a2_scale, w2, partials, arrivals, matrices(out), tokens),
        *(layer, down, router.experts, parts),
        num_warps=down.warps,
    )


@triton.jit(
    do_not_specialize=[
        *INPUT_SCALE_ARGUMENTS,
        *ROUTING_ARGUMENTS,
        *("a13_scale", "weights", "ids", "expert_map", "num_local", "tokens", "shares"),
    ]
)
def decode_gate_up_kernel(
    x: Matrices,
    x_scale: tl.tensor,
    scale_expert_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    a13_scale: tl.tensor,
    w13: Weights,
    w2: Weights,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_local: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    shares: tl.tensor,
    inner: tl.tensor,
    arrivals: tl.tensor,
    LAYER: tl.constexpr,
    ROUTER: tl.constexpr,
    TILE: tl.constexpr,
    X_GROUP: tl.constexpr,
    ARRIVALS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    token, expert, exists = layout(0, TILE.tokens, ROUTER)
    position = tl.arange(0, ROUTER.rows * ROUTER.lanes)
    local = position // ROUTER.lanes * ROUTER.row_size + position % ROUTER.lanes
    if expert_map is not None:
        local = tl.load(expert_map + local, local < ROUTER.experts, other=-1).to(tl.int32)
    if logits is None:
        chosen = _spread(weights, ids, token, expert, tokens, ROUTER.top_k)[1]
    else:
        scores = score(logits, logits_stride, token, expert, exists, tokens, ROUTER)
        chosen = (select(scores, bias, token, expert, exists, ROUTER) >= 0) & (token < tokens)
        if padding is not None:
            chosen &= tl.load(padding + token, token < tokens, other=0) == 0
    choosers = tl.sum(tl.where(chosen & exists, 1 << token, 0), 1, keep_dims=True)

    entry = local << 16 | tl.reshape(choosers, position.shape)
    listed = ((entry & 0xFFFF) != 0) & (local >= 0) & (local < num_local)
    place = tl.where(listed, tl.cumsum(listed.to(tl.int32), 0) - 1, -1)
    count = uniform(tl.max(place) + 1)

    if tl.program_id(0) == tl.num_programs(0) - 1:  # the likeliest to have no other work
        if logits is None:
            share = _spread(weights, ids, token, expert, tokens, ROUTER.top_k)[0]
        else:  # scored again, so that the other programs need no registers for the scores
            again = score(logits, logits_stride, token, expert, exists, tokens, ROUTER)
            share = weigh(again, _chose(choosers, token), ROUTER)
        places = tl.reshape(place, choosers.shape)
        targets = by_warp(shares, token * ROUTER.experts + places)
        tl.store(targets, share, _chose(choosers, token) & (places >= 0))
        tl.store(entries, count)
        tl.store(entries + 1 + place, entry, listed)
        tl.store(arrivals + tl.arange(0, ARRIVALS), 0)

    FEATURES: tl.constexpr = TILE.rows // 2 * TILE.tokens // COLUMNS
    TILES: tl.constexpr = (LAYER.intermediate + FEATURES - 1) // FEATURES
    start, stop, step = my_items(count * TILES)
    for item in range(start, stop, step):
        this = tl.max(tl.where(place == item // TILES, entry, 0))
        feature = item % TILES * FEATURES
        gate, up = _gate_and_up(
            x, x_scale, scale_row_stride, scale_stride, a13_scale, w13, this, feature,
            LAYER, TILE, X_GROUP,
        )  # fmt: skip
        if PREFETCH and PDL and item + step >= stop:
            _prefetch(w2, this >> 16, item % TILES, TILES, LAYER)
        rows = tl.arange(0, TILE.tokens)[:, None]
        features = feature + tl.arange(0, FEATURES)[None, :]
        tl.store(
            inner + (item // TILES * tokens + rows) * LAYER.intermediate + features,
            activate(gate, up, LAYER),
            _chose(this, rows) & (features < LAYER.intermediate),
        )


@triton.jit
def _gate_and_up(
    x: Matrices,
    x_scale: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    a13_scale: tl.tensor,
    w13: Weights,
    entry: tl.tensor,
    feature: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    X_GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both [tokens, features] products of one expert, from `feature` on.

    A single token's experts have too few 64-row tiles to occupy every multiprocessor, and leave
    most of the instruction's columns empty. So K is split within the tile: its rows and columns are
    cut into FOLD bands that each read another group, and the blocks on the diagonal are summed.
    """
    FOLD: tl.constexpr = COLUMNS // TILE.tokens
    BAND: tl.constexpr = TILE.rows // FOLD
    GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
    row = tl.arange(0, TILE.rows)
    column = tl.arange(0, COLUMNS)
    row_band, column_band, token = row // BAND, column // TILE.tokens, column % TILE.tokens
    w_rows = tl.minimum(feature + row % BAND // 2, LAYER.intermediate - 1)
    w_rows += row % 2 * LAYER.intermediate
    w_starts = row_pointers(w13.matrix, entry >> 16, w_rows)
    x_starts = row_pointers(x, 0, token)
    present = _chose(entry, token)

    total = tl.full((TILE.rows, COLUMNS), 0.0, tl.float32)
    for group in tl.range(0, GROUPS, FOLD, num_stages=TILE.stages):
        w = load_group(
            w_starts, w13.matrix.stride, group, None,
            LAYER.hidden, LAYER.group, FOLD, row_band,
        )  # fmt: skip
        values = load_group(
            x_starts, x.stride, group, present,
            LAYER.hidden, LAYER.group, FOLD, column_band,
        )  # fmt: skip
        if LAYER.quantized:
            if x_scale is None:
                values, scale = encode(values, a13_scale, w.dtype, LAYER)
            else:
                index = tl.minimum(group + column_band, GROUPS - 1) * LAYER.group // X_GROUP
                starts = x_scale + token.to(tl.int64) * scale_row_stride
                scale = load_scale(starts, scale_stride, index, present)
            w_group = tl.minimum(group + row_band, GROUPS - 1)
            w_scale = weight_scale(w13, entry >> 16, w_rows, w_group)
            total = accumulate(total, values, scale, w, w_scale, True)
        else:
            total = accumulate(total, values, None, w, None, True)

    if FOLD > 1:
        total = tl.where(row_band[:, None] == column_band[None, :], total, 0.0)
        total = tl.sum(tl.sum(tl.reshape(total, (FOLD, BAND, FOLD, TILE.tokens)), 2), 0)
    return tl.split(tl.reshape(tl.trans(total), (TILE.tokens, BAND // 2, 2)))


@triton.jit(do_not_specialize=["a2_scale", "tokens"])
def decode_down_kernel(
    entries: tl.tensor,
    shares: tl.tensor,
    inner: tl.tensor,
    a2_scale: tl.tensor,
    w2: Weights,
    partials: tl.tensor,
    arrivals: tl.tensor,
    out: Matrices,
    tokens: tl.tensor,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    tile, part = tl.program_id(0), tl.program_id(1)
    rows = tile * TILE.rows + tl.arange(0, TILE.rows)
    w_rows = tl.minimum(rows, LAYER.hidden - 1)
    scale_rows = tile * TILE.rows if w2.format.value.scale_height % TILE.rows == 0 else w_rows
    token = tl.arange(0, COLUMNS)
    steps = tl.load(entries) * GROUPS

    total = tl.full((TILE.rows, COLUMNS), 0.0, tl.float32)
    first, last = steps * part // PARTS, steps * (part + 1) // PARTS
    # Half of the stages go to reading the entries, which the other addresses depend on.
    for step in tl.range(first, last, num_stages=2 * TILE.stages - 1):
        place, group = step // GROUPS, step % GROUPS
        entry = tl.load(entries + 1 + place)
        present = _chose(entry, token)
        w_starts = row_pointers(w2.matrix, entry >> 16, w_rows)
        w = load_group(w_starts, w2.matrix.stride, group, None, LAYER.intermediate, LAYER.group)
        starts = inner + (place * tokens + token) * LAYER.intermediate
        values = load_group(starts, 1, group, present, LAYER.intermediate, LAYER.group)
        values, scale = encode(values, a2_scale, w.dtype, LAYER)
        scale *= tl.load(shares + token * EXPERTS + place, present, other=0.0)
        if LAYER.quantized:
            w_scale = weight_scale(w2, entry >> 16, scale_rows, group)
            total = accumulate(total, values, scale, w, w_scale, True)
        else:
            total = accumulate(total, values, scale, w, None, True)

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


@triton.jit
def _spread(
    weights: tl.tensor,
    ids: tl.tensor,
    token: tl.tensor,
    expert: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Given choices in the routing layout. An expert that is named twice gets both weights."""
    share = tl.zeros((token + expert).shape, tl.float32)
    chosen = tl.zeros(share.shape, tl.int1)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        named = tl.load(ids + pair, token < tokens, other=-1) == expert
        weight = tl.load(weights + pair, token < tokens, other=0.0)
        share += tl.where(named, weight.to(tl.float32), 0.0)
        chosen |= named
    return share, chosen


@triton.jit
def _chose(entry: tl.tensor, token: tl.tensor) -> tl.tensor:
    return ((entry >> token) & 1) != 0


@triton.jit
def _prefetch(
    w2: Weights, expert: tl.tensor, tile: tl.tensor, TILES: tl.constexpr, LAYER: tl.constexpr
) -> None:
    """Ask L2 for the start of this tile's share of `w2`, so that memory works between launches."""
    GROUPS: tl.constexpr = (LAYER.intermediate + LAYER.group - 1) // LAYER.group
    LINES: tl.constexpr = LAYER.hidden * GROUPS
    SHARE: tl.constexpr = (LINES + TILES - 1) // TILES
    line = tile * SHARE + tl.minimum(tl.arange(0, PREFETCH_LINES), SHARE - 1)
    line = tl.minimum(line, LINES - 1)
    column = (line % GROUPS * LAYER.group).to(tl.int64)
    address = row_pointers(w2.matrix, expert, line // GROUPS) + column * w2.matrix.stride
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
        "=r,l",
        [address.to(tl.int64, bitcast=True)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
