"""Making a model small enough for a laptop while its routing stays as it is."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import CONFIG_MAPPING, PretrainedConfig
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from moe_plugin.clean_config import with_float_factors
from moe_plugin.model_config import NAME, ConfigError, locate

WIDTH = 32
MLP_WIDTH = re.compile(r"intermediate_size|ffn_hidden_size|ffn_dim|expert_(hidden_)?dim")
# The weights are random, so there is nothing for these to describe.
QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def write_config(folder: Path, model: str, config: dict[str, Any], trusted: bool) -> None:
    """Put the config in `folder`, with the model's Python files only if they are trusted."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise ConfigError(f"the config of {model} has no model_type")
    remote = trusted and "auto_map" in config
    if remote:
        local = Path(model).expanduser().exists()
        source = locate(model).parent if local else snapshot_download(model, allow_patterns="*.py")
        for file in Path(source).glob("*.py"):
            shutil.copy(file, folder)
    elif model_type not in CONFIG_MAPPING and model_type not in _CONFIG_REGISTRY:
        advice = "; --trust-remote-code runs its own config class" if "auto_map" in config else ""
        raise ConfigError(f"neither vLLM nor transformers knows model_type {model_type!r}{advice}")
    dropped = QUANTIZATION_KEYS if remote else (*QUANTIZATION_KEYS, "auto_map")
    (folder / NAME).write_text(json.dumps(with_float_factors(_without(config, dropped))))


def shrink(config: Any) -> Any:
    """Narrow every MLP. The rest of the model is never filled or run, and so takes no memory."""
    for key, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            shrink(value)
        elif MLP_WIDTH.search(key):
            vars(config)[key] = _narrow(value)
    return config


def _narrow(width: Any) -> Any:
    if isinstance(width, list | tuple):
        return [_narrow(each) for each in width]
    return min(width, WIDTH) if isinstance(width, int) else width


def _without(config: Any, keys: tuple[str, ...]) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without(value, keys) for key, value in config.items() if key not in keys}
