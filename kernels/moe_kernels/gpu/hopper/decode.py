"""Decode's two products for block FP8, with weights streamed from L2 straight into registers.

With so few tokens only the weights' bytes count, and what costs is every wait between them. So each
warp multiplies its own groups of 128 columns, with no shared memory and no barrier until its
program adds the warps' sums up. A program owns its rows of the result, so no sum crosses programs.
Tensors here are [warps, rows or tokens, columns].

The matrix instruction is the 16-bit one. Every e4m3 value is exact in float16.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.gpu.arithmetic import activate, dynamic_scale, scaled
from moe_kernels.gpu.expert_list import MAX_TOKENS, ExpertList, chose, expert_of
from moe_kernels.gpu.hopper.operands import GROUP
from moe_kernels.gpu.launch import begin, launch
from moe_kernels.gpu.operands import layer_of
from moe_kernels.gpu.prefetch import prefetch

THREADS = tl.constexpr(32)  # in a warp
FEATURES = 16  # in a gate-up program, so that one token's experts occupy every multiprocessor
GATE_UP_AHEAD, DOWN_AHEAD = 1, 3  # steps that are prefetched into L2
W2_BYTES = 12 * 2**20  # that are prefetched between the launches: a few microseconds of bandwidth


def decode(listed: ExpertList, experts: Experts, out: Tensor, plan: tiles.Plan) -> None:
    tokens, layer, sms = len(out), layer_of(experts), tiles.machine_of(out.device).sms
    inner = out.new_empty((listed.slots, tokens, layer.intermediate), dtype=torch.float32)
    padded_tokens = max(8, plan.gate_up.tokens)
    launch(
        stream_gate_up_kernel,
        (listed.slots * layer.intermediate // FEATURES,),
        out.device,
        x=listed.x,
        x_scale=listed.x_scale,
        w13=experts.w13,
        w13_scale=experts.w13_scale,
        w2=experts.w2,
        entries=listed.entries,
        inner=inner,
        tokens=tokens,
        LAYER=layer,
        TOKENS=padded_tokens,
        FEATURES=FEATURES,
        AHEAD=GATE_UP_AHEAD,
        W2_SLOTS=round(W2_BYTES / (layer.hidden * layer.intermediate)),
        num_warps=8 if layer.hidden > 4096 else 4,
    )
    rows = 16 if layer.hidden <= 16 * sms else 32
    warps = 16 if layer.hidden // rows <= sms and padded_tokens * rows <= 256 else 8
    launch(
        stream_down_kernel,
        (layer.hidden // rows,),
        out.device,
        inner=inner,
        w2=experts.w2,
        w2_scale=experts.w2_scale,
        entries=listed.entries,
        slot_weights=listed.weights,
        out=out,
        out_stride=out.stride(0),
        column_stride=out.stride(1),
        tokens=tokens,
        LAYER=layer,
        TOKENS=padded_tokens,
        ROWS=rows,
        AHEAD=DOWN_AHEAD,
        num_warps=warps,
        # 16 warps fit on a multiprocessor, unless the tile is so large that they would spill.
        maxnreg=128 if padded_tokens * rows <= 256 else None,
    )


@gluon.jit(do_not_specialize=["x_scale", "w13_scale", "tokens"])
def stream_gate_up_kernel(
    x: gl.tensor,
    x_scale: gl.tensor,
    w13: gl.tensor,
    w13_scale: gl.tensor,
    w2: gl.tensor,
    entries: gl.tensor,
    inner: gl.tensor,
    tokens: gl.tensor,
    LAYER: gl.constexpr,
    TOKENS: gl.constexpr,
    FEATURES: gl.constexpr,
    AHEAD: gl.constexpr,
    W2_SLOTS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A program takes the gate and up rows of `FEATURES` features of one listed expert.

    It prefetches `AHEAD` steps. The programs of the list's last `W2_SLOTS` experts, which end the
    launch, also prefetch the `w2` of its first.
    """
    WARPS: gl.constexpr = gl.num_warps()
    HIDDEN: gl.constexpr = LAYER.hidden
    INNER: gl.constexpr = LAYER.intermediate
    GROUPS: gl.constexpr = HIDDEN // GROUP
    STEPS: gl.constexpr = (GROUPS + WARPS - 1) // WARPS
    gl.static_assert(GROUP % FEATURES == 0, "a program's rows must lie in one block of scales")
    begin(PDL)
    slot = gl.program_id(0) // (INNER // FEATURES)
    feature = gl.program_id(0) % (INNER // FEATURES) * FEATURES
    count, entry = gl.load(entries), gl.load(entries + 1 + slot)
    if slot < count:
        warp, row, column = _axes(2 * FEATURES)
        token = _axes(TOKENS)[1]
        row += row // FEATURES * (INNER - FEATURES)  # the second half are up rows
        rows = w13 + (expert_of(entry).to(gl.int64) * 2 * INNER + feature) * HIDDEN
        scales = w13_scale + (expert_of(entry) * 2 * INNER + feature) // GROUP * GROUPS
        sum_row = gl.arange(0, 2 * FEATURES, gl.SliceLayout(0, gl.SliceLayout(1, _sums(WARPS))))
        is_up = (sum_row >= FEATURES)[None, None, :]

        total = gl.zeros((WARPS, TOKENS, 2 * FEATURES), gl.float32, _sums(WARPS))
        for step in range(STEPS):
            group, present = step * WARPS + warp, chose(entry, token)
            if GROUPS % WARPS != 0:
                present &= group < GROUPS
                group = gl.minimum(group, GROUPS - 1)
            starts = rows + (row * HIDDEN + group * GROUP)
            w = gl.load(starts[:, :, None] + column, cache_modifier=".cg")
            starts = x + (token * HIDDEN + group * GROUP)
            values = gl.load(starts[:, :, None] + column, present[:, :, None], other=0.0)
            scale = gl.load(x_scale + token * GROUPS + group, present, other=0.0)
            gate_scale = scale * gl.load(scales + group)
            up_scale = scale * gl.load(scales + group + INNER // GROUP * GROUPS)

            if AHEAD > 0:
                for later in range(
                    gl.where(step == 0, 1, step + AHEAD), min(step + AHEAD + 1, STEPS)
                ):
                    _prefetch_gate_up(rows, later, LAYER, FEATURES)
            if W2_SLOTS > 0 and (step == max(STEPS - 1 - AHEAD, 0)) & (count - slot <= W2_SLOTS):
                mirrored = expert_of(gl.load(entries + count - slot)).to(gl.int64)
                _prefetch_run(w2 + (mirrored * INNER + feature) * HIDDEN, FEATURES * HIDDEN)
            scale_by_row = gl.where(is_up, _by_token(up_scale), _by_token(gate_scale))
            total += _product(values, w) * scale_by_row

        halves = gl.permute(gl.reshape(total, (WARPS, TOKENS, 2, FEATURES)), (0, 1, 3, 2))
        gate, up = gl.split(halves)
        activated = activate(_add_warps(gate), _add_warps(up), LAYER)
        out_token, out_feature = _indices(activated)
        targets = inner + (slot * tokens + out_token) * INNER + feature + out_feature
        gl.store(targets, activated, chose(entry, out_token))


@gluon.jit(do_not_specialize=["w2_scale", "tokens"])
def stream_down_kernel(
    inner: gl.tensor,
    w2: gl.tensor,
    w2_scale: gl.tensor,
    entries: gl.tensor,
    slot_weights: gl.tensor,
    out: gl.tensor,
    out_stride: gl.tensor,
    column_stride: gl.tensor,
    tokens: gl.tensor,
    LAYER: gl.constexpr,
    TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    AHEAD: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A program takes `ROWS` rows of every listed expert. Its warps share out their groups.

    The input is quantized as it is read, since no program of the launch before holds a whole group.
    """
    WARPS: gl.constexpr = gl.num_warps()
    HIDDEN: gl.constexpr = LAYER.hidden
    INNER: gl.constexpr = LAYER.intermediate
    GROUPS: gl.constexpr = INNER // GROUP
    gl.static_assert(GROUP % ROWS == 0, "a program's rows must lie in one block of scales")
    first_row = gl.program_id(0) * ROWS
    rows = w2 + first_row * INNER
    # The list is two launches old, so it may be read before the wait for the last one.
    pairs = gl.load(entries, cache_modifier=".cg") * GROUPS
    for early in gl.static_range(AHEAD):
        _prefetch_down(rows, entries, early * WARPS, pairs, LAYER, ROWS, ".cg")
    begin(PDL)

    warp, row, column = _axes(ROWS)
    token = _axes(TOKENS)[1]
    total = gl.zeros((WARPS, TOKENS, ROWS), gl.float32, _sums(WARPS))
    for first in range(0, pairs, WARPS):
        pair = gl.minimum(first + warp, pairs - 1)
        slot, group = pair // GROUPS, pair % GROUPS
        entry = gl.load(entries + 1 + slot)
        present, expert = chose(entry, token) & (first + warp < pairs), expert_of(entry)
        starts = rows + expert.to(gl.int64) * (HIDDEN * INNER) + (row * INNER + group * GROUP)
        w = gl.load(starts[:, :, None] + column, cache_modifier=".cg")
        sources = inner + (slot * tokens + token) * INNER + group * GROUP
        values = gl.load(sources[:, :, None] + column, present[:, :, None], other=0.0)
        weight = gl.load(slot_weights + slot * MAX_TOKENS + token, present, other=0.0)
        w_scale = gl.load(
            w2_scale + (expert * (HIDDEN // GROUP) + first_row // GROUP) * GROUPS + group
        )
        if AHEAD > 0:
            _prefetch_down(rows, entries, first + AHEAD * WARPS, pairs, LAYER, ROWS, "")

        scale = dynamic_scale(gl.max(gl.abs(values), 2), LAYER)
        product = _product(scaled(values, scale).to(gl.float8e4nv), w)
        # Not a product with zero: a weight that is not finite must spoil only its own tokens.
        added = total + product * _by_token(scale * weight * w_scale)
        total = gl.where(_by_token(present), added, total)

    result = _add_warps(total)
    out_token, out_row = _indices(result)
    targets = out + out_token.to(gl.int64) * out_stride
    targets += (first_row + out_row).to(gl.int64) * column_stride
    gl.store(targets, result.to(out.dtype.element_ty), out_token < tokens)


@gluon.constexpr_function
def _loads(warps: int) -> gl.BlockedLayout:
    """A thread reads 16 columns at once, and four threads share a row."""
    return gl.BlockedLayout([1, 1, 16], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def _sums(warps: int) -> gl.BlockedLayout:
    """Where the matrix instruction leaves its result. A thread has the tokens that it loads."""
    return gl.BlockedLayout([1, 1, 2], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _axes(ROWS: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Warps as [warps, 1], rows as [1, rows], and columns as [1, 1, GROUP]."""
    LOADS: gl.constexpr = _loads(gl.num_warps())
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LOADS)))
    row = gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, LOADS)))
    column = gl.arange(0, GROUP, gl.SliceLayout(0, gl.SliceLayout(1, LOADS)))
    return warp[:, None], row[None, :], column[None, None, :]


