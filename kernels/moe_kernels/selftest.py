"""Start-up proof, on the real device and weights, that the kernels agree with the reference.

Each function runs every kernel variant that its limits can reach, so it is also the warm-up.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels import fp8, ops, reference, tiles
from moe_kernels.accuracy import KernelMismatch, compare, tolerance
from moe_kernels.config import Experts, Routing
from moe_kernels.layer import Layer
from moe_kernels.shapes import Inputs

SAMPLED_ROWS = 6
WEIGHT_ERROR = 1e-5  # relative; the GPU's exponential and division are approximate
NEAR_MISS = 2.5  # times the tolerance; a right FP8 row has been seen at 1.82

Input = tuple[Tensor, Tensor | None]  # an `x` and its `x_scale`
Arrival = Callable[[Tensor], Input]


@torch.no_grad()
def verify_routing(
    routing: Routing,
    *,
    num_experts: int,
    logits_dtype: torch.dtype,
    device: torch.device | str,
    max_tokens: int,
) -> None:
    """Raise `KernelMismatch` if `grouped_topk`, with or without padding, is wrong."""
    inputs = Inputs(device)
    tokens = min(_positive("max_tokens", max_tokens), 67)  # one variant serves every count
    logits = inputs.decisive(inputs.logits(tokens, num_experts, logits_dtype), routing)
    for padding in (None, _padding(tokens, inputs.device)):
        weights, ids = ops.grouped_topk(logits, routing, padding=padding)
        right_weights, right_ids = reference.grouped_topk(logits, routing, padding=padding)
        compare("grouped_topk's ids", ids, right_ids, 0)
        compare(
            "grouped_topk's weights", weights, right_weights, WEIGHT_ERROR * right_weights.abs()
        )


class Answer:
    """The reference's result on some `rows` of a batch, and how far a right kernel may be from it.

    The other arguments are those of `fused_experts`, for the whole batch.
    """

    def __init__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        experts: Experts,
        *,
        rows: Tensor,
        x_scale: Tensor | None = None,
        out_dtype: torch.dtype,
    ) -> None:
        if x_scale is not None and x_scale.numel() > 1 and len(x_scale) == len(x):
            x_scale = x_scale[rows]
        arguments = fp8.take(x, rows), weights[rows], ids[rows], experts
        self.rows, self.in_fp8 = rows, experts.fp8_activations
        self.expected = reference.fused_experts(
            *arguments, x_scale=x_scale, out_dtype=torch.float32
        )
        self.allowed = tolerance(*arguments, out_dtype, x_scale)

    def check(self, what: str, got: Tensor, padding: Tensor | None = None) -> None:
        """Raise `KernelMismatch` unless `got`, the whole batch's output, is right in those rows."""
        real = 1 if padding is None else ~padding[self.rows, None]
        got, expected, allowed = got[self.rows], self.expected * real, self.allowed * real
        try:
            compare(what, got, expected, allowed)
        except KernelMismatch as mismatch:
            error = (got.float() - expected).abs()
            alone = (error > allowed).any(1).sum() == 1
            if self.in_fp8 and alone and (error <= NEAR_MISS * allowed).all():
                raise _NearMiss(*mismatch.args) from None
            raise


class _NearMiss(KernelMismatch):
    """One row of an FP8 result is a little outside the tolerance."""


@torch.no_grad()
def verify(
    routing: Routing,
    experts: Experts,
    *,
    num_experts: int,
    dtype: torch.dtype,
    logits_dtype: torch.dtype,
    max_tokens: int,
    padding: bool = False,
    fp8_input: bool = False,
    arrival: Arrival | None = None,
) -> None:
    """Raise `KernelMismatch` if `fused_moe` or `fused_experts` is wrong on up to `max_tokens`.

    `dtype` is the activations'. With `padding`, `fused_moe` also runs with a padding mask. With
    `fp8_input`, `fused_experts` is also given FP8, with float32 and with packed UE8M0 scales.
    With `arrival`, only `fused_experts` runs, on the `x` and `x_scale` that this makes of a batch.
    Experts beyond `num_experts` are taken as shared ones, appended to every token's ids; such a
    layer has no `fused_moe`.
    """
    inputs = Inputs(experts.w13.device)
    shared = torch.arange(num_experts, max(num_experts, experts.num_global), device=inputs.device)

    def draw(tokens: int) -> None:
        rows = spread_rows(tokens, inputs.device)
        x = activations(inputs, experts, dtype, tokens)
        logits = inputs.logits(tokens, num_experts, logits_dtype)
        logits[rows] = inputs.decisive(_favour_local(logits[rows], experts), routing)
        weights, ids = reference.grouped_topk(logits, routing)
        weights = torch.cat([weights, weights.new_ones(tokens, len(shared))], 1)
        ids = torch.cat([ids, shared.int().expand(tokens, -1)], 1)
        for values, x_scale in _forms(x, experts, fp8_input, arrival):
            options: dict[str, Any] = {"x_scale": x_scale, "out_dtype": dtype}
            answer = Answer(values, weights, ids, experts, rows=rows, **options)
            for indices in (ids, ids.long()):
                got = ops.fused_experts(values, weights, indices, experts, **options)
                answer.check(f"fused_experts on {tokens} tokens", got)
        if len(shared) or arrival is not None:
            return
        answer.check(f"fused_moe on {tokens} tokens", ops.fused_moe(x, logits, routing, experts))
        if padding:
            mask = _padding(tokens, inputs.device)
            got = ops.fused_moe(x, logits, routing, experts, padding=mask)
            answer.check(f"padded fused_moe on {tokens} tokens", got, mask)

    layer = Layer.of(experts, routing.top_k + len(shared))
    machine = tiles.machine_of(inputs.device)
    max_tokens = _positive("max_tokens", max_tokens)
    for tokens in tiles.token_counts(layer, max_tokens, machine, experts.tuning):
        _again_after_a_near_miss(partial(draw, tokens))


