"""A model's MoE layer as vLLM would build it on the first of several ranks, on the CPU host."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moe_kernels import Layer
from moe_kernels.config import ACTIVATIONS
from moe_plugin.adapter import offline
from moe_plugin.adapter.layers import readers
from moe_plugin.adapter.layers.routed_experts import PluginRoutedExperts
from moe_plugin.adapter.layers.routers import routing_of
from moe_plugin.model_config import ConfigError


def describe(plain: Path, quantized: Path | None, **options: Any) -> Layer:
    """The most common kind of layer in a model. No weights are read or allocated.

    Args:
        plain: A folder with the model's config, without its quantization. The CPU host cannot build
            every quantized dense layer, so the model is built from this one.
        quantized: One with the config as it is, to take the experts' format from.
        options: vLLM's engine arguments.
    """
    quant_config = quantized and offline.configure(quantized, **options).quant_config
    vllm_config = offline.configure(plain, **options)
    with offline.as_rank(vllm_config), torch.device("meta"):
        runners = offline.runners(offline.construct(vllm_config))
        layers = [_layer(runner, quant_config) for runner, _ in runners]
    if not layers:
        raise ConfigError("the model has no MoE layer")
    return statistics.mode(layers)


def _layer(runner: Any, quant_config: Any) -> Layer:
    moe, built = runner.moe_config, runner.routed_experts
    routing = routing_of(built, moe.num_logical_experts)
    factor = (routing.routed_scaling_factor or 1) * (runner.routed_scaling_factor or 1)
    if quant_config is not None:
        place = built.layer_name, built.params_dtype, moe, quant_config, built.expert_map_manager
        built = PluginRoutedExperts(*place, ckpt_up_proj_name=built.ckpt_up_proj_name)
    if (format := readers.format_of(built.quant_method)) is None:
        raise ConfigError(
            f"our kernels do not compute the weights of {type(built.quant_method).__name__}; "
            "to measure another format, name it with --format"
        )
    activation = moe.activation.value.removesuffix("_no_mul")
    return Layer(
        moe.num_experts,
        moe.hidden_dim,
        moe.intermediate_size_per_partition,
        replace(
            routing,
            routed_scaling_factor=None if factor == 1 else factor,
            e_score_correction_bias=None,
        ),
        biased=routing.e_score_correction_bias is not None,
        num_local=moe.num_local_experts if moe.use_ep else None,
        format=format,
        # The other activations are SiLU with other constants, which take the same time.
        activation=activation if activation in ACTIVATIONS else "silu",
        swiglu_limit=moe.swiglu_limit or None,
        static_scales=format == "fp8_tensor"
        and getattr(built, "w13_input_scale", None) is not None,
        expert_biases=moe.has_bias,
        gated=moe.is_act_and_mul,
    )
