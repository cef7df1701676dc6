"""The first launch for input of [experts, capacity, hidden], which needs no routing and no sort."""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.launch import begin, launch
from moe_kernels.gpu.operands import Matrices, layer_of, matrices
from moe_kernels.gpu.quantize import VALUES_PER_WARP, quantize, quantized_like
from moe_kernels.gpu.sort import SortedRows, bins_for
from moe_kernels.gpu.table import Tables, write_tables

WARPS = 4
MAX_PROGRAMS = 64  # for each expert, most of whose capacity is unused


def prepare_batched(
    x: Tensor, x_scale: Tensor | None, counts: Tensor, experts: Experts, heights: tuple[int, int]
) -> tuple[tuple[Tensor, Tensor | None], SortedRows]:
    """Returns what `sort.sort_pairs` does. Expert e's rows start at `e * capacity`."""
    num_local, capacity, _ = x.shape
    tables = Tables.new(x, num_local * capacity, num_local, heights)
    values, scale, quantizers = quantized_like(x, experts, WARPS)
    programs = min(max(quantizers, cdiv(capacity, min(heights))), MAX_PROGRAMS)
    launch(
        prepare_batched_kernel,
        (programs, num_local if quantizers else 1),
        x.device,
        counts=counts.contiguous(),
        num_local=num_local,
        capacity=capacity,
        **tables.arguments(),
        BINS=bins_for(num_local),
        # For quantizing.
        x=matrices(x),
        a13_scale=experts.a13_scale,
        values=values,
        scale=scale,
        LAYER=layer_of(experts),
        VALUES=WARPS * VALUES_PER_WARP,
        num_warps=WARPS,
    )
    inputs = (x, x_scale) if values is None else (values, scale)
    return inputs, SortedRows(num_local * capacity, tables, capacity=capacity)


@triton.jit(do_not_specialize=["counts", "num_local", "capacity", "a13_scale"])
def prepare_batched_kernel(
    counts: tl.tensor,
    num_local: tl.tensor,
    capacity: tl.tensor,
    gate_up_table: tl.tensor,
    down_table: tl.tensor,
    x: Matrices,
    a13_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    GATE_UP_HEIGHT: tl.constexpr,
    DOWN_HEIGHT: tl.constexpr,
    BINS: tl.constexpr,
    LAYER: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each expert's programs quantize its used rows. The first expert's also write the tables."""
    begin(PDL)
    expert = tl.program_id(1)
    if expert == 0:
        every = tl.arange(0, BINS)
        sizes = _used(tl.load(counts + every, every < num_local, other=0), capacity)
        write_tables(
            gate_up_table, down_table, every * capacity, sizes, GATE_UP_HEIGHT, DOWN_HEIGHT
        )
    if values is not None:
        GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
        used, first = _used(tl.load(counts + expert), capacity), expert * capacity
        blocks = tl.cdiv(used * GROUPS, VALUES // LAYER.group)
        for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
            quantize(x, a13_scale, values, scale, block, used, LAYER, VALUES, expert, first)


@triton.jit
def _used(count: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(count, 0), capacity).to(tl.int32)
