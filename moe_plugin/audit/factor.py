"""Reading the factor from a model's config."""

import math
from collections.abc import Mapping
from typing import Any

KEYS = (
    "routed_scaling_factor",
    "route_scale",
    "router_scaling_factor",
    "moe_router_scaling_factor",
    "moe_routed_scaling_factor",
    "moe.routed_scale",
)


class FactorError(ValueError):
    """The config does not say what the factor is."""


def configured_factor(config: Any, given: float = 1.0) -> float | None:
    """The factor in a config object or dictionary, or None if it names none.

    Args:
        given: The factor that the model's code read. Beside it, another key at 1 is only a config
            class's default.
    """
    found = {key: value for key in KEYS if (value := _lookup(config, key)) is not None}
    if not found:
        text_config = _lookup(config, "text_config")
        return None if text_config is None else configured_factor(text_config, given)
    for key, value in found.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and 0 < value < math.inf):
            raise FactorError(f"the config's {key} is {value!r}; it needs a positive number")
    values = {float(value) for value in found.values()}
    if values == {1.0, given}:
        return given
    if len(values) > 1:
        spellings = " and ".join(f"{key}={value:g}" for key, value in found.items())
        raise FactorError(
            f"the config has {spellings} (a key that the file lacks takes the model's default); "
            "give them the same value"
        )
    return values.pop()


def _lookup(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
    return config
