"""Bad input gives a ValueError that names the argument, what it got and what it needs."""

import dataclasses
import math

import pytest
import torch

import moe_kernels
from moe_kernels import Experts, Routing, fp8, reference
from tests.kernels.support import DEVICE, make_case

pytestmark = pytest.mark.parametrize("module", [moe_kernels, reference], ids=["ops", "reference"])


def zeros(*size, dtype=torch.float32):
    return torch.zeros(size, device=DEVICE).to(dtype)


def refused(name):
    return pytest.raises(ValueError, match=rf"^{name} .*need")


def changed(value, changes):
    names = {field.name for field in dataclasses.fields(value)}
    return dataclasses.replace(value, **{k: v for k, v in changes.items() if k in names})


def named(*cases):
    """The first change is the argument to blame."""
    return pytest.mark.parametrize("changes", cases, ids=[next(iter(case)) for case in cases])


@named(
    {"logits": zeros(8)},
    {"logits": zeros(3, 8, dtype=torch.float64)},
    {"logits": zeros(3, 1028)},
    {"top_k": 0},
    {"top_k": 5},
    {"top_k": 33, "logits": zeros(3, 256)},
    {"num_expert_group": 3},
    {"num_expert_group": 0},
    {"num_expert_group": None},
    {"top_k": 2.0},
    {"renormalize": None},
    {"routed_scaling_factor": "2.5"},
    {"e_score_correction_bias": [0.0] * 8},
    {"e_score_correction_bias": zeros(8).to("meta")},
    {"padding": zeros(3, dtype=torch.bool).to("meta")},
    {"topk_group": 5},
    {"scoring_func": "tanh"},
    {"routed_scaling_factor": math.nan},
    {"e_score_correction_bias": zeros(7)},
    {"e_score_correction_bias": zeros(8, dtype=torch.int32)},
    {"padding": zeros(3)},
    {"padding": zeros(4, dtype=torch.bool)},
)
def test_routing(module, changes):
    with refused(next(iter(changes))):
        module.grouped_topk(
            changes.get("logits", zeros(3, 8)),
            changed(Routing(2, 4, 2), changes),
            padding=changes.get("padding"),
        )


@named(
    {"w13": zeros(8, 256, 256, dtype=torch.float8_e5m2)},
    {"w13": zeros(8, 255, 256, dtype=fp8.E4M3)},
    {"w2": zeros(8, 128, 256, dtype=fp8.E4M3)},
    {"w2": zeros(8, 256, 128)},
    {"w13_scale": None},
    {"w13_scale": zeros(8, 2, 3)},
    {"w13_scale": zeros(8, 2, 2), "block_shape": None},
    {"w13_scale": zeros(8, 2, 2), "w13": zeros(8, 256, 256), "w2": zeros(8, 256, 128)},
    {"w2_scale": zeros(8, 2, 1, dtype=torch.int8)},
    {"block_shape": (128, 96)},
    {"a13_scale": zeros(8)},
    {"ue8m0_activations": True, "a13_scale": zeros(1), "a2_scale": zeros(1)},
    {"activation": "relu"},
    {"swiglu_limit": 0},
    {"expert_map": zeros(8)},
    {"tuning": "[]", "batch_invariant": True},
    {"x": zeros(3, 255)},
    {"x": zeros(3, 256, dtype=torch.int32)},
    {"ids": zeros(3, 3)},
    {"ids": zeros(2, 3, dtype=torch.int32)},
    {"weights": zeros(3, 2)},
    {"x_scale": zeros(3, 2)},
    {"x_scale": None, "x": zeros(3, 256, dtype=fp8.E4M3), "out_dtype": torch.float32},
    {"x_scale": zeros(3, 3), "x": zeros(3, 256, dtype=fp8.E4M3), "out_dtype": torch.float32},
    {"out": None, "x": zeros(3, 256, dtype=fp8.E4M3), "x_scale": zeros(3, 2)},
    {"out": zeros(4, 256)},
    {"out": zeros(1, 256).expand(3, -1)},
    {"out_dtype": torch.float16, "out": zeros(3, 256)},
    {"out_dtype": torch.int32},
    {"out": zeros(512).as_strided((3, 256), (128, 1))},
    {"out": (SHARED := zeros(3, 256)), "weights": SHARED[:, -3:]},
    {"out": SHARED, "w2_scale": SHARED[2, :16].view(8, 2, 1)},
    {"weights": zeros(3, 3).to("meta")},
    {"w2_scale": zeros(8, 2, 1).to("meta")},
    {"activation": None},
)
def test_experts(module, changes):
    case = changed(make_case(3), changes)
    options = {name: changes.get(name) for name in ("x_scale", "out", "out_dtype")}
    with refused(next(iter(changes))):
        module.fused_experts(
            case.x, case.weights, case.ids, changed(case.experts, changes), **options
        )


@named({"logits": zeros(3, 12)}, {"logits": zeros(2, 8)}, {"x": zeros(3, 256, dtype=torch.half)})
def test_the_whole_layer(module, changes):
    case = changed(make_case(3, "bf16"), changes)
    with refused(next(iter(changes))):
        module.fused_moe(case.x, case.logits, case.routing, case.experts)


@named({"x": zeros(7, 2, 256)}, {"counts": zeros(8)}, {"expert_map": zeros(8, dtype=torch.int32)})
def test_the_batched_layout(module, changes):
    x, counts = changes.get("x", zeros(8, 2, 256)), zeros(8, dtype=torch.int32)
    with refused(next(iter(changes))):
        module.batched_experts(
            x, changes.get("counts", counts), changed(make_case(1).experts, changes)
        )


def test_out_may_lie_right_beside_an_input(module):
    case, memory = make_case(3, dtype=torch.float32), zeros(3 * 256 + 9)
    out, weights = memory[:-9].view(3, 256), memory[-9:].view(3, 3).copy_(case.weights)
    case.check(module.fused_experts(case.x, weights, case.ids, case.experts, out=out))


def test_scales_that_could_be_read_two_ways(module):
    w13, w2 = zeros(1, 192, 128, dtype=fp8.E4M3), zeros(1, 128, 96, dtype=fp8.E4M3)
    experts = Experts(w13, w2, zeros(1, 2, 1), zeros(1, 1, 1), (128, 128))
    with refused("w13_scale"):
        module.fused_moe(zeros(1, 128), zeros(1, 1), Routing(1), experts)
