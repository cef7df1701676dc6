"""PyTorch in place of the GPU kernels that vLLM's experts end in.

The stand-ins take the tensors that vLLM has converted, and are as strict about shapes as the real
kernels. Marlin, Humming, CuTe DSL and TRT-LLM have none, so a case that reaches them stops there.
"""

import flashinfer.jit.core
import torch
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe.experts import (
    deep_gemm_moe,
    flashinfer_cutlass_moe,
    fused_batched_moe,
    triton_moe,
)
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.utils import deep_gemm
from vllm.utils import flashinfer as vllm_flashinfer

from moe_kernels import Routing, fp8, interpreter, reference

RAN = []  # the class of each of vLLM's experts that computed something
_LIBRARIES = {name: torch.library.Library(name, "IMPL") for name in ("_C", "_moe_C")}


class NeedsGpu(NotImplementedError):
    """What torch also raises for an op that has only a CUDA kernel."""


def install():
    interpreter.mend()
    for function in (
        per_token_group_fp8_quant,
        static_scaled_fp8_quant,
        silu_and_mul,
        gptq_marlin_repack,
        persistent_masked_m_silu_mul_quant,
    ):
        _LIBRARIES["_C"].impl(function.__name__, function, "CPU")
    _LIBRARIES["_moe_C"].impl("grouped_topk", grouped_topk, "CPU")
    GateLinear.forward = lambda self, x: (linear(x.to(self.weight.dtype), self.weight), None)
    triton_moe.TritonExperts.apply = deep_gemm_moe.DeepGemmExperts.apply = _standard
    flashinfer_cutlass_moe.FlashInferExperts.apply = _standard
    fused_batched_moe.BatchedTritonExperts.apply = _batched

    # Both libraries count as installed, and neither may start a compiler.
    vllm_flashinfer.has_flashinfer_cubin = lambda: True
    for spec in (flashinfer.jit.core.JitSpec, *flashinfer.jit.core.JitSpec.__subclasses__()):
        spec.build_and_load = spec.build = _needs_gpu
    deep_gemm._deep_gemm_nvcc_path, deep_gemm._nvcc_version = lambda: "nvcc", lambda _: (13, 0)
    deep_gemm._lazy_init, deep_gemm._fp8_gemm_nt_impl = lambda: None, _needs_gpu
    deep_gemm._get_mk_alignment_for_contiguous_layout_impl = lambda *_: 128
    deep_gemm._transform_sf_into_required_layout_impl = _scales_for_deep_gemm
    deep_gemm._grouped_masked_impl = _masked_gemm


def _needs_gpu(*_, **__):
    raise NeedsGpu("this kernel needs a GPU")


def _floats(values, scale):
    """A matrix in float32, whatever grid its scales have."""
    if scale is None:
        return values.float()
    if scale.dtype == torch.int32:
        scale = fp8.scale_to_float(scale.contiguous())[:, : values.shape[1] // 128]
    scale = torch.atleast_2d(scale)
    for axis in (0, 1):
        scale = scale.repeat_interleave(values.shape[axis] // scale.shape[axis], axis)
    return values.float() * scale


def _mlp(kernel, x, w1, w2, expert):
    scales = [None if s is None else s[expert] for s in (kernel.w1_scale, kernel.w2_scale)]
    gate, up = linear(x, _floats(w1[expert], scales[0])).chunk(2, 1)
    if isinstance(kernel, flashinfer_cutlass_moe.FlashInferExperts):
        gate, up = up, gate
    return linear(silu(gate) * up, _floats(w2[expert], scales[1]))


def _standard(self, output, hidden_states, w1, w2, topk_weights, topk_ids, *rest, **named):
    names = ("activation", "global_num_experts", "expert_map", "a1q_scale")
    call = dict(zip(names, rest, strict=False)) | named
    if not w1.is_floating_point():
        _needs_gpu()
    RAN.append(type(self).__name__)
    x, total = _floats(hidden_states, call["a1q_scale"]), torch.zeros(output.shape)
    ids = topk_ids if call["expert_map"] is None else call["expert_map"][topk_ids]
    for expert in range(len(w1)):
        tokens, slots = torch.where((ids == expert) & (topk_ids >= 0))
        total[tokens] += _mlp(self, x[tokens], w1, w2, expert) * topk_weights[tokens, slots, None]
    output.copy_(total)


def _batched(self, output, hidden_states, w1, w2, a1q_scale, expert_tokens_meta, **_):
    RAN.append(type(self).__name__)
    for expert, count in enumerate(expert_tokens_meta.expert_num_tokens[: len(w1)].tolist()):
        x = _floats(hidden_states[expert], None if a1q_scale is None else a1q_scale[expert])
        output[expert, :count] = _mlp(self, x[:count], w1, w2, expert)


def _masked_gemm(a, b, out, counts, expected_m, **_):
    """DeepGEMM asserts that all four have the same experts, and `a` and `out` the same rows."""
    assert len(a[0]) == len(b[0]) == len(out) == len(counts), "DeepGEMM: numbers of groups differ"
    assert a[0].shape[1] == out.shape[1], "DeepGEMM: numbers of rows differ"
    RAN.append("BatchedDeepGemmExperts")
    for expert, count in enumerate(counts.tolist()):
        x, w = (_floats(values[expert], scale[expert]) for values, scale in (a, b))
        out[expert, :count] = linear(x[:count], w)


def _scales_for_deep_gemm(sf, mn, disable_ue8m0_cast, **_):
    """Hopper takes them as they are. Blackwell takes one for each row, packed, and by column."""
    if torch.cuda.get_device_capability()[0] < 10 or disable_ue8m0_cast:
        return sf
    return fp8.pack_ue8m0(sf.repeat_interleave(128, 1)[:, :mn]).mT.contiguous().mT


def per_token_group_fp8_quant(x, values, scales, group, _eps, _least, _most, ue8m0, *_):
    rounded, scale = fp8.quantize(x.flatten(0, -2), (1, group), ue8m0=ue8m0)
    values.copy_(rounded.view_as(values))
    scales.copy_(scale.view_as(scales))


def static_scaled_fp8_quant(values, x, scale, *_):
    values.copy_(fp8.to_e4m3(x.float(), scale))


def gptq_marlin_repack(packed, *arguments):
    """Only the shape is Marlin's. Nothing computes with the result."""
    rows = next(argument for argument in arguments if isinstance(argument, int))
    return packed.reshape(rows // 16, -1).clone()


def silu_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(silu(gate) * up)


def persistent_masked_m_silu_mul_quant(y, counts, values, scales, ue8m0, *_):
    for expert, count in enumerate(counts.tolist()):
        gate, up = y[expert, :count].float().chunk(2, 1)
        if count:
            values[expert, :count], scale = fp8.quantize(silu(gate) * up, (1, 128), ue8m0=ue8m0)
            scales[expert, :count] = fp8.pack_ue8m0(scale) if scales.dtype == torch.int32 else scale


def grouped_topk(logits, groups, kept, top_k, renormalize, factor, bias, _scoring, padding=None):
    routing = Routing(top_k, groups, kept, "sigmoid", renormalize, factor, bias)
    return reference.grouped_topk(logits, routing, padding=padding)
