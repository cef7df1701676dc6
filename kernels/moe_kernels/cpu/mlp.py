"""The experts of a layer in one native call, as three phases of items that threads draw in order.

1. Round and pack some tokens. One item sorts the pairs by expert instead.
2. Gate and up for some features of one expert, activated, rounded and packed.
3. Some rows of every expert's `w2`, added up in the order of the experts and written out.

A pair is one choice of one token, numbered `token * top_k + choice`.
"""

import functools
import math
from typing import Any

import torch
from numpy import float32, int32, int64

from moe_kernels.config import ACTIVATIONS, Experts
from moe_kernels.cpu import arithmetic, product, threads
from moe_kernels.cpu.arithmetic import TYPE_CODES, activate, add_row, fill_row, read_row, write_row
from moe_kernels.cpu.native import LINE, entry_point, native, native_for, pointer, record
from moe_kernels.cpu.plan import Arguments, At, Plan, address_of
from moe_kernels.cpu.product import MATRIX, MOST_TOKENS, Work, add_bias, address_of_row, even_share
from moe_kernels.cpu.vectors import Kernel, kernel_for
from moe_kernels.fp8 import cdiv

TOKENS_PER_ITEM = 16  # to pack
SPARE_ROWS = 2  # of sums, in a thread's scratch

_OPTIONAL = ("x_scale", "expert_map", "a13_scale", "a2_scale")
_FLAGS = ("gated", "interleaved", "up_first", "weights_on_input", "ue8m0_activations")
JOB = threads.job_layout(
    *(("w13", MATRIX), ("w2", MATRIX), ("activation", arithmetic.ACTIVATION)),
    *("x", "x_stride", "x_type", "out", "out_stride", "out_type", "weights", "ids", *_OPTIONAL),
    *("packed_x", "packed_x_stride", "packed_inner", "packed_inner_stride"),
    *("order", "starts", "chosen", "scratch", "scratch_stride", "sums_stride", "totals_offset"),
    *("tokens", "top_k", "num_global", "num_local", "slots", "tokens_to_pack"),
    *("features", "down_rows", "gate_up_pass", "down_pass", *_FLAGS),
)


def plan_experts(
    plan: Plan, arguments: Arguments, experts: Experts, count: int, choices: tuple[At, At, int]
) -> None:
    """`arguments` has `x`, `out`, `x_scale` and the fields of `experts`, as `forms` leaves them.

    `choices` are contiguous float32 weights and int32 ids, and `top_k`. With `x_scale`, which has
    one for each group, `x` holds e4m3 values already.
    """
    x, out, (weights, ids, top_k) = arguments["x"], arguments["out"], choices
    kernel, tokens, hidden, inner = kernel_of(experts), len(x), experts.hidden, experts.intermediate
    pairs, format = tokens * top_k, experts.format
    slots = min(pairs, experts.num_local)
    features = product.rows_per_item(inner, tokens, count, kernel.group, slots)
    down_rows = product.rows_per_item(hidden, tokens, count, kernel.rows)

    x_stride, inner_stride = (product.packed_bytes(kernel, size) for size in (hidden, inner))
    passes = [product.most_per_pass(tokens, stride) for stride in (x_stride, inner_stride)]
    sums_stride = product.sums_bytes(max(2 * features, down_rows))
    totals = (
        product.panel_bytes(kernel) + 8 * MOST_TOKENS + (SPARE_ROWS + max(passes)) * sums_stride
    )
    scratch = totals + cdiv(4 * tokens * down_rows, LINE) * LINE
    in_place = not kernel.decodes and hidden % kernel.unit == 0  # x is a packed row already
    numbers = [experts.swiglu_limit or math.inf, experts.swiglu_alpha, experts.swiglu_beta]
    numbers += [experts.gate_cap or math.inf, experts.up_cap or math.inf]
    fields = (
        *product.matrix_fields("w13", format, experts.weights("w13"), kernel, experts.w13_bias),
        *product.matrix_fields("w2", format, experts.weights("w2"), kernel, experts.w2_bias),
        *(ACTIVATIONS.index(experts.activation), *map(threads.float_field, numbers)),
        *(At("x"), x.stride(0) * x.itemsize, TYPE_CODES[x.dtype]),
        *(At("out"), out.stride(0) * out.itemsize, TYPE_CODES[out.dtype], weights, ids),
        *(address_of(arguments, name) for name in _OPTIONAL),
        At("x") if in_place else plan.reserve(tokens * x_stride),
        x.stride(0) * x.itemsize if in_place else x_stride,
        *(plan.reserve(pairs * inner_stride), inner_stride),
        *(plan.reserve(4 * size) for size in (pairs, experts.num_local + 2, slots + 1)),
        *(plan.reserve(count * scratch), scratch, sums_stride, totals),
        *(tokens, top_k, experts.num_global, experts.num_local, slots, 0 if in_place else tokens),
        *(features, down_rows, *passes, *(getattr(experts, name) for name in _FLAGS)),
    )
    plan.add(_compiled(kernel), fields, count)


