"""The runner: from logits to output in one op, where nothing needs to see the ids in between."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

import moe_kernels
from moe_plugin.adapter.layers.experts import PluginExperts
from moe_plugin.adapter.layers.routers import PluginRouter


class PluginMoERunner(MoERunner):
    """Changes only what runs inside vLLM's opaque op, never the traced `forward`.

    vLLM's compile cache does not know of plugins, so a graph traced with the plugin may later serve
    without it, and the other way round.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.routed_scaling_factor is None:  # type: ignore[has-type]
            self.routed_scaling_factor = 1.0  # null in config.json

    def fuses_routing(self, tokens: int) -> bool:
        router, kernel = self.router, self._quant_method.moe_kernel
        return (
            isinstance(router, PluginRouter)
            and router.stock_reason is None
            and router.eplb_state is None
            and router.capture_fn is None
            and router._routing_replay_out is None
            and kernel is not None
            and isinstance(kernel.fused_experts, PluginExperts)
            and kernel.fused_experts.computes(tokens)
            and isinstance(kernel.prepare_finalize, MoEPrepareAndFinalizeNoDPEPModular)
            and not self.moe_config.moe_parallel_config.use_all2all_kernels
        )

    def _apply_quant_method(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
        shared_experts_overlapping: bool = False,
        hidden_states_scale: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        if not self.fuses_routing(len(hidden_states)):
            return super()._apply_quant_method(
                hidden_states,
                router_logits,
                shared_experts_input,
                input_ids,
                shared_experts_overlapping,
                hidden_states_scale,
            )

        self._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        layer, (tokens, num_experts) = self.routed_experts, router_logits.shape
        kernel = self._quant_method.moe_kernel.fused_experts
        routed = moe_kernels.fused_moe(
            hidden_states,
            router_logits,
            self.router.routing(num_experts),
            kernel.weights(layer.w13_weight, layer.w2_weight, layer.expert_map),
            padding=get_moe_padding_mask(tokens) if self.router.masks_padding else None,
        )
        if self._shared_experts is None:
            return None, routed
        if shared_experts_overlapping:
            self._shared_experts.wait()
        return self._shared_experts.output, routed
