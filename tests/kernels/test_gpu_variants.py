"""Each format and form of MLP on the tiles that a small layer would not get."""

from dataclasses import replace

import pytest
import torch

from moe_kernels import Layer, Routing, tiles
from tests.kernels.support import make_case, only_triton, with_plan

pytestmark = [only_triton, pytest.mark.usefixtures("poisoned")]
LAYER = Layer(2, 320, 192, Routing(1, renormalize=False, routed_scaling_factor=0.5))
GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 1.5, "expert_biases": True}
VARIANTS = {
    "gpt-oss": {"format": "mxfp4", "interleaved": True, **GPT_OSS},
    "nemotron": {"format": "nvfp4", "gated": False, "activation": "relu2"},
    "llama-4": {"format": "fp8_channel", "weights_on_input": True, "expert_biases": True},
    "awq": {"format": "int4_g32_zp", "activation_dtype": torch.float16, "expert_biases": True},
    "interleaved fp8": {"format": "fp8_block", "interleaved": True, "up_first": True},
}
# The tokens for which an H100 takes such a plan, and the tokens that it is run on.
PLANS = {"folded": (3, 3), "half folded": (7, 7), "wide": (4096, 150), "fused": (128, 70)}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(variant, name):
    layer, (chosen_for, tokens) = replace(LAYER, **VARIANTS[variant]), PLANS[name]
    plans = tiles.candidates(layer, chosen_for, tiles.H100)
    plan = next(plan for plan in plans if name != "fused" or plan.path == "fused")
    case = make_case(tokens, layer.format, layer, dtype=layer.input_dtype)
    case.ids[:] = 1
    case.ids[:2] = 0  # a tail, beside a full tile
    replace(case, experts=with_plan(case.experts, tokens, plan)).run()
