"""Our logger. vLLM configures only the loggers under its own name."""

import logging
from typing import Any

logger = logging.getLogger("vllm.moe_plugin")


def summary(error: BaseException) -> str:
    """An exception in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def reason_of(error: Exception) -> str:
    """All that an exception says, on one line and without what pydantic and vLLM add to it."""
    if errors := getattr(error, "errors", None):
        error = errors()[0].get("ctx", {}).get("error", error)
    text = " ".join(str(error).split()).partition(" Supported architectures")[0]
    return f"{type(error).__name__}: {text[:400]}"


def first_fault(invalid: Any) -> str:
    """Where one of pydantic's `ValidationError`s found its first fault, and what that is."""
    first = invalid.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))


def printable(text: str) -> str:
    """With control characters spelled out, so that no config or server can drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
