"""Decode's first launch: route up to 16 tokens, list the distinct experts, and quantize the input.

The list is int32. Its first element is its length. Each later one is an entry,
`local expert << 16 | a bit for each token that chose it`, and its index is the expert's slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.config import Experts
from moe_kernels.gpu.first_launch import UNSPECIALIZED, first_launch
from moe_kernels.gpu.launch import begin, launch
from moe_kernels.gpu.operands import Matrices
from moe_kernels.gpu.prefetch import count_lines, prefetch_lines
from moe_kernels.gpu.quantize import quantize
from moe_kernels.gpu.routing import Choices, by_warp, layout, score, select, weigh
from moe_kernels.gpu.weights import Weights, weights_of

MAX_TOKENS = tl.constexpr(tiles.DECODE_TOKENS)
PREFETCHERS = 96  # programs; together they ask for about two microseconds of bandwidth
PREFETCH_LINES = tl.constexpr(512)  # for each program


class ExpertList(NamedTuple):
    x: Tensor  # as the first product takes it
    x_scale: Tensor | None
    entries: Tensor
    weights: Tensor  # [slots, MAX_TOKENS]: the routing weights, where a token chose the expert

    @property
    def slots(self) -> int:
        """The most experts that the list can hold."""
        return len(self.weights)


def list_experts(
    x: Tensor, x_scale: Tensor | None, choices: Choices, experts: Experts, plan: tiles.Plan
) -> ExpertList:
    slots = min(len(x) * choices.router.top_k, choices.router.experts)
    entries = x.new_empty(1 + slots, dtype=torch.int32)
    slot_weights = x.new_empty((slots, MAX_TOKENS.value), dtype=torch.float32)
    first = first_launch(x, x_scale, choices, experts, warps=plan.gate_up.tokens)
    prefetchers = PREFETCHERS * (plan.prefetch and tiles.machine_of(x.device).dependent_launch)
    launch(
        list_experts_kernel,
        (1 + first.quantizers + prefetchers,),
        x.device,
        **first.arguments,
        entries=entries,
        slot_weights=slot_weights,
        quantizers=first.quantizers,
        w13=weights_of(experts, "w13"),
    )
    return ExpertList(first.x, first.x_scale, entries, slot_weights)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "slot_weights", "quantizers"])
def list_experts_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_local: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    slot_weights: tl.tensor,
    x: Matrices,
    a13_scale: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    quantizers: tl.tensor,
    w13: Weights,
    LAYER: tl.constexpr,
    ROUTER: tl.constexpr,
    TOKENS: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Program 0 writes the list, and the next `quantizers` quantize `x`.

    Any others work the list out for themselves, and prefetch the start of its experts' weights.
    """
    tl.static_assert(TOKENS <= MAX_TOKENS, "an entry has 16 bits for tokens")
    begin(PDL)
    program = tl.program_id(0)
    if (program >= 1) & (program <= quantizers):
        if values is not None:
            quantize(x, a13_scale, values, scale, program - 1, tokens, LAYER, VALUES)
    else:
        token, expert, exists = layout(0, TOKENS, ROUTER)
        position = tl.arange(0, ROUTER.rows * ROUTER.lanes)
        local = position // ROUTER.lanes * ROUTER.row_size + position % ROUTER.lanes
        if expert_map is not None:
            local = tl.load(expert_map + local, local < ROUTER.experts, other=-1).to(tl.int32)
        if logits is None:
            weight, chosen = _spread(weights, ids, token, expert, tokens, ROUTER.top_k)
        else:
            scores = score(logits, logits_stride, token, expert, exists, tokens, ROUTER)
            chosen = (select(scores, bias, token, expert, exists, ROUTER) >= 0) & (token < tokens)
            weight = weigh(scores, chosen, ROUTER)
            if padding is not None:
                chosen &= tl.load(padding + token, token < tokens, other=0) == 0
        chosen &= exists
        choosers = tl.sum(tl.where(chosen, 1 << token, 0), 1, keep_dims=True)
        entry = local << 16 | tl.reshape(choosers, position.shape)
        listed = ((entry & 0xFFFF) != 0) & (local >= 0) & (local < num_local)
        listed_so_far = tl.cumsum(listed.to(tl.int32), 0)
        slot = tl.where(listed, listed_so_far - 1, -1)

        if program == 0:
            tl.store(entries + 1 + slot, entry, listed)
            tl.store(entries + 0 * position, listed_so_far, position == position.shape[0] - 1)
            slots = tl.reshape(slot, choosers.shape)
            targets = by_warp(slot_weights, slots * MAX_TOKENS + token)
            tl.store(targets, weight, chosen & (slots >= 0))
        elif PDL:
            _prefetch_run(w13, slot, local, program - 1 - quantizers)


@triton.jit
def expert_of(entry: tl.tensor) -> tl.tensor:
    return entry >> 16


@triton.jit
def chose(entry: tl.tensor, token: tl.tensor) -> tl.tensor:
    return ((entry >> token) & 1) != 0


@triton.jit
def _spread(
    weights: tl.tensor,
    ids: tl.tensor,
    token: tl.tensor,
    expert: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Given choices in the routing layout. An expert that is named twice gets both weights."""
    total = tl.zeros((token + expert).shape, tl.float32)
    chosen = tl.zeros(total.shape, tl.int1)
    # The zeros make these loads for every lane, and so ones in the layout of the experts.
    first = token * TOP_K + tl.minimum(tl.arange(0, expert.shape[2]), 0)[None, None, :]
    for choice in tl.static_range(TOP_K):
        named = tl.load(by_warp(ids, first + choice), token < tokens, other=-1) == expert
        weight = tl.load(by_warp(weights, first + choice), token < tokens, other=0.0)
        total += tl.where(named, weight.to(tl.float32), 0.0)
        chosen |= named
    return total, chosen


@triton.jit
def _prefetch_run(w13: Weights, slot: tl.tensor, local: tl.tensor, run: tl.tensor) -> None:
    """The `run`-th run of `PREFETCH_LINES` in the listed experts' weights, taken end to end."""
    runs = tl.cdiv(count_lines(w13), PREFETCH_LINES)
    expert = tl.max(tl.where(slot == run // runs, local, -1))
    if expert >= 0:
        prefetch_lines(w13, expert, run % runs * PREFETCH_LINES, PREFETCH_LINES)
