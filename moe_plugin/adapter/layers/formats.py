"""The quantization methods whose weights our experts can compute, and the format of each."""

from typing import Any

# By exact class: a subclass may lay its weights out differently.
FP8_CHECKPOINT_METHODS = (
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "ModelOptFp8MoEMethod",
    "QuarkW8A8Fp8MoEMethod",
)
FP8_ONLINE_METHODS = (
    "Fp8PerBlockOnlineMoEMethod",
    "Fp8PerTensorOnlineMoEMethod",
    "Fp8PtpcOnlineMoEMethod",
)
UNQUANTIZED_METHOD = "UnquantizedFusedMoEMethod"


def weight_format(method: Any) -> str | None:
    """`fp8_block`, `fp8_channel`, `fp8_tensor`, `unquantized`, or None if we cannot compute it."""
    name = type(method).__name__
    if name == UNQUANTIZED_METHOD:
        return "unquantized"
    if name not in FP8_CHECKPOINT_METHODS + FP8_ONLINE_METHODS:
        return None
    if block_shape(method):
        return "fp8_block"
    key = getattr(method, "weight_quant_key", None)
    per_channel = key is not None and key.scale.group_shape.is_per_channel()
    return "fp8_channel" if per_channel or name == "Fp8PtpcOnlineMoEMethod" else "fp8_tensor"


def reads_fp8_checkpoint(method: Any) -> bool:
    return type(method).__name__ in FP8_CHECKPOINT_METHODS


def block_shape(method: Any) -> tuple[int, int] | None:
    """The block under each of an FP8 method's scales. It may be finer than the checkpoint's."""
    block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
    return (block[0], block[1]) if block else None
