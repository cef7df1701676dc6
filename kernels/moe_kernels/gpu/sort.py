"""A batch's first two launches: route, count and quantize; then sort the pairs by expert.

A pair is one choice of one token, numbered `token * top_k + slot`. The sort is a counting sort over
chunks of tokens. Integer atomics order the pairs within a chunk, so that order may change between
runs; no result depends on it, because a product treats all the rows of a tile alike.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.fp8 import E4M3, cdiv
from moe_kernels.gpu.arithmetic import encode
from moe_kernels.gpu.launch import begin, launch, next_power_of_two
from moe_kernels.gpu.operands import Matrices, layer_of, load_group, matrices, row_pointers
from moe_kernels.gpu.routing import (
    ROUTING_ARGUMENTS,
    TOKENS_PER_BLOCK,
    Router,
    dense,
    route_block,
)

MAX_CHUNKS = 128  # every sorting program reads every chunk's counts, so they must stay few
MAX_QUANTIZERS = 64  # per expert of the batched layout, most of whose capacity is unused
PAIRS_PER_BLOCK = tl.constexpr(256)
VALUES_PER_PROGRAM = tl.constexpr(4096)  # to quantize
COUNTS_PER_BLOCK = tl.constexpr(8192)


class Dispatched(NamedTuple):
    x: Tensor
    x_scale: Tensor | None
    local: Tensor  # [pairs]: the local expert, or −1
    order: Tensor  # [pairs]: pairs by local expert; those of no local expert are left out
    counts: Tensor  # [local experts]


def dispatch(
    x: Tensor,
    x_scale: Tensor | None,
    router: Router,
    routing: tuple[Any, ...],
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
) -> Dispatched:
    """If `routing` holds logits, `weights` and `ids` are written; otherwise they are read."""
    tokens, device = x.shape[0], x.device
    block = TOKENS_PER_BLOCK.value
    chunk = cdiv(tokens, MAX_CHUNKS * block) * block
    chunks, bins = cdiv(tokens, chunk), max(32, next_power_of_two(experts.num_local))
    local, rank, order = (x.new_empty(ids.numel(), dtype=torch.int32) for _ in range(3))
    histograms = x.new_empty((chunks, bins), dtype=torch.int32)
    counts = x.new_empty(experts.num_local, dtype=torch.int32)

    values, scale, quantizers = _quantized_like(x, experts)
    launch(
        prepare_kernel,
        (chunks + quantizers,),
        device,
        *(matrices(x), experts.a13_scale, values, scale, *routing, weights, ids),
        *(dense(experts.expert_map), experts.num_local, tokens, chunk, local, rank, histograms),
        *(layer_of(experts), router, bins),
    )
    launch(
        sort_kernel,
        (chunks,),
        device,
        *(local, rank, histograms, order, counts, experts.num_local, ids.numel()),
        *(chunk * router.top_k, bins),
        num_warps=8,
    )
    if values is None:
        return Dispatched(x, x_scale, local, order, counts)
    return Dispatched(values, scale, local, order, counts)


def quantize_batched(
    x: Tensor, x_scale: Tensor | None, counts: Tensor, experts: Experts
) -> tuple[Tensor, Tensor | None]:
    """The used rows of [experts, capacity, hidden] as the first product takes them."""
    values, scale, quantizers = _quantized_like(x, experts)
    if values is None:
        return x, x_scale
    launch(
        quantize_batched_kernel,
        (min(quantizers, MAX_QUANTIZERS), x.shape[0]),
        x.device,
        *(matrices(x), experts.a13_scale, values, scale, counts, x.shape[1], layer_of(experts)),
    )
    return values, scale


def _quantized_like(x: Tensor, experts: Experts) -> tuple[Tensor | None, Tensor | None, int]:
    """Room for `x` in FP8 and the programs per matrix that fill it, if it needs quantizing."""
    if not experts.quantized or x.dtype == E4M3:
        return None, None, 0
    groups = cdiv(experts.hidden, experts.group)
    scale = x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)
    programs = cdiv(x.shape[-2] * groups * experts.group, VALUES_PER_PROGRAM.value)
    return x.new_empty(x.shape, dtype=E4M3), scale, programs


@triton.jit(
    do_not_specialize=[
        *ROUTING_ARGUMENTS,
        *("a13_scale", "weights", "ids", "expert_map", "num_local", "tokens", "chunk"),
    ]
)
def prepare_kernel(
    x: Matrices,
    a13_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_local: tl.tensor,
    tokens: tl.tensor,
    chunk: tl.tensor,
    local: tl.tensor,
    rank: tl.tensor,
    histograms: tl.tensor,
    LAYER: tl.constexpr,
    ROUTER: tl.constexpr,
    BINS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first programs each route and count a chunk. The rest quantize `x` meanwhile."""
    begin(PDL)
    program, chunks = tl.program_id(0), tl.cdiv(tokens, chunk)
    if program < chunks:
        histogram = histograms + program * BINS
        tl.store(histogram + tl.arange(0, BINS), 0)
        first = program * chunk
        last = tl.minimum(first + chunk, tokens)
        if logits is not None:
            for token in range(first, last, TOKENS_PER_BLOCK):
                route_block(
                    logits, logits_stride, bias, padding, weights, ids,
                    token, tokens, ROUTER,
                )  # fmt: skip
        tl.debug_barrier()  # other threads than wrote them read the ids and add to the zeros

        for start in range(first * ROUTER.top_k, last * ROUTER.top_k, PAIRS_PER_BLOCK):
            pair = start + tl.arange(0, PAIRS_PER_BLOCK)
            inside = pair < last * ROUTER.top_k
            expert = tl.load(ids + pair, inside, other=-1)
            if expert_map is not None:
                known = (expert >= 0) & (expert < ROUTER.experts)
                expert = tl.load(expert_map + expert, known, other=-1)
            mine = (expert >= 0) & (expert < num_local)
            before = tl.atomic_add(histogram + expert, 1, mine, sem="relaxed", scope="cta")
            tl.store(local + pair, tl.where(mine, expert, -1), inside)
            tl.store(rank + pair, before, mine)
    elif values is not None:
        _quantize(x, a13_scale, values, scale, 0, program - chunks, tokens, 0, LAYER)


