"""Building vLLM's own model code in this process, on one rank of the CPU host, with no engine."""

import functools
import json
import re
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_plugin.audit.site import Site
from moe_plugin.model_config import NAME

CONTEXT = 256
DISPENSABLE = re.compile(
    r"(Attention|Attn|MLA|DeltaNet|Vision(Transformer|Model|Encoder)|PerceptionEncoder)$"
)
NOISE_VALUES = 1_000_003  # a prime, so that no two experts start at the same place in it


def configure(folder: Path, **options: Any) -> Any:
    """The `VllmConfig` for the model in `folder`. `options` are vLLM's engine arguments."""
    import_model(folder)
    defaults = {
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": CONTEXT,
        "enable_prefix_caching": False,
    }
    vllm_config = EngineArgs(model=str(folder), **defaults | options).create_engine_config()
    with set_current_vllm_config(vllm_config):
        _become_a_worker()
    return vllm_config


def import_model(folder: Path) -> None:
    """Spare vLLM the second process that it would start only to look at the model's class."""
    for architecture in json.loads((folder / NAME).read_text()).get("architectures") or ():
        if architecture in ModelRegistry.models:
            ModelRegistry.register_model(
                architecture, ModelRegistry.models[architecture].load_model_cls()
            )


def construct(vllm_config: Any) -> nn.Module:
    """The model, with weights that are allocated and never touched.

    Only its MoE blocks will run, so attention that cannot be built on a CPU is left empty.
    """
    compilation, emptied = vllm_config.compilation_config, set()
    with set_default_torch_dtype(vllm_config.model_config.dtype), ExitStack() as stack:
        while True:
            try:
                return initialize_model(vllm_config).eval()
            except Exception as error:
                part = _dispensable_part(error)
                if part is None or part in emptied:
                    raise
            emptied.add(part)
            stack.callback(setattr, part, "__init__", part.__init__)
            part.__init__ = lambda self, *_, **__: nn.Module.__init__(self)
            compilation.static_forward_context.clear()
            compilation.static_all_moe_layers.clear()


def sites(model: nn.Module, vllm_config: Any) -> list[Site]:
    found = []
    for name, module in model.named_modules():
        if isinstance(module, MoERunner):
            path = name.split(".")
            parents = (".".join(path[:depth]) for depth in reversed(range(len(path))))
            found.append(Site(module, tuple(map(model.get_submodule, parents)), vllm_config))
    return found


@torch.no_grad()
def load_random(site: Site) -> None:
    """Fill one block with random weights, and finish it as vLLM's loader would."""
    noise = torch.randn(NOISE_VALUES, generator=torch.Generator().manual_seed(0))
    for name, parameter in site.block.named_parameters():
        noise = noise.roll(1009)
        if not parameter.is_floating_point():  # a table of experts by token id
            ids = torch.arange(parameter.numel()) % site.runner.moe_config.num_logical_experts
            parameter.copy_(ids.view_as(parameter))
        elif parameter.ndim > 1 or "bias" in name:
            spread = 0.02 if "bias" in name else parameter.shape[-1] ** -0.5
            values = (noise * spread).to(parameter.dtype)
            for part in parameter.view(-1).split(NOISE_VALUES):
                part.copy_(values[: len(part)])
        else:
            parameter.fill_(1)
    with set_current_vllm_config(site.vllm_config):
        process_weights_after_loading(
            site.block, site.vllm_config.model_config, torch.device("cpu")
        )


def _dispensable_part(error: Exception) -> Any:
    """The class of the outermost attention or vision module that was being built."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if isinstance(module, nn.Module) and DISPENSABLE.search(type(module).__name__):
            return type(module)
    return None


@functools.cache
def _become_a_worker() -> None:
    import vllm.v1.worker.cpu.shm  # noqa: F401  (turns CUDA streams and events into no-ops)

    current_platform.register_triton_kernel_overrides()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    init_distributed_environment(world_size=1, rank=0, local_rank=0, backend="gloo")
    ensure_model_parallel_initialized(1, 1)
