"""Where the model that vLLM is loading comes from: its stored config, and its files."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from moe_plugin.audit.checkpoint import Checkpoint
from moe_plugin.audit.site import Source
from moe_plugin.clean_config import with_float_factors
from moe_plugin.log import logger
from moe_plugin.model_config import MISTRAL_NAME, NAME, overridden


@dataclass
class Load:
    """One call of a loader. `files` are those that it has said it will read."""

    vllm_config: Any
    model_config: Any
    dummy: bool = False
    files: list[Path] = field(default_factory=list)

    @cached_property
    def without_files(self) -> Source:
        """For later reloads, whose weights may come from anywhere."""
        return source_of(self.vllm_config, self.model_config)

    @cached_property
    def source(self) -> Source:
        checkpoint = None
        try:
            checkpoint = Checkpoint(dict.fromkeys(self.files)) if self.files else None
        except (OSError, RuntimeError):  # gone already, or in a format that cannot be mapped
            logger.debug("moe-plugin: the checkpoint cannot be read again", exc_info=True)
        return replace(self.without_files, checkpoint=checkpoint, real_weights=not self.dummy)


current: ContextVar[Load | None] = ContextVar("moe_plugin_load", default=None)


@contextmanager
def loading(load: Load) -> Iterator[None]:
    token = current.set(load)
    try:
        yield
    finally:
        current.reset(token)


def source_of(vllm_config: Any, model_config: Any) -> Source:
    """vLLM's own config object will not do: it has vLLM's defaults, and its models change it."""
    target = vllm_config.model_config
    name, revision = model_config.hf_config_path or model_config.model, model_config.revision
    mistral = type(model_config.hf_config) is PreTrainedConfig  # as vLLM reads a `params.json`
    files = (MISTRAL_NAME, NAME) if mistral else (NAME,)
    config = next(filter(None, (get_hf_file_to_dict(file, name, revision) for file in files)), None)
    if config is None:  # a plugin's config parser made it from something else
        config = model_config.hf_config.to_dict()
    config.setdefault("hidden_size", model_config.get_hidden_size())
    if model_config.model == target.model:  # a draft's own overrides only make it a draft
        config = _overridden(config, target.hf_overrides)
    return Source(
        with_float_factors(config),
        model_type=model_config.hf_config.model_type,
        name=name,
        revision=model_config.code_revision or revision,
        draft=model_config is not target and model_config.runner == "draft",
        trusted=model_config.trust_remote_code,
    )


def _overridden(config: dict[str, Any], overrides: Any) -> dict[str, Any]:
    if callable(overrides):
        try:
            return _as_dict(overrides(_as_object(config)))
        except AttributeError:  # it needs what the model's own config class adds
            logger.debug("moe-plugin: hf_overrides failed on the stored config", exc_info=True)
            return config
    return overridden(config, overrides)


def _as_object(config: dict[str, Any]) -> Any:
    holder = PreTrainedConfig.__new__(PreTrainedConfig)
    for key, value in copy.deepcopy(config).items():
        nested = isinstance(value, dict) and key.endswith("_config") and "quantization" not in key
        vars(holder)[key] = _as_object(value) if nested else value
    return holder


def _as_dict(config: Any) -> Any:
    if not isinstance(config, PreTrainedConfig):
        return config
    return {key: _as_dict(value) for key, value in vars(config).items()}
