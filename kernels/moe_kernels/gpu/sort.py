"""A batch's first two launches: route, count and quantize; then sort the pairs by expert.

A pair is one choice of one token, numbered `token * top_k + choice`. The sort is a counting sort
over chunks of tokens. It is stable, so a pair lands in the same row of the same tile on every run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.first_launch import UNSPECIALIZED, first_launch
from moe_kernels.gpu.launch import begin, launch, next_power_of_two
from moe_kernels.gpu.operands import Matrices
from moe_kernels.gpu.quantize import quantize
from moe_kernels.gpu.routing import Choices, route_block
from moe_kernels.gpu.table import Tables, write_tables

WARPS = 16  # each routes one token at a time
# Every sorting program reads every chunk's counts, so chunks must stay few. There is about one for
# each multiprocessor, and a second only once the first would need more than `FEW_ROUNDS`.
FEW_CHUNKS, MAX_CHUNKS, FEW_ROUNDS = 128, 256, 4
RANKED_PAIRS = tl.constexpr(64)  # at a time, each against all the others; more would spill
SCATTERED_PAIRS = tl.constexpr(512)
COUNTS_PER_BLOCK = tl.constexpr(16384)


class SortedRows(NamedTuple):
    """The rows of a batch's products, which are grouped by expert.

    Attributes:
        size: How many there can be.
        weights: [tokens, top_k], the routing weights.
        order: [pairs], each row's pair. Pairs of no local expert have no row.
        inverse_order: [pairs], each pair's row, or −1.
        capacity: The rows of each expert in the batched layout, which has none of those three.
    """

    size: int
    tables: Tables
    weights: Tensor | None = None
    order: Tensor | None = None
    inverse_order: Tensor | None = None
    capacity: int = 0


def routing_rounds(tokens: int) -> int:
    """The blocks of tokens that each program routes, one after the other."""
    rounds = min(cdiv(tokens, FEW_CHUNKS * WARPS), FEW_ROUNDS)
    return max(rounds, cdiv(tokens, MAX_CHUNKS * WARPS))


def bins_for(num_local: int) -> int:
    return max(32, next_power_of_two(num_local))


def sort_pairs(
    x: Tensor, x_scale: Tensor | None, choices: Choices, experts: Experts, heights: tuple[int, int]
) -> tuple[tuple[Tensor, Tensor | None], SortedRows]:
    """Also returns `x` and its scales as the first product takes them.

    `heights` are those of the two products' token tiles.
    """
    choices, weights, ids = choices.stored()
    pairs, chunk = ids.numel(), routing_rounds(len(x)) * WARPS
    chunks, bins = cdiv(len(x), chunk), bins_for(experts.num_local)
    local, rank, order, inverse_order = (x.new_empty(pairs, dtype=torch.int32) for _ in range(4))
    counted = {
        "local": local,
        "rank": rank,
        "histograms": x.new_empty((chunks, bins), dtype=torch.int32),
        "BINS": bins,
    }
    tables = Tables.new(x, pairs, experts.num_local, heights)
    first = first_launch(x, x_scale, choices, experts, WARPS)
    # With 64 registers two programs fit a multiprocessor, but the largest routers need more.
    registers = 128 if choices.router.rows * choices.router.lanes >= 512 else 64
    launch(
        prepare_kernel,
        (chunks + first.quantizers,),
        x.device,
        **first.arguments,
        **counted,
        chunk=chunk,
        maxnreg=registers,
    )
    launch(
        sort_kernel,
        (chunks,),
        x.device,
        **counted,
        pairs=pairs,
        chunk_pairs=chunk * choices.router.top_k,
        order=order,
        inverse_order=inverse_order,
        **tables.arguments(),
        num_warps=WARPS,
    )
    return (first.x, first.x_scale), SortedRows(pairs, tables, weights, order, inverse_order)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "chunk"])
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
        tl.debug_barrier()  # other threads than wrote them read the ids and the zeros

        for start in range(first * ROUTER.top_k, last * ROUTER.top_k, RANKED_PAIRS):
            pair = start + tl.arange(0, RANKED_PAIRS)
            inside = pair < last * ROUTER.top_k
            expert = tl.load(ids + pair, inside, other=-1)
            if expert_map is not None:
                known = (expert >= 0) & (expert < ROUTER.experts)
                expert = tl.load(expert_map + expert, known, other=-1)
            expert = tl.where((expert >= 0) & (expert < num_local), expert, -1).to(tl.int32)
            tl.store(local + pair, expert, inside)
            tl.store(rank + pair, _count(histogram, expert), inside)
    elif values is not None:
        quantize(x, a13_scale, values, scale, program - chunks, tokens, LAYER, VALUES)


@triton.jit
def _count(histogram: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Add some pairs to `histogram`, and return how many pairs of its expert precede each."""
    counted = tl.load(histogram + expert, expert >= 0, other=0, cache_modifier=".cg")
    index = tl.arange(0, expert.shape[0])
    same = expert[:, None] == expert[None, :]
    before = counted + tl.sum((same & (index[:, None] < index[None, :])).to(tl.int32), 0)
    after = counted + tl.sum(same.to(tl.int32), 0)
    # All the pairs of an expert read one count and write one count, with barriers in between.
    tl.debug_barrier()
    tl.store(histogram + expert, after, expert >= 0)
    tl.debug_barrier()
    return before


