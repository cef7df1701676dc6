"""Building vLLM's own model code in this process, as one rank of the CPU host, with no engine."""

import functools
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING
from vllm.config import ModelConfig, set_current_vllm_config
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
from vllm.transformers_utils.config import _ARCHITECTURE_TO_MODEL_TYPE, _CONFIG_REGISTRY
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import fa_utils

from moe_plugin.adapter.layers.routers import beyond_routing
from moe_plugin.log import summary
from moe_plugin.model_config import BUILD_ERRORS, MISTRAL_NAME, NAME
from moe_plugin.patching import patched
from moe_plugin.quirks import STUBBED_ON_A_CPU

CONTEXT = 256
# The ends of the names of classes that play no part in a MoE block, and may be huge or need a GPU.
DISPENSABLE = re.compile(
    r"(Attention|Attn|MLA|DeltaNet|Embedding|Vision(Transformer|Model|Encoder)|"
    r"(Perception|Audio)Encoder)$"
)
NOISE_VALUES = 1_000_003  # a prime, so that no two experts start at the same place in it


def configure(folder: Path, **options: Any) -> Any:
    """The `VllmConfig` for the model in `folder`. `options` are vLLM's engine arguments."""
    defaults: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": CONTEXT,
        "enable_prefix_caching": False,
    }
    _do_without_flash_attention()
    if (folder / MISTRAL_NAME).exists():
        defaults["config_format"] = "mistral"
    else:
        import_model(folder)
    arguments = EngineArgs(model=str(folder), **defaults | options)
    try:
        vllm_config = arguments.create_engine_config()
    except OSError:
        _do_without_processors()
        vllm_config = arguments.create_engine_config()
    with set_current_vllm_config(vllm_config):
        _become_a_worker()
    return vllm_config


def model_type_of(config: dict[str, Any]) -> Any:
    """vLLM knows a few models that have no `model_type` by their architecture."""
    names = map(str, config.get("architectures") or ())
    return config.get("model_type") or next(map(_ARCHITECTURE_TO_MODEL_TYPE.get, names), None)


def override(config: Any, overrides: dict[str, Any]) -> Any:
    """Apply `--hf-overrides` to a config object, as vLLM does."""
    ModelConfig._apply_dict_overrides(config, overrides)
    return config


def has_architecture(name: str) -> bool:
    return name in ModelRegistry.models


def knows(model_type: str) -> bool:
    return model_type in CONFIG_MAPPING or model_type in _CONFIG_REGISTRY


def import_model(folder: Path) -> None:
    """Spare vLLM the second process that it would start only to look at the model's class."""
    for architecture in json.loads((folder / NAME).read_text()).get("architectures") or ():
        if module := STUBBED_ON_A_CPU.get(architecture):
            ModelRegistry.register_model(architecture, getattr(import_module(module), architecture))
        elif architecture in ModelRegistry.models:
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


def kind_of(runner: Any) -> tuple[Any, ...]:
    """What sets a layer apart from others of the same model."""
    moe, factors = runner.moe_config, (runner.routed_experts, runner)
    sizes = moe.num_experts, moe.experts_per_token, moe.activation, moe.swiglu_limit
    return (beyond_routing(runner.router), *sizes, *(f.routed_scaling_factor for f in factors))


@torch.no_grad()
def load_random(owners: tuple[nn.Module, ...], vllm_config: Any) -> None:
    """Fill a MoE block with random weights, and finish it as vLLM's loader would.

    Args:
        owners: The block and the modules above it. The norms of the next one are set too.
    """
    block = owners[0]
    for name, parameter in owners[:2][-1].named_parameters():
        if parameter.ndim == 1 and "norm" in name and not parameter.is_meta:
            parameter.fill_(1)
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
            except BUILD_ERRORS as error:
                failures.add(f"{cls.__name__}: {summary(error)}")
                nn.Module.__init__(self)

        stack.callback(setattr, cls, "__init__", build)
        cls.__init__ = build_or_leave_empty

    with ExitStack() as stack:
        for cls in _subclasses(nn.Module):
            spare(cls)
        nn.Module.__init_subclass__ = classmethod(spare)  # type: ignore[assignment, method-assign]
        stack.callback(delattr, nn.Module, "__init_subclass__")
        yield


def _do_without_processors() -> None:
    """A model from transformers asks its processor which inputs it takes, and we have no files."""
    from vllm.model_executor.models.transformers.multimodal import MultiModalProcessingInfo

    MultiModalProcessingInfo.get_hf_processor = lambda *_, **__: SimpleNamespace(image_processor=0)


def _do_without_flash_attention() -> None:
    """Some models import it, and it refuses to be imported with no GPU. No attention runs here."""
    sys.modules.setdefault("vllm.vllm_flash_attn._vllm_fa2_C", ModuleType("_vllm_fa2_C"))
    vars(fa_utils).setdefault("compile_flash_attn_varlen_func_from_specs", None)


def _subclasses(cls: Any) -> set[type]:
    return {each for child in cls.__subclasses__() for each in (child, *_subclasses(child))}


@functools.cache
def _become_a_worker() -> None:
    import vllm.v1.worker.cpu.shm  # noqa: F401  (turns CUDA streams and events into no-ops)
    from vllm.triton_utils import tl, tldevice

    tldevice.exp = lambda x: tl.exp(x)  # Triton's interpreter has none of the device's library
    current_platform.register_triton_kernel_overrides()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    init_distributed_environment(world_size=1, rank=0, local_rank=0, backend="gloo")
    ensure_model_parallel_initialized(1, 1)