@torch.no_grad()
def verify_batched(
    experts: Experts, *, dtype: torch.dtype, capacity: int, arrival: Arrival | None = None
) -> None:
    """Raise `KernelMismatch` if `batched_experts` is wrong at this capacity.

    FP8 experts are also given FP8 input, with float32 and with packed UE8M0 scales. With
    `arrival`, each expert's input is only what that makes of [capacity, hidden] activations.
    """
    inputs = Inputs(experts.w13.device)
    count, device = experts.num_local, inputs.device
    if count == 0:
        return
    counts = (torch.arange(count, dtype=torch.int32, device=device) % 3).clamp(max=capacity)
    counts[-1] = _positive("capacity", capacity)
    rows, weights = spread_rows(capacity, device), torch.ones(capacity, 1, device=device)

    def draw() -> None:
        source = activations(inputs, experts, dtype, capacity)
        for values, x_scale in _forms(source, experts, experts.fp8_activations, arrival):
            out = ops.batched_experts(
                for_each_expert(values, count),
                counts,
                experts,
                x_scale=None if x_scale is None else for_each_expert(x_scale, count),
                out_dtype=dtype,
            )
            for expert in sorted({0, min(1, count - 1), count // 2, count - 1}):
                used = torch.arange(capacity, device=device) < counts[expert]
                ids = torch.where(used, expert, -1)[:, None]
                answer = Answer(
                    values, weights, ids, experts, rows=rows, x_scale=x_scale, out_dtype=dtype
                )
                answer.check(f"batched_experts, expert {expert}", out[expert])

    _again_after_a_near_miss(draw)


def for_each_expert(matrix: Tensor, count: int) -> Tensor:
    """`count` copies of a matrix or of one scale. A column-major matrix stays column-major."""
    matrix = torch.atleast_2d(matrix)
    if not matrix.is_contiguous():
        return matrix.T.expand(count, -1, -1).contiguous().mT
    return matrix.expand(count, -1, -1).contiguous()


def _again_after_a_near_miss(draw: Callable[[], None]) -> None:
    """Hopper's FP8 accumulator puts about one right row in 5,000 just outside the tolerance.

    A fault in a kernel shows again on new inputs, which are held to the same tolerance.
    """
    try:
        draw()
    except _NearMiss:
        draw()


def _forms(x: Tensor, experts: Experts, in_fp8: bool, arrival: Arrival | None) -> list[Input]:
    if arrival is not None:
        return [arrival(x)]
    if not in_fp8:
        return [(x, None)]
    values, scale = fp8.quantize(x, (1, experts.group), ue8m0=True)
    return [(values, scale), (values, fp8.pack_ue8m0(scale)), (x, None)]


def activations(inputs: Inputs, experts: Experts, dtype: torch.dtype, tokens: int) -> Tensor:
    x = inputs.normal(tokens, experts.hidden, dtype=dtype)
    if experts.a13_scale is not None:  # stay in the range that the scale was calibrated for
        x *= (experts.a13_scale.reshape(()) * fp8.E4M3_MAX / 8).clamp(max=1)
    return x


def _favour_local(logits: Tensor, experts: Experts) -> Tensor:
    """Without this a rank that holds few of the experts could pass by returning zeros."""
    if experts.expert_map is None:
        return logits
    return logits - 3.0 * (experts.expert_map[: logits.shape[1]] < 0).to(logits.dtype)


def spread_rows(tokens: int, device: torch.device, most: int = SAMPLED_ROWS) -> Tensor:
    """Evenly spread rows, with the first and the last."""
    count = min(tokens, most)
    return torch.arange(count, device=device) * (tokens - 1) // max(count - 1, 1)


def _padding(tokens: int, device: torch.device) -> Tensor:
    mask = torch.zeros(tokens, dtype=torch.bool, device=device)
    mask[spread_rows(tokens, device)[1::3]] = True
    return mask


def _positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"{name} is {value}; it needs to be at least 1")
    return value
