"""int4 in groups, from compressed-tensors, GPTQ and AWQ checkpoints."""

from typing import Any

from moe_kernels.formats.int4 import GROUP_SIZES, Int4
from moe_plugin.adapter.layers.readers.layouts import Unreadable, packed

COMPRESSED_TENSORS = "CompressedTensorsWNA16MoEMethod"
METHODS = (COMPRESSED_TENSORS, "AutoGPTQMoEMethod", "AutoAWQMoEMethod", "MoeWNA16Method")


def format_of(method: Any) -> str | None:
    if type(method).__name__ == COMPRESSED_TENSORS:
        bits, group, zero_points = method.num_bits, method.group_size, not method.symmetric
    else:  # each of the three configs has its own word for zero points
        config = vars(method.quant_config)
        bits, group = config["weight_bits"], config["group_size"]
        zero_points = config.get("zero_point", config.get("has_zp", not config.get("is_sym")))
    return Int4(group, zero_points).name if bits == 4 and group in GROUP_SIZES else None


def read(layer: Any, kernel: Any) -> dict[str, Any]:
    fields = packed(layer, kernel, on_a_gpu="TritonWNA16Experts", on_the_host="CPUExpertsInt4")
    if 2 * layer.w13_weight.shape[2] != layer.moe_config.hidden_dim:
        raise Unreadable("our kernels lack integer weights of other than four bits")
    group = layer.moe_config.hidden_dim // kernel.w1_scale.shape[2]
    if group not in GROUP_SIZES:
        raise Unreadable(f"our kernels lack int4 in groups of {group}")
    zero_points = kernel.w1_zp is not None and kernel.w1_zp.numel() > 0
    if zero_points:
        fields |= {"w13_zero_point": kernel.w1_zp, "w2_zero_point": kernel.w2_zp}
    return fields | {"weight_format": Int4(group, zero_points).name}
