"""vLLM's real monolithic experts, over PyTorch mocks of the GPU kernels that they call."""

from types import SimpleNamespace

import flashinfer.fused_moe
import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as oss
from vllm.model_executor.layers.fused_moe.experts.trtllm_fp8_moe import TrtLlmFp8ExpertsMonolithic
from vllm.model_executor.layers.fused_moe.experts.trtllm_mxint4_moe import (
    TrtLlmMxint4ExpertsMonolithic,
)

from moe_kernels import Experts, Routing, reference


def use_mxint4(block, monkeypatch):
    """The kernel honours its factor. vLLM passes it none."""
    layer = block.experts.routed_experts

    def kernel(**call):
        experts = Experts(layer.w13_weight, layer.w2_weight)
        return _trtllm(call, experts, call["hidden_states"])

    class Packed(TrtLlmMxint4ExpertsMonolithic):
        expects_unquantized_inputs = True
        w1_scale = w2_scale = torch.ones(1, dtype=torch.bfloat16)

        def apply(self, w1, w2, **call):
            return super().apply(w1=w1.view(torch.uint8), w2=w2.view(torch.uint8), **call)

    monkeypatch.setattr(flashinfer.fused_moe, "trtllm_mxint4_block_scale_moe", kernel)
    layer.quant_method.experts_cls = Packed


def use_gpt_oss_triton(block, monkeypatch):
    """This kernel has no argument for a factor."""

    def kernel(hidden_states, w1, w2, gating_output, topk, renormalize, **_):
        routing = Routing(topk, renormalize=renormalize)
        return reference.fused_moe(hidden_states, gating_output, routing, Experts(w1, w2))

    monkeypatch.setattr(oss, "triton_kernel_moe_forward", kernel)
    block.experts.routed_experts.quant_method.experts_cls = oss.OAITritonMxfp4ExpertsMonolithic


def use_flashinfer_fp8(block, monkeypatch, tamper=lambda call: call, route=reference.grouped_topk):
    """FlashInfer's block-scale kernel, which may `tamper` with its arguments or `route` wrongly."""

    def kernel(**call):
        experts = Experts(call["gemm1_weights"], call["gemm2_weights"])
        return _trtllm(tamper(call), experts, call["hidden_states"], route)

    class Unquantized(TrtLlmFp8ExpertsMonolithic):
        expects_unquantized_inputs = True

        def __init__(self, moe_config, quant_config):
            mk.FusedMoEExperts.__init__(self, moe_config, quant_config)
            with monkeypatch.context() as patch:
                patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
                super().__init__(moe_config, quant_config)

        def apply(self, a1q_scale, **call):
            plain = self.quant_config
            self.quant_config = SimpleNamespace(block_shape=[128, 128], w1_scale=1, w2_scale=1)
            try:
                return super().apply(a1q_scale=torch.ones(1, 1), **call)
            finally:
                self.quant_config = plain

    monkeypatch.setattr(flashinfer.fused_moe, "trtllm_fp8_block_scale_moe", kernel)
    block.experts.routed_experts.quant_method.experts_cls = Unquantized


def _trtllm(call, experts, x, route=reference.grouped_topk):
    routing = Routing(
        call["top_k"],
        call["n_group"] or 1,
        call["topk_group"] or 1,
        "sigmoid",
        routed_scaling_factor=call["routed_scaling_factor"],
        e_score_correction_bias=call["routing_bias"],
    )
    return reference.fused_experts(x, *route(call["routing_logits"], routing), experts)
