"""Our experts behind vLLM's modular kernel interface, between any prepare and finalize."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

import moe_kernels
from moe_kernels import Experts
from moe_plugin.adapter.layers.choice import arrives_in_fp8, numerics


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
        self.vllm_token_ranges: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return not arrives_in_fp8(self.moe_config, self.block_shape is not None)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.fields["tuning"] = layer.choice.tuning
        self.vllm_token_ranges = layer.choice.vllm_token_ranges

    def computes(self, tokens: int) -> bool:
        """False where tuning found vLLM's Triton experts, which read the same weights, faster."""
        return not any(first <= tokens <= last for first, last in self.vllm_token_ranges)

    def weights(self, w13: Tensor, w2: Tensor, expert_map: Tensor | None) -> Experts:
        return library_experts(self, w13, w2, expert_map=expert_map, **self.fields)

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)  # the ops take their own from torch's allocator

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def apply(self, **call: Any) -> None:
        """vLLM passes every argument by name."""
        x = call["hidden_states"]
        if not self.computes(len(x)):
            self._apply_vllm_triton(call)
            return
        moe_kernels.fused_experts(
            x,
            call["topk_weights"],
            call["topk_ids"],
            self.weights(call["w1"], call["w2"], call["expert_map"]),
            x_scale=call["a1q_scale"],
            out=call["output"],
        )

    def _apply_vllm_triton(self, call: dict[str, Any]) -> None:
        stock, x, output = (
            TritonExperts(self.moe_config, self.quant_config),
            call["hidden_states"],
            call["output"],
        )
        if self.expects_unquantized_inputs:
            call["hidden_states"], call["a1q_scale"] = moe_kernel_quantize_input(
                x, self.a1_scale, self.quant_dtype, self.per_act_token_quant, self.block_shape
            )
        # Not from vLLM's workspace, which is locked at the size that the largest batch needed.
        local, *sizes, top_k = stock.moe_problem_size(x, call["w1"], call["w2"], call["topk_ids"])
        shapes = stock.workspace_shapes(
            *sizes, top_k, call["global_num_experts"], local, None, call["activation"]
        )
        call["workspace13"], call["workspace2"] = map(output.new_empty, shapes[:2])
        stock.apply(**call)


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

    def apply(self, **call: Any) -> None:
        experts = self.weights(call["w1"], call["w2"], None)
        counts = call["expert_tokens_meta"].expert_num_tokens[: experts.num_local]
        moe_kernels.batched_experts(
            call["hidden_states"], counts, experts, x_scale=call["a1q_scale"], out=call["output"]
        )
