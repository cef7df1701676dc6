"""FP8 weights with a scale for each block, each row or each tensor."""

from typing import Any

import torch
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from moe_kernels.formats.e4m3 import BLOCK_WIDTHS, E4m3
from moe_plugin.adapter.layers.readers.layouts import Unreadable, row_order

CHECKPOINT_METHODS = (
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "ModelOptFp8MoEMethod",
    "QuarkW8A8Fp8MoEMethod",
)
ONLINE_BY_CHANNEL = "Fp8PtpcOnlineMoEMethod"
ONLINE_METHODS = ("Fp8PerBlockOnlineMoEMethod", "Fp8PerTensorOnlineMoEMethod", ONLINE_BY_CHANNEL)
METHODS = CHECKPOINT_METHODS + ONLINE_METHODS


def reads_checkpoint(method: Any) -> bool:
    return type(method).__name__ in CHECKPOINT_METHODS


def block_shape(method: Any) -> tuple[int, int] | None:
    """The block under each of a method's scales. It may be finer than the checkpoint's."""
    block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
    return (block[0], block[1]) if block else None


def format_of(method: Any) -> str | None:
    if block := block_shape(method):
        return E4m3(block).name if block[1] in BLOCK_WIDTHS else None
    key = getattr(method, "weight_quant_key", None)
    by_channel = key is not None and key.scale.group_shape.is_per_channel()
    return (
        "fp8_channel" if by_channel or type(method).__name__ == ONLINE_BY_CHANNEL else "fp8_tensor"
    )


def read(layer: Any, kernel: Any) -> dict[str, Any]:
    order, method = row_order(kernel), layer.quant_method
    scales, block = (kernel.w1_scale, kernel.w2_scale), block_shape(method)
    if block and block[1] not in BLOCK_WIDTHS:
        raise Unreadable(f"our kernels lack blocks of {block}")
    if block and scales[0].dtype == torch.int32:
        # On Blackwell, DeepGEMM repeats a block's scale for each row, and packs four to a word.
        block = (1, block[1])
    if format_of(method) == "fp8_tensor" and scales[0].ndim == 3:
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
