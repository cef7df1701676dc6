"""A batch's first two launches: route, count and quantize; then sort the pairs by expert.

A pair is one choice of one token, numbered `token * top_k + choice`. The sort is a counting sort
over chunks of tokens. Integer atomics order the pairs within a chunk, so that order may change
between runs; no result depends on it, because a product treats all the rows of a tile alike.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.launch import begin, launch, next_power_of_two
from moe_kernels.gpu.operands import Matrices, layer_of, matrices
from moe_kernels.gpu.quantize import VALUES_PER_WARP, quantize, quantized_like
from moe_kernels.gpu.routing import CHOICE_ARGUMENTS, Choices, dense, route_block
from moe_kernels.gpu.table import new_table, write_table

WARPS = 16  # each routes one token at a time
MAX_CHUNKS = 128  # every sorting program reads every chunk's counts, so they must stay few
PAIRS_PER_BLOCK = tl.constexpr(512)
COUNTS_PER_BLOCK = tl.constexpr(16384)


class SortedPairs(NamedTuple):
    weights: Tensor  # [tokens, top_k]
    order: Tensor  # [pairs]: pairs by local expert; those of no local expert are left out
    places: Tensor  # [pairs]: where each pair is in `order`, or −1
    counts: Tensor  # [local experts]
    table: Tensor | None  # see `table.py`


def routing_rounds(tokens: int) -> int:
    """The blocks of tokens that each program routes, one after the other."""
    return cdiv(tokens, MAX_CHUNKS * WARPS)


def sort_pairs(
    x: Tensor, x_scale: Tensor | None, choices: Choices, experts: Experts, tile_rows: int | None
) -> tuple[tuple[Tensor, Tensor | None], SortedPairs]:
    """Also returns `x` and its scales as the first product takes them.

    With `tile_rows`, the sort writes a table of tiles that have so many rows.
    """
    choices, weights, ids = choices.stored()
    tokens, pairs = len(x), ids.numel()
    chunk = routing_rounds(tokens) * WARPS
    chunks, bins = cdiv(tokens, chunk), max(32, next_power_of_two(experts.num_local))
    local, rank, order, places = (x.new_empty(pairs, dtype=torch.int32) for _ in range(4))
    histograms = x.new_empty((chunks, bins), dtype=torch.int32)
    counts = x.new_empty(experts.num_local, dtype=torch.int32)
    table = new_table(x, pairs, experts.num_local, tile_rows) if tile_rows else None
    values, scale, quantizers = quantized_like(x, experts, WARPS)
    launch(
        prepare_kernel,
        (chunks + quantizers,),
        x.device,
        **choices.arguments(),
        expert_map=dense(experts.expert_map),
        num_local=experts.num_local,
        tokens=tokens,
        chunk=chunk,
        local=local,
        rank=rank,
        histograms=histograms,
        # The other programs' jobs.
        x=matrices(x),
        a13_scale=experts.a13_scale,
        values=values,
        scale=scale,
        LAYER=layer_of(experts),
        BINS=bins,
        TOKENS=WARPS,
        VALUES=WARPS * VALUES_PER_WARP,
        num_warps=WARPS,
        # Left alone, ptxas keeps to 64 registers, which a warp's scores can outgrow.
        maxnreg=128 if choices.router.experts >= 512 else None,
    )
    launch(
        sort_kernel,
        (chunks,),
        x.device,
        local=local,
        rank=rank,
        histograms=histograms,
        order=order,
        places=places,
        counts=counts,
        table=table,
        num_local=experts.num_local,
        pairs=pairs,
        chunk_pairs=chunk * choices.router.top_k,
        BINS=bins,
        TILE_ROWS=tile_rows,
        num_warps=WARPS,
    )
    inputs = (x, x_scale) if values is None else (values, scale)
    return inputs, SortedPairs(weights, order, places, counts, table)


@triton.jit(
    do_not_specialize=[
        *CHOICE_ARGUMENTS,
        *("a13_scale", "expert_map", "num_local", "tokens", "chunk"),
    ]
)
def prepare_kernel(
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
    x: Matrices,
    a13_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    LAYER: tl.constexpr,
    ROUTER: tl.constexpr,
    BINS: tl.constexpr,
    TOKENS: tl.constexpr,
    VALUES: tl.constexpr,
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
            for token in range(first, last, TOKENS):
                route_block(
                    logits, logits_stride, bias, padding, weights, ids,
                    token, tokens, ROUTER, TOKENS,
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
        quantize(x, a13_scale, values, scale, program - chunks, tokens, LAYER, VALUES)


@triton.jit(do_not_specialize=["num_local", "pairs", "chunk_pairs"])
def sort_kernel(
    local: tl.tensor,
    rank: tl.tensor,
    histograms: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    num_local: tl.tensor,
    pairs: tl.tensor,
    chunk_pairs: tl.tensor,
    BINS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Place one chunk's pairs: after those of lower experts, then after those of lower chunks."""
    begin(PDL)
    CHUNKS: tl.constexpr = max(1, min(64, COUNTS_PER_BLOCK // BINS))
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
    firsts = tl.cumsum(totals, 0) - totals
    offsets = firsts + tl.sum(earlier, 0)
    if table is not None:
        write_table(table, firsts, totals, TILE_ROWS)
    if program == 0:
        tl.store(counts + bins, totals, bins < num_local)

    last = tl.minimum((program + 1) * chunk_pairs, pairs)
    for start in range(program * chunk_pairs, last, PAIRS_PER_BLOCK):
        pair = start + tl.arange(0, PAIRS_PER_BLOCK)
        expert = tl.load(local + pair, pair < last, other=-1)
        place = tl.gather(offsets, tl.maximum(expert, 0), 0)
        place += tl.load(rank + pair, expert >= 0, other=0)
        tl.store(order + place, pair, expert >= 0)
        tl.store(places + pair, tl.where(expert >= 0, place, -1), pair < last)
