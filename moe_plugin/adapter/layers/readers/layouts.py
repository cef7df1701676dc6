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
    raise Unreadable(f"our kernels do not read the weights as {name} lays them out")
