"""Our experts behind vLLM's modular kernel interface, between any prepare and finalize."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

import moe_kernels
from moe_kernels import Experts
from moe_plugin.layers.choice import numerics


def library_experts(kernel: Any, w13: Tensor, w2: Tensor, **fields: Any) -> Experts:
    """Describe to the library the weights of a vLLM experts kernel, read in the plain layout."""
    block = kernel.block_shape
    return Experts(
        w13,
        w2,
        w13_scale=kernel.w1_scale,
        w2_scale=kernel.w2_scale,
        block_shape=tuple(block) if block else None,
        a13_scale=kernel.a1_scale,
        a2_scale=kernel.a2_scale,
        activation=kernel.moe_config.activation.value,
        swiglu_limit=kernel.activation_config.clamp_limit or None,
        **fields,
    )


def _chosen_by_us(*_: Any) -> bool:
    """vLLM's oracles are never asked: `choice.choose_experts` has already decided."""
    return True


class PluginExperts(mk.FusedMoEExpertsModular):
    """Takes [tokens, hidden], and gives each token's weighted sum."""

    _supports_current_device = _supports_quant_scheme = staticmethod(_chosen_by_us)
    _supports_activation = _supports_parallel_config = staticmethod(_chosen_by_us)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields = numerics(self.block_shape is not None)

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """We quantize in a launch we make anyway, unless FP8 can halve what ranks exchange."""
        parallel = self.moe_config.moe_parallel_config
        return self.block_shape is None or not parallel.use_all2all_kernels

    def process_weights_after_loading(self, layer: Any) -> None:
        self.fields["tuning"] = layer.choice.tuning

    def weights(self, w13: Tensor, w2: Tensor, expert_map: Tensor | None) -> Experts:
        return library_experts(self, w13, w2, expert_map=expert_map, **self.fields)

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)  # the ops take their own from torch's allocator

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        **_: Any,
    ) -> None:
        experts = self.weights(w1, w2, expert_map)
        moe_kernels.fused_experts(
            hidden_states, topk_weights, topk_ids, experts, x_scale=a1q_scale, out=output
        )


class PluginBatchedExperts(PluginExperts):
    """Takes DeepEP's low-latency layout, [local experts, capacity, hidden], and gives the same."""

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.BatchedExperts

    @property
    def expects_unquantized_inputs(self) -> bool:
        return False

    def supports_packed_ue8m0_act_scales(self) -> bool:
        return self.fields["ue8m0_activations"]

    def workspace_shapes(self, M: int, N: int, K: int, *counts: Any) -> tuple[tuple[int, ...], ...]:
        _top_k, _num_global, num_local, *_ = counts
        return (0,), (0,), (num_local, M, K)

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def apply(  # type: ignore[override]
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        a1q_scale: Tensor | None,
        expert_tokens_meta: mk.ExpertTokensMetadata,
        **_: Any,
    ) -> None:
        counts = expert_tokens_meta.expert_num_tokens[: len(w1)]
        moe_kernels.batched_experts(
            hidden_states, counts, self.weights(w1, w2, None), x_scale=a1q_scale, out=output
        )
