"""Our logger. vLLM configures only the loggers under its own name."""

import logging

logger = logging.getLogger("vllm.moe_plugin")


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
