"""vLLM's routers, computed by our op."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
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
from moe_kernels import Routing
from moe_plugin import settings
from moe_plugin.adapter.layers.device import trial

TRIAL_TOKENS = 64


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


class PluginRouter(BaseRouter):
    """Routes with `moe_kernels.grouped_topk`, or leaves it to the stock router and knows why."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._corrections: dict[str, Any] = {}
        self._left_to_vllm: str | None
        if settings.mode() == "audit":
            self._left_to_vllm = "MOE_PLUGIN_MODE=audit"
        elif isinstance(self, CPURouter):
            self._left_to_vllm = "this is vLLM's own CPU build"
        else:
            self._left_to_vllm = self._try_op()

    @property
    def stock_reason(self) -> str | None:
        """Why vLLM's code routes; None if ours does."""
        return beyond_routing(self) or self._left_to_vllm

    def routing(self, num_experts: int) -> Routing:
        routing = routing_of(self, num_experts)
        return replace(routing, **self._corrections) if self._corrections else routing

    def correct(self, **fields: Any) -> None:
        """Route with these `Routing` fields from now on, by our op in every mode."""
        self._corrections |= fields
        self._left_to_vllm = self._try_op()

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if self.stock_reason is not None:
            return super()._compute_routing(
                hidden_states, router_logits, indices_type, input_ids=input_ids
            )
        tokens, num_experts = router_logits.shape
        padding = get_moe_padding_mask(tokens) if self.masks_padding else None
        return moe_kernels.grouped_topk(router_logits, self.routing(num_experts), padding=padding)

    def _try_op(self) -> str | None:
        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            return "our kernels are for NVIDIA GPUs"
        if reason := beyond_routing(self):
            return reason
        num_experts, dtype = self.global_num_experts, torch.get_default_dtype()
        if (config := get_current_vllm_config_or_none()) and self.eplb_state is not None:
            num_experts -= config.parallel_config.eplb_config.num_redundant_experts
        if num_experts > moe_kernels.MAX_EXPERTS or self.top_k > moe_kernels.MAX_TOP_K:
            return f"top-{self.top_k} of {num_experts} experts is more than our kernel takes"
        return _try_routing(RoutingKind.of(self.routing(num_experts)), num_experts, dtype)


class RoutingKind(tuple[tuple[str, Any], ...]):
    """A `Routing` with only the dtype of its bias, so that layers which route alike are equal."""

    @classmethod
    def of(cls, routing: Routing) -> "RoutingKind":
        bias = routing.e_score_correction_bias
        dtype = None if bias is None else bias.dtype
        return cls((vars(routing) | {"e_score_correction_bias": dtype}).items())

    def example(self, num_experts: int, device: torch.device) -> Routing:
        fields = dict(self)
        if dtype := fields["e_score_correction_bias"]:
            bias = torch.arange(num_experts, device=device).sin() / 8
            fields["e_score_correction_bias"] = bias.to(dtype)
        return Routing(**fields)


@functools.cache
def _try_routing(kind: RoutingKind, num_experts: int, dtype: torch.dtype) -> str | None:
    def verify(device: torch.device) -> None:
        for logits_dtype in {dtype, torch.float32}:  # a gate may give either
            moe_kernels.verify_routing(
                kind.example(num_experts, device),
                num_experts=num_experts,
                logits_dtype=logits_dtype,
                device=device,
                max_tokens=TRIAL_TOKENS,
            )

    return trial("routing kernel", verify)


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
