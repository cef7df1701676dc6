"""The native back end.

Each op looks for a plan that was made for arguments of the same layout. There is none if some of
them need converting, and then the op goes the longer way, through `_run`.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from moe_kernels import checks, fp8, reference
from moe_kernels.config import Experts, Routing
from moe_kernels.cpu.forms import converted, has_dense_rows
from moe_kernels.cpu.mlp import plan_experts
from moe_kernels.cpu.plan import Arguments, At, Plan, remembered
from moe_kernels.cpu.routing import plan_routing
from moe_kernels.scales import input_scales

MOST_TOKENS = 4096  # in one native call, which bounds the workspace


def grouped_topk(
    logits: Tensor, routing: Routing, *, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    arguments = {"logits": logits, "padding": padding, **vars(routing)}
    if (plan := remembered(_plan_grouped_topk, arguments)) is None:
        arguments |= converted(arguments)
        plan = remembered(_plan_grouped_topk, arguments)
        assert plan is not None
    shape = (logits.shape[0], routing.top_k)
    weights = arguments["weights"] = logits.new_empty(shape, dtype=torch.float32)
    ids = arguments["ids"] = logits.new_empty(shape, dtype=torch.int32)
    plan.run(logits, arguments)
    return weights, ids


def fused_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    *,
    x_scale: Tensor | None,
    out: Tensor,
) -> Tensor:
    arguments = {"x": x, "x_scale": x_scale, "weights": weights, "ids": ids, "out": out}
    arguments |= vars(experts)
    plan = remembered(_plan_fused_experts, arguments)
    checks.check_apart(out, weights=weights, ids=ids, x_scale=x_scale, **vars(experts))
    if plan is None:
        return _run(x, x_scale, weights, ids, experts, out)
    plan.run(x, arguments)
    return out


def fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> Tensor:
    return fused_moe_with_ids(x, logits, routing, experts, padding=padding)[0]


def fused_moe_with_ids(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    arguments = {"x": x, "logits": logits, "padding": padding, **vars(routing), **vars(experts)}
    plan = remembered(_plan_fused_moe, arguments)
    out = arguments["out"] = x.new_empty(x.shape)
    if plan is None:
        weights, ids = grouped_topk(logits, routing, padding=padding)
        return _run(x, None, weights, ids, experts, out), ids
    ids = arguments["ids"] = x.new_empty((x.shape[0], routing.top_k), dtype=torch.int32)
    plan.run(x, arguments)
    return out, ids


def batched_experts(
    x: Tensor, counts: Tensor, experts: Experts, *, x_scale: Tensor | None, out: Tensor
) -> Tensor:
    """The used rows, as tokens that each chose one expert."""
    checks.check_batched_experts(x, counts, experts, x_scale, out)
    used = (torch.arange(x.shape[1], device=x.device) < counts[:, None]).nonzero(as_tuple=True)
    scale = input_scales(x, x_scale, experts).grid if x.dtype == fp8.E4M3 else None
    rows, scale = (None if t is None else fp8.take(t, used) for t in (x, scale))
    assert rows is not None
    ids, results = used[0].int()[:, None], out.new_empty(rows.shape)
    out[used] = _run(rows, scale, torch.ones_like(ids, dtype=torch.float32), ids, experts, results)
    return out


def _run(
    x: Tensor, x_scale: Tensor | None, weights: Tensor, ids: Tensor, experts: Experts, out: Tensor
) -> Tensor:
    """For checked arguments in any form."""
    if _is_empty(x, experts):
        return out.zero_()
    if not has_dense_rows(experts.w13, experts.w2):  # reading them would need a copy
        return reference.fused_experts(x, weights, ids, experts, x_scale=x_scale, out=out)
    if x.dtype == fp8.E4M3:
        x, x_scale = x.to(torch.bfloat16), _scale_for_each_group(x, x_scale, experts)
    target = out if has_dense_rows(out) else out.new_empty(out.shape)
    if len(x) > MOST_TOKENS and checks.overlap(x, target):
        x = x.clone()
    by_token = {"x": x, "x_scale": x_scale, "weights": weights, "ids": ids, "out": target}
    by_token |= converted(by_token)
    fields = vars(experts) | converted(vars(experts))
    for first in range(0, len(x), MOST_TOKENS):
        rows = slice(first, first + MOST_TOKENS)
        arguments = {name: t if t is None else t[rows] for name, t in by_token.items()} | fields
        remembered(_plan_experts, arguments).run(x, arguments)
    return out if target is out else out.copy_(target)


def _plan_grouped_topk(arguments: Arguments, count: int) -> Plan | None:
    checks.check_routing(arguments["logits"], _made_of(Routing, arguments), arguments["padding"])
    if converted(arguments):
        return None
    plan_routing(plan := Plan(), arguments, count, At("weights"), At("ids"))
    return plan


def _plan_fused_experts(arguments: Arguments, count: int) -> Plan | None:
    x, x_scale, weights, ids, out, *_ = arguments.values()
    experts = _made_of(Experts, arguments)
    checks.check_fused_experts(x, weights, ids, experts, x_scale, out)
    direct = _is_direct(arguments, experts) and has_dense_rows(out)
    return _plan_experts(arguments, count) if direct else None


def _plan_experts(arguments: Arguments, count: int) -> Plan:
    choices = (At("weights"), At("ids"), arguments["ids"].shape[1])
    plan_experts(plan := Plan(), arguments, _made_of(Experts, arguments), count, choices)
    return plan


def _plan_fused_moe(arguments: Arguments, count: int) -> Plan | None:
    x, logits, padding, *_ = arguments.values()
    routing, experts, plan = _made_of(Routing, arguments), _made_of(Experts, arguments), Plan()
    checks.check_fused_moe(x, logits, routing, experts, padding)
    if not _is_direct(arguments, experts):
        return None
    weights, out = plan.reserve(4 * len(x) * routing.top_k), x.new_empty(x.shape, device="meta")
    plan_routing(plan, arguments, count, weights, At("ids"))
    choices = (weights, At("ids"), routing.top_k)
    plan_experts(plan, {**arguments, "out": out}, experts, count, choices)
    return plan


def _made_of(kind: Any, arguments: Arguments) -> Any:
    return kind(*(arguments[field.name] for field in dataclasses.fields(kind)))


def _is_empty(x: Tensor, experts: Experts) -> bool:
    return len(x) == 0 or experts.num_local == 0 or experts.num_global == 0


def _is_direct(arguments: Arguments, experts: Experts) -> bool:
    """Whether one native call can take these arguments as they are."""
    x = arguments["x"]
    if _is_empty(x, experts) or len(x) > MOST_TOKENS or x.dtype == fp8.E4M3:
        return False
    return has_dense_rows(experts.w13, experts.w2) and not converted(arguments)


def _scale_for_each_group(x: Tensor, x_scale: Tensor | None, experts: Experts) -> Tensor:
    scales = input_scales(x, x_scale, experts)
    columns = torch.arange(0, experts.hidden, experts.group, device=x.device)
    return fp8.scale_to_float(scales.grid)[:, columns // scales.width].contiguous()