@gluon.jit
def _by_token(values: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(2, _sums(gl.num_warps()))
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)[:, :, None]


@gluon.jit
def _product(x: gl.tensor, w: gl.tensor) -> gl.tensor:
    """[warps, tokens, rows]. No value leaves the thread that loaded it."""
    WARPS: gl.constexpr = x.shape[0]
    ROWS: gl.constexpr = w.shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    left, right = _as_operand(x), gl.permute(_as_operand(w), (0, 2, 1))
    if x.shape[1] == 8:  # the instruction takes 16 tokens
        padded = gl.permute(gl.join(left, gl.zeros_like(left)), (0, 3, 1, 2))
        left = gl.reshape(padded, (WARPS, 16, GROUP))
    product = mma_v2(
        gl.convert_layout(left, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True),
        gl.convert_layout(right, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True),
        gl.zeros((WARPS, 16, ROWS), gl.float32, MMA),
    )
    if x.shape[1] == 8:
        product = gl.split(gl.permute(gl.reshape(product, (WARPS, 2, 8, ROWS)), (0, 2, 3, 1)))[0]
    return gl.convert_layout(product, _sums(WARPS), assert_trivial=True)


@gluon.jit
def _as_operand(values: gl.tensor) -> gl.tensor:
    """Renumber the columns so that those a thread loaded are the ones the instruction asks of it.

    Both operands are renumbered alike, which leaves their product as it was.
    """
    pairs = gl.reshape(values.to(gl.float16), (values.shape[0], values.shape[1], 2, 4, 8, 2))
    return gl.reshape(gl.permute(pairs, (0, 1, 2, 4, 3, 5)), values.shape)


