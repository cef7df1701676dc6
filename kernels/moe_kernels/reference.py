"""The maths of every op in plain PyTorch: the oracle that every back end is checked against.

Everything is float32. Activations are rounded where the kernels round them: before each product.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from moe_kernels import checks, fp8
from moe_kernels.config import Experts, Routing
from moe_kernels.scales import input_scales

RENORMALIZE_EPS = 1e-20  # DeepSeek's: the weights stay finite when every score underflows
FP16_HEADROOM = 2.0**15


@torch.no_grad()
def grouped_topk(
    logits: Tensor, routing: Routing, *, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    checks.check_field_types(routing)
    checks.check_routing(logits, routing, padding)
    scores = score(logits.float().contiguous(), routing.scoring_func)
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
        before, after = router_factors(weights[tokens, slots, None], experts)
        total.index_add_(0, tokens, _mlp(inputs[tokens], before, experts, expert) * after)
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
            out[expert, :count] = _mlp(inputs, inputs.new_ones(len(inputs), 1), experts, expert)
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
    return rounded(x.float(), experts.a13_scale, experts) if experts.fp8_activations else x.float()


def rounded(values: Tensor, static_scale: Tensor | None, experts: Experts) -> Tensor:
    """Float32 [tokens, features] after a trip through the operands' type."""
    block = (1, experts.group)
    if static_scale is not None:
        scale = static_scale.float().reshape(())
        return fp8.to_e4m3(values, scale).float() * scale
    if experts.fp8_activations:
        return fp8.dequantize(*fp8.quantize(values, block, ue8m0=experts.ue8m0_activations), block)
    if experts.operand_dtype == torch.float16:  # a group that would overflow is scaled down
        groups = values.split(experts.group, 1)
        peaks = torch.cat([g.abs().amax(1, keepdim=True).expand_as(g) for g in groups], 1)
        scale = fp8.ceil_to_power_of_two((peaks / FP16_HEADROOM).clamp(min=1))
        return (values / scale).half().float() * scale
    return values.to(experts.operand_dtype).float()


def matrix(experts: Experts, name: str, expert: int) -> Tensor:
    """One expert's "w13" or "w2" in float32, with its rows as they are stored."""
    weights = experts.weights(name).of_expert(expert)
    return experts.format.dequantize(weights, experts.operand_dtype)[0]


def router_factors(weights: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """What multiplies an expert's first product, and what multiplies its output."""
    weights, ones = weights.float(), torch.ones_like(weights, dtype=torch.float32)
    return (weights, ones) if experts.weights_on_input else (ones, weights)


def biased(sums: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return sums if bias is None else sums + bias[expert].float()


def gate_and_up(sums: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """The parts of the first product. Experts with no gate have an up of ones."""
    if not experts.gated:
        return sums, torch.ones_like(sums)
    first, second = (sums[:, 0::2], sums[:, 1::2]) if experts.interleaved else sums.chunk(2, 1)
    return (second, first) if experts.up_first else (first, second)


def linear(rows: Tensor, weights: Tensor) -> Tensor:
    """On a GPU in float64, because the process may have allowed TF32 for float32."""
    return (rows.double() @ weights.double().T).float() if rows.is_cuda else rows @ weights.T


def activate(gate: Tensor, up: Tensor, experts: Experts) -> Tensor:
    activation, limit = experts.activation, experts.swiglu_limit or torch.inf
    up = up.clamp(-limit, limit)
    if activation == "swiglu_step":
        return functional.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if activation == "silu":
        return gate * (experts.swiglu_alpha * gate).sigmoid() * (up + experts.swiglu_beta)
    if activation == "relu2":
        return gate.relu().square() * up
    if activation == "situ":
        return _capped(gate, experts.gate_cap) * gate.sigmoid() * _capped(up, experts.up_cap)
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return functional.gelu(gate, approximate=approximate) * up


def _capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * (values / cap).tanh()


def _mlp(inputs: Tensor, factors: Tensor, experts: Experts, expert: int) -> Tensor:
    w13, w2 = matrix(experts, "w13", expert), matrix(experts, "w2", expert)
    outputs = []
    # BLAS orders its sums by the number of rows, so only a row on its own is invariant.
    size = 1 if experts.batch_invariant else len(inputs)
    for rows, factor in zip(inputs.split(size), factors.split(size), strict=True):
        sums = biased(linear(rows, w13) * factor, experts.w13_bias, expert)
        inner = rounded(activate(*gate_and_up(sums, experts), experts), experts.a2_scale, experts)
        outputs.append(biased(linear(inner, w2), experts.w2_bias, expert))
    return torch.cat(outputs)


def score(logits: Tensor, scoring_func: str) -> Tensor:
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
