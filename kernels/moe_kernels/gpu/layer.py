"""The ops as chains of launches. The functions mirror those of `reference`."""

from torch import Tensor

from moe_kernels import checks, tiles
from moe_kernels.config import Experts, Routing
from moe_kernels.gpu import decode, grouped_gemm
from moe_kernels.gpu.combine import combine
from moe_kernels.gpu.expert_list import list_experts
from moe_kernels.gpu.hopper import decode as hopper_decode
from moe_kernels.gpu.hopper import grouped_mlp
from moe_kernels.gpu.hopper.operands import takes
from moe_kernels.gpu.quantize import quantize_batched
from moe_kernels.gpu.routing import Choices, route
from moe_kernels.gpu.sort import sort_pairs
from moe_kernels.layer import Layer


def grouped_topk(
    logits: Tensor, routing: Routing, *, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    checks.check_routing(logits, routing, padding)
    return route(logits, routing, padding)


def fused_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    *,
    x_scale: Tensor | None,
    out: Tensor,
) -> Tensor:
    checks.check_fused_experts(x, weights, ids, experts, x_scale, out)
    return _run(x, x_scale, Choices.given(weights, ids, experts.num_global), experts, out)


def fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> Tensor:
    checks.check_fused_moe(x, logits, routing, experts, padding)
    return _run(x, None, Choices.to_make(logits, routing, padding), experts, x.new_empty(x.shape))


def batched_experts(
    x: Tensor, counts: Tensor, experts: Experts, *, x_scale: Tensor | None, out: Tensor
) -> Tensor:
    checks.check_batched_experts(x, counts, experts, x_scale, out)
    if x.numel() == 0:
        return out
    layer = Layer.of(experts, 1, batched=True)
    plan = tiles.choose(layer, x.shape[1], tiles.machine_of(x.device), experts.tuning)
    counts = counts.contiguous()
    x, x_scale = quantize_batched(x, x_scale, counts, experts)
    inner = grouped_gemm.gate_up(x, x_scale, counts, None, 1, experts, plan.gate_up)
    grouped_gemm.down(*inner, counts, None, None, experts, out, plan.down)
    return out


def _run(
    x: Tensor, x_scale: Tensor | None, choices: Choices, experts: Experts, out: Tensor
) -> Tensor:
    """Only the last launch writes `out` and only earlier ones read `x`, so they may be one."""
    tokens, top_k = x.shape[0], choices.router.top_k
    if tokens == 0 or experts.num_local == 0 or experts.num_global == 0:
        return out.zero_()
    layer = Layer.of(experts, top_k)
    plan = tiles.choose(layer, tokens, tiles.machine_of(x.device), experts.tuning)
    specialized = plan.specialized and takes(x, x_scale, experts, out)
    if plan.path == "decode":
        products = hopper_decode.decode if specialized else decode.decode
        products(list_experts(x, x_scale, choices, experts, plan), experts, out, plan)
        return out

    tile_rows = grouped_mlp.TILE_ROWS if specialized else None
    (x, x_scale), pairs = sort_pairs(x, x_scale, choices, experts, tile_rows)
    if specialized:
        outputs = out.new_empty((tokens * top_k, experts.hidden))
        grouped_mlp.grouped_mlp(x, x_scale, pairs, experts, outputs)
    else:
        counts, order = pairs.counts, pairs.order
        inner = grouped_gemm.gate_up(x, x_scale, counts, order, top_k, experts, plan.gate_up)
        del x, x_scale  # the quantized copy makes room for the outputs
        outputs = out.new_empty((tokens * top_k, experts.hidden))
        grouped_gemm.down(*inner, counts, order, pairs.weights, experts, outputs, plan.down)
    combine(outputs, pairs.weights, pairs.places, out, swizzled=specialized)
    return out
