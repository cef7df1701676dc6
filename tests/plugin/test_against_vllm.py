"""Our layer against vLLM's own PyTorch code for routing and activations.

On the CPU host, vLLM's experts and ungrouped routers end in our stand-ins, so they are no oracle.
"""

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import (
    GroupedTopKRouter,
    grouped_topk,
)

from moe_kernels.accuracy import row_errors
from tests.support.calls import library_calls
from tests.support.toy import EXPERTS, TOP_K, inputs

GROUPS = {"num_expert_group": 4, "topk_group": 2, "use_grouped_topk": True}
BIASED = {"bias": True, "scoring_func": "sigmoid"}
BF16_ERROR = 0.01  # of a token's norm; one other expert among its four would give about 0.5


def assert_as_vllm(toy, monkeypatch, factor, layer, activate):
    block = toy.build(factor, routed_scaling_factor=factor, **layer)
    toy.load(block)
    # The logits are float32, so that no two tie and every token has one right answer.
    x, logits = inputs(30), torch.randn(30, EXPERTS, generator=torch.Generator().manual_seed(3))
    calls = library_calls(monkeypatch)
    with torch.no_grad(), set_forward_context(None, toy.vllm_config):
        ours = block.experts(x.clone(), logits)
    assert calls == ["fused_moe"]

    with torch.compiler.set_stance("force_eager"):
        weights, ids = grouped_topk(
            x,
            logits,
            TOP_K,
            renormalize=layer.get("renormalize", True),
            num_expert_group=layer.get("num_expert_group", 1),
            topk_group=layer.get("topk_group", 1),
            scoring_func=layer.get("scoring_func", "softmax"),
            routed_scaling_factor=factor,
            e_score_correction_bias=block.bias,
        )
    experts = block.experts.routed_experts
    inner = activate(torch.einsum("tkih,th->tki", experts.w13_weight[ids].float(), x.float()))
    right = torch.einsum("tkhi,tki,tk->th", experts.w2_weight[ids].float(), inner, weights)
    assert row_errors(ours, right).max() < BF16_ERROR
    return block


@pytest.mark.parametrize(
    ("router", "layer"),
    [
        (GroupedTopKRouter, BIASED | GROUPS),
        (GroupedTopKRouter, {"renormalize": False} | GROUPS),
        (FusedTopKBiasRouter, BIASED),
        (FusedTopKRouter, {"renormalize": False, "routed_scale_mode": RoutedScaleMode.OUTPUT}),
    ],
)
def test_each_standard_router(toy, monkeypatch, router, layer):
    block = assert_as_vllm(toy, monkeypatch, 2.5, layer, activation.SiluAndMul.forward_native)
    assert isinstance(block.experts.router, router)


@pytest.mark.parametrize(
    ("layer", "name", "arguments"),
    [
        ({"swiglu_limit": 0.5}, "SiluAndMulWithClamp", [0.5]),
        ({"activation": "gelu"}, "GeluAndMul", ["none"]),
        ({"activation": "gelu_tanh"}, "GeluAndMul", ["tanh"]),
    ],
)
def test_each_activation(toy, monkeypatch, layer, name, arguments):
    with toy.current():
        theirs = getattr(activation, name)(*arguments)
    assert_as_vllm(toy, monkeypatch, 1.0, layer, theirs.forward_native)
