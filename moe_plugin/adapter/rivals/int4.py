"""vLLM's experts for int4 weights, converted as it converts a compressed-tensors checkpoint."""

from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from torch import Tensor
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)

from moe_kernels import Experts
from moe_kernels.formats.int4 import Int4


def method_for(format: Int4, config: Any) -> Any:
    """Its `experts_cls` is the back end that vLLM chooses."""
    scheme = QuantizationArgs(
        num_bits=4, strategy="group", group_size=format.group_size, symmetric=not format.zero_points
    )
    return wna16.CompressedTensorsWNA16MoEMethod(scheme, None, config)


def build(experts: Experts, config: Any) -> tuple[Any, Tensor, Tensor]:
    """The kernel, and its own copies of `w13` and `w2`."""
    assert isinstance(experts.format, Int4)
    method = method_for(experts.format, config)
    layer: Any = torch.nn.Module()
    vars(layer).update(
        moe_config=config,
        intermediate_size_per_partition=experts.intermediate,
        _expert_routing_tables=lambda: None,
    )
    sizes = experts.num_local, experts.hidden, experts.intermediate
    with experts.w13.device:
        method.create_weights(layer, *sizes, config.in_dtype)
    for name in ("w13", "w2"):
        weights = experts.weights(name)
        stored = {"packed": weights.values.view(torch.int32), "scale": weights.scale}
        if weights.zero_point is not None:  # eight rows to a word
            stored["zero_point"] = weights.zero_point.mT.contiguous().view(torch.int32).mT
        for part, tensor in stored.items():
            getattr(layer, f"{name}_weight_{part}").data.copy_(tensor)
    method.process_weights_after_loading(layer)
    return method.moe_kernel, layer.w13_weight, layer.w2_weight
