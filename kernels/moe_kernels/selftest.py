"""Start-up proof, on the real device and weights, that the kernels agree with the reference.

Each function runs every kernel variant that its limits can reach, so it is also the warm-up.
"""

import torch
from torch import Tensor

from moe_kernels import fp8, ops, reference, tiles
from moe_kernels.accuracy import compare, tolerance
from moe_kernels.config import Experts, Routing
from moe_kernels.layer import Layer
from moe_kernels.shapes import Inputs

SAMPLED_ROWS = 6
WEIGHT_ERROR = 1e-5  # relative; the GPU's exponential and division are approximate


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
) -> None:
    """Raise `KernelMismatch` if `fused_moe` or `fused_experts` is wrong on up to `max_tokens`.

    `dtype` is the activations'. With `padding`, `fused_moe` also runs with a padding mask. With
    `fp8_input`, `fused_experts` is also given FP8, with float32 and with packed UE8M0 scales.
    Experts beyond `num_experts` are taken as shared ones, appended to every token's ids; such a
    layer has no `fused_moe`.
    """
    inputs = Inputs(experts.w13.device)
    shared = torch.arange(num_experts, max(num_experts, experts.num_global), device=inputs.device)
    layer = Layer.of(experts, routing.top_k + len(shared))
    machine = tiles.machine_of(inputs.device)
    max_tokens = _positive("max_tokens", max_tokens)
    for tokens in tiles.token_counts(layer, max_tokens, machine, experts.tuning):
        rows = _sample(tokens, inputs.device)
        x = _activations(inputs, experts, dtype, tokens)
        logits = inputs.logits(tokens, num_experts, logits_dtype)
        logits[rows] = inputs.decisive(_favour_local(logits[rows], experts), routing)
        weights, ids = reference.grouped_topk(logits, routing)
        weights = torch.cat([weights, weights.new_ones(tokens, len(shared))], 1)
        ids = torch.cat([ids, shared.int().expand(tokens, -1)], 1)
        forms = [*_fp8_forms(x, experts), (x, None)] if fp8_input else [(x, None)]
        for values, x_scale in forms:
            expected, allowed = _expected(
                values, x_scale, rows, weights[rows], ids[rows], experts, dtype
            )
            for indices in (ids, ids.long()):
                got = ops.fused_experts(
                    values, weights, indices, experts, x_scale=x_scale, out_dtype=dtype
                )
                compare(f"fused_experts on {tokens} tokens", got[rows], expected, allowed)
        if len(shared):
            continue
        got = ops.fused_moe(x, logits, routing, experts)
        compare(f"fused_moe on {tokens} tokens", got[rows], expected, allowed)
        if padding:
            mask = _padding(tokens, inputs.device)
            got = ops.fused_moe(x, logits, routing, experts, padding=mask)
            real = ~mask[rows, None]
            compare(
                f"padded fused_moe on {tokens} tokens", got[rows], expected * real, allowed * real
            )


@torch.no_grad()
def verify_batched(experts: Experts, *, dtype: torch.dtype, capacity: int) -> None:
    """Raise `KernelMismatch` if `batched_experts` is wrong at this capacity.

    FP8 experts are also given FP8 input, with float32 and with packed UE8M0 scales.
    """
    inputs = Inputs(experts.w13.device)
    count, device = experts.num_local, inputs.device
    if count == 0:
        return
    counts = (torch.arange(count, dtype=torch.int32, device=device) % 3).clamp(max=capacity)
    counts[-1] = _positive("capacity", capacity)
    source = _activations(inputs, experts, dtype, capacity)
    forms = (
        [*_fp8_forms(source, experts), (source, None)] if experts.quantized else [(source, None)]
    )
    rows = _sample(capacity, device)
    for values, x_scale in forms:
        out = ops.batched_experts(
            values.expand(count, -1, -1).contiguous(),
            counts,
            experts,
            x_scale=None if x_scale is None else x_scale.expand(count, -1, -1),
            out_dtype=dtype,
        )
        weights = torch.ones(len(rows), 1, device=device)
        for expert in sorted({0, min(1, count - 1), count // 2, count - 1}):
            ids = torch.where(rows < counts[expert], expert, -1)[:, None]
            expected, allowed = _expected(values, x_scale, rows, weights, ids, experts, dtype)
            compare(f"batched_experts, expert {expert}", out[expert, rows], expected, allowed)


def _expected(
    x: Tensor,
    x_scale: Tensor | None,
    rows: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The reference's result for some `rows` of `x`, and the error allowed in it."""
    sample = x.view(torch.uint8)[rows].view(x.dtype)  # torch does not index FP8 on every device
    scale = None if x_scale is None else x_scale[rows]
    expected = reference.fused_experts(
        sample, weights, ids, experts, x_scale=scale, out_dtype=torch.float32
    )
    return expected, tolerance(sample, weights, ids, experts, dtype, scale)


def _fp8_forms(x: Tensor, experts: Experts) -> list[tuple[Tensor, Tensor | None]]:
    values, scale = fp8.quantize(x, (1, experts.group), ue8m0=True)
    return [(values, scale), (values, fp8.pack_ue8m0(scale))]


def _activations(inputs: Inputs, experts: Experts, dtype: torch.dtype, tokens: int) -> Tensor:
    x = inputs.normal(tokens, experts.hidden, dtype=dtype)
    if experts.a13_scale is not None:  # stay in the range that the scale was calibrated for
        x *= (experts.a13_scale.reshape(()) * fp8.E4M3_MAX / 8).clamp(max=1)
    return x


def _favour_local(logits: Tensor, experts: Experts) -> Tensor:
    """Without this a rank that holds few of the experts could pass by returning zeros."""
    if experts.expert_map is None:
        return logits
    return logits - 3.0 * (experts.expert_map[: logits.shape[1]] < 0).to(logits.dtype)


def _sample(tokens: int, device: torch.device) -> Tensor:
    """Evenly spread rows, with the first and the last."""
    count = min(tokens, SAMPLED_ROWS)
    return torch.arange(count, device=device) * (tokens - 1) // max(count - 1, 1)


def _padding(tokens: int, device: torch.device) -> Tensor:
    mask = torch.zeros(tokens, dtype=torch.bool, device=device)
    mask[_sample(tokens, device)[1::3]] = True
    return mask


def _positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"{name} is {value}; it needs to be at least 1")
    return value
