"""The experts of a layer in one native call, as three phases of items that threads draw in order.

1. Round and pack some tokens. One item sorts the pairs by expert instead.
2. Gate and up for some features of one expert, activated, rounded and packed.
3. Some rows of every expert's `w2`, added up in the order of the experts and written out.

A pair is one choice of one token, numbered `token * top_k + choice`.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy import float32, int32, int64
from torch import Tensor

from moe_kernels.config import ACTIVATIONS, Experts
from moe_kernels.cpu import arithmetic, threads
from moe_kernels.cpu.arithmetic import TYPE_CODES, activate, add_row, fill_row, read_row, write_row
from moe_kernels.cpu.native import LINE, entry_point, float_of, native, native_for, pointer, record
from moe_kernels.cpu.product import (
    MATRIX,
    MOST_TOKENS,
    SUMS_STRIDE,
    matrix_fields,
    packed_bytes,
    panel_bytes,
    product_for,
    rows_per_item,
    tokens_per_pass,
)
from moe_kernels.cpu.vectors import Kernel, kernel_for
from moe_kernels.formats import Scales
from moe_kernels.fp8 import cdiv, scale_to_float
from moe_kernels.scales import weight_scales

TOKENS_PER_ITEM = 16  # to pack

JOB = threads.job_layout(
    *(("w13", MATRIX), ("w2", MATRIX)),
    *("x", "x_scale", "weights", "ids", "expert_map", "a13_scale", "a2_scale", "out"),
    *("packed_x", "packed_inner", "order", "starts", "chosen", "scratch"),
    *("x_stride", "x_type", "out_stride", "out_type", "packed_x_stride", "packed_inner_stride"),
    *("scratch_stride", "tokens", "top_k", "num_global", "num_local", "slots"),
    *("features", "down_rows", "activation", "ue8m0", "limit"),
)


def run_experts(
    x: Tensor, x_scale: Tensor | None, weights: Tensor, ids: Tensor, experts: Experts, out: Tensor
) -> None:
    """All rows are dense. `weights` and the scales are float32 and `ids` int32, all contiguous.

    With `x_scale`, which has one for each group, `x` holds e4m3 values already.
    """
    kernel, count = kernel_for(experts.w13.dtype, experts.group), threads.available()
    (tokens, top_k), (num_local, hidden, inner) = ids.shape, experts.w2.shape
    pairs, group = tokens * top_k, kernel.group
    slots = min(pairs, num_local)
    features = rows_per_item(inner, count, group, slots)
    down_rows = rows_per_item(hidden, count, kernel.rows)

    x_stride, inner_stride = packed_bytes(kernel, hidden), packed_bytes(kernel, inner)
    scratch = panel_bytes(kernel) + MOST_TOKENS * (8 + 2 * SUMS_STRIDE) + 4 * tokens * down_rows
    scratch = cdiv(scratch, LINE) * LINE
    sizes = (tokens * x_stride, pairs * inner_stride, 4 * pairs, 4 * (num_local + 2), 4 * slots)
    _workspace, addresses = threads.allocate(x, (*sizes, count * scratch))

    expert_map = None if experts.expert_map is None else narrow(experts.expert_map)
    statics = [None if s is None else s.float() for s in (experts.a13_scale, experts.a2_scale)]
    w13_scales, w2_scales = _float_scales(experts, "w13"), _float_scales(experts, "w2")
    tensors = (x, x_scale, weights, ids, expert_map, *statics, out)
    fields = (
        *matrix_fields(experts.w13, group, w13_scales, inner),
        *matrix_fields(experts.w2, group, w2_scales),
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        *addresses,
        *(x.stride(0) * x.itemsize, TYPE_CODES[x.dtype]),
        *(out.stride(0) * out.itemsize, TYPE_CODES[out.dtype]),
        *(x_stride, inner_stride, scratch, tokens, top_k, experts.num_global, num_local, slots),
        *(features, down_rows, ACTIVATIONS.index(experts.activation), experts.ue8m0_activations),
        threads.float_field(experts.swiglu_limit or np.inf),
    )
    threads.run(_compiled(kernel), fields, count)


def narrow(indices: Tensor) -> Tensor:
    """As contiguous int32. Those that do not fit become ones that name nothing."""
    return (
        indices if indices.dtype == torch.int32 else indices.clamp(-1, 2**31 - 1).int()
    ).contiguous()


def _float_scales(experts: Experts, name: str) -> Scales | None:
    if not experts.quantized:
        return None
    scales = weight_scales(experts, name)
    if scales.grid.dtype == torch.float32:
        return scales
    return scales._replace(grid=scale_to_float(scales.grid))


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    pack_tokens, gate_up, down = _phases(kernel)

    def work(address: int) -> None:
        job = record(address, JOB)
        scratch = job.scratch + threads.thread_number(address) * job.scratch_stride
        parts = -(-job.w2.columns // job.features)
        packing = 1 + -(-job.tokens // TOKENS_PER_ITEM)
        before_down = packing + job.slots * parts
        items = before_down + -(-job.w13.columns // job.down_rows)
        while True:
            ticket = threads.draw_ticket(address)
            if ticket >= items:
                return
            if ticket == 0:
                _sort(job)
            elif ticket < packing:
                pack_tokens(job, (ticket - 1) * TOKENS_PER_ITEM, scratch)
            elif ticket < before_down:
                threads.wait_for_items(address, packing)
                slot, part = divmod(ticket - packing, parts)
                gate_up(job, slot, part * job.features, scratch)
            else:
                threads.wait_for_items(address, before_down)
                down(job, (ticket - before_down) * job.down_rows, scratch)
            threads.finish_item(address)

    return entry_point(work, kernel)


@native
def _local_expert(job: Any, pair: int) -> int:
    """−1 for an id that names no expert on this rank."""
    expert = pointer(job.ids, int32)[pair]
    if job.expert_map and 0 <= expert < job.num_global:
        expert = pointer(job.expert_map, int32)[expert]
    elif job.expert_map:
        return -1
    return expert if 0 <= expert < job.num_local else -1


@native
def _sort(job: Any) -> None:
    """Expert e's pairs become `order[starts[e] : starts[e + 1]]`. `chosen` lists those with any."""
    starts, chosen = pointer(job.starts, int32), pointer(job.chosen, int32)
    pairs, slot = job.tokens * job.top_k, 0
    for expert in range(job.num_local + 2):
        starts[expert] = 0
    for pair in range(pairs):
        expert = _local_expert(job, pair)
        if expert >= 0:
            starts[expert + 2] += 1
    for expert in range(job.num_local):
        if starts[expert + 2]:
            chosen[slot] = expert
            slot += 1
        starts[expert + 2] += starts[expert + 1]
    for unused in range(slot, job.slots):
        chosen[unused] = -1
    for pair in range(pairs):
        expert = _local_expert(job, pair)
        if expert >= 0:
            pointer(job.order, int32)[starts[expert + 1]] = pair
            starts[expert + 1] += 1


