"""Weights in bfloat16, float16 or float32."""

from typing import Any

from moe_kernels.formats.plain import Plain
from moe_plugin.adapter.layers.readers.layouts import row_order

METHODS = ("UnquantizedFusedMoEMethod",)


def format_of(method: Any) -> str:
    return Plain(method.moe.in_dtype).name


def read(layer: Any, kernel: Any) -> dict[str, Any]:
    return {**row_order(kernel), "w13": layer.w13_weight, "w2": layer.w2_weight}