@gluon.jit
def _add_warps(sums: gl.tensor) -> gl.tensor:
    """[tokens, rows], through shared memory and in a fixed order."""
    WARPS: gl.constexpr = sums.shape[0]
    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 2, 16], [1, WARPS, 1], [2, 1, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    return gl.sum(gl.allocate_shared_memory(gl.float32, sums.shape, PLAIN, sums).load(GATHERED), 0)


@gluon.jit
def _indices(matrix: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    rows = gl.arange(0, matrix.shape[0], gl.SliceLayout(1, matrix.type.layout))
    columns = gl.arange(0, matrix.shape[1], gl.SliceLayout(0, matrix.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def _lines(ROWS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Warps and rows again, with one thread for each row."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, THREADS], [gl.num_warps(), 1], [1, 0])
    return _indices(gl.zeros((gl.num_warps(), ROWS), gl.int32, LAYOUT))


@gluon.jit
def _prefetch_gate_up(
    rows: gl.tensor, step: gl.tensor, LAYER: gl.constexpr, FEATURES: gl.constexpr
) -> None:
    warp, row = _lines(2 * FEATURES)
    row += row // FEATURES * (LAYER.intermediate - FEATURES)
    column = gl.minimum((step * gl.num_warps() + warp) * GROUP, LAYER.hidden - GROUP)
    prefetch(rows + (row * LAYER.hidden + column))


@gluon.jit
def _prefetch_run(start: gl.tensor, BYTES: gl.constexpr) -> None:
    warp, lane = _lines(THREADS)
    for first in gl.static_range(0, BYTES, gl.num_warps() * THREADS * GROUP):
        prefetch(start + gl.minimum(first + (warp * THREADS + lane) * GROUP, BYTES - 1))


@gluon.jit
def _prefetch_down(
    rows: gl.tensor,
    entries: gl.tensor,
    first: gl.tensor,
    pairs: gl.tensor,
    LAYER: gl.constexpr,
    ROWS: gl.constexpr,
    CACHE: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = LAYER.intermediate // GROUP
    if first < pairs:
        warp, row = _lines(ROWS)
        pair = gl.minimum(first + warp, pairs - 1)
        expert = expert_of(gl.load(entries + 1 + pair // GROUPS, cache_modifier=CACHE))
        offsets = row * LAYER.intermediate + pair % GROUPS * GROUP
        prefetch(rows + expert.to(gl.int64) * (LAYER.hidden * LAYER.intermediate) + offsets)