@native
def _pairs_of(job: Any, slot: int, packed_stride: int) -> tuple[int, int, int, int]:
    """A slot's expert, and its places in `order` as start, stop and an even step."""
    expert = pointer(job.chosen, int32)[slot]
    if expert < 0:
        return 0, 0, 0, 1
    start, stop = pointer(job.starts, int32)[expert], pointer(job.starts, int32)[expert + 1]
    return expert, start, stop, tokens_per_pass(stop - start, packed_stride)


def _phases(kernel: Kernel) -> tuple[Any, ...]:
    """A thread's scratch has the panel, packed rows' addresses, two sets of sums, and totals."""
    GROUP, INPUTS = kernel.group, panel_bytes(kernel)
    SUMS = INPUTS + 8 * MOST_TOKENS
    UP_SUMS, TOTALS = (SUMS + n * MOST_TOKENS * SUMS_STRIDE for n in (1, 2))
    SCALED, BF16, FP16 = (
        kernel.scaled,
        kernel.dtype == torch.bfloat16,
        kernel.dtype == torch.float16,
    )
    multiply, pack = product_for(kernel)

    @native_for(kernel)
    def rounded(values: int, static_scale: int, ue8m0: bool) -> float32:
        """Round one group in place to the weights' type. Returns its scale."""
        if SCALED:
            return arithmetic.round_to_e4m3(values, GROUP, static_scale, ue8m0)
        if BF16:
            arithmetic.round_to_bf16(values, GROUP)
        if FP16:
            arithmetic.round_to_fp16(values, GROUP)
        return arithmetic.ONE

    @native_for(kernel)
    def pack_tokens(job: Any, first: int, scratch: int) -> None:
        hidden, values = job.w13.columns, scratch + SUMS
        groups, size = -(-hidden // GROUP), 4 if job.x_type == arithmetic.FP32 else 2
        for token in range(first, min(first + TOKENS_PER_ITEM, job.tokens)):
            for group in range(groups):
                count = min(GROUP, hidden - group * GROUP)
                source = job.x + token * job.x_stride + group * GROUP * size
                read_row(source, job.x_type, values, count)
                fill_row(values + 4 * count, 0, GROUP - count)
                scale = arithmetic.ONE
                if job.x_scale:
                    scale = pointer(job.x_scale, float32)[token * groups + group]
                elif SCALED:
                    scale = rounded(values, job.a13_scale, job.ue8m0)
                pack(values, scale, job.packed_x + token * job.packed_x_stride, group, hidden)

    @native_for(kernel)
    def gate_up(job: Any, slot: int, first: int, scratch: int) -> None:
        inner, inputs, order = job.w2.columns, scratch + INPUTS, pointer(job.order, int32)
        count = min(job.features, inner - first)
        expert, start, stop, step = _pairs_of(job, slot, job.packed_x_stride)
        for place in range(start, stop, step):
            tokens = min(step, stop - place)
            for i in range(tokens):
                token = order[place + i] // job.top_k
                pointer(inputs, int64)[i] = job.packed_x + token * job.packed_x_stride
            for row, sums in ((first, scratch + SUMS), (inner + first, scratch + UP_SUMS)):
                multiply(job.w13, expert, row, count, inputs, tokens, sums, scratch)
            for i in range(tokens):
                gate, up = scratch + SUMS + i * SUMS_STRIDE, scratch + UP_SUMS + i * SUMS_STRIDE
                activate(gate, up, count, job.activation, float_of(job.limit))
                fill_row(gate + 4 * count, 0, -count % GROUP)
                packed = job.packed_inner + (place + i) * job.packed_inner_stride
                for feature in range(0, count, GROUP):
                    scale = rounded(gate + 4 * feature, job.a2_scale, job.ue8m0)
                    pack(gate + 4 * feature, scale, packed, (first + feature) // GROUP, inner)

    @native_for(kernel)
    def down(job: Any, first: int, scratch: int) -> None:
        inputs, sums, totals = scratch + INPUTS, scratch + SUMS, scratch + TOTALS
        count = min(job.down_rows, job.w13.columns - first)
        fill_row(totals, 0, job.tokens * count)
        for slot in range(job.slots):
            expert, start, stop, step = _pairs_of(job, slot, job.packed_inner_stride)
            for place in range(start, stop, step):
                tokens = min(step, stop - place)
                for i in range(tokens):
                    pointer(inputs, int64)[i] = (
                        job.packed_inner + (place + i) * job.packed_inner_stride
                    )
                multiply(job.w2, expert, first, count, inputs, tokens, sums, scratch)
                for i in range(tokens):
                    pair = pointer(job.order, int32)[place + i]
                    weight, total = (
                        pointer(job.weights, float32)[pair],
                        totals + pair // job.top_k * 4 * count,
                    )
                    add_row(sums + i * SUMS_STRIDE, weight, total, count)
        size = 4 if job.out_type == arithmetic.FP32 else 2
        for token in range(job.tokens):
            target = job.out + token * job.out_stride + first * size
            write_row(totals + token * 4 * count, target, job.out_type, count)

    return pack_tokens, gate_up, down
