"""The maths of every op in plain PyTorch: the oracle that every back end is checked against.

Everything is float32. Activations are rounded where the kernels round them: before each product.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from moe_kernels import checks, fp8
from moe_kernels.config import Experts, Routing
from moe_kernels.scales import input_scales, weight_scales

RENORMALIZE_EPS = 1e-20  # DeepSeek's: the weights stay finite when every score underflows
FP16_HEADROOM = 2.0**15


@torch.no_grad()
def grouped_topk(
    logits: Tensor, routing: Routing, *, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    checks.check_field_types(routing)
    checks.check_routing(logits, routing, padding)
    scores = _score(logits.float().contiguous(), routing.scoring_func)
    bias = routing.e_score_correction_bias
    keys = _nan_last(scores if bias is None else scores + bias.float())

    candidates = _experts_of_best_groups(keys, routing)
    ids = candidates.gather(1, _best(keys.gather(1, candidates), routing.top_k))
    weights = scores.gather(1, ids).nan_to_num(nan=0, posinf=0)
    if routing.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + RENORMALIZE_EPS)
    if routing.routed_scaling_factor is not None:
        weights = weights * routing.routed_scaling_factor
    if padding is not None:
        weights.masked_fill_(padding[:, None], 0)
        ids.masked_fill_(padding[:, None], -1)
    return weights, ids.int()


@torch.no_grad()
def fused_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    *,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = checks.output_for(x, out, out_dtype)
    checks.check_field_types(experts)
    checks.check_fused_experts(x, weights, ids, experts, x_scale, out)
    inputs = rounded_input(x, x_scale, experts)
    total = inputs.new_zeros(x.shape)
    for expert, tokens, slots in assignments(ids, experts):
        outputs = _mlp(inputs[tokens], experts, expert)
        total.index_add_(0, tokens, outputs * weights[tokens, slots, None])
    return out.copy_(total)


def fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> Tensor:
    checks.check_field_types(routing, experts)
    checks.check_fused_moe(x, logits, routing, experts, padding)
    return fused_experts(x, *grouped_topk(logits, routing, padding=padding), experts)


@torch.no_grad()
def batched_experts(
    x: Tensor,
    counts: Tensor,
    experts: Experts,
    *,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = checks.output_for(x, out, out_dtype, zeroed=True)
    checks.check_field_types(experts)
    checks.check_batched_experts(x, counts, experts, x_scale, out)
    grid = input_scales(x, x_scale, experts).grid if x.dtype == fp8.E4M3 else None
    x = x.clone() if checks.overlap(x, out) else x
    for expert, count in enumerate(counts.tolist()):
        if count > 0:
            scale = None if grid is None else grid[expert, :count]
            inputs = rounded_input(x[expert, :count], scale, experts)
            out[expert, :count] = _mlp(inputs, experts, expert)
    return out


def assignments(ids: Tensor, experts: Experts) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each local expert that was chosen, with the rows and columns of `ids` that chose it."""
    tokens, slots = ((ids >= 0) & (ids < experts.num_global)).nonzero(as_tuple=True)
    local = ids[tokens, slots]
    if experts.expert_map is not None:
        local = experts.expert_map[local]
    local, order = local.sort(stable=True)
    chosen, counts = local.unique_consecutive(return_counts=True)
    for expert, pairs in zip(chosen.tolist(), order.split(counts.tolist()), strict=True):
        if 0 <= expert < experts.num_local:
            yield expert, tokens[pairs], slots[pairs]


def rounded_input(x: Tensor, x_scale: Tensor | None, experts: Experts) -> Tensor:
    """The float32 value of what enters the first product."""
    if x.dtype == fp8.E4M3:
        scales = input_scales(x, x_scale, experts)
        return fp8.dequantize(x, scales.grid, (1, scales.width))
    return rounded(x.float(), experts.a13_scale, experts) if experts.quantized else x.float()


def rounded(values: Tensor, static_scale: Tensor | None, experts: Experts) -> Tensor:
    """Float32 [tokens, features] after a trip through the weights' type."""
    block = (1, experts.group)
    if static_scale is not None:
        scale = static_scale.float().reshape(())
        return fp8.to_e4m3(values, scale).float() * scale
    if experts.quantized:
        return fp8.dequantize(*fp8.quantize(values, block, ue8m0=experts.ue8m0_activations), block)
    if experts.w2.dtype == torch.float16:  # a group that would overflow is scaled down
        groups = values.split(experts.group, 1)
        peaks = torch.cat([g.abs().amax(1, keepdim=True).expand_as(g) for g in groups], 1)
        scale = fp8.ceil_to_power_of_two((peaks / FP16_HEADROOM).clamp(min=1))
        return (values / scale).half().float() * scale
    return values.to(experts.w2.dtype).float()


def matrix(experts: Experts, name: str, expert: int) -> Tensor:
    """One expert's "w13" or "w2" in float32."""
    values = getattr(experts, name)[expert]
    if not experts.quantized:
        return values.float()
    scales = weight_scales(experts, name)
    grid, block = scales.grid[expert], (scales.height, scales.width)
    if scales.up_shift:
        halves = zip(values.chunk(2), grid.chunk(2), strict=True)
        return torch.cat([fp8.dequantize(half, scale, block) for half, scale in halves])
    return fp8.dequantize(values, grid, block)


def linear(rows: Tensor, weights: Tensor) -> Tensor:
    """On a GPU in float64, because the process may have allowed TF32 for float32."""
    return (rows.double() @ weights.double().T).float() if rows.is_cuda else rows @ weights.T


def activate(gate: Tensor, up: Tensor, experts: Experts) -> Tensor:
    if (limit := experts.swiglu_limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if experts.activation == "silu":
        return functional.silu(gate) * up
    approximate = "tanh" if experts.activation == "gelu_tanh" else "none"
    return functional.gelu(gate, approximate=approximate) * up


def _mlp(inputs: Tensor, experts: Experts, expert: int) -> Tensor:
    w13, w2 = matrix(experts, "w13", expert), matrix(experts, "w2", expert)
    outputs = []
    # BLAS orders its sums by the number of rows, so only a row on its own is invariant.
    for rows in inputs.split(1) if experts.batch_invariant else [inputs]:
        gate, up = linear(rows, w13).chunk(2, 1)
        outputs.append(linear(rounded(activate(gate, up, experts), experts.a2_scale, experts), w2))
    return torch.cat(outputs)


def _score(logits: Tensor, scoring_func: str) -> Tensor:
    if scoring_func == "softmax":
        return logits.softmax(1)
    # In float32 torch's vector and scalar code differ in the last bit, which would break ties.
    wide = logits.double()
    return (
        wide.sigmoid() if scoring_func == "sigmoid" else functional.softplus(wide).sqrt()
    ).float()


def _experts_of_best_groups(keys: Tensor, routing: Routing) -> Tensor:
    """[tokens, candidates] ids in ascending order."""
    groups = keys.unflatten(1, (routing.num_expert_group, -1))
    size = groups.shape[2]
    counted = 1 if routing.e_score_correction_bias is None else min(2, size)
    group_keys = _nan_last(groups.topk(counted).values.sum(2))
    kept = _best(group_keys, routing.topk_group).sort().values
    return (kept[:, :, None] * size + torch.arange(size, device=keys.device)).flatten(1)


def _best(keys: Tensor, count: int) -> Tensor:
    """Columns of each row's `count` largest keys, best first; ties go to the lowest."""
    return keys.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _nan_last(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)
