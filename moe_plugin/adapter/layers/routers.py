"""vLLM's routers, computed by our op."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe.router.base_router import (
    BaseRouter,
    get_moe_padding_mask,
)
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.platforms import current_platform

import moe_kernels
from moe_kernels import Layer, Routing
from moe_plugin import settings
from moe_plugin.adapter.layers import device
from moe_plugin.race.speed import EVERY_COUNT, Ranges, Speed, our_ranges, within
from moe_plugin.race.trial import Failed

TRIAL_TOKENS = 64
_failures: dict[Any, str | None] = {}  # why each kind of routing failed its trial, if it did


def routing_of(source: Any, num_experts: int) -> Routing:
    """The routing that a vLLM router, or a `RoutedExperts`, was configured with.

    As in vLLM, groups are ignored unless each holds the same number of experts, and more than one.
    """
    groups = getattr(source, "num_expert_group", None) or 1
    kept = getattr(source, "topk_group", None) or groups
    grouped = getattr(source, "use_grouped_topk", True) and kept < groups
    if not grouped or num_experts % groups or num_experts == groups:
        groups = kept = 1
    return Routing(
        top_k=source.top_k,
        num_expert_group=groups,
        topk_group=kept,
        scoring_func=source.scoring_func,
        renormalize=bool(source.renormalize),
        routed_scaling_factor=getattr(source, "routed_scaling_factor", None),
        e_score_correction_bias=getattr(source, "e_score_correction_bias", None),
    )


def beyond_routing(router: Any) -> str | None:
    """What this router does that a `Routing` cannot say, if anything."""
    if getattr(router, "custom_routing_function", None) is not None:
        return "the model has its own routing function"
    if not any(isinstance(router, stock) for stock in REPLACEMENTS):
        return f"the layer has its own router, {type(router).__name__}"
    if getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None:
        return "the layer routes by token id"
    if getattr(router, "num_fused_shared_experts", 0):
        return "shared experts are fused into the routing"
    return None


def example_routing(routing: Routing) -> Routing:
    """`routing` with a known bias of the same type, since the real one may be unloaded or wrong."""
    if (bias := routing.e_score_correction_bias) is None:
        return routing
    values = torch.arange(len(bias), device=device.current_device()).sin() / 8
    return replace(routing, e_score_correction_bias=values.to(bias.dtype))


class PluginRouter(BaseRouter):
    """Routes with `moe_kernels.grouped_topk`, or leaves it to the stock router and knows why.

    Attributes:
        ranges: The token counts at which ours routes, if it can route at all.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._corrections: dict[str, Any] = {}
        self.ranges: Ranges = EVERY_COUNT
        self._left_to_vllm: str | None
        if settings.mode() == "audit":
            self._left_to_vllm = "MOE_PLUGIN_MODE=audit"
        elif isinstance(self, CPURouter):
            self._left_to_vllm = "this is vLLM's own CPU build"
        else:
            self._left_to_vllm = device.unsupported() or self._try_op()

    @property
    def stock_reason(self) -> str | None:
        """Why only vLLM's code can route; None if ours can."""
        return beyond_routing(self) or self._left_to_vllm

    def routing(self, num_experts: int) -> Routing:
        routing = routing_of(self, num_experts)
        return replace(routing, **self._corrections) if self._corrections else routing

    def kind(self, num_experts: int) -> Layer:
        """A layer with this routing and no experts. Routers that route alike give equal ones."""
        routing = self.routing(num_experts)
        plain = replace(routing, e_score_correction_bias=None)
        return Layer(
            *(num_experts, 0, 0, plain),
            biased=routing.e_score_correction_bias is not None,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )

    def correct(self, **fields: Any) -> None:
        """Route with these `Routing` fields from now on, by our op in every mode."""
        self._corrections |= fields
        self.ranges = EVERY_COUNT
        # vLLM's own CPU build is left alone unless it has to be repaired.
        reason = None if current_platform.is_cpu() else device.unsupported()
        self._left_to_vllm = reason or self._try_op()

    def settle(self, timed: Speed, refusal: str | None) -> None:
        """Take the result that the ranks agreed on. A repaired router stays ours."""
        if not self._corrections:
            self.ranges = our_ranges(timed) if timed else EVERY_COUNT
            self._left_to_vllm = refusal

    def padding(self, tokens: int) -> Tensor | None:
        return get_moe_padding_mask(tokens) if self.masks_padding else None

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        tokens, num_experts = logits.shape
        routing = self.routing(num_experts)
        return moe_kernels.grouped_topk(logits, routing, padding=self.padding(tokens))

    def route_as_vllm(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        return super()._compute_routing(x, logits, None)

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if self.stock_reason is None and within(self.ranges, len(router_logits)):
            return self.route(router_logits)
        return super()._compute_routing(
            hidden_states, router_logits, indices_type, input_ids=input_ids
        )

    def _try_op(self) -> str | None:
        """Compile our kernel for this routing and compare it with the reference. Why it failed."""
        if reason := beyond_routing(self):
            return reason
        num_experts, dtype = self.global_num_experts, torch.get_default_dtype()
        if (config := get_current_vllm_config_or_none()) and self.eplb_state is not None:
            num_experts -= config.parallel_config.eplb_config.num_redundant_experts
        if num_experts > moe_kernels.MAX_EXPERTS or self.top_k > moe_kernels.MAX_TOP_K:
            return f"top-{self.top_k} of {num_experts} experts is more than our kernel takes"
        routing, kind = self.routing(num_experts), self.kind(num_experts)
        bias = routing.e_score_correction_bias
        key = (kind, dtype, None if bias is None else bias.dtype, device.implementation())

        def verify() -> None:
            for logits_dtype in {dtype, torch.float32}:  # a gate may give either
                moe_kernels.verify_routing(
                    example_routing(routing),
                    num_experts=num_experts,
                    logits_dtype=logits_dtype,
                    device=device.current_device(),
                    max_tokens=TRIAL_TOKENS,
                )

        if key not in _failures:
            try:
                _failures[key] = device.trial("routing kernel", kind.facts(), verify)
            except Failed as failure:
                _failures[key] = str(failure)
        return _failures[key]


class PluginGroupedTopKRouter(PluginRouter, GroupedTopKRouter):
    pass


class PluginFusedTopKRouter(PluginRouter, FusedTopKRouter):
    pass


class PluginFusedTopKBiasRouter(PluginRouter, FusedTopKBiasRouter):
    pass


class PluginCPURouter(PluginRouter, CPURouter):
    pass


REPLACEMENTS = {
    GroupedTopKRouter: PluginGroupedTopKRouter,
    FusedTopKRouter: PluginFusedTopKRouter,
    FusedTopKBiasRouter: PluginFusedTopKBiasRouter,
    CPURouter: PluginCPURouter,
}
