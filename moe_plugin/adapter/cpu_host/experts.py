"""One stand-in for vLLM's CPU experts: unquantized, FP8, int8 and 4-bit weights.

It dequantizes each expert that was chosen, and never quantizes activations.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_oracle

from moe_kernels import fp8
from moe_plugin.adapter.cpu_host import four_bit
from moe_plugin.adapter.cpu_host.stand_ins import provide


class RowScaledCPUExpertsFp8(cpu_moe.CPUExpertsFp8):
    @staticmethod
    def _supports_quant_scheme(weights: Any, _inputs: Any) -> bool:
        return _is_fp8(weights)


def install() -> None:
    for stock in (
        cpu_moe.CPUUnquantizedExperts,
        cpu_moe.CPUExpertsFp8,
        cpu_moe.CPUExpertsInt8,
        cpu_moe.CPUExpertsInt4,
        cpu_moe.CPUExpertsMxfp4,
    ):
        stock.apply = _apply
        for gate in ("current_device", "activation", "routing_method"):
            setattr(stock, f"_supports_{gate}", staticmethod(lambda *_: True))
        stock._supports_no_act_and_mul = stock._supports_expert_bias = staticmethod(lambda: True)
    cpu_moe.CPUExpertsFp8._supports_quant_scheme = staticmethod(
        lambda weights, _: _is_fp8(weights) and not weights.scale.group_shape.is_per_channel()
    )
    # vLLM refuses a scale for each row under its CPU back end's name, and takes it under CUTLASS's.
    classes_of, cutlass = fp8_oracle.backend_to_kernel_cls, fp8_oracle.Fp8MoeBackend.VLLM_CUTLASS
    fp8_oracle.backend_to_kernel_cls = lambda backend: (
        [RowScaledCPUExpertsFp8] if backend == cutlass else classes_of(backend)
    )
    four_bit.install()
    provide(
        "_C",
        silu_and_mul,
        silu_and_mul_with_clamp,
        gelu_and_mul,
        gelu_tanh_and_mul,
        swigluoai_and_mul,
        situ_and_mul,
        gelu_quick,
    )


def _is_fp8(weights: Any) -> bool:
    return (weights.dtype, weights.scale.dtype) == (fp8.E4M3, torch.float32)


def _apply(
    self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: MoEActivation,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **_: Any,
) -> None:
    def project(x: Tensor, weight: Tensor, name: str, expert: int) -> Tensor:
        stored = (getattr(self, f"{name}_{part}") for part in ("scale", "zp", "bias"))
        scale, zero, bias = (None if part is None else part[expert] for part in stored)
        if weight.dtype == torch.uint8 and scale is not None:
            integers = isinstance(self, cpu_moe.CPUExpertsInt4)
            matrix = four_bit.dequantize(weight[expert], scale, zero, integers)
            if isinstance(self, four_bit.CPUExpertsNvfp4):
                matrix *= (self.g1_alphas if name == "w1" else self.g2_alphas)[expert]
        else:
            matrix = _dequantize(weight[expert], scale, zero, self.block_shape)
        return functional.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))

    total = torch.zeros_like(output, dtype=torch.float32)
    for chosen in topk_ids[topk_ids >= 0].unique().tolist():
        expert = chosen if expert_map is None else int(expert_map[chosen])
        if expert < 0:
            continue
        tokens, slots = torch.where(topk_ids == chosen)
        inner = project(hidden_states[tokens], w1, "w1", expert)
        activated = inner.new_empty(len(tokens), inner.shape[1] // (1 + activation.is_gated))
        apply_moe_activation(activation, activated, inner, activation_config=self.activation_config)
        result = project(activated, w2, "w2", expert).float()
        if not apply_router_weight_on_input:
            result *= topk_weights[tokens, slots, None]
        total.index_add_(0, tokens, result)
    output.copy_(total)


def _dequantize(
    weight: Tensor, scale: Tensor | None, zero: Tensor | None, block: list[int] | None
) -> Tensor:
    if scale is None:
        return weight
    if weight.dtype == fp8.E4M3 and (scale.numel() == 1 or scale.shape == (len(weight), 1)):
        return weight.float() * scale
    if weight.dtype == fp8.E4M3:  # vLLM has spread a per-tensor scale over 128 × 128 blocks
        return fp8.dequantize(weight, scale, block or (128, 128))
    groups = weight.float().unflatten(1, (scale.shape[1], -1))
    if zero is not None:
        groups -= zero[..., None]
    return (groups * scale[..., None]).flatten(1)


def silu_and_mul(output: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, -1)
    torch.mul(functional.silu(gate), up, out=output)


def gelu_and_mul(output: Tensor, x: Tensor, approximate: str = "none") -> None:
    gate, up = x.chunk(2, -1)
    torch.mul(functional.gelu(gate, approximate=approximate), up, out=output)


def gelu_tanh_and_mul(output: Tensor, x: Tensor) -> None:
    gelu_and_mul(output, x, "tanh")


def gelu_quick(output: Tensor, x: Tensor) -> None:
    """Vision towers look this one up as they are built."""
    torch.mul(x, torch.sigmoid(1.702 * x), out=output)


def silu_and_mul_with_clamp(
    output: Tensor, x: Tensor, limit: float, slope: float, offset: float
) -> None:
    gate, up = x.clamp(max=limit).chunk(2, -1)
    torch.mul(functional.silu(slope * gate) / slope, up.clamp(min=-limit) + offset, out=output)


def swigluoai_and_mul(output: Tensor, x: Tensor) -> None:
    """GPT-OSS interleaves gate and up."""
    silu_and_mul_with_clamp(output, torch.cat([x[:, 0::2], x[:, 1::2]], 1), 7.0, 1.702, 1.0)


def situ_and_mul(output: Tensor, x: Tensor, gate_cap: float, up_cap: float) -> None:
    def capped(values: Tensor, cap: float) -> Tensor:
        return values if cap < 0 else (values / cap).tanh() * cap

    gate, up = x.chunk(2, -1)
    torch.mul(capped(gate, gate_cap) * gate.sigmoid(), capped(up, up_cap), out=output)
