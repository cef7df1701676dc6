"""Who routes and who computes the experts of a loaded layer, and why."""

from dataclasses import dataclass, field
from typing import Any

from moe_kernels import Layer, runs_triton, tiles
from moe_plugin.adapter.layers import device, readers
from moe_plugin.adapter.layers.routers import PluginRouter, beyond_routing
from moe_plugin.adapter.layers.settle import Outcome, outcome_of
from moe_plugin.race import speed
from moe_plugin.race.speed import OURS


@dataclass(frozen=True)
class ServedBy:
    """`router` and `experts` are "moe-plugin" if ours serve any token count, else vLLM's class.

    `speed` has the experts' times and who serves, by ranges of token counts, if they were raced.
    """

    quantization: str
    router: str
    router_reason: str
    experts: str
    experts_reason: str
    speed: list[dict[str, Any]] = field(default_factory=list, compare=False)


def served_by(runner: Any) -> ServedBy:
    layer = runner.routed_experts
    method, outcome = layer.quant_method, _outcome(runner)
    quantization = type(method).__name__
    if weight_format := readers.status_name(method):
        quantization = f"{weight_format} ({quantization})"

    experts = type(getattr(method.moe_kernel, "fused_experts", method)).__name__
    reason = outcome.refusal or outcome.untimed or speed.describe(outcome.experts)
    if outcome.ranges:
        experts, reason = OURS, f"{reason}: {device.implementation()}"
    spans = [] if outcome.refusal else [span.as_status() for span in outcome.experts]
    routed_by = _router(runner, outcome)
    if method.is_monolithic:
        routed_by = experts, "this kernel routes for itself"
    return ServedBy(quantization, *routed_by, experts, reason, spans)


def kernel_edges(runner: Any) -> list[int]:
    """The lowest token count of each stretch that has one contender and one plan, from 1 up."""
    moe, outcome = runner.moe_config, _outcome(runner)
    most = moe.max_num_tokens * moe.dp_size
    ranges = [*outcome.ranges, *getattr(runner.router, "ranges", ())]
    edges = {1, *(first for first, _ in ranges), *(last + 1 for _, last in ranges)}
    beside = getattr(runner.routed_experts, "beside", None)
    if outcome.ranges and beside and not beside.batched and runs_triton(beside.experts.w2.device):
        layer = Layer.of(beside.experts, moe.experts_per_token)
        machine = tiles.machine_of(beside.experts.w2.device)
        counts = tiles.token_counts(layer, most, machine, outcome.tuning)
        edges.update(tokens for tokens in counts if speed.within(outcome.ranges, tokens))
    return sorted(edge for edge in edges if 1 <= edge <= most)


def _outcome(runner: Any) -> Outcome:
    name = type(runner.routed_experts).__name__
    return outcome_of(runner) or Outcome(refusal=f"the model has its own {name} or runner")


def _router(runner: Any, outcome: Outcome) -> tuple[str, str]:
    router = runner.router
    stock = type(router).__name__.removeprefix("Plugin")
    if not isinstance(router, PluginRouter):
        return stock, beyond_routing(router) or ""
    if router.stock_reason is not None:
        return stock, router.stock_reason
    beside = getattr(runner.routed_experts, "beside", None)
    fused = outcome.ranges if beside and beside.alone and getattr(runner, "can_fuse", 0) else ()
    if speed.EVERY_COUNT in (router.ranges, fused):
        return OURS, device.implementation()
    if not (router.ranges or fused):
        return stock, speed.describe(outcome.routing)
    alone = "with our experts, and without them " if fused else ""
    return OURS, f"{alone}{speed.describe(outcome.routing)}: {device.implementation()}"
