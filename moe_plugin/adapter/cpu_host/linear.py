"""Dense layers through the native CPU product, where that is faster than torch's."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers import utils

from moe_kernels import fp8
from moe_kernels.cpu import linear as native
from moe_plugin.adapter.cpu_host.stand_ins import provide

# With more tokens torch is as fast, but for AVX2, where its bf16 takes six times as long as ours.
MOST_BF16_TOKENS = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX2" else 16


def install() -> None:
    provide("_C", convert_weight_packed, fp8_scaled_mm_cpu)
    utils.cpu_unquantized_gemm = _unquantized
    native.compile_for(torch.bfloat16)


def convert_weight_packed(weight: Tensor) -> Tensor:
    """Nothing is repacked. This is called at load, which is the time to compile."""
    if weight.dtype == fp8.E4M3:
        native.compile_for(weight.dtype)
    return weight.data


def fp8_scaled_mm_cpu(
    x: Tensor, weight: Tensor, scale: Tensor, block: list[int], bias: Tensor | None, *_: Any
) -> Tensor:
    """Like vLLM's CPU kernel, this leaves the activations unquantized."""
    if block == [native.BLOCK] * 2 and _is_native(x, weight, scale):
        return _biased(native.linear(x, weight, scale), bias)
    return _biased(functional.linear(x, fp8.dequantize(weight, scale, block).to(x.dtype)), bias)


def _unquantized(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _is_native(x, weight, None) and x.numel() <= MOST_BF16_TOKENS * x.shape[-1]:
        return _biased(native.linear(x, weight, None), bias)
    return layer.cpu_linear(x, weight, bias)


def _is_native(x: Tensor, weight: Tensor, scale: Tensor | None) -> bool:
    """torch.compile cannot trace raw addresses."""
    return not torch.compiler.is_compiling() and native.takes(x, weight, scale)


def _biased(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias)
