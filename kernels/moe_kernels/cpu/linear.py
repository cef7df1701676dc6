"""A dense layer through the experts' product, for the plugin's CPU host. Activations stay bf16."""

import functools
from typing import Any

import torch
from numpy import int64
from torch import Tensor

from moe_kernels import formats
from moe_kernels.cpu import product, threads
from moe_kernels.cpu.arithmetic import BF16, read_row, write_row
from moe_kernels.cpu.native import entry_point, pointer, record
from moe_kernels.cpu.plan import Arguments, At, Plan, remembered
from moe_kernels.cpu.product import MATRIX, MOST_TOKENS, Work, address_of_row, even_share
from moe_kernels.cpu.vectors import Kernel, kernel_for
from moe_kernels.formats import Weights
from moe_kernels.fp8 import E4M3, cdiv

BLOCK = 128
BYTES_PER_THREAD = 2**18  # of weights; for less, waking a thread takes longer than it saves
FORMATS = {torch.bfloat16: formats.named("bf16"), E4M3: formats.named("fp8_block")}
JOB = threads.job_layout(
    ("matrix", MATRIX),
    *("x", "x_stride", "out", "tokens", "item_rows", "most_tokens"),
    *("packed", "packed_stride", "scratch", "scratch_stride", "sums_stride"),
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
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    if x.ndim != 2 or x.stride(1) != 1:
        x = x.reshape(-1, x.shape[-1]).contiguous()
    arguments = {"x": x, "weight": weight, "weight_scale": scale}
    plan = remembered(_plan, arguments)
    arguments["out"] = out
    plan.run(x, arguments)
    return out


def _plan(arguments: Arguments, count: int) -> Plan:
    (x, weight, scale), plan = arguments.values(), Plan()
    kernel, tokens, (rows, columns) = _kernel(weight.dtype), len(x), weight.shape
    count = count if tokens * weight.nbytes > BYTES_PER_THREAD else 1
    item_rows = product.rows_per_item(rows, tokens, count, kernel.rows)
    packed, sums = product.packed_bytes(kernel, columns), product.sums_bytes(item_rows)
    most = product.most_per_pass(tokens, packed)
    room = max(most * sums, product.sums_bytes(columns))  # a token is packed by way of the sums
    scratch = product.panel_bytes(kernel) + 8 * MOST_TOKENS + room
    weights = Weights(weight[None], None if scale is None else scale[None])
    fields = (
        *product.matrix_fields("weight", FORMATS[weight.dtype], weights, kernel),
        *(At("x"), 2 * x.stride(0), At("out"), tokens, item_rows, most),
        *(plan.reserve(tokens * packed), packed, plan.reserve(count * scratch), scratch, sums),
    )
    plan.add(_compiled(kernel), fields, count)
    return plan


def _kernel(dtype: torch.dtype) -> Kernel:
    return kernel_for(FORMATS[dtype], dtype, BLOCK // dtype.itemsize)


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    INPUTS = product.panel_bytes(kernel)
    SUMS = INPUTS + 8 * MOST_TOKENS
    multiply, _, pack_row = product.product_for(kernel)

    def work(address: int) -> None:
        """The first tickets each pack a token, and the others multiply some rows."""
        job = record(address, JOB)
        scratch = job.scratch + threads.thread_number(address) * job.scratch_stride
        columns, inputs, sums = job.matrix.columns, scratch + INPUTS, scratch + SUMS
        step = even_share(job.tokens, job.most_tokens)
        rows, stride = job.matrix.rows, job.sums_stride
        while True:
            ticket = threads.draw_ticket(address)
            first = (ticket - job.tokens) * job.item_rows
            if ticket < job.tokens:
                read_row(job.x + ticket * job.x_stride, BF16, sums, columns)
                pack_row(sums, columns, job.packed + ticket * job.packed_stride)
                threads.finish_item(address)
            elif first < rows:
                threads.wait_for_items(address, job.tokens)
                count = min(job.item_rows, rows - first)
                for start in range(0, job.tokens, step):
                    tokens = min(step, job.tokens - start)
                    for i in range(tokens):
                        pointer(inputs, int64)[i] = job.packed + (start + i) * job.packed_stride
                    following = first if start + step < job.tokens else first + count
                    following = address_of_row(job.matrix, 0, following)
                    part = Work(0, first, count, inputs, tokens, sums, stride, scratch, following)
                    multiply(job.matrix, part)
                    for i in range(tokens):
                        target = job.out + 2 * ((start + i) * rows + first)
                        write_row(sums + i * stride, target, BF16, count)
            else:
                return

    return entry_point(work, kernel)
