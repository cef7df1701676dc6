"""Native code for the attention of a decode step, where torch spends its time on gathering pages.

Caches are [pages, heads, page size, dim] and tokens [tokens, heads, dim], each with dense last two
dimensions. Whatever a table or a slot names outside the cache is passed over.
"""

import functools
import math
from typing import Any

from numpy import float32, int32, int64, uint8
from torch import Tensor

from moe_kernels.cpu import threads
from moe_kernels.cpu.arithmetic import (
    ONE,
    TYPE_CODES,
    add_row,
    dot,
    exp,
    fill_row,
    read_row,
    scale_row,
    write_row,
)
from moe_kernels.cpu.native import entry_point, float_of, native, pointer, record

POSITIONS_PER_THREAD = 128  # for fewer, waking a thread takes longer than it saves
NO_SINK = float32(-math.inf)
_CACHE = ("keys", "values", "page_stride", "head_stride", "pages", "heads", "page_size", "row")
WRITE = threads.job_layout(*_CACHE, "key", "key_stride", "value", "value_stride", "slots", "tokens")
ATTEND = threads.job_layout(
    *_CACHE,
    *("query", "query_stride", "out", "out_stride", "type", "dim", "sharing"),
    *("lengths", "table", "table_stride", "requests", "longest", "scale", "scratch"),
)


def takes(key_cache: Tensor, value_cache: Tensor, *tokens: Tensor) -> bool:
    dtype, dim = key_cache.dtype, key_cache.shape[-1]
    return (
        dtype in TYPE_CODES
        and (key_cache.shape, key_cache.stride()) == (value_cache.shape, value_cache.stride())
        and all(
            t.dtype == dtype and t.shape[-1] == dim and t.stride()[-2:] == (dim, 1)
            for t in (value_cache, *tokens)
        )
    )


def write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    slots, tokens = slots.long().contiguous(), min(slots.shape[0], key.shape[0])
    fields = (*_rows(key), *_rows(value), slots.data_ptr(), tokens)
    threads.run(compiled()[0], (*_cache(key_cache, value_cache), *fields), 1)


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    lengths: Tensor,
    table: Tensor,
    scale: float,
) -> None:
    """One query token for each request, which sees the first `lengths` positions of its pages."""
    (requests, heads, dim), (_, kv_heads, page_size, _) = query.shape, key_cache.shape
    lengths, table, known = lengths.int().contiguous(), table.int(), lengths.tolist()
    longest, sharing = min(max(known), table.shape[1] * page_size), heads // kv_heads
    count = threads.available() if sum(known) > POSITIONS_PER_THREAD else 1
    scratch = lengths.new_empty(count * (sharing * (longest + 2 * dim) + dim))
    fields = (
        *(*_rows(query), *_rows(output), TYPE_CODES[query.dtype], dim, sharing),
        *(lengths.data_ptr(), *_rows(table), requests, longest),
        *(threads.float_field(scale), scratch.data_ptr()),
    )
    threads.run(compiled()[1], (*_cache(key_cache, value_cache), *fields), count)


@functools.cache
def compiled() -> tuple[Any, Any]:
    return entry_point(_write), entry_point(_attend)


def _rows(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.stride(0) * tensor.itemsize


def _cache(keys: Tensor, values: Tensor) -> tuple[int, ...]:
    size, (by_page, by_head, by_position, _) = keys.itemsize, keys.stride()
    places = (keys.data_ptr(), values.data_ptr(), by_page * size, by_head * size)
    return (*places, *keys.shape[:3], by_position * size)


def _write(address: int) -> None:
    job = record(address, WRITE)
    for token in range(job.tokens):
        page, position = divmod(pointer(job.slots, int64)[token], job.page_size)
        for head in range(job.heads if 0 <= page < job.pages else 0):
            at = page * job.page_stride + head * job.head_stride + position * job.row
            _copy(job.key + token * job.key_stride + head * job.row, job.keys + at, job.row)
            _copy(job.value + token * job.value_stride + head * job.row, job.values + at, job.row)


def _attend(address: int) -> None:
    """An item is one request's key head, with the query heads that share it."""
    job = record(address, ATTEND)
    dim, sharing = job.dim, job.sharing
    row = job.scratch + threads.thread_number(address) * 4 * (
        sharing * (job.longest + 2 * dim) + dim
    )
    queries, totals, scores = (
        row + 4 * dim,
        row + 4 * dim * (1 + sharing),
        row + 4 * dim * (1 + 2 * sharing),
    )
    while True:
        request, head = divmod(threads.draw_ticket(address), job.heads)
        if request >= job.requests:
            return
        length = min(pointer(job.lengths, int32)[request], job.longest)
        own = head * sharing * job.row
        read_row(job.query + request * job.query_stride + own, job.type, queries, sharing * dim)
        for position in range(length):
            _read(job, job.keys, request, head, position, row)
            for i in range(sharing):
                score = dot(row, queries + 4 * i * dim, dim)
                pointer(scores, float32)[i * length + position] = score
        for i in range(sharing):
            softmax(scores + 4 * i * length, length, float_of(job.scale), NO_SINK)
        fill_row(totals, 0, sharing * dim)
        for position in range(length):
            _read(job, job.values, request, head, position, row)
            for i in range(sharing):
                add_row(
                    row, pointer(scores, float32)[i * length + position], totals + 4 * i * dim, dim
                )
        write_row(totals, job.out + request * job.out_stride + own, job.type, sharing * dim)


@native(forceinline=True)
def _read(job: Any, cache: int, request: int, head: int, position: int, row: int) -> None:
    index, within = divmod(position, job.page_size)
    page = min(max(pointer(job.table + request * job.table_stride, int32)[index], 0), job.pages - 1)
    source = cache + page * job.page_stride + head * job.head_stride + within * job.row
    read_row(source, job.type, row, job.dim)


@native(fastmath=False)
def softmax(address: int, count: int, scale: float32, sink: float32) -> None:
    """Of a row times `scale`, which is positive. `sink` takes a share of the whole too."""
    scores, peak = pointer(address, float32), max(_largest(address, count) * scale, sink)
    for i in range(count):
        scores[i] = exp(scores[i] * scale - peak)
    scale_row(address, ONE / (_total(address, count) + math.exp(sink - peak)), count)


@native(fastmath={"reassoc", "nnan", "nsz"})
def _largest(address: int, count: int) -> float32:
    scores = pointer(address, float32)
    peak = float32(-3e38)
    for i in range(count):
        peak = scores[i] if scores[i] > peak else peak
    return peak


@native(fastmath={"reassoc"})
def _total(address: int, count: int) -> float32:
    total = float32(0)
    for i in range(count):
        total += pointer(address, float32)[i]
    return total


@native
def _copy(source: int, target: int, size: int) -> None:
    for i in range(size):
        pointer(target, uint8)[i] = pointer(source, uint8)[i]
