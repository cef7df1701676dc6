"""A temporary folder with a model's config, from which vLLM can build the model offline."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from moe_plugin.adapter import offline
from moe_plugin.clean_config import with_float_factors
from moe_plugin.model_config import MISTRAL_NAME, NAME, ConfigError, locate, read_file
from moe_plugin.quirks import is_mistral

ADDED_TOKENS = "added_tokens.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


@contextmanager
def model_folder(
    model: str, trusted: bool = False, quantized: bool = True, config: dict[str, Any] | None = None
) -> Iterator[Path]:
    """
    Args:
        model: A hub name, a folder or a config file.
        trusted: Whether the model's Python files come along. Otherwise none of them can run.
        quantized: Whether the config keeps its quantization.
        config: In place of the stored one.
    """
    path = locate(model)
    config = read_file(path) if config is None else config
    _check_known(model, config, trusted)
    dropped: tuple[str, ...] = () if quantized else QUANTIZATION_KEYS
    with tempfile.TemporaryDirectory() as name:
        if trusted and "auto_map" in config:
            local = Path(model).expanduser().exists()
            source = path.parent if local else snapshot_download(model, allow_patterns="*.py")
            for file in Path(source).glob("*.py"):
                shutil.copy(file, name)
        else:
            dropped += ("auto_map",)
        if (tokens := path.with_name(ADDED_TOKENS)).is_file():  # some models read it as they build
            shutil.copy(tokens, name)
        stored = json.dumps(with_float_factors(_without(config, dropped)))
        Path(name, MISTRAL_NAME if is_mistral(config) else NAME).write_text(stored)
        yield Path(name)


def _check_known(model: str, config: dict[str, Any], trusted: bool) -> None:
    model_type = offline.model_type_of(config)
    if is_mistral(config) or (trusted and "auto_map" in config):
        return
    if not isinstance(model_type, str):
        raise ConfigError(f"the config of {model} has no model_type")
    if not offline.knows(model_type):
        advice = "; --trust-remote-code runs its own config class" if "auto_map" in config else ""
        raise ConfigError(f"neither vLLM nor transformers knows model_type {model_type!r}{advice}")


def _without(config: Any, keys: tuple[str, ...]) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without(value, keys) for key, value in config.items() if key not in keys}