@triton.jit(do_not_specialize=["pairs", "chunk_pairs"])
def sort_kernel(
    local: tl.tensor,
    rank: tl.tensor,
    histograms: tl.tensor,
    order: tl.tensor,
    inverse_order: tl.tensor,
    gate_up_table: tl.tensor,
    down_table: tl.tensor,
    pairs: tl.tensor,
    chunk_pairs: tl.tensor,
    BINS: tl.constexpr,
    GATE_UP_HEIGHT: tl.constexpr,
    DOWN_HEIGHT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scatter one chunk's pairs: after those of lower experts, then after those of lower chunks."""
    begin(PDL)
    CHUNKS: tl.constexpr = max(1, min(64, COUNTS_PER_BLOCK // BINS))
    program, chunks = tl.program_id(0), tl.num_programs(0)
    bins = tl.arange(0, BINS)
    # Partial sums have only the rows that the program's threads cover at once, to save registers.
    ROWS: tl.constexpr = max(1, CHUNKS // 8)
    everyone = tl.zeros((ROWS, BINS), tl.int32)
    earlier = tl.zeros((ROWS, BINS), tl.int32)
    for start in range(0, chunks, CHUNKS):
        chunk = start + tl.arange(0, CHUNKS)[:, None]
        found = tl.load(histograms + chunk * BINS + bins[None, :], chunk < chunks, other=0)
        before = tl.where(chunk < program, found, 0)
        everyone += tl.sum(tl.reshape(found, (CHUNKS // ROWS, ROWS, BINS)), 0)
        earlier += tl.sum(tl.reshape(before, (CHUNKS // ROWS, ROWS, BINS)), 0)
    totals = tl.sum(everyone, 0)
    firsts = tl.cumsum(totals, 0) - totals
    offsets = firsts + tl.sum(earlier, 0)
    write_tables(gate_up_table, down_table, firsts, totals, GATE_UP_HEIGHT, DOWN_HEIGHT)

    last = tl.minimum((program + 1) * chunk_pairs, pairs)
    for start in range(program * chunk_pairs, last, SCATTERED_PAIRS):
        pair = start + tl.arange(0, SCATTERED_PAIRS)
        expert = tl.load(local + pair, pair < last, other=-1)
        row = tl.gather(offsets, tl.maximum(expert, 0), 0)
        row += tl.load(rank + pair, expert >= 0, other=0)
        tl.store(order + row, pair, expert >= 0)
        tl.store(inverse_order + pair, tl.where(expert >= 0, row, -1), pair < last)
