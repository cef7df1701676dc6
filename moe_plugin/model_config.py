"""Reading a model's config as vLLM would, from a hub name, a folder or the file itself."""

import codecs
import json
import os.path
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import constants, file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HTTPError, StrictDataclassError

from moe_plugin.log import printable, summary

HUB_ERRORS = (OSError, ValueError, HTTPError)  # the hub's own errors are among these
# How transformers and vLLM refuse a config, and how a model's constructor fails at one or on a CPU.
BUILD_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, OSError),
    *(RuntimeError, StrictDataclassError, TypeError, ValueError),
)
NAME = "config.json"
MISTRAL_NAME = "params.json"
MISTRAL_WEIGHTS = ("consolidated.safetensors", "consolidated.safetensors.index.json")
MOST_BYTES = 64 << 20  # a list of every quantized layer can take some megabytes
MOST_DEPTH = 32
MOST_LAYERS = 1024
MOST_EXPERTS = 8192
LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layers"), MOST_LAYERS),
    **dict.fromkeys(
        ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), MOST_EXPERTS
    ),
}


class ConfigError(ValueError):
    """The config is missing, or is not one that we can use. The message is one line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def read_config(model: str) -> dict[str, Any]:
    return read_file(locate(model))


def read_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        stored = file.read(MOST_BYTES + 1)
    if stored.startswith(b"GGUF"):
        raise ConfigError(f"{path} is a GGUF file; give the model's {NAME}")
    if len(stored) > MOST_BYTES:
        raise ConfigError(f"{path} is over {MOST_BYTES >> 20} MiB, which is no model's config")
    if (encoding := json.detect_encoding(stored)) != "utf-8":
        fault = "starts with a byte-order mark" if stored.startswith(codecs.BOM_UTF8) else None
        raise ConfigError(
            f"vLLM will not read {path}, because it {fault or f'is in {encoding.upper()}'}. "
            "Save it as plain UTF-8."
        )
    check_limits(config := json_object(stored, path))
    return config


def json_object(text: str | bytes, origin: object) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} cannot be read as JSON: {error}") from error
    if not isinstance(found, dict):
        raise ConfigError(f"{origin} holds a JSON {type(found).__name__}, not an object")
    return found


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As with vLLM's `--hf-overrides`, a section such as `text_config` is changed, not replaced."""
    merged = dict(config)
    for key, value in overrides.items():
        sections = isinstance(value, dict) and isinstance(config.get(key), dict)
        nested = sections and key.endswith("_config") and key != "quantization_config"
        merged[key] = overridden(config[key], value) if nested else value
    return merged


def check_limits(value: Any, key: str = "", depth: int = 0) -> None:
    """Refuse a config that would take minutes or gigabytes to build, or overflow on the way."""
    if depth > MOST_DEPTH:
        raise ConfigError(f"the config is nested more than {MOST_DEPTH} deep")
    if isinstance(value, dict):
        for name, inner in value.items():
            check_limits(inner, name, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            check_limits(inner, key, depth + 1)
    elif isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ConfigError(f"the config's {key} is too large to be a number")
    elif isinstance(value, int) and value > LIMITS.get(key, value):
        raise ConfigError(f"the config's {key} is {value}; the limit is {LIMITS[key]}")


def locate(model: str) -> Path:
    """The config file. From the hub, nothing else is downloaded.

    Like vLLM, this prefers Mistral's `params.json` where Mistral's weights lie beside it.
    """
    path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib's raises for an unknown user)
    if path.is_dir():
        mistral = any((path / name).exists() for name in MISTRAL_WEIGHTS)
        for name in (MISTRAL_NAME, NAME) if mistral else (NAME, MISTRAL_NAME):
            if (path / name).exists():
                return path / name
        raise ConfigError(f"{path} has no {NAME}")
    if path.exists():
        return path
    if path.is_absolute() or model.startswith((".", "~")) or path.suffix in (".json", ".gguf"):
        raise ConfigError(f"{model} does not exist")
    try:
        return Path(hf_hub_download(model, MISTRAL_NAME if _is_mistral_repo(model) else NAME))
    except HUB_ERRORS as error:
        raise ConfigError(
            f"{model} is not a file or folder, and the hub gave no {NAME} for it: {summary(error)}"
        ) from error


def _is_mistral_repo(model: str) -> bool:
    if constants.HF_HUB_OFFLINE:
        return isinstance(try_to_load_from_cache(model, MISTRAL_NAME), str)
    return file_exists(model, MISTRAL_NAME) and any(file_exists(model, n) for n in MISTRAL_WEIGHTS)
