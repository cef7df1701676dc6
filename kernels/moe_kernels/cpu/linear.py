"""A dense layer through the experts' product, for the plugin's CPU host. Activations stay bf16."""

import functools
from typing import Any

import torch
from numpy import int64
from torch import Tensor

from moe_kernels.cpu import threads
from moe_kernels.cpu.arithmetic import BF16, ONE, fill_row, read_row, write_row
from moe_kernels.cpu.native import entry_point, pointer, record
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
from moe_kernels.fp8 import E4M3, cdiv

BLOCK = 128
BYTES_PER_THREAD = 2**18  # of weights; for less, waking a thread takes longer than it saves
JOB = threads.job_layout(
    ("matrix", MATRIX),
    *("rows", "item_rows", "packed_stride", "scratch_stride"),
    *("x", "x_stride", "out", "tokens", "packed", "scratch"),
)


def takes(x: Tensor, weight: Tensor, scale: Tensor | None) -> bool:
    """bf16 activations, and bf16 weights or FP8 ones with a float32 scale for each block of 128."""
    if x.dtype != torch.bfloat16 or weight.ndim != 2 or not (x.is_cpu and weight.is_cpu):
        return False
    rows, columns = weight.shape
    if x.shape[-1] != columns or weight.stride(1) != 1 or not (rows and x.numel()):
        return False
    if scale is None:
        return weight.dtype == torch.bfloat16
    blocks = (cdiv(rows, BLOCK), cdiv(columns, BLOCK))
    return weight.dtype == E4M3 and scale.dtype == torch.float32 and scale.shape == blocks


def compile_for(dtype: torch.dtype) -> None:
    _compiled(_kernel(dtype))


def linear(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """`x @ weight.T`, for what `takes` accepts."""
    kernel, (rows, columns) = _kernel(weight.dtype), weight.shape
    out, x = x.new_empty((*x.shape[:-1], rows)), x.reshape(-1, columns)
    x, tokens = x if x.stride(1) == 1 else x.contiguous(), x.shape[0]
    count = threads.available() if tokens * weight.nbytes > BYTES_PER_THREAD else 1
    packed = packed_bytes(kernel, columns)
    scratch = panel_bytes(kernel) + 8 * MOST_TOKENS + min(tokens, MOST_TOKENS) * SUMS_STRIDE
    _workspace, addresses = threads.allocate(x, (tokens * packed, count * scratch))
    scales = None if scale is None else Scales(scale[None], BLOCK, BLOCK)
    fields = (
        *matrix_fields(weight[None], kernel.group, scales),
        *(rows, rows_per_item(rows, count, kernel.rows), packed, scratch),
        *(x.data_ptr(), 2 * x.stride(0), out.data_ptr(), tokens, *addresses),
    )
    threads.run(_compiled(kernel), fields, count)
    return out


def _kernel(dtype: torch.dtype) -> Kernel:
    return kernel_for(dtype, BLOCK // dtype.itemsize)


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    GROUP, INPUTS = kernel.group, panel_bytes(kernel)
    SUMS = INPUTS + 8 * MOST_TOKENS
    multiply, pack = product_for(kernel)

    def work(address: int) -> None:
        """The first tickets each pack a token, and the others multiply some rows."""
        job = record(address, JOB)
        scratch = job.scratch + threads.thread_number(address) * job.scratch_stride
        columns, inputs, sums = job.matrix.columns, scratch + INPUTS, scratch + SUMS
        step = tokens_per_pass(job.tokens, job.packed_stride)
        while True:
            ticket = threads.draw_ticket(address)
            first = (ticket - job.tokens) * job.item_rows
            if ticket < job.tokens:
                for column in range(0, columns, GROUP):
                    fill_row(sums, 0, GROUP)
                    source = job.x + ticket * job.x_stride + 2 * column
                    read_row(source, BF16, sums, min(GROUP, columns - column))
                    pack(
                        sums, ONE, job.packed + ticket * job.packed_stride, column // GROUP, columns
                    )
                threads.finish_item(address)
            elif first < job.rows:
                threads.wait_for_items(address, job.tokens)
                count = min(job.item_rows, job.rows - first)
                for start in range(0, job.tokens, step):
                    tokens = min(step, job.tokens - start)
                    for i in range(tokens):
                        pointer(inputs, int64)[i] = job.packed + (start + i) * job.packed_stride
                    multiply(job.matrix, 0, first, count, inputs, tokens, sums, scratch)
                    for i in range(tokens):
                        target = job.out + 2 * ((start + i) * job.rows + first)
                        write_row(sums + i * SUMS_STRIDE, target, BF16, count)
            else:
                return

    return entry_point(work, kernel)
