"""Building vLLM's own model code in this process, as one rank of the CPU host, with no engine."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_ep_group,
    get_tp_group,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_plugin.log import summary
from moe_plugin.model_config import MISTRAL_NAME, NAME
from moe_plugin.patching import patched

CONTEXT = 256
# The ends of the names of classes that play no part in a MoE block, and may be huge or need a GPU.
DISPENSABLE = re.compile(
    r"(Attention|Attn|MLA|DeltaNet|Embedding|Vision(Transformer|Model|Encoder)|"
    r"(Perception|Audio)Encoder)$"
)
NOISE_VALUES = 1_000_003  # a prime, so that no two experts start at the same place in it


def configure(folder: Path, **options: Any) -> Any:
    """The `VllmConfig` for the model in `folder`. `options` are vLLM's engine arguments."""
    defaults = {
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": CONTEXT,
        "enable_prefix_caching": False,
    }
    if (folder / MISTRAL_NAME).exists():
        defaults["config_format"] = "mistral"
    else:
        import_model(folder)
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


@contextmanager
def as_rank(vllm_config: Any, rank: int = 0) -> Iterator[None]:
    """Let vLLM's code see this process as one of the config's tensor-parallel ranks.

    The other ranks do not exist, so nothing may be sent to them.
    """
    size = vllm_config.parallel_config.tensor_parallel_size
    peers = torch.distributed.ProcessGroup(torch.distributed.HashStore(), rank, size)
    place = {"world_size": size, "rank_in_group": rank, "device_group": peers}
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(vllm_config))
        stack.enter_context(patched(get_tp_group(), **place))
        if vllm_config.model_config.is_moe:
            stack.enter_context(patched(get_ep_group(), **place))
        yield


def construct(vllm_config: Any, failures: set[str] | None = None) -> nn.Module:
    """The model, with weights that are allocated and never touched.

    Only its MoE blocks will run. Attention, embeddings and vision are built on the meta device, or
    left empty if they cannot be built here.

    Args:
        failures: Receives a line for each kind of part that was left empty, with the reason.
    """
    vllm_config.compilation_config.static_forward_context.clear()
    vllm_config.compilation_config.static_all_moe_layers.clear()
    with (
        set_default_torch_dtype(vllm_config.model_config.dtype),
        patched(rotary_embedding, _ROPE_DICT={}),
        _sparing(set() if failures is None else failures),
    ):
        return initialize_model(vllm_config).eval()


def runners(model: nn.Module) -> list[tuple[Any, tuple[nn.Module, ...]]]:
    """Each of vLLM's MoE layers, with the modules above it from its block up to the model."""
    found = []
    for name, module in model.named_modules():
        if isinstance(module, MoERunner):
            path = name.split(".")
            parents = (".".join(path[:depth]) for depth in reversed(range(len(path))))
            found.append((module, tuple(map(model.get_submodule, parents))))
    return found


@torch.no_grad()
def load_random(block: nn.Module, vllm_config: Any) -> None:
    """Fill one MoE block with random weights, and finish it as vLLM's loader would."""
    noise = torch.randn(NOISE_VALUES, generator=torch.Generator().manual_seed(0))
    num_experts = runners(block)[0][0].moe_config.num_logical_experts
    for name, parameter in block.named_parameters():
        noise = noise.roll(1009)
        if parameter.is_meta:
            continue
        if not parameter.is_floating_point():  # a table of experts by token id
            parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) % num_experts)
        elif parameter.ndim > 1 or "bias" in name:
            spread = 0.02 if "bias" in name else parameter.shape[-1] ** -0.5
            values = (noise * spread).to(parameter.dtype)
            for part in parameter.view(-1).split(NOISE_VALUES):
                part.copy_(values[: len(part)])
        else:
            parameter.fill_(1)
    with set_current_vllm_config(vllm_config):
        process_weights_after_loading(block, vllm_config.model_config, torch.device("cpu"))


@contextmanager
def _sparing(failures: set[str]) -> Iterator[None]:
    """Wrap the constructor of each dispensable class, and of those imported meanwhile."""

    def spare(cls: Any) -> None:
        if "__init__" not in vars(cls) or not DISPENSABLE.search(cls.__name__):
            return
        build = cls.__init__

        @functools.wraps(build)
        def build_or_leave_empty(self: nn.Module, *args: Any, **kwargs: Any) -> None:
            try:
                with torch.device("meta"):
                    build(self, *args, **kwargs)
            except Exception as error:  # a model's code may raise anything
                failures.add(f"{cls.__name__}: {summary(error)}")
                nn.Module.__init__(self)

        stack.callback(setattr, cls, "__init__", build)
        cls.__init__ = build_or_leave_empty

    with ExitStack() as stack:
        for cls in _subclasses(nn.Module):
            spare(cls)
        nn.Module.__init_subclass__ = classmethod(spare)  # type: ignore[assignment]
        stack.callback(delattr, nn.Module, "__init_subclass__")
        yield


def _subclasses(cls: type) -> set[type]:
    return {each for child in cls.__subclasses__() for each in (child, *_subclasses(child))}


@functools.cache
def _become_a_worker() -> None:
    import vllm.v1.worker.cpu.shm  # noqa: F401  (turns CUDA streams and events into no-ops)

    current_platform.register_triton_kernel_overrides()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    init_distributed_environment(world_size=1, rank=0, local_rank=0, backend="gloo")
    ensure_model_parallel_initialized(1, 1)
