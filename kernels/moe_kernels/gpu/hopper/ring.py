"""The ring of shared-memory stages that loading warps fill and multiplying warps empty.

A stage holds one group of 128 columns, in two sides. Each side has a subtile of 128 weight rows, 64
rows of activations, and the scales of both. A loader fills one side. A multiplier takes the
activations of one side, and the weights of both.

All warps count the steps that they have taken. The count gives the stage, and the phase of its
barriers.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moe_kernels.gpu.hopper.operands import GROUP

SIDE_ROWS = tl.constexpr(64)  # of activations: what one warp group's matrix instruction takes
WEIGHTS_LAYOUT = tl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=8, rank=2))
PLAIN_LAYOUT = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
SUM_LAYOUT = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))

# Triton 3.7 renamed it.
sync_warps = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier


class Ring(NamedTuple):
    weights: Any  # [stages * 2, GROUP, GROUP]
    weight_scales: Any  # [stages * 2, 1]
    inputs: Any  # [stages * 2, SIDE_ROWS, GROUP]
    input_scales: Any  # [stages * 2, SIDE_ROWS]
    full: Any  # a barrier for each stage
    empty: Any


class Operands(NamedTuple):
    """What one product reads from global memory. All of it is contiguous."""

    inputs: Any  # [rows, columns]
    input_scales: Any  # [rows, columns / GROUP]
    weights: Any  # a descriptor of [experts * rows, columns]
    weight_scales: Any  # [experts * rows / GROUP, columns / GROUP]


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(STAGES: gl.constexpr) -> Ring:
    SIDES: gl.constexpr = 2 * STAGES
    return Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [SIDES, GROUP, GROUP], WEIGHTS_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [SIDES, 1], PLAIN_LAYOUT),
        gl.allocate_shared_memory(gl.float8e4nv, [SIDES, SIDE_ROWS, GROUP], WEIGHTS_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [SIDES, SIDE_ROWS], PLAIN_LAYOUT),
        # Each loader arrives once for the copy engine, and once for each of its threads' copies.
        make_barriers(STAGES, 2 * (1 + 32)),
        make_barriers(STAGES, 2),
    )


@gluon.jit
def fill(
    ring: Ring,
    step: gl.tensor,
    side: gl.constexpr,
    operands: Operands,
    rows: gl.shared_memory_descriptor,
    any_rows: gl.tensor,
    subtile: gl.tensor,
    group: gl.tensor,
    GROUPS: gl.constexpr,
) -> None:
    """Start one side's copies. `rows`, in shared memory, names the activations; −1 is none."""
    BY_ROW: gl.constexpr = gl.BlockedLayout([4, 16], [4, 8], [1, 1], [1, 0])
    BY_LANE: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    stage, phase = _place(ring, step)
    full, at = ring.full.index(stage), 2 * stage + side
    mbarrier.wait(ring.empty.index(stage), phase ^ 1)
    mbarrier.expect(full, GROUP * GROUP)
    corner = [subtile * GROUP, group * GROUP]
    tma.async_copy_global_to_shared(operands.weights, corner, full, ring.weights.index(at))
    scale = operands.weight_scales + subtile * GROUPS + group + gl.zeros([1], gl.int32, BY_LANE)
    async_copy.async_copy_global_to_shared(ring.weight_scales.index(at), scale)
    if any_rows:
        # The rows are read anew at every step, because their addresses would not fit in registers.
        row = rows.load(gl.SliceLayout(1, BY_ROW))[:, None]
        column = group * GROUP + gl.arange(0, GROUP, gl.SliceLayout(0, BY_ROW))[None, :]
        values = operands.inputs + column + _offset(row, GROUPS * GROUP)
        async_copy.async_copy_global_to_shared(ring.inputs.index(at), values, row >= 0)
        lane_row = rows.load(BY_LANE)
        scales = operands.input_scales + group + _offset(lane_row, GROUPS)
        async_copy.async_copy_global_to_shared(ring.input_scales.index(at), scales, lane_row >= 0)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def multiply(
    ring: Ring, first_step: gl.tensor, side: gl.constexpr, GROUPS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """One side's activations times each of two subtiles, summed over the next `GROUPS` steps."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SUM_LAYOUT)
    left = gl.zeros([SIDE_ROWS, GROUP], gl.float32, SUM_LAYOUT)
    right = gl.zeros([SIDE_ROWS, GROUP], gl.float32, SUM_LAYOUT)
    product = gl.zeros([SIDE_ROWS, GROUP], gl.float32, SUM_LAYOUT)
    for step in range(first_step, first_step + GROUPS):
        stage, phase = _place(ring, step)
        mbarrier.wait(ring.full.index(stage), phase)
        values = ring.inputs.index(2 * stage + side)

        pending = _start_product(values, ring.weights.index(2 * stage), product)
        scale = ring.input_scales.index(2 * stage + side).load(BY_ROW)
        left_scale = scale * ring.weight_scales.index(2 * stage).load(BY_ROW)
        right_scale = scale * ring.weight_scales.index(2 * stage + 1).load(BY_ROW)
        product = hopper.warpgroup_mma_wait(0, deps=(pending,))
        left += product * left_scale[:, None]

        pending = _start_product(values, ring.weights.index(2 * stage + 1), product)
        product = hopper.warpgroup_mma_wait(0, deps=(pending,))
        _release(ring, stage)
        right += product * right_scale[:, None]
    return left, right


@gluon.jit
def skip(ring: Ring, first_step: gl.tensor, steps: gl.tensor) -> None:
    """Let `steps` go by, for a multiplier whose side has no rows."""
    for step in range(first_step, first_step + steps):
        stage, phase = _place(ring, step)
        mbarrier.wait(ring.full.index(stage), phase)
        _release(ring, stage)


@gluon.jit
def _start_product(
    values: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor, registers: gl.tensor
) -> Any:
    """A fresh product for each group, which also keeps FP8's short accumulator out of the sum."""
    weights = weights.permute((1, 0))
    return hopper.warpgroup_mma(values, weights, registers, use_acc=False, is_async=True)


@gluon.jit
def _release(ring: Ring, stage: gl.tensor) -> None:
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(ring.empty.index(stage))


@gluon.jit
def _offset(row: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    """Unsigned, so that it is one instruction."""
    return row.to(gl.uint32).to(gl.int64) * STRIDE


@gluon.jit
def _place(ring: Ring, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    STAGES: gl.constexpr = ring.full.shape[0]
    step = gl.cast(step, gl.uint32)
    return (step % STAGES).to(gl.int32), (step // STAGES % 2).to(gl.int32)
