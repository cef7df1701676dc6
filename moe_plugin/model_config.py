"""Reading a model's `config.json`, from a hub name, a folder or the file itself."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from moe_plugin.log import summary

NAME = "config.json"


class ConfigError(ValueError):
    """The config is missing, or is not one that we can use. The message is one line."""


def read_config(model: str) -> dict[str, Any]:
    path = locate(model)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds a JSON {type(config).__name__}, not an object")
    return config


def locate(model: str) -> Path:
    """The config file. From the hub, nothing else is downloaded."""
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / NAME).exists():
            raise ConfigError(f"{path} has no {NAME}")
        return path / NAME
    if path.exists():
        return path
    if path.is_absolute() or model.startswith((".", "~")) or path.suffix == ".json":
        raise ConfigError(f"{model} does not exist")
    try:
        return Path(hf_hub_download(model, NAME))
    except Exception as error:
        raise ConfigError(
            f"{model} is not a file or folder, and the hub gave no {NAME} for it: {summary(error)}"
        ) from error
