"""4-bit weights, biases, other forms of MLP and router weights on the input, on every back end."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import moe_kernels
from moe_kernels import Experts, Layer, Routing, formats, reference
from moe_kernels.accuracy import compare, tolerance
from tests.kernels.support import DEVICE, SMALL, both_paths, make_case, restride, tensor

pytestmark = pytest.mark.usefixtures("poisoned")
GPT_OSS = {"interleaved": True, "swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 1.5}
FEATURES = {
    "biases": {"expert_biases": True},
    "gpt-oss": {"expert_biases": True, **GPT_OSS},
    "up first": {"expert_biases": True, "up_first": True},
    "interleaved, up first": {"interleaved": True, "up_first": True},
    "no gate": {"expert_biases": True, "gated": False, "activation": "relu2"},
    "no gate, gelu": {"gated": False, "activation": "gelu"},
    "on the input": {"expert_biases": True, "weights_on_input": True},
    "step": {"activation": "swiglu_step", "swiglu_limit": 0.5},
    "situ": {"activation": "situ", "gate_cap": 1.5, "up_cap": 4.0},
    "situ, one cap": {"activation": "situ", "gate_cap": 4.0},
}


def written_out(x, w13, w2, experts, expert, weight):
    """One token through one expert, as the models' own code has it."""
    b13, b2 = (0 if b is None else b[expert].double() for b in (experts.w13_bias, experts.w2_bias))
    inner = w13 @ (weight * x if experts.weights_on_input else x) + b13
    gate, up = (inner[0::2], inner[1::2]) if experts.interleaved else inner.chunk(2)
    gate, up = (up, gate) if experts.up_first else (gate, up)
    limit = experts.swiglu_limit
    if not experts.gated:
        inner = inner.relu() ** 2 if experts.activation == "relu2" else functional.gelu(inner)
    elif experts.swiglu_beta:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        inner = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    elif experts.activation == "swiglu_step":
        inner = functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    elif experts.activation == "situ":
        up = experts.up_cap * torch.tanh(up / experts.up_cap) if experts.up_cap else up
        inner = experts.gate_cap * torch.tanh(gate / experts.gate_cap) * gate.sigmoid() * up
    else:
        inner = functional.silu(gate) * up
    return (w2 @ inner + b2) * (1 if experts.weights_on_input else weight)


@pytest.mark.backends("native")
@pytest.mark.parametrize("feature", FEATURES)
def test_the_reference_computes_what_the_models_do(feature):
    case = make_case(3, "fp32", replace(SMALL, **FEATURES[feature]))
    w13, w2 = case.experts.w13.double(), case.experts.w2.double()
    rows = [
        sum(
            written_out(x.double(), w13[e], w2[e], case.experts, e, weight)
            for e, weight in zip(ids, weights, strict=True)
        )
        for x, ids, weights in zip(case.x, case.ids.tolist(), case.weights.tolist(), strict=True)
    ]
    case.check(torch.stack(rows).float())


@both_paths
@pytest.mark.parametrize(
    ("feature", "weight_format"),
    [
        *((feature, "bf16") for feature in FEATURES),
        *((feature, "fp8_block") for feature in ("gpt-oss", "up first", "no gate", "on the input")),
        ("gpt-oss", "mxfp4"),
        ("gpt-oss", "int4_g128_zp"),
        ("up first", "fp8_channel"),
        ("no gate", "nvfp4"),
    ],
)
def test_every_feature(tokens, feature, weight_format):
    case = make_case(tokens, weight_format, replace(SMALL, **FEATURES[feature]))
    case.check(moe_kernels.fused_moe(case.x, case.logits, case.routing, case.experts))


@both_paths
@pytest.mark.parametrize(
    ("name", "dtype", "scale_dtype"),
    [
        ("int4_g32", torch.bfloat16, torch.bfloat16),
        ("int4_g64_zp", torch.float16, torch.float16),
        ("int4_g128_zp", torch.bfloat16, torch.bfloat16),
        ("mxfp4", torch.bfloat16, torch.uint8),
        ("nvfp4", torch.bfloat16, torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_four_bit_weights(tokens, name, dtype, scale_dtype):
    """The sizes are odd multiples of what the format needs."""
    unit = max(formats.named(name).group_size, 32)
    layer = Layer(4, 5 * unit, 3 * unit, Routing(3), activation_dtype=dtype)
    case = make_case(tokens, name, layer)
    scales = {n: getattr(case.experts, n).to(scale_dtype) for n in ("w13_scale", "w2_scale")}
    case.experts = replace(case.experts, **scales)
    case.run()


@both_paths
@pytest.mark.parametrize("up_first", [False, True])
def test_a_global_scale_for_gate_and_another_for_up(tokens, up_first):
    case = make_case(tokens, "nvfp4", up_first=up_first)
    both = case.experts.w13_global_scale[:, None] * tensor([0.5, 3])
    case.experts = replace(case.experts, w13_global_scale=both)
    case.run()


@both_paths
@pytest.mark.parametrize("name", ["int4_g128_zp", "nvfp4"])
def test_the_small_tensors_may_have_any_strides(tokens, name):
    case = make_case(tokens, name, replace(SMALL, expert_biases=True))
    tensors = {key: value for key, value in vars(case.experts).items() if torch.is_tensor(value)}
    layouts = {key: "padded" if key in ("w13", "w2") else "transposed" for key in tensors}
    case.experts = replace(case.experts, **{k: restride(v, layouts[k]) for k, v in tensors.items()})
    case.run()


def test_the_batched_layout_in_four_bits():
    case = make_case(12, "mxfp4", Layer(2, 128, 64, Routing(1), **FEATURES["gpt-oss"]))
    got = moe_kernels.batched_experts(case.x.view(2, 6, -1), tensor([6, 2]), case.experts)
    ids = tensor([0] * 6 + [1] * 2 + [-1] * 4)[:, None]
    arguments = (case.x, torch.ones(12, 1, device=DEVICE), ids, case.experts)
    expected = reference.fused_experts(*arguments, out_dtype=torch.float32)
    compare("the output", got.flatten(0, 1), expected, tolerance(*arguments, got.dtype))


def test_quantized_experts_are_near_the_exact_ones():
    case, format = make_case(5, "bf16"), formats.named("int4_g32")
    exact = case.run().float()
    case.experts = Experts.of(format, *map(format.quantize, (case.experts.w13, case.experts.w2)))
    assert 0.05 < (case.run() - exact).norm() / exact.norm() < 0.2
