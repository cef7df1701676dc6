"""The ops as chains of launches. The functions mirror those of `reference`."""

from torch import Tensor

from moe_kernels import checks, tiles
from moe_kernels.config import Experts, Routing
from moe_kernels.gpu import decode, grouped_gemm
from moe_kernels.gpu.batched import prepare_batched
from moe_kernels.gpu.combine import combine
from moe_kernels.gpu.expert_list import list_experts
from moe_kernels.gpu.hopper import decode as hopper_decode
from moe_kernels.gpu.hopper import grouped_mlp
from moe_kernels.gpu.hopper.operands import takes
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
    inputs, rows = prepare_batched(x, x_scale, counts, experts, _heights(plan))
    inner = grouped_gemm.gate_up(*inputs, rows, experts, plan.gate_up)
    grouped_gemm.down(*inner, rows, experts, out, plan.down)
    return out


def _run(
    x: Tensor, x_scale: Tensor | None, choices: Choices, experts: Experts, out: Tensor
) -> Tensor:
    """On every path `x` is read to its end before `out` is written, so they may be one."""
    tokens, top_k = x.shape[0], choices.router.top_k
    if tokens == 0 or experts.num_local == 0 or experts.num_global == 0:
        return out.zero_()
    layer = Layer.of(experts, top_k)
    plan = tiles.choose(layer, tokens, tiles.machine_of(x.device), experts.tuning)
    specialized = plan.specialized and takes(x, x_scale, experts, out)
    if plan.path == "decode":
        multiply = hopper_decode.decode if specialized else decode.decode
        multiply(list_experts(x, x_scale, choices, experts, plan), experts, out, plan)
    elif plan.path == "chunked":
        _run_in_chunks(x, x_scale, choices, experts, out, plan)
    else:
        _run_batch(x, x_scale, choices, experts, out, plan, specialized)
    return out


def _run_batch(
    x: Tensor,
    x_scale: Tensor | None,
    choices: Choices,
    experts: Experts,
    out: Tensor,
    plan: tiles.Plan,
    specialized: bool,
) -> None:
    heights = (grouped_mlp.TILE_ROWS, grouped_mlp.TILE_ROWS) if specialized else _heights(plan)
    inputs, rows = sort_pairs(x, x_scale, choices, experts, heights)
    if specialized:
        outputs = out.new_empty((rows.size, experts.hidden))
        grouped_mlp.grouped_mlp(*inputs, rows, experts, outputs)
    elif plan.path == "fused":
        outputs = out.new_empty((rows.size, experts.hidden))
        grouped_gemm.fused_mlp(*inputs, rows, experts, outputs, plan)
    else:
        inner = grouped_gemm.gate_up(*inputs, rows, experts, plan.gate_up)
        del inputs  # the quantized copy makes room for the outputs
        outputs = out.new_empty((rows.size, experts.hidden))
        grouped_gemm.down(*inner, rows, experts, outputs, plan.down)
    combine(outputs, rows, experts, out, swizzled=specialized)


def _run_in_chunks(
    x: Tensor,
    x_scale: Tensor | None,
    choices: Choices,
    experts: Experts,
    out: Tensor,
    plan: tiles.Plan,
) -> None:
    """All the outputs pass through one small buffer, which is overwritten while it is in L2."""
    chunks = []
    for first in range(0, len(x), plan.chunk):
        part = slice(first, first + plan.chunk)
        per_token = x_scale is not None and x_scale.shape[:1] == x.shape[:1]
        scale = x_scale[part] if x_scale is not None and per_token else x_scale
        inputs, rows = sort_pairs(x[part], scale, choices.of(part), experts, _heights(plan))
        chunks.append((grouped_gemm.gate_up(*inputs, rows, experts, plan.gate_up), rows, out[part]))

    width = plan.down.rows
    outputs = out.new_empty((min(len(x), plan.chunk) * choices.router.top_k, width))
    for inner, rows, target in chunks:
        for column in range(0, experts.hidden, width):
            grouped_gemm.down(*inner, rows, experts, outputs, plan.down, column)
            combine(outputs, rows, experts, target[:, column : column + width])


def _heights(plan: tiles.Plan) -> tuple[int, int]:
    return plan.gate_up.tokens, plan.down.tokens
