"""Causal attention for many tokens of one request, through the experts' native product.

An item is some queries of one key head. Its keys are the weights of one product, and its values,
transposed, are those of a second. Neither reaches past the item's last query.
"""

import functools
from typing import Any

import torch
from numpy import float32, int64
from torch import Tensor

from moe_kernels.cpu import product, threads
from moe_kernels.cpu.arithmetic import TYPE_CODES, fill_row, read_row, round_to_bf16, write_row
from moe_kernels.cpu.native import LINE, entry_point, float_of, native_for, pointer, record
from moe_kernels.cpu.plan import Plan, address_of
from moe_kernels.cpu.product import MATRIX, Work
from moe_kernels.cpu.vectors import Kernel, kernel_for
from moe_kernels.formats import Weights
from moe_kernels.formats.plain import Plain
from moe_kernels.fp8 import cdiv
from moe_plugin.adapter.cpu_host.paged import NO_SINK, softmax

ROWS = (12, 96)  # the fewest and the most in an item, which has one for each query of each head
MATRIX_WORDS = MATRIX.itemsize // 8
JOB = threads.job_layout(
    *(("keys", MATRIX), ("values", MATRIX), "query", "out", "sinks", "type", "size", "scale"),
    *("tokens", "length", "window", "key_heads", "sharing", "queries"),
    *("scratch", "scratch_stride", "sums", "sums_stride", "packed", "packed_stride"),
)
VALUES_OFFSET = JOB.fields["values"][1]  # type: ignore[index]


def attend(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int, sinks: Tensor | None
) -> Tensor:
    """`query` is [tokens, heads, dim], for the last positions of [key heads, length, dim].

    Args:
        window: How many positions a token sees, itself among them. All, unless it is positive.
        sinks: [heads], one more score in each softmax, with no value behind it.
    """
    (tokens, heads, dim), (key_heads, length, _) = query.shape, keys.shape
    if {keys.dtype, values.dtype} != {query.dtype} or values.shape != (key_heads, length, dim):
        raise ValueError(f"values are {values.dtype} {values.shape}, unlike the keys or the query")
    if keys.shape[2] != dim or heads % key_heads or tokens > length:
        raise ValueError(f"a query of {query.shape} cannot attend to keys of {keys.shape}")
    arguments: dict[str, Any] = {
        "query": query.contiguous(),
        "keys": keys.contiguous(),
        "values": values.mT.contiguous(),
        "sinks": None if sinks is None else sinks.float().reshape(heads).contiguous(),
        "out": query.new_empty(query.shape),
    }
    kernel, sharing, count = _kernel(query.dtype), heads // key_heads, threads.available()
    rows = min(max(product.MOST_SUMS // length, ROWS[0]), ROWS[1])
    rows, widest = cdiv(rows, sharing) * sharing, max(length, dim)
    strides = product.sums_bytes(widest), product.packed_bytes(kernel, widest)
    sums = product.panel_bytes(kernel) + cdiv(MATRIX.itemsize + 8 * rows, LINE) * LINE
    packed, scratch = sums + rows * strides[0], sums + rows * sum(strides)
    plan = Plan()
    matrices = (
        product.matrix_fields(name, kernel.format, Weights(arguments[name]), kernel)
        for name in ("keys", "values")
    )
    fields = (
        *(field for matrix in matrices for field in matrix),
        *(address_of(arguments, name) for name in ("query", "out", "sinks")),
        *(TYPE_CODES[query.dtype], query.itemsize, threads.float_field(scale), tokens, length),
        *(window if window > 0 else length, key_heads, sharing, rows // sharing),
        *(plan.reserve(count * scratch), scratch, sums, strides[0], packed, strides[1]),
    )
    plan.add(compiled(query.dtype), fields, count)
    plan.run(query, arguments)
    return arguments["out"]


def _kernel(dtype: torch.dtype) -> Kernel:
    return kernel_for(Plain(dtype), dtype, 128 // dtype.itemsize)


@functools.cache
def compiled(dtype: torch.dtype) -> Any:
    kernel = _kernel(dtype)
    PANEL_BYTES, ROUNDS = product.panel_bytes(kernel), kernel.dot
    INPUTS = PANEL_BYTES + MATRIX.itemsize
    multiply, _, pack_row = product.product_for(kernel)

    @native_for(kernel)
    def attend_item(job: Any, head: int, first: int, scratch: int, values: Any) -> None:
        dim, sharing, stride = job.keys.columns, job.sharing, job.sums_stride
        inputs, sums = pointer(scratch + INPUTS, int64), scratch + job.sums
        queries, position = min(job.queries, job.tokens - first), job.length - job.tokens + first
        begin, rows = max(position + 1 - job.window, 0), queries * sharing
        seen, row_bytes = position + queries - begin, dim * job.size
        at, by_token = (first * job.key_heads + head) * sharing, job.key_heads * sharing
        for row in range(rows):
            inputs[row] = scratch + job.packed + row * job.packed_stride
            place = (at + row // sharing * by_token + row % sharing) * row_bytes
            read_row(job.query + place, job.type, sums, dim)
            pack_row(sums, dim, inputs[row])
        values.data, values.columns = job.values.data + begin * job.size, seen
        rest = (scratch + INPUTS, rows, sums, stride, scratch, values.data)
        multiply(job.keys, Work(head, begin, seen, *rest))
        for row in range(rows):
            scores, stop = sums + row * stride, position + row // sharing + 1 - begin
            start, sink = max(stop - job.window, 0), NO_SINK
            if job.sinks:
                sink = pointer(job.sinks, float32)[head * sharing + row % sharing]
            softmax(scores + 4 * start, stop - start, float_of(job.scale), sink)
            fill_row(scores, 0, start)
            fill_row(scores + 4 * stop, 0, seen - stop)
            if ROUNDS:
                round_to_bf16(scores, stop)
            pack_row(scores, seen, inputs[row])
        multiply(values, Work(head, int64(0), dim, *rest))  # type: ignore[arg-type]
        for row in range(rows):
            place = (at + row // sharing * by_token + row % sharing) * row_bytes
            write_row(sums + row * stride, job.out + place, job.type, dim)

    def work(address: int) -> None:
        """A thread narrows its own copy of the values' matrix. The longest items go first."""
        job = record(address, JOB)
        scratch = job.scratch + threads.thread_number(address) * job.scratch_stride
        for word in range(MATRIX_WORDS):
            source = pointer(address + VALUES_OFFSET, int64)
            pointer(scratch + PANEL_BYTES, int64)[word] = source[word]
        values, blocks = record(scratch + PANEL_BYTES, MATRIX), -(-job.tokens // job.queries)
        while True:
            head, done = divmod(threads.draw_ticket(address), blocks)
            if head >= job.key_heads:
                return
            attend_item(job, head, (blocks - 1 - done) * job.queries, scratch, values)

    return entry_point(work, kernel)
