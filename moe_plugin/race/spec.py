"""What is measured: one rank's share of a layer, given by hand or read from a model's config."""

import math
from dataclasses import replace
from typing import Any

import torch

from moe_kernels import Layer, Routing, fp8, reference, shapes
from moe_plugin.audit.factor import FactorError, configured_factor
from moe_plugin.model_config import ConfigError, read_config
from moe_plugin.quirks import BIASED_SIGMOID

# The spellings of each size, the most specific first.
EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
HIDDEN = ("routed_expert_hidden_size", "moe_latent_size", "hidden_size", "d_model", "dim")
INTERMEDIATE = (
    "moe_intermediate_size",
    "expert_ffn_hidden_size",
    "expert_hidden_dim",
    "ffn_hidden_size",
    "intermediate_size",
)
BIAS = ("moe_router_enable_expert_bias", "use_routing_bias", "use_expert_bias")
ACTIVATIONS = {"silu": "", "swish": "", "gelu": "+gelu", "gelu_pytorch_tanh": "+gelu_tanh"}


def checked(layer: Layer, label: str) -> Layer:
    """`layer` in the format that `label` names. Raises `ConfigError` if we cannot compute it."""
    try:
        reference.grouped_topk(torch.zeros(1, layer.num_experts), layer.routing)
    except ValueError as error:
        raise ConfigError(f"our kernels cannot route {layer.name}: {error}") from error
    try:
        return layer.labelled(label)
    except ValueError as error:
        raise ConfigError(str(error)) from error


def model_spec(model: str, ranks: int, expert_parallel: bool, format: str | None = None) -> Layer:
    """The first rank's share of `model`'s MoE layers. `format` replaces the config's."""
    whole = read_config(model)
    config = _flatten(whole)
    count, hidden, inner = (_size(config, keys) for keys in (EXPERTS, HIDDEN, INTERMEDIATE))
    num_local = None
    if expert_parallel and ranks > 1:
        if ranks > count:
            raise ConfigError(f"{count} experts cannot be spread over {ranks} ranks")
        num_local = fp8.cdiv(count, ranks)
    elif inner % ranks:
        raise ConfigError(f"{ranks} ranks do not divide the experts' intermediate size, {inner}")
    else:
        inner //= ranks
    try:
        factor = configured_factor(whole)
    except FactorError as error:
        raise ConfigError(str(error)) from error

    like_v3 = str(config.get("model_type")).startswith(BIASED_SIGMOID)
    groups = _size(config, ("n_group", "num_expert_group", "num_expert_groups"), 1)
    routing = Routing(
        _size(config, TOP_K),
        groups,
        _size(config, ("topk_group", "num_expert_groups_per_tok"), groups) if groups > 1 else 1,
        str(
            _first(config, ("scoring_func", "score_function"), "sigmoid" if like_v3 else "softmax")
        ),
        bool(_first(config, ("norm_topk_prob", "moe_renormalize", "route_norm"), True)),
        factor,
    )
    biased = like_v3 or config.get("topk_method") == "noaux_tc" or bool(_first(config, BIAS, False))
    shape = Layer(count, hidden, inner, routing, biased, num_local)
    weights, plus, modifiers = (format or _weights(config) + _activation(config)).partition("+")
    name = model if ranks == 1 else f"{model}-{'ep' if num_local else 'tp'}{ranks}"
    return checked(replace(shape, name=name), _fit_blocks(weights, shape) + plus + modifiers)


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, and with the language model's keys over the outer ones."""
    flat = {key: value for key, value in config.items() if value is not None}
    for section in ("thinker_config", "llm_config", "text_config", "ffn_config", "moe"):
        if isinstance(inner := config.get(section), dict):
            flat |= _flatten(inner)
    return flat


def _first(config: dict[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((config[key] for key in keys if key in config), default)


def _size(config: dict[str, Any], keys: tuple[str, ...], default: int | None = None) -> int:
    key = next((key for key in keys if config.get(key, 0) != 0), None)  # 0 stands for "unused"
    if key is None:
        if default is None:
            raise ConfigError(f"the config has no MoE layer: it lacks {' or '.join(keys[:3])}")
        return default
    value = config[key]
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]  # given for each layer
    if type(value) not in (int, float) or not 1 <= value < 2**31 or value % 1:
        raise ConfigError(f"the config's {key} is {value!r}; it needs one positive integer")
    return int(value)


def _weights(config: dict[str, Any]) -> str:
    quantization = _first(config, ("quantization_config", "compression_config"), None)
    if not quantization:
        return "fp16" if _first(config, ("dtype", "torch_dtype"), None) == "float16" else "bf16"
    try:
        return _fp8_format(quantization)
    except (AttributeError, LookupError, TypeError, ValueError):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ConfigError(
            f"the config's quantization ({method!r}) is no FP8 format that our kernels compute; "
            "if the experts are in one, name it with --format"
        ) from None


def _fp8_format(quantization: dict[str, Any]) -> str:
    """Raises for anything else, in whichever way the missing piece makes it."""
    blocks = {block: name for name, block in shapes.BLOCK_SHAPES.items()}
    if quantization.get("quant_method") == "fp8":
        block, channel = quantization.get("weight_block_size"), False
        static = quantization.get("activation_scheme") == "static"
    elif quantization.get("quant_algo") == "FP8":
        block, channel, static = None, False, True
    else:
        group, *_ = quantization["config_groups"].values()
        weights, static = group["weights"], not group["input_activations"]["dynamic"]
        if (weights["type"], weights["num_bits"]) != ("float", 8) or weights["strategy"] == "group":
            raise ValueError(weights)
        block, channel = weights.get("block_structure"), weights["strategy"] == "channel"
    if block:
        return blocks[tuple(block)]
    return "fp8_channel" if channel else "fp8_tensor+static" if static else "fp8_tensor"


def _activation(config: dict[str, Any]) -> str:
    name = str(_first(config, ("hidden_act", "hidden_activation", "mlp_hidden_act"), "silu"))
    if name not in ACTIVATIONS:
        raise ConfigError(f"our kernels lack the config's activation, {name!r}")
    return ACTIVATIONS[name] or ("+clamp" if config.get("swiglu_limit") else "")


def _fit_blocks(weights: str, shape: Layer) -> str:
    """vLLM cuts the checkpoint's blocks finer where they do not divide a shard."""
    block = shapes.BLOCK_SHAPES.get(weights)
    if block is None or shape.intermediate % block[0] == 0:
        return weights
    side = math.gcd(*block, shape.intermediate, shape.hidden)
    for name, finer in shapes.BLOCK_SHAPES.items():
        if finer == (side, side):
            return name
    raise ConfigError(f"no FP8 block of 32 or more divides a shard of {shape.intermediate}")
