"""FP8 weights with a scale for each block, each row or each tensor."""

from typing import Any

import torch
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from moe_kernels.formats.e4m3 import BLOCK_WIDTHS, E4m3
from moe_plugin.adapter.layers import formats
from moe_plugin.adapter.layers.readers.layouts import Unreadable, row_order

METHODS = formats.FP8_CHECKPOINT_METHODS + formats.FP8_ONLINE_METHODS


def format_of(method: Any) -> str | None:
    if block := formats.block_shape(method):
        return E4m3(block).name if block[1] in BLOCK_WIDTHS else None
    return formats.weight_format(method)


def read(layer: Any, kernel: Any) -> dict[str, Any]:
    order, method = row_order(kernel), layer.quant_method
    scales, block = (kernel.w1_scale, kernel.w2_scale), formats.block_shape(method)
    if block and block[1] not in BLOCK_WIDTHS:
        raise Unreadable(f"our kernels lack blocks of {block}")
    if block and scales[0].dtype == torch.int32:
        # On Blackwell, DeepGEMM repeats a block's scale for each row, and packs four to a word.
        block = (1, block[1])
    if formats.weight_format(method) == "fp8_tensor" and scales[0].ndim == 3:
        # vLLM's CPU experts repeat a tensor's scale for each of their blocks.
        scales = (scales[0][:, 0, 0], scales[1][:, 0, 0])
    return {
        **order,
        "w13": layer.w13_weight,
        "w2": layer.w2_weight,
        "w13_scale": scales[0],
        "w2_scale": scales[1],
        "block_shape": block,
        "a13_scale": getattr(layer, "w13_input_scale", None),
        "a2_scale": getattr(layer, "w2_input_scale", None),
        "ue8m0_activations": block is not None and is_deep_gemm_e8m0_used(),
    }
