"""The reference and the kernels against oracles that share no code with them."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from torch.nn import functional

from moe_kernels import KernelMismatch, Layer, Routing, fp8, fused_experts, reference
from moe_kernels.interpreter import mend
from tests.kernels.support import (
    DEVICE,
    FLOAT_FORMATS,
    SMALL,
    UNPACKED,
    both_paths,
    make_case,
    tensor,
)

ACTIVATE = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
}


def in_float64(case, rounded=lambda values, static_scale: values):
    """The layer, one choice at a time."""
    experts, out = case.experts, torch.zeros_like(case.x, dtype=torch.float64)

    def dense(values, scale):
        if scale is not None and experts.block_shape:
            height, width = experts.block_shape
            scale = scale.repeat_interleave(height, 1).repeat_interleave(width, 2)
        elif scale is not None:
            scale = scale.view(len(values), -1, 1)
        return values.double() * (1 if scale is None else scale)

    w13, w2 = dense(experts.w13, experts.w13_scale), dense(experts.w2, experts.w2_scale)
    for token, ids in enumerate(case.ids.tolist()):
        for slot, expert in enumerate(ids):
            gate, up = (w13[expert] @ rounded(case.x[token].double(), experts.a13_scale)).chunk(2)
            inner = rounded(ACTIVATE[experts.activation](gate) * up, experts.a2_scale)
            out[token] += case.weights[token, slot] * (w2[expert] @ inner)
    return out


@pytest.mark.parametrize(
    ("weight_format", "options"),
    [
        *((name, {}) for name in UNPACKED),
        ("fp8_block", {"ue8m0_activations": True, "activation": "gelu"}),
        ("fp8_tensor", {"a13_scale": 0.004, "a2_scale": 0.003, "activation": "gelu_tanh"}),
    ],
    ids=str,
)
def test_the_reference_is_the_definition(weight_format, options):
    options = {k: tensor(v) if isinstance(v, float) else v for k, v in options.items()}
    dtype = FLOAT_FORMATS.get(weight_format, torch.float32)
    case = make_case(9, weight_format, replace(SMALL, intermediate=256), dtype=dtype, **options)
    experts = case.experts

    def rounded(values, static_scale):
        if experts.w13.dtype != fp8.E4M3:
            return values.to(dtype).double()
        groups = values.view(-1, experts.block_shape[1] if experts.block_shape else 128)
        scale = groups.abs().amax(1, keepdim=True) / 448 if static_scale is None else static_scale
        if experts.ue8m0_activations:
            scale = scale.log2().ceil().exp2()
        return ((groups / scale).clamp(-448, 448).to(fp8.E4M3).double() * scale).flatten()

    case.check(in_float64(case, rounded).float())


@pytest.mark.parametrize("weight_format", ["fp8_block", "bf16"])
def test_the_tolerance_is_far_below_the_signal(weight_format):
    case = make_case(19, weight_format)
    right = reference.fused_experts(case.x, case.weights, case.ids, case.experts)
    case.check(right)
    for token in range(len(right)):
        wrong = right.clone()
        wrong[token] *= 1.1 if DEVICE == "cuda" else 1.03
        with pytest.raises(KernelMismatch, match=rf"the worst, at \[{token}, "):
            case.check(wrong)


def with_vllm(case):
    """vLLM's Triton products, with torch in place of its CUDA kernels in between."""
    vllm_moe = pytest.importorskip("vllm.model_executor.layers.fused_moe.fused_moe")
    mend()
    experts, (tokens, top_k) = case.experts, case.ids.shape
    blocks = [(case.ids.flatten() == e).nonzero()[:, 0] for e in range(experts.num_local)]
    blocks = [functional.pad(rows, (0, 32 - len(rows)), value=tokens * top_k) for rows in blocks]
    order = torch.cat(blocks).int()
    owners = torch.arange(experts.num_local, dtype=torch.int32, device=DEVICE)
    config = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}

    def product(values, w, w_scale, weights, repeats):
        scale = None
        if experts.fp8_activations:
            values, scale = fp8.quantize(values, (1, 128))
        out = case.x.new_zeros(tokens, top_k, w.shape[1])
        vllm_moe.invoke_fused_moe_triton_kernel(
            *(values, w, out, scale, w_scale, weights, order, owners),
            *(tensor([len(order)], torch.int32), weights is not None, repeats, config),
            *(tl.bfloat16, experts.fp8_activations, *[False] * 4, experts.block_shape),
        )
        return out

    gate, up = product(case.x, experts.w13, experts.w13_scale, None, top_k).chunk(2, 2)
    inner = (functional.silu(gate) * up).flatten(0, 1)
    outputs = product(inner, experts.w2, experts.w2_scale, case.weights, 1)
    return outputs.float().sum(1).bfloat16()


@pytest.mark.parametrize("tokens", [16, 32], ids=["decode", "batch"])
@pytest.mark.parametrize("weight_format", ["fp8_block", "bf16"])
def test_no_more_error_than_vllm(weight_format, tokens):
    case = make_case(tokens, weight_format, Layer(4, 256, 512, Routing(4)))
    exact = in_float64(case)
    theirs = (with_vllm(case) - exact).norm() / exact.norm()
    ours = fused_experts(case.x, case.weights, case.ids, case.experts)
    in_fp8 = case.experts.fp8_activations
    assert theirs < (0.06 if in_fp8 else 0.01)  # the oracle was called rightly
    # In FP8 both are all but wholly quantization noise: two draws that agree to about 1%.
    assert (ours - exact).norm() / exact.norm() <= theirs * (1.02 if in_fp8 else 1)


@both_paths
def test_float32_is_exact_to_float32(tokens):
    case = make_case(tokens, "fp32", replace(SMALL, hidden=96, intermediate=48))
    got = fused_experts(case.x, case.weights, case.ids, case.experts)
    torch.testing.assert_close(got.double(), in_float64(case), rtol=0, atol=1e-5)
