"""The `Layer` of a MODEL argument, for the tuner and the benchmarks."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

from moe_kernels import Layer, formats, reference
from moe_kernels.formats.e4m3 import refined_block
from moe_plugin import settings
from moe_plugin.log import reason_of
from moe_plugin.model_config import BUILD_ERRORS, ConfigError, read_config


def model_layer(model: str, arguments: argparse.Namespace, label: str | None = None) -> Layer:
    """The first rank's share. vLLM builds the model in a process of its own, on the CPU host.

    Args:
        arguments: Those of `tune.add_layer_arguments`.
        label: The format, in place of the config's.
    """
    read_config(model)  # a wrong name or file is refused before vLLM is imported
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enter_cpu_host) as process:
        return process.submit(build, model, arguments, label).result()


def build(model: str, arguments: argparse.Namespace, label: str | None = None) -> Layer:
    """`model_layer`, for a process that is on the CPU host already."""
    from moe_plugin.adapter.describe import describe
    from moe_plugin.commands.model_folder import model_folder

    names = ("tensor_parallel_size", "enable_expert_parallel", "trust_remote_code")
    options = {name: getattr(arguments, name) for name in names}
    ranks, whole_experts, trusted = options.values()
    with (
        model_folder(model, trusted, quantized=False) as plain,
        model_folder(model, trusted) as own,
    ):
        try:
            layer = describe(plain, None if label else own, **options)
        except ConfigError:
            raise
        except BUILD_ERRORS as error:
            raise ConfigError(f"vLLM cannot build {model}: {reason_of(error)}") from None
    split = f"-{'ep' if whole_experts else 'tp'}{ranks}" if ranks > 1 else ""
    return in_format(replace(layer, name=model + split), label)


def in_format(layer: Layer, label: str | None) -> Layer:
    """`layer` in the format that `--format` names, if any. Raises `ConfigError` if we cannot."""
    try:
        reference.grouped_topk(torch.zeros(1, layer.num_experts), layer.routing)
    except ValueError as error:
        raise ConfigError(f"our kernels cannot route {layer.name}: {error}") from error
    try:
        layer = layer.labelled(label) if label else layer
    except ValueError as error:
        raise ConfigError(str(error)) from error
    if layer.block_shape is None:
        return layer
    # vLLM cuts the checkpoint's blocks finer where they do not divide a shard.
    block = refined_block(layer.block_shape, layer.hidden, layer.intermediate)
    if block is None:
        raise ConfigError(f"no FP8 block of 32 or more divides a shard of {layer.intermediate}")
    return replace(
        layer, format=next(n for n, f in formats.FORMATS.items() if f.block_shape == block)
    )


def _enter_cpu_host() -> None:
    os.environ.update(MOE_PLUGIN_CPU="1", MOE_PLUGIN_MODE="audit", MOE_KERNELS_INTERPRET="0")
    settings.set_defaults({"VLLM_LOGGING_LEVEL": "ERROR"})
    settings.enter_cpu_host()