@triton.jit(do_not_specialize=["num_local", "pairs", "chunk_pairs"])
def sort_kernel(
    local: tl.tensor,
    rank: tl.tensor,
    histograms: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    num_local: tl.tensor,
    pairs: tl.tensor,
    chunk_pairs: tl.tensor,
    BINS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Place one chunk's pairs: after those of lower experts, then after those of lower chunks."""
    begin(PDL)
    CHUNKS: tl.constexpr = max(1, min(32, COUNTS_PER_BLOCK // BINS))
    program, chunks = tl.program_id(0), tl.num_programs(0)
    bins = tl.arange(0, BINS)
    everyone = tl.zeros((CHUNKS, BINS), tl.int32)
    earlier = tl.zeros((CHUNKS, BINS), tl.int32)
    for start in range(0, chunks, CHUNKS):
        chunk = start + tl.arange(0, CHUNKS)[:, None]
        found = tl.load(histograms + chunk * BINS + bins[None, :], chunk < chunks, other=0)
        everyone += found
        earlier += tl.where(chunk < program, found, 0)
    totals = tl.sum(everyone, 0)
    offsets = tl.cumsum(totals, 0) - totals + tl.sum(earlier, 0)
    if program == 0:
        tl.store(counts + bins, totals, bins < num_local)

    last = tl.minimum((program + 1) * chunk_pairs, pairs)
    for start in range(program * chunk_pairs, last, PAIRS_PER_BLOCK):
        pair = start + tl.arange(0, PAIRS_PER_BLOCK)
        expert = tl.load(local + pair, pair < last, other=-1)
        place = tl.gather(offsets, tl.maximum(expert, 0), 0)
        place += tl.load(rank + pair, expert >= 0, other=0)
        tl.store(order + place, pair, expert >= 0)


@triton.jit(do_not_specialize=["a13_scale", "counts", "capacity"])
def quantize_batched_kernel(
    x: Matrices,
    a13_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    LAYER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    expert = tl.program_id(1)
    used = tl.minimum(tl.maximum(tl.load(counts + expert), 0), capacity).to(tl.int32)
    GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
    blocks = tl.cdiv(used * GROUPS, VALUES_PER_PROGRAM // LAYER.group)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        _quantize(x, a13_scale, values, scale, expert, block, used, expert * capacity, LAYER)


@triton.jit
def _quantize(
    x: Matrices,
    static_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    LAYER: tl.constexpr,
) -> None:
    """Quantize the `block`-th run of groups in `x[expert, :rows]`, to rows from `first_row` on."""
    GROUPS: tl.constexpr = (LAYER.hidden + LAYER.group - 1) // LAYER.group
    COUNT: tl.constexpr = VALUES_PER_PROGRAM // LAYER.group
    index = block * COUNT + tl.arange(0, COUNT)
    row, group = index // GROUPS, index % GROUPS
    starts = row_pointers(x, expert, row)
    source = load_group(starts, x.stride, 0, row < rows, LAYER.hidden, LAYER.group, GROUPS, group)
    encoded, scales = encode(source, static_scale, values.dtype.element_ty, LAYER)

    target = (first_row + row).to(tl.int64)
    columns = group[:, None] * LAYER.group + tl.arange(0, LAYER.group)[None, :]
    inside = (row < rows)[:, None] & (columns < LAYER.hidden)
    tl.store(values + target[:, None] * LAYER.hidden + columns, encoded, inside)
    tl.store(scale + target * GROUPS + group, scales, row < rows)
