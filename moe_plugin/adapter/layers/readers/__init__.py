"""Reading the weights that vLLM has laid out for its own experts, with no copy.

Each module here reads the tensors of some quantization methods. It has `METHODS`, the names of
their classes, and `read(layer, kernel)`, which gives the fields of `Experts` that hold weights.
"""

from typing import Any

from vllm import envs

from moe_kernels import Experts
from moe_plugin.adapter.layers.readers import fp8, unquantized
from moe_plugin.adapter.layers.readers.layouts import Unreadable

__all__ = ["Unreadable", "read"]

# By exact class: a subclass may lay its weights out differently.
READERS = {method: reader for reader in (fp8, unquantized) for method in reader.METHODS}
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def read(layer: Any) -> Experts:
    """The weights of a loaded `RoutedExperts`. Raises `Unreadable` if we cannot compute them."""
    method = layer.quant_method
    reader = READERS.get(type(method).__name__)
    if reader is None or method.moe_kernel is None:
        raise Unreadable("our kernels do not compute this weight format")
    kernel = method.moe_kernel.fused_experts
    activation = _activation(layer.moe_config, kernel)
    return Experts(
        **reader.read(layer, kernel),
        **activation,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
    )


def _activation(moe: Any, kernel: Any) -> dict[str, Any]:
    """The fields of `Experts` that say what happens between and after the two products."""
    name = moe.activation.value
    used = {
        "expert biases": moe.has_bias,
        f"the {name} activation": name not in ACTIVATIONS,
        "SwiGLU's alpha and beta": moe.swiglu_alpha not in (None, 1) or bool(moe.swiglu_beta),
        f"a clamp on {name}": moe.swiglu_limit is not None and name != "silu",
    }
    if feature := next((feature for feature, present in used.items() if present), None):
        raise Unreadable(f"our kernels lack {feature}")
    return {"activation": name, "swiglu_limit": kernel.activation_config.clamp_limit or None}
