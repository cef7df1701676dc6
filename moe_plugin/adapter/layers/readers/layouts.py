"""Which of vLLM's experts leave the weights in a layout that our kernels read."""

from typing import Any

from moe_plugin import settings

# By exact class. These keep `w13` as [experts, gate rows then up rows, hidden].
GATE_FIRST = (
    "TritonExperts",
    "BatchedTritonExperts",
    "DeepGemmExperts",
    "BatchedDeepGemmExperts",
    "TritonOrDeepGemmExperts",
    "CutlassExpertsFp8",
    "CutlassBatchedExpertsFp8",
    "TritonOrCutlassExperts",
)
UP_FIRST = ("FlashInferExperts",)
# vLLM's own CPU build repacks the weights of these. The CPU host's stand-ins do not.
ON_THE_CPU_HOST = ("CPUUnquantizedExperts", "CPUExpertsFp8")


class Unreadable(Exception):
    """Our kernels cannot compute this layer from its tensors. The message says why."""


def row_order(kernel: Any) -> dict[str, Any]:
    """The fields of `Experts` that say where the gate and up rows of this kernel's weights lie."""
    name = type(kernel).__name__
    if name in GATE_FIRST or (settings.cpu_host() and name.endswith(ON_THE_CPU_HOST)):
        return {}
    if name in UP_FIRST:
        return {"up_first": True}
    raise _unknown(name)


def packed(layer: Any, kernel: Any, on_the_host: str, on_a_gpu: str = "") -> dict[str, Any]:
    """The fields that all 4-bit formats have, if `kernel` is of a class that keeps them in rows."""
    name = type(kernel).__name__
    if name != on_a_gpu and not (settings.cpu_host() and name == on_the_host):
        raise _unknown(name)
    return {
        "w13": layer.w13_weight,
        "w2": layer.w2_weight,
        "w13_scale": kernel.w1_scale,
        "w2_scale": kernel.w2_scale,
        "activation_dtype": layer.moe_config.in_dtype,
    }


def _unknown(name: str) -> Unreadable:
    return Unreadable(f"our kernels do not read the weights as {name} lays them out")
