"""Following vLLM's loaders: which files they read, and whether they wrote every parameter."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader
from vllm.model_executor.model_loader.tensorizer_loader import TensorizerLoader

from moe_plugin.adapter.blocks import sources, tensors, trigger
from moe_plugin.adapter.blocks.facts import local_experts
from moe_plugin.adapter.blocks.written import Marks
from moe_plugin.audit.report import Finding
from moe_plugin.audit.site import Source
from moe_plugin.audit.slices import Held, keeping_slices
from moe_plugin.audit.weights import homeless_bias, layer_number
from moe_plugin.patching import wrap


def install() -> None:
    """vLLM has no seam around a load, so these methods are wrapped."""
    for loader in (BaseModelLoader, TensorizerLoader):
        wrap(loader, "load_model", _load_model)
    wrap(BaseModelLoader, "create_model", _create_model)
    wrap(BaseModelLoader, "reload_model", _reload_model)
    for loader in (DefaultModelLoader, RunaiModelStreamerLoader, TensorizerLoader):
        wrap(loader, "load_weights", _load_weights)
    wrap(DefaultModelLoader, "_prepare_weights", _prepare_weights)
    wrap(DefaultModelLoader, "get_all_weights", _get_all_weights)


def give_bias_a_place(block: nn.Module, runner: Any, source: Source) -> None:
    """Add the router's bias to a block that vLLM built without it, where loading it would fail.

    The audit then finds that the router does not use it, and repairs that.
    """
    served = tensors.small_tensors(block, runner)
    experts = runner.moe_config.num_logical_experts
    if found := homeless_bias(source, runner.layer_name, served, experts):
        path, _, name = found[0].rpartition(".")
        if (owner := dict(block.named_modules()).get(path)) is not None:
            device = next(block.parameters()).device
            vars(owner).pop(name, None)
            owner.register_parameter(name, nn.Parameter(found[1].to(device), requires_grad=False))
            with torch.device(device):
                record_metadata_for_reloading(owner)


def _load_model(
    real: Any, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    load = sources.Load(vllm_config, model_config, dummy=isinstance(loader, DummyModelLoader))
    with sources.loading(load):
        model = real(loader, vllm_config, model_config, *args, **kwargs)
        trigger.audit_the_rest(model, load)  # tensorizer's loader skips the hooks that end a load
    return model


def _create_model(real: Any, *args: Any, **kwargs: Any) -> nn.Module:
    model = real(*args, **kwargs)
    trigger.follow(model)
    return model


def _reload_model(
    real: Any, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    with sources.loading(sources.Load(vllm_config, model_config)):
        return real(loader, vllm_config, model_config, *args, **kwargs)


def _prepare_weights(real: Any, *args: Any, **kwargs: Any) -> Any:
    result = real(*args, **kwargs)
    if load := sources.current.get():
        load.files += map(Path, result[1])
    return result


def _get_all_weights(real: Any, loader: Any, model_config: Any, model: nn.Module) -> Iterator[Any]:
    """The files are known once the first tensor is, and the model has not yet listed its own."""
    weights = real(loader, model_config, model)
    load, runners = sources.current.get(), [m for m in model.modules() if isinstance(m, MoERunner)]
    if load is None or not runners:
        return weights
    weights, layers = itertools.chain(list(itertools.islice(weights, 1)), weights), {}
    if load.source.checkpoint is None:
        return weights
    for runner, block in trigger.unaudited(model):
        give_bias_a_place(block, runner, load.source)
    for runner in runners:
        moe, numbers = runner.moe_config, set(local_experts(runner).values())
        held = Held(moe.num_logical_experts, moe.hidden_dim_unpadded, numbers)
        layers[layer_number(runner.layer_name)] = held
    return keeping_slices(weights, load.source, layers)


def _load_weights(real: Any, loader: Any, model: nn.Module, model_config: Any) -> None:
    """Judged before the weights are converted, which could fail on garbage or hide it."""
    blocks = trigger.unaudited(model)
    marks = [Marks(block, runner) for runner, block in blocks]
    real(loader, model, model_config)
    for (runner, block), unwritten in zip(blocks, [m.unwritten() for m in marks], strict=True):
        fault = tensors.not_finite(block, runner, experts_too=True)
        if unwritten:
            fault = f"the checkpoint gave nothing for {unwritten}"
            if "scale" in unwritten:
                fault += ". If that layer is not quantized, list it in the config as ignored"
        if fault:
            trigger.refuse(runner.layer_name, Finding("refused", detail=f"{fault}."), serving=False)
