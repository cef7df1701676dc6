"""RMSNorm and rotary embedding as one native call each. In torch each is a dozen small operations.

They round once, at the end, where vLLM's PyTorch forms round several times on the way.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from numpy import float32, int64
from torch import Tensor
from vllm import ir

from moe_kernels.cpu import threads
from moe_kernels.cpu.arithmetic import TYPE_CODES, add_row, dot, read_row, size_of, write_row
from moe_kernels.cpu.native import entry_point, float_of, pointer, record

NORM = threads.job_layout(
    *("x", "residual", "weight", "out", "new_residual", "scratch"),
    *("type", "rows", "width", "epsilon"),
)
ROTATE = threads.job_layout(
    *("x", "out", "positions", "table", "scratch", "x_stride", "type", "tokens"),
    *("heads", "head_size", "table_rows", "rotated", "halves"),
)


def install() -> None:
    _compiled()
    for op, function in (
        (ir.ops.rms_norm, rms_norm),
        (ir.ops.fused_add_rms_norm, fused_add_rms_norm),
        (ir.ops.rotary_embedding, rotary_embedding),
    ):
        stock = op.impls["native"]
        stock.impl_fn = _or_else(function, stock.impl_fn)


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: Any = None) -> Any:
    results = fused_add_rms_norm(x, None, weight, epsilon, variance_size)
    return results and results[0]


def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    variance_size: Any = None,
) -> Any:
    """Like the others here, it returns None for arguments that it does not take."""
    width = x.shape[-1]
    if (
        variance_size
        or weight is None
        or weight.shape != (width,)
        or not _plain(x.dtype, x, weight)
    ):
        return None
    if x_residual is not None and (x_residual.shape != x.shape or not _plain(x.dtype, x_residual)):
        return None
    out, total = torch.empty_like(x), None if x_residual is None else torch.empty_like(x)
    tensors = (x, x_residual, weight, out, total, x.new_empty(2 * width, dtype=torch.float32))
    fields = (
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        *(TYPE_CODES[x.dtype], x.numel() // width, width, threads.float_field(epsilon)),
    )
    threads.run(_compiled()[0], fields, 1)
    return out, total


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> Any:
    dtype, tokens, results = query.dtype, query.shape[0], []
    if positions.shape != (tokens,) or positions.dtype != torch.int64 or positions.stride(0) != 1:
        return None
    if not _plain(dtype, cos_sin_cache) or cos_sin_cache.shape[1] > head_size:
        return None
    scratch = query.new_empty(2 * head_size, dtype=torch.float32)
    for x in (query, key):
        if x.ndim != 2 or (x.dtype, x.shape[0], x.stride(1), x.shape[1] % head_size) != (
            dtype,
            tokens,
            1,
            0,
        ):
            return None
        results.append(x.new_empty(x.shape))
        fields = (
            *[tensor.data_ptr() for tensor in (x, results[-1], positions, cos_sin_cache, scratch)],
            *(x.stride(0), TYPE_CODES[dtype], tokens, x.shape[1] // head_size, head_size),
            *(*cos_sin_cache.shape, is_neox),
        )
        threads.run(_compiled()[1], fields, 1)
    return tuple(results)


def _or_else(function: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def either(*args: Any, **kwargs: Any) -> Any:
        # While vLLM compiles, tensors are of a subclass that has no memory.
        real = type(args[0]) is Tensor and not torch.compiler.is_compiling()
        result = function(*args, **kwargs) if real else None
        return stock(*args, **kwargs) if result is None else result

    return either


def _plain(dtype: torch.dtype, *tensors: Tensor) -> bool:
    return dtype in TYPE_CODES and all(
        t.dtype == dtype and t.is_cpu and t.is_contiguous() and t.numel() for t in tensors
    )


@functools.cache
def _compiled() -> tuple[Any, Any]:
    return entry_point(_normalize), entry_point(_rotate)


def _normalize(address: int) -> None:
    job = record(address, NORM)
    width, spare = job.width, job.scratch + 4 * job.width
    values, others = pointer(job.scratch, float32), pointer(spare, float32)
    for row in range(job.rows):
        at = row * width * size_of(job.type)
        read_row(job.x + at, job.type, job.scratch, width)
        if job.residual:
            read_row(job.residual + at, job.type, spare, width)
            add_row(spare, float32(1), job.scratch, width)
            write_row(job.scratch, job.new_residual + at, job.type, width)
        scale = float32(
            1 / math.sqrt(dot(job.scratch, job.scratch, width) / width + float_of(job.epsilon))
        )
        read_row(job.weight, job.type, spare, width)
        for i in range(width):
            values[i] = values[i] * scale * others[i]
        write_row(job.scratch, job.out + at, job.type, width)


def _rotate(address: int) -> None:
    """A row of the table has cosines, then sines. A pair is in two halves, or else side by side."""
    job = record(address, ROTATE)
    size, pairs, table = size_of(job.type), job.rotated // 2, job.scratch + 4 * job.head_size
    values, angles = pointer(job.scratch, float32), pointer(table, float32)
    step, apart = (1, pairs) if job.halves else (2, 1)
    for token in range(job.tokens):
        position = min(max(pointer(job.positions, int64)[token], 0), job.table_rows - 1)
        read_row(job.table + position * job.rotated * size, job.type, table, job.rotated)
        for head in range(job.heads):
            source = job.x + (token * job.x_stride + head * job.head_size) * size
            read_row(source, job.type, job.scratch, job.head_size)
            for i in range(pairs):
                first, second = values[i * step], values[i * step + apart]
                values[i * step] = first * angles[i] - second * angles[pairs + i]
                values[i * step + apart] = second * angles[i] + first * angles[pairs + i]
            target = job.out + (token * job.heads + head) * job.head_size * size
            write_row(job.scratch, target, job.type, job.head_size)
