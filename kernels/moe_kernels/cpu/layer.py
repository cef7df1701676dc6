"""The ops on the native kernels. The functions mirror those of `reference`."""

import torch
from torch import Tensor

from moe_kernels import checks, fp8, reference
from moe_kernels.config import Experts, Routing
from moe_kernels.cpu.mlp import narrow, run_experts
from moe_kernels.cpu.routing import route
from moe_kernels.scales import input_scales

MOST_TOKENS = 4096  # in one native call, which bounds the workspace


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
    return _run(x, x_scale, weights.float().contiguous(), narrow(ids), experts, out)


def fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> Tensor:
    checks.check_fused_moe(x, logits, routing, experts, padding)
    return _run(x, None, *route(logits, routing, padding), experts, x.new_empty(x.shape))


def batched_experts(
    x: Tensor, counts: Tensor, experts: Experts, *, x_scale: Tensor | None, out: Tensor
) -> Tensor:
    """The used rows, as tokens that each chose one expert."""
    checks.check_batched_experts(x, counts, experts, x_scale, out)
    used = (torch.arange(x.shape[1], device=x.device) < counts[:, None]).nonzero(as_tuple=True)
    scale = input_scales(x, x_scale, experts).grid if x.dtype == fp8.E4M3 else None
    rows, scale = (None if t is None else _take(t, used) for t in (x, scale))
    assert rows is not None
    ids, results = used[0].int()[:, None], out.new_empty(rows.shape)
    out[used] = _run(rows, scale, torch.ones_like(ids, dtype=torch.float32), ids, experts, results)
    return out


def _take(tensor: Tensor, rows: tuple[Tensor, ...]) -> Tensor:
    """torch does not index every 8-bit type."""
    return (
        tensor.view(torch.uint8)[rows].view(tensor.dtype) if tensor.itemsize == 1 else tensor[rows]
    )


def _run(
    x: Tensor, x_scale: Tensor | None, weights: Tensor, ids: Tensor, experts: Experts, out: Tensor
) -> Tensor:
    tokens = x.shape[0]
    if tokens == 0 or experts.num_local == 0 or experts.num_global == 0:
        return out.zero_()
    if not (checks.basic(experts) and _dense_rows(experts.w13) and _dense_rows(experts.w2)):
        return reference.fused_experts(x, weights, ids, experts, x_scale=x_scale, out=out)
    if x.dtype == fp8.E4M3:
        x, x_scale = x.to(torch.bfloat16), _scale_for_each_group(x, x_scale, experts)
    source = x if _dense_rows(x) else x.contiguous()
    target = out if _dense_rows(out) else out.new_empty(out.shape)
    if tokens <= MOST_TOKENS:
        run_experts(source, x_scale, weights, ids, experts, target)
    else:
        source = source.clone() if checks.overlap(source, target) else source
        for first in range(0, tokens, MOST_TOKENS):
            rows = slice(first, first + MOST_TOKENS)
            scale = None if x_scale is None else x_scale[rows]
            run_experts(source[rows], scale, weights[rows], ids[rows], experts, target[rows])
    return out if target is out else out.copy_(target)


def _dense_rows(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1


def _scale_for_each_group(x: Tensor, x_scale: Tensor | None, experts: Experts) -> Tensor:
    scales = input_scales(x, x_scale, experts)
    columns = torch.arange(0, experts.hidden, experts.group, device=x.device)
    return fp8.scale_to_float(scales.grid)[:, columns // scales.width].contiguous()
