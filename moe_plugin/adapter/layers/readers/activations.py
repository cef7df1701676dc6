"""What happens between and after the two products: vLLM's activations and biases, as ours."""

from typing import Any

from moe_plugin.adapter.layers.readers.layouts import Unreadable

PLAIN = ("silu", "gelu", "gelu_tanh", "relu2")
DEFAULT_LIMIT = 7.0
# vLLM's op has these numbers built in.
GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": DEFAULT_LIMIT}


def read(layer: Any, kernel: Any, up_first: bool) -> dict[str, Any]:
    """The fields of `Experts` for the activation and the biases."""
    name, biases = layer.moe_config.activation.value, (kernel.w1_bias, kernel.w2_bias)
    if up_first and (name == "swigluoai" or biases[0] is not None):
        raise Unreadable(f"{type(kernel).__name__} has its own order for these rows")
    if layer.moe_config.has_bias and biases[0] is None and hasattr(layer, "w13_bias"):
        biases = (layer.w13_bias, layer.w2_bias)
    return _activation(name, kernel.activation_config) | {
        "w13_bias": biases[0],
        "w2_bias": biases[1],
    }


def _activation(name: str, config: Any) -> dict[str, Any]:
    """vLLM's kernels differ on numbers that an activation does not take, so those are refused."""
    limit = config.clamp_limit or None
    numbers = {"swiglu_alpha": config.alpha, "swiglu_beta": config.beta, "swiglu_limit": limit}
    if name == "swigluoai_uninterleave":
        return numbers
    unset = {"swiglu_alpha": 1, "swiglu_beta": 0, "swiglu_limit": None}
    given = {key: value for key, value in numbers.items() if value != unset[key]}
    if name == "swigluoai" and given.items() <= GPT_OSS.items():
        return GPT_OSS | {"interleaved": True}
    if given.keys() - ({"swiglu_limit"} if name in ("silu", "swiglustep") else set()):
        raise Unreadable(f"our kernels lack {name} with this {', '.join(given)}")
    if name == "swiglustep":
        return {"activation": "swiglu_step", "swiglu_limit": limit or DEFAULT_LIMIT}
    if name == "situ":
        caps = config.activation_situ_beta, config.activation_situ_linear_beta
        gate_cap, up_cap = (cap if cap is not None and cap > 0 else None for cap in caps)
        return {"activation": name, "gate_cap": gate_cap, "up_cap": up_cap}
    if (base := name.removesuffix("_no_mul")) not in PLAIN:
        raise Unreadable(f"our kernels lack the {name} activation")
    return {"activation": base, "gated": base == name, "swiglu_limit": limit}
