"""Grouped top-k routing: the functions that every path shares, and the kernel that is only that.

A block of tokens is held as [rows, tokens, lanes], where a row is a group, or 32 experts if there
are no groups. That gives each warp whole tokens: a reduction is a few instructions within a thread
and one across the warp, with no shared memory or barrier. Keys are integers because the warp's
single-instruction reduction takes nothing else.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels import reference
from moe_kernels.config import MAX_TOP_K, Routing
from moe_kernels.constant import Constant
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu.launch import begin, launch, next_power_of_two

WARPS = 4  # of the kernel that only routes; each takes one token
# Keys below that of −inf are free. A chosen expert's key becomes TAKEN + its slot.
TAKEN = tl.constexpr(-(2**31))
EXCLUDED = tl.constexpr(-(2**31) + MAX_TOP_K)
RENORMALIZE_EPS = tl.constexpr(reference.RENORMALIZE_EPS)
CHOICE_ARGUMENTS = ("logits", "logits_stride", "bias", "padding", "weights", "ids")


@dataclass(frozen=True)
class Router(Constant):
    """The compile-time part of a `Routing`."""

    experts: int
    top_k: int
    rows: int
    row_size: int
    lanes: int
    kept_rows: int  # zero if every row is
    scoring_func: str
    renormalize: bool
    factor: float


@functools.cache
def router_for(
    experts: int,
    top_k: int,
    groups: int = 1,
    kept: int = 1,
    scoring_func: str = "softmax",
    renormalize: bool = False,
    factor: float | None = None,
) -> Router:
    row_size = experts // groups if kept < groups else 32
    return Router(
        experts,
        top_k,
        next_power_of_two(cdiv(experts, row_size)),
        row_size,
        next_power_of_two(row_size),
        kept if kept < groups else 0,
        scoring_func,
        renormalize,
        1.0 if factor is None else float(factor),
    )


class Choices(NamedTuple):
    """Each token's experts and their weights, or the logits from which a kernel is to make them."""

    router: Router
    logits: Tensor | None = None
    bias: Tensor | None = None
    padding: Tensor | None = None
    weights: Tensor | None = None
    ids: Tensor | None = None

    @classmethod
    def given(cls, weights: Tensor, ids: Tensor, experts: int) -> "Choices":
        return cls(router_for(experts, ids.shape[1]), weights=dense(weights), ids=dense(ids))

    @classmethod
    def to_make(cls, logits: Tensor, routing: Routing, padding: Tensor | None) -> "Choices":
        router = router_for(
            logits.shape[1],
            routing.top_k,
            routing.num_expert_group,
            routing.topk_group,
            routing.scoring_func,
            routing.renormalize,
            routing.routed_scaling_factor,
        )
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        return cls(router, logits, dense(routing.e_score_correction_bias), dense(padding))

    def stored(self) -> tuple["Choices", Tensor, Tensor]:
        """With the weights and ids that were given, or else with room to write them."""
        if self.logits is None:
            assert self.weights is not None and self.ids is not None
            return self, self.weights, self.ids
        shape = (len(self.logits), self.router.top_k)
        weights = self.logits.new_empty(shape, dtype=torch.float32)
        ids = self.logits.new_empty(shape, dtype=torch.int32)
        return self._replace(weights=weights, ids=ids), weights, ids

    def of(self, tokens: slice) -> "Choices":
        """Those of some of the tokens."""
        logits, padding, weights, ids = (
            None if tensor is None else tensor[tokens]
            for tensor in (self.logits, self.padding, self.weights, self.ids)
        )
        return Choices(self.router, logits, self.bias, padding, weights, ids)

    def arguments(self) -> dict[str, Any]:
        """A kernel's `ROUTER`, and its `CHOICE_ARGUMENTS`."""
        tensors = self._asdict()
        stride = 0 if self.logits is None else self.logits.stride(0)
        return {"ROUTER": tensors.pop("router"), "logits_stride": stride, **tensors}


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def route(logits: Tensor, routing: Routing, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    choices, weights, ids = Choices.to_make(logits, routing, padding).stored()
    if tokens := len(logits):
        launch(
            routing_kernel,
            (cdiv(tokens, WARPS),),
            logits.device,
            **choices.arguments(),
            tokens=tokens,
            TOKENS=WARPS,
            num_warps=WARPS,
        )
    return weights, ids


@triton.jit(do_not_specialize=[*CHOICE_ARGUMENTS, "tokens"])
def routing_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    ROUTER: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    first = tl.program_id(0) * TOKENS
    route_block(logits, logits_stride, bias, padding, weights, ids, first, tokens, ROUTER, TOKENS)


@triton.jit
def route_block(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    ROUTER: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Write the weights and ids of the `TOKENS` tokens from `first` on."""
    token, expert, exists = layout(first, TOKENS, ROUTER)
    scores = score(logits, logits_stride, token, expert, exists, tokens, ROUTER)
    slot = tl.where(token < tokens, select(scores, bias, token, expert, exists, ROUTER), -1)
    weight = weigh(scores, slot >= 0, ROUTER)
    if padding is not None:
        padded = tl.load(padding + token, token < tokens, other=0)
        weight = tl.where(padded, 0.0, weight)
        expert = tl.where(padded, -1, expert)
    pair = token.to(tl.int64) * ROUTER.top_k + slot
    tl.store(by_warp(weights, pair), weight, slot >= 0)
    tl.store(by_warp(ids, pair), expert, slot >= 0)


@triton.jit
def layout(
    first: tl.tensor, TOKENS: tl.constexpr, ROUTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The block's tokens, its experts, and which of those exist. They broadcast together."""
    row = tl.arange(0, ROUTER.rows)[:, None, None]
    token = first + tl.arange(0, TOKENS)[None, :, None]
    lane = tl.arange(0, ROUTER.lanes)[None, None, :]
    expert = row * ROUTER.row_size + lane
    return token, expert, (lane < ROUTER.row_size) & (expert < ROUTER.experts)


@triton.jit
def by_warp(base: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """`base + offsets`, for an access that keeps the layout above.

    Triton spreads threads over the axes in order of contiguity, and breaks ties differently in each
    version. The first hint sets the order. The second rules out wide accesses, the only thing that
    would rely on the first being true.
    """
    return tl.multiple_of(tl.max_contiguous(base + offsets, (1, 2, 4)), (1, 1, 1))


@triton.jit
def score(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    token: tl.tensor,
    expert: tl.tensor,
    exists: tl.tensor,
    tokens: tl.tensor,
    ROUTER: tl.constexpr,
) -> tl.tensor:
    """The unbiased scores. Tokens past the end repeat the last."""
    starts = tl.minimum(token, tokens - 1).to(tl.int64) * logits_stride
    values = tl.load(by_warp(logits, starts + expert), exists, other=float("-inf")).to(tl.float32)
    if ROUTER.scoring_func == "softmax":
        powers = tl.exp(values - _token_max(values))
        scores = powers * (1.0 / _token_sum(powers))
    elif ROUTER.scoring_func == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-values))
    else:
        # log(1 + small), corrected for the rounding of the sum
        small = tl.exp(-tl.abs(values))
        kept = (1.0 + small) - 1.0
        log1p = tl.where(kept == 0.0, small, tl.log(1.0 + small) * (small / kept))
        scores = tl.sqrt(tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL) + log1p)
    return scores


