"""Reading the weights that vLLM has laid out for its own experts, with no copy.

Each module here reads the tensors of some quantization methods. It has `METHODS`, the names of
their classes; `format_of(method)`, the library's name for the format that one of them will load,
if it has one; and `read(layer, kernel)`, which gives the fields of `Experts` that hold weights.
"""

from typing import Any

from vllm import envs

from moe_kernels import Experts, checks
from moe_plugin.adapter.layers.readers import activations, fp8, int4, mxfp4, nvfp4, unquantized
from moe_plugin.adapter.layers.readers.layouts import Unreadable

__all__ = ["Unreadable", "format_of", "read", "status_name"]

# By exact class: a subclass may lay its weights out differently.
READERS = {
    method: reader for reader in (fp8, int4, mxfp4, nvfp4, unquantized) for method in reader.METHODS
}


def format_of(method: Any) -> str | None:
    reader = READERS.get(type(method).__name__)
    return reader.format_of(method) if reader else None


def status_name(method: Any) -> str | None:
    """The format as the status calls it, which tells neither float types nor FP8 blocks apart."""
    reader = READERS.get(type(method).__name__)
    if reader is fp8 and fp8.block_shape(method):
        return "fp8_block"
    return "unquantized" if reader is unquantized else format_of(method)


def read(layer: Any, weights_on_input: bool = False) -> Experts:
    """The weights of a loaded `RoutedExperts`. Raises `Unreadable` if we cannot compute them."""
    method = layer.quant_method
    reader = READERS.get(type(method).__name__)
    if reader is None or method.moe_kernel is None:
        raise Unreadable("our kernels do not compute this weight format")
    kernel = method.moe_kernel.fused_experts
    fields = reader.read(layer, kernel)  # first, because it refuses kernels that we do not know
    experts = Experts(
        **fields,
        **activations.read(layer, kernel, fields.get("up_first", False)),
        weights_on_input=weights_on_input,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )
    try:
        checks.check_experts(experts)
    except ValueError as error:
        raise Unreadable(f"our kernels cannot read these weights: {error}") from error
    return experts
