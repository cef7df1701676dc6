"""Both grouped products of a batch, in one persistent, warp-specialized kernel.

Each program has six roles, which meet only at barriers in shared memory:

- One warp draws work from the queue, and another reports what is finished (`queue.py`).
- Two warps each load one side of every stage (`ring.py`).
- Two groups of four warps each multiply 64 rows by 256 weight rows. While one scales its product or
  stores its result, the other has the matrix units.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.constant import Constant
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.arithmetic import activate, dynamic_scale, scaled
from moe_kernels.gpu.combine import swizzle_columns
from moe_kernels.gpu.hopper import queue, ring
from moe_kernels.gpu.hopper.operands import GROUP
from moe_kernels.gpu.hopper.queue import SLOTS, Item, Mailbox
from moe_kernels.gpu.hopper.ring import SIDE_ROWS, Operands, Ring
from moe_kernels.gpu.launch import begin, launch
from moe_kernels.gpu.operands import layer_of
from moe_kernels.gpu.schedule import BAND
from moe_kernels.gpu.sort import SortedRows

TILE_ROWS = 2 * SIDE_ROWS.value
STAGES = 4  # as many as shared memory holds
DOWN_STEPS = 8  # in an item, if its subtiles allow: with fewer, drawing the next would take as long
LEAD_ROUNDS = 3  # of gate-up items that every program takes before the first down item
NOTICE = 6  # steps, which is about the time that drawing an item takes


@dataclass(frozen=True)
class Work(Constant):
    """How a tile of rows is cut into items.

    Attributes:
        gate_up_parts: One for each group of features.
        down_parts: Each is `span` pairs of subtiles of `w2`.
        lead: The tiles by which the gate-up items run ahead of the down items.
        notice: The steps that the loaders have left when they ask for the next item.
    """

    top_k: int
    gate_up_parts: int
    down_parts: int
    span: int
    lead: int
    stages: int
    notice: int


class Results(NamedTuple):
    inner: Any
    inner_scale: Any
    outputs: Any


def grouped_mlp(
    x: Tensor,
    x_scale: Tensor | None,
    rows: SortedRows,
    experts: Experts,
    outputs: Tensor,
) -> None:
    """Write row r of `outputs` for the pair `order[r]`, with `combine.swizzle_columns` applied."""
    assert x_scale is not None and rows.weights is not None
    top_k = rows.weights.shape[1]
    sms, groups = tiles.machine_of(x.device).sms, experts.intermediate // GROUP.value
    pairs_of_subtiles = experts.hidden // (2 * GROUP.value)
    most = max(1, DOWN_STEPS // groups)
    span = max(count for count in range(1, most + 1) if pairs_of_subtiles % count == 0)
    lead = max(BAND.value, cdiv(LEAD_ROUNDS * sms, groups))
    work = Work(top_k, groups, pairs_of_subtiles // span, span, lead, STAGES, NOTICE)
    launch(
        grouped_mlp_kernel,
        (tiles.persistent_programs(x.device),),
        x.device,
        x=x,
        x_scale=x_scale,
        w13=_subtiles_of(experts.w13),
        w13_scale=experts.w13_scale,
        w2=_subtiles_of(experts.w2),
        w2_scale=experts.w2_scale,
        table=rows.tables.gate_up,
        order=rows.order,
        inner=x.new_empty((rows.size, experts.intermediate)),
        inner_scale=x_scale.new_empty((rows.size, groups)),
        outputs=outputs,
        LAYER=layer_of(experts),
        WORK=work,
        num_warps=4,
        maxnreg=168,  # all of a multiprocessor's registers, over the program's 12 warps
    )


def _subtiles_of(weights: Tensor) -> TensorDescriptor:
    subtile = [GROUP.value, GROUP.value]
    return TensorDescriptor.from_tensor(weights.flatten(0, 1), subtile, ring.WEIGHTS_LAYOUT.value)


@gluon.jit(do_not_specialize=["x_scale", "w13_scale", "w2_scale"])
def grouped_mlp_kernel(
    x: gl.tensor,
    x_scale: gl.tensor,
    w13: gl.tensor,
    w13_scale: gl.tensor,
    w2: gl.tensor,
    w2_scale: gl.tensor,
    table: gl.tensor,
    order: gl.tensor,
    inner: gl.tensor,
    inner_scale: gl.tensor,
    outputs: gl.tensor,
    LAYER: gl.constexpr,
    WORK: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    gl.static_assert(LAYER.hidden % (2 * GROUP) == 0 and LAYER.intermediate % GROUP == 0)
    stages, mail = ring.make_ring(WORK.stages), queue.make_mailbox()
    results = Results(inner, inner_scale, outputs)
    begin(PDL)
    gate_up, down = Operands(x, x_scale, w13, w13_scale), Operands(inner, inner_scale, w2, w2_scale)
    gl.warp_specialize(
        [
            (_multiplier, (stages, mail, results, 0, LAYER, WORK)),
            (_multiplier, (stages, mail, results, 1, LAYER, WORK)),
            (_loader, (stages, mail, gate_up, down, 0, LAYER, WORK)),
            (_loader, (stages, mail, gate_up, down, 1, LAYER, WORK)),
            (queue.draw_items, (mail, table, order, WORK)),
            (queue.report_items, (mail, table, WORK)),
        ],
        worker_num_warps=[4, 1, 1, 1, 1],
        worker_num_regs=[232, 40, 40, 40, 40],
    )


@gluon.jit
def _loader(
    stages: Ring,
    mail: Mailbox,
    gate_up: Operands,
    down: Operands,
    side: gl.constexpr,
    LAYER: gl.constexpr,
    WORK: gl.constexpr,
) -> None:
    HIDDEN: gl.constexpr = LAYER.hidden // GROUP
    INNER: gl.constexpr = LAYER.intermediate // GROUP
    number, step = 0, 0
    item = queue.receive(mail, number)
    while item.count > 0:
        if item.part < WORK.gate_up_parts:
            subtile = (2 * item.expert + side) * INNER + item.part
            step = _load_item(
                stages, mail, number, item, step, side, gate_up, subtile, 1, HIDDEN, WORK
            )
        else:
            subtile = item.expert * HIDDEN + (item.part - WORK.gate_up_parts) * WORK.span * 2 + side
            step = _load_item(
                stages, mail, number, item, step, side, down, subtile, WORK.span, INNER, WORK
            )
        number += 1
        item = queue.receive(mail, number)


@gluon.jit
def _load_item(
    stages: Ring,
    mail: Mailbox,
    number: gl.tensor,
    item: Item,
    step: gl.tensor,
    side: gl.constexpr,
    operands: Operands,
    subtile: gl.tensor,
    SUBTILES: gl.constexpr,
    GROUPS: gl.constexpr,
    WORK: gl.constexpr,
) -> gl.tensor:
    """Load every other subtile from `subtile` on. Returns the step that follows."""
    STEPS: gl.constexpr = SUBTILES * GROUPS
    rows, any_rows = mail.rows.index(number % SLOTS * 2 + side), item.count > side * SIDE_ROWS
    for index in range(STEPS):
        if side == 0:
            mbarrier.arrive(mail.wanted.index(0), pred=index == max(STEPS - WORK.notice, 0))
        at = subtile + index // GROUPS * 2
        ring.fill(stages, step + index, side, operands, rows, any_rows, at, index % GROUPS, GROUPS)
    return step + STEPS


@gluon.jit
def _multiplier(
    stages: Ring,
    mail: Mailbox,
    results: Results,
    side: gl.constexpr,
    LAYER: gl.constexpr,
    WORK: gl.constexpr,
) -> None:
    HIDDEN: gl.constexpr = LAYER.hidden // GROUP
    INNER: gl.constexpr = LAYER.intermediate // GROUP
    number, step = 0, 0
    item = queue.receive(mail, number)
    while item.count > 0:
        first, count = item.first + side * SIDE_ROWS, item.count - side * SIDE_ROWS
        steps = gl.where(item.part < WORK.gate_up_parts, HIDDEN, WORK.span * INNER)
        if count <= 0:
            ring.skip(stages, step, steps)
        elif item.part < WORK.gate_up_parts:
            gate, up = ring.multiply(stages, step, side, HIDDEN)
            _store_inner(activate(gate, up, LAYER), results, first, count, item.part, LAYER)
        else:
            for index in range(WORK.span):
                left, right = ring.multiply(stages, step + index * INNER, side, INNER)
                column = ((item.part - WORK.gate_up_parts) * WORK.span + index) * 2 * GROUP
                _store_outputs(left, results, first, count, column, LAYER)
                _store_outputs(right, results, first, count, column + GROUP, LAYER)
        queue.finish(mail, number)
        step += steps
        number += 1
        item = queue.receive(mail, number)


@gluon.jit
def _store_inner(
    activated: gl.tensor,
    results: Results,
    first: gl.tensor,
    count: gl.tensor,
    group: gl.tensor,
    LAYER: gl.constexpr,
) -> None:
    BY_LINE: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    scale = dynamic_scale(gl.max(gl.abs(activated), 1), LAYER)
    values = gl.convert_layout(scaled(activated, scale).to(gl.float8e4nv), BY_LINE)
    _store_rows(values, results.inner + group * GROUP, first, count, LAYER.intermediate)
    row = gl.arange(0, SIDE_ROWS, scale.type.layout)
    targets = (first + row).to(gl.int64) * (LAYER.intermediate // GROUP) + group
    gl.store(results.inner_scale + targets, scale, row < count)


@gluon.jit
def _store_outputs(
    total: gl.tensor,
    results: Results,
    first: gl.tensor,
    count: gl.tensor,
    column: gl.tensor,
    LAYER: gl.constexpr,
) -> None:
    # The same registers, renumbered so that a thread's eight neighbouring columns are in a row.
    BY_QUAD: gl.constexpr = gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 32], [0, 64], [8, 0]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[SIDE_ROWS, GROUP],
    )
    values = swizzle_columns(total.to(results.outputs.dtype.element_ty))
    values = gl.convert_layout(values, BY_QUAD, assert_trivial=True)
    _store_rows(values, results.outputs + column, first, count, LAYER.hidden)


@gluon.jit
def _store_rows(
    values: gl.tensor, base: gl.tensor, first: gl.tensor, count: gl.tensor, STRIDE: gl.constexpr
) -> None:
    row = gl.arange(0, SIDE_ROWS, gl.SliceLayout(1, values.type.layout))[:, None]
    column = gl.arange(0, GROUP, gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(base + first.to(gl.int64) * STRIDE + (row * STRIDE + column), values, row < count)
