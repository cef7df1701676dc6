"""Letting transformers load a factor as people write it. Its config classes take only a float."""

from typing import Any

from transformers import CONFIG_MAPPING

from moe_plugin.audit.factor import KEYS


def with_float_factors(config: Any) -> Any:
    """A parsed `config.json`, with an integer factor made a float, and a null made 1.

    Where the model's default is not 1, a null could mean either, and is left for transformers to
    refuse.
    """
    if not isinstance(config, dict):
        return config
    cleaned = {key: with_float_factors(value) for key, value in config.items()}
    for key in config.keys() & KEYS:
        if type(config[key]) is int:
            cleaned[key] = float(config[key])
        elif config[key] is None and _default(config.get("model_type"), key) == 1:
            cleaned[key] = 1.0
    return cleaned


def _default(model_type: Any, key: str) -> Any:
    return getattr(CONFIG_MAPPING[model_type], key, None) if model_type in CONFIG_MAPPING else None