def kernel_of(experts: Experts, features: str | None = None) -> Kernel:
    """`features` are as for `kernel_for`."""
    scale = experts.w13_scale if experts.weight_format else None
    scale_dtype = torch.float32 if scale is None else scale.dtype
    return kernel_for(experts.format, experts.operand_dtype, experts.group, scale_dtype, features)


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    pack_tokens, gate_up, down = _phases(kernel)

    def work(address: int) -> None:
        job = record(address, JOB)
        scratch = job.scratch + threads.thread_number(address) * job.scratch_stride
        parts = -(-job.w2.columns // job.features)
        packing = 1 + -(-job.tokens_to_pack // TOKENS_PER_ITEM)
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
    for unused in range(slot, job.slots + 1):
        chosen[unused] = -1
    for pair in range(pairs):
        expert = _local_expert(job, pair)
        if expert >= 0:
            pointer(job.order, int32)[starts[expert + 1]] = pair
            starts[expert + 1] += 1


@native
def _pairs_of(job: Any, slot: int, most: int) -> tuple[int, int, int, int]:
    """A slot's expert, and its places in `order` as start, stop and an even step."""
    expert = pointer(job.chosen, int32)[slot]
    if expert < 0:
        return 0, 0, 0, 1
    start, stop = pointer(job.starts, int32)[expert], pointer(job.starts, int32)[expert + 1]
    return expert, start, stop, even_share(stop - start, most)


@native
def _following(job: Any, matrix: Any, slot: int, again: bool, row: int) -> int:
    """Where the next product starts, as far as can be told. It is only prefetched."""
    return address_of_row(matrix, pointer(job.chosen, int32)[slot if again else slot + 1], row)


@native
def _activated(job: Any, sums: int, count: int, spare: int) -> int:
    """The address of one token's activated features, from its sums in the order of the rows."""
    first, second = sums, sums + 4 * count
    if not job.gated:
        second = spare
        fill_row(second, 1, count)
    elif job.interleaved:
        first, second = spare, spare + job.sums_stride
        for i in range(count):
            pointer(first, float32)[i] = pointer(sums, float32)[2 * i]
            pointer(second, float32)[i] = pointer(sums, float32)[2 * i + 1]
    gate, up = (second, first) if job.up_first else (first, second)
    activate(gate, up, count, job.activation)
    return gate


def _phases(kernel: Kernel) -> tuple[Any, ...]:
    """A thread's scratch has the panel, packed rows' addresses, spare rows, sums and totals."""
    GROUP, INPUTS = kernel.group, product.panel_bytes(kernel)
    SPARE = INPUTS + 8 * MOST_TOKENS
    SCALED, BF16, FP16 = (
        kernel.scaled,
        kernel.dtype == torch.bfloat16,
        kernel.dtype == torch.float16,
    )
    multiply, pack, _ = product.product_for(kernel)

    @native_for(kernel)
    def rounded(values: int, static_scale: int, ue8m0: bool) -> float32:
        """Round one group in place to the operands' type. Returns its scale."""
        if SCALED:
            return arithmetic.round_to_e4m3(values, GROUP, static_scale, ue8m0)
        if BF16:
            arithmetic.round_to_bf16(values, GROUP)
        if FP16:
            arithmetic.round_to_fp16(values, GROUP)
        return arithmetic.ONE

    @native_for(kernel)
    def pack_tokens(job: Any, first: int, scratch: int) -> None:
        hidden, values = job.w13.columns, scratch + SPARE
        groups, size = -(-hidden // GROUP), arithmetic.size_of(job.x_type)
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
                    scale = rounded(values, job.a13_scale, job.ue8m0_activations)
                pack(values, scale, job.packed_x + token * job.packed_x_stride, group, hidden)

    @native_for(kernel)
    def gate_up(job: Any, slot: int, first: int, scratch: int) -> None:
        inner, inputs, order = job.w2.columns, scratch + INPUTS, pointer(job.order, int32)
        spare, stride = scratch + SPARE, job.sums_stride
        sums, count = spare + SPARE_ROWS * stride, min(job.features, inner - first)
        # The features' rows are one run of the matrix, or a run in each of its halves.
        together = job.gated and (job.interleaved or count == inner)
        row, rows = (2 * first, 2 * count) if together else (first, count)
        runs = 2 if job.gated and not together else 1
        expert, start, stop, step = _pairs_of(job, slot, job.gate_up_pass)
        for place in range(start, stop, step):
            tokens = min(step, stop - place)
            for i in range(tokens):
                token = order[place + i] // job.top_k
                pointer(inputs, int64)[i] = job.packed_x + token * job.packed_x_stride
            for run in range(runs):
                following = address_of_row(job.w13, expert, row + inner)
                if run == runs - 1 and place + step >= stop and first + count < inner:
                    following = address_of_row(job.w13, expert, row + rows)
                elif run == runs - 1:
                    again = place + step < stop
                    following = _following(job, job.w13, slot, again, row if again else 0)
                at = sums + 4 * run * count
                work = Work(
                    expert, row + run * inner, rows, inputs, tokens, at, stride, scratch, following
                )
                multiply(job.w13, work)
                for i in range(tokens if job.weights_on_input else 0):
                    weight = pointer(job.weights, float32)[order[place + i]]
                    arithmetic.scale_row(at + i * stride, weight, rows)
                add_bias(job.w13, work, spare)
            for i in range(tokens):
                values = _activated(job, sums + i * stride, count, spare)
                fill_row(values + 4 * count, 0, -count % GROUP)
                packed = job.packed_inner + (place + i) * job.packed_inner_stride
                for feature in range(0, count, GROUP):
                    scale = rounded(values + 4 * feature, job.a2_scale, job.ue8m0_activations)
                    pack(values + 4 * feature, scale, packed, (first + feature) // GROUP, inner)

    @native_for(kernel)
    def down(job: Any, first: int, scratch: int) -> None:
        inputs, spare, stride = scratch + INPUTS, scratch + SPARE, job.sums_stride
        sums, totals = spare + SPARE_ROWS * stride, scratch + job.totals_offset
        count = min(job.down_rows, job.w13.columns - first)
        fill_row(totals, 0, job.tokens * count)
        for slot in range(job.slots):
            expert, start, stop, step = _pairs_of(job, slot, job.down_pass)
            for place in range(start, stop, step):
                tokens = min(step, stop - place)
                for i in range(tokens):
                    packed = job.packed_inner + (place + i) * job.packed_inner_stride
                    pointer(inputs, int64)[i] = packed
                following = _following(job, job.w2, slot, place + step < stop, first)
                work = Work(expert, first, count, inputs, tokens, sums, stride, scratch, following)
                multiply(job.w2, work)
                add_bias(job.w2, work, spare)
                for i in range(tokens):
                    pair = pointer(job.order, int32)[place + i]
                    weight = pointer(job.weights, float32)[pair]
                    weight = arithmetic.ONE if job.weights_on_input else weight
                    add_row(
                        sums + i * stride, weight, totals + pair // job.top_k * 4 * count, count
                    )
        for token in range(job.tokens):
            target = job.out + token * job.out_stride + first * arithmetic.size_of(job.out_type)
            write_row(totals + token * 4 * count, target, job.out_type, count)

    return pack_tokens, gate_up, down
