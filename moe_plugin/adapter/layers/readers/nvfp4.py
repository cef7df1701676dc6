"""NVFP4, from ModelOpt and compressed-tensors checkpoints."""

from typing import Any

from moe_plugin.adapter.layers.readers.layouts import packed

METHODS = ("ModelOptNvFp4FusedMoE", "CompressedTensorsW4A4Nvfp4MoEMethod")


def format_of(method: Any) -> str:
    return "nvfp4"


def read(layer: Any, kernel: Any) -> dict[str, Any]:
    return packed(layer, kernel, on_the_host="CPUExpertsNvfp4") | {
        "weight_format": "nvfp4",
        "w13_global_scale": kernel.g1_alphas,
        "w2_global_scale": kernel.g2_alphas,
    }
