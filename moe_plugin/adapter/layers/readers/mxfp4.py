"""MXFP4, as gpt-oss, DeepSeek-V4 and compressed-tensors store it."""

from typing import Any

from moe_plugin.adapter.layers.readers.layouts import packed

METHODS = (
    "GptOssMxfp4MoEMethod",
    "Mxfp4MoEMethod",
    "PackedMxfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
)


def format_of(method: Any) -> str:
    return "mxfp4"


def read(layer: Any, kernel: Any) -> dict[str, Any]:
    return packed(layer, kernel, on_the_host="CPUExpertsMxfp4") | {"weight_format": "mxfp4"}
