"""4-bit experts on the CPU host. Their weights stay packed, as vLLM's Triton kernels keep them."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, nvfp4
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.utils import quant_utils

from moe_kernels.formats import int4
from moe_plugin.adapter.cpu_host.stand_ins import provide

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
INT4_TYPES = (quant_utils.kInt4Static.dtype, quant_utils.kInt4StaticAsym.dtype)
NVFP4_TENSORS = ("w13", "w13_scale", "w13_scale_2", "w2", "w2_scale", "w2_scale_2")


class CPUExpertsNvfp4(cpu_moe.CPUExpertsMxfp4):
    """vLLM has none for a CPU. These stand in for Marlin's, which keep activations in 16 bits."""

    @staticmethod
    def _supports_quant_scheme(weights: Any, _inputs: Any) -> bool:
        return weights == quant_utils.kNvfp4Static

    @staticmethod
    def executed_activation_key(_weights: Any, _inputs: Any) -> None:
        return None


def install() -> None:
    provide("_C", convert_scale_packed)
    int_wna16._process_weights_cpu = _lay_out_int4
    # Any group size, with or without zero points.
    cpu_moe.CPUExpertsInt4._supports_quant_scheme = staticmethod(
        lambda weights, inputs: inputs is None and weights.dtype in INT4_TYPES
    )
    cpu_moe.CPUExpertsInt4.supports_expert_map = lambda _: True
    marlin = nvfp4.NvFp4MoeBackend.MARLIN
    nvfp4.backend_to_kernel_cls = lambda backend, classes_of=nvfp4.backend_to_kernel_cls: (
        [CPUExpertsNvfp4] if backend == marlin else classes_of(backend)
    )
    nvfp4.prepare_nvfp4_moe_layer_for_marlin = lambda **given: [given[n] for n in NVFP4_TENSORS]


def convert_scale_packed(scale: Tensor) -> Tensor:
    return scale


def dequantize(packed: Tensor, scale: Tensor, zero_points: Tensor | None, integers: bool) -> Tensor:
    """One expert's [rows, columns / 2] bytes, times the scales of their groups."""
    levels = range(16) if integers else [*E2M1, *(-size for size in E2M1)]
    pairs = torch.tensor([(low, high) for high in levels for low in levels], dtype=torch.float32)
    groups = torch.embedding(pairs, packed.int()).view(*scale.shape, -1)
    if zero_points is not None and zero_points.numel():
        groups -= torch.stack([zero_points & 15, zero_points >> 4], 1).flatten(0, 1)[..., None]
    elif integers:
        groups -= 8
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    return groups.mul_(scale[..., None]).flatten(1)


def _lay_out_int4(config: Any, *given: Any) -> tuple[Tensor | None, ...]:
    """Takes and gives weights, scales, zero points and biases, each for w13 and then for w2."""
    if getattr(config, "actorder", None) == "group" or getattr(config, "desc_act", False):
        raise NotImplementedError("the CPU host has no int4 experts in activation order")
    laid_out = []
    for values, scale, zeros in (given[0:6:2], given[1:6:2]):
        if isinstance(config, AutoAWQConfig):
            weights = int4.from_awq(values, scale, zeros)
        elif getattr(config, "is_sym", None) or getattr(config, "symmetric", None):
            weights = int4.from_compressed_tensors(values, scale)
        elif hasattr(config, "symmetric"):
            weights = int4.from_compressed_tensors(values, scale, zeros)
        else:  # vLLM has transposed GPTQ's tensors
            weights = int4.from_gptq(values.mT, scale.mT, zeros.mT)
        none = weights.values.new_empty(len(values), 0)  # vLLM's CPU back end insists on a tensor
        zero_points = none if weights.zero_point is None else weights.zero_point
        laid_out.append((weights.values, weights.scale, zero_points))
    return (*(part for pair in zip(*laid_out, strict=True) for part in pair), *given[6:])
