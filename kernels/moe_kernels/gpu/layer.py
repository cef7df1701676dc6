"""The ops as chains of launches. The functions mirror those of `reference`."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks, tiles
from moe_kernels.config import Experts, Routing
from moe_kernels.gpu import grouped_gemm
from moe_kernels.gpu.combine import combine
from moe_kernels.gpu.decode import decode
from moe_kernels.gpu.routing import Router, route, router_for, routing_arguments
from moe_kernels.gpu.sort import dispatch, quantize_batched

_NO_LOGITS = (None, 0, None, None)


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
    router = router_for(experts.num_global, ids.shape[1])
    choices = (weights.contiguous(), ids.contiguous())
    return _run(x, x_scale, router, _NO_LOGITS, choices, experts, out)


def fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> Tensor:
    checks.check_fused_moe(x, logits, routing, experts, padding)
    router, arguments = routing_arguments(logits, routing, padding)
    return _run(x, None, router, arguments, None, experts, x.new_empty(x.shape))


def batched_experts(
    x: Tensor, counts: Tensor, experts: Experts, *, x_scale: Tensor | None, out: Tensor
) -> Tensor:
    checks.check_batched_experts(x, counts, experts, x_scale, out)
    if x.numel() == 0:
        return out
    problem = tiles.Problem.of(experts, 1, batched=True)
    plan = tiles.choose(problem, x.shape[1], tiles.machine_of(x.device), experts.tuning)
    counts = counts.contiguous()
    x, x_scale = quantize_batched(x, x_scale, counts, experts)
    inner = grouped_gemm.gate_up(x, x_scale, counts, None, 1, experts, plan.gate_up)
    grouped_gemm.down(*inner, counts, None, None, experts, out, plan.down)
    return out


def _run(
    x: Tensor,
    x_scale: Tensor | None,
    router: Router,
    routing: tuple[Any, ...],
    choices: tuple[Tensor, Tensor] | None,
    experts: Experts,
    out: Tensor,
) -> Tensor:
    """Only the last launch writes `out` and only earlier ones read `x`, so they may be one."""
    tokens, top_k = x.shape[0], router.top_k
    if tokens == 0 or experts.num_local == 0 or experts.num_global == 0:
        return out.zero_()
    problem = tiles.Problem.of(experts, top_k)
    plan = tiles.choose(problem, tokens, tiles.machine_of(x.device), experts.tuning)
    if plan.path == "decode":
        decode(x, x_scale, router, routing, choices, experts, out, plan)
        return out

    weights, ids = choices or (
        x.new_empty((tokens, top_k), dtype=torch.float32),
        x.new_empty((tokens, top_k), dtype=torch.int32),
    )
    x, x_scale, local, order, counts = dispatch(x, x_scale, router, routing, weights, ids, experts)
    inner = grouped_gemm.gate_up(x, x_scale, counts, order, top_k, experts, plan.gate_up)
    del x, x_scale  # the quantized copy makes room for the outputs
    outputs = out.new_empty((tokens * top_k, experts.hidden))
    grouped_gemm.down(*inner, counts, order, weights, experts, outputs, plan.down)
    combine(outputs, weights, local, out)
    return out
