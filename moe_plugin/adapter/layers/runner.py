"""The runner: from logits to output in one op, where nothing needs to change the ids in between."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

import moe_kernels
from moe_plugin.adapter.layers.experts import Beside
from moe_plugin.adapter.layers.routers import PluginRouter
from moe_plugin.adapter.layers.settle import settle


class PluginMoERunner(MoERunner):
    """Changes only what runs inside vLLM's opaque op, never the traced `forward`.

    vLLM's compile cache does not know of plugins, so a graph traced with the plugin may later serve
    without it, and the other way round.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.routed_scaling_factor is None:  # type: ignore[has-type]
            self.routed_scaling_factor = 1.0  # null in config.json
        self._vllm_config = get_current_vllm_config()

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        settle(self, self._vllm_config)

    @property
    def can_fuse(self) -> bool:
        """Whether our experts may also do this layer's routing."""
        router = self.router
        return (
            isinstance(router, PluginRouter)
            and router.stock_reason is None
            and router.eplb_state is None
            and router._routing_replay_out is None
        )

    def route_and_compute(self, beside: Beside, x: Tensor, logits: Tensor) -> Tensor:
        router, (tokens, num_experts) = self.router, logits.shape
        arguments = x, logits, router.routing(num_experts), beside.experts
        if router.capture_fn is None:
            return moe_kernels.fused_moe(*arguments, padding=router.padding(tokens))
        routed, ids = moe_kernels.fused_moe_with_ids(*arguments, padding=router.padding(tokens))
        router.capture_fn(ids)
        return routed

    def _apply_quant_method(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
        shared_experts_overlapping: bool = False,
        hidden_states_scale: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        beside = getattr(self.routed_experts, "beside", None)
        if not (beside and beside.alone and beside.serves(len(hidden_states)) and self.can_fuse):
            return super()._apply_quant_method(
                hidden_states,
                router_logits,
                shared_experts_input,
                input_ids,
                shared_experts_overlapping,
                hidden_states_scale,
            )

        self._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        routed = self.route_and_compute(beside, hidden_states, router_logits)
        if self._shared_experts is None:
            return None, routed
        if shared_experts_overlapping:
            self._shared_experts.wait()
        return self._shared_experts.output, routed