@triton.jit
def select(
    scores: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    expert: tl.tensor,
    exists: tl.tensor,
    ROUTER: tl.constexpr,
) -> tl.tensor:
    """Each expert's rank among its token's choices, or −1."""
    biased = scores
    if bias is not None:
        # The zero makes it a load for every token, and so one in the scores' layout.
        offsets = expert + tl.minimum(token, 0)
        biased += tl.load(by_warp(bias, offsets), exists, other=0.0).to(tl.float32)
    keys = tl.where(exists, _key(biased), EXCLUDED)
    if ROUTER.kept_rows > 0:
        keys = tl.where(_in_best_groups(keys, bias is not None, ROUTER), keys, EXCLUDED)

    index = tl.where(exists, expert, ROUTER.experts)
    # Unrolled: behind a loop here, Triton loses the alignment of every address that depends on it.
    for slot in tl.static_range(tl.constexpr(ROUTER.top_k)):
        winner = -_token_max(-tl.where(keys == _token_max(keys), index, ROUTER.experts))
        keys = tl.where(index == winner, TAKEN + slot, keys)
    return tl.where(keys < EXCLUDED, keys & 0x7FFFFFFF, -1)


@triton.jit
def weigh(scores: tl.tensor, chosen: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """The weights of the chosen experts. This is the only place that applies the factor."""
    weight = tl.where(chosen & (scores < float("inf")), scores, 0.0)  # false for NaN too
    if ROUTER.renormalize:
        weight /= _token_sum(weight) + RENORMALIZE_EPS
    if ROUTER.factor != 1.0:
        weight *= ROUTER.factor
    return weight


@triton.jit
def _in_best_groups(keys: tl.tensor, BIASED: tl.constexpr, ROUTER: tl.constexpr) -> tl.tensor:
    """[rows, tokens, 1]: whether a token keeps a group."""
    row = tl.arange(0, ROUTER.rows)[:, None, None]
    best = tl.max(keys, 2, keep_dims=True)
    if BIASED and ROUTER.row_size > 1:
        tied = tl.sum((keys == best).to(tl.int32), 2, keep_dims=True) > 1
        below = tl.max(tl.where(keys == best, EXCLUDED, keys), 2, keep_dims=True)
        total = _value(best) + _value(tl.where(tied, best, below))
        best = tl.where(best == EXCLUDED, EXCLUDED, _key(total))
    for _ in tl.static_range(tl.constexpr(ROUTER.kept_rows)):
        leaders = tl.where(best == tl.max(best, 0, keep_dims=True), row, ROUTER.rows)
        best = tl.where(row == tl.min(leaders, 0, keep_dims=True), TAKEN, best)
    return best == TAKEN


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with NaN as −inf."""
    return _flip(tl.where(values == values, values, float("-inf")).to(tl.int32, bitcast=True))


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    return _flip(keys).to(tl.float32, bitcast=True)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _token_max(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(values, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _token_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)
