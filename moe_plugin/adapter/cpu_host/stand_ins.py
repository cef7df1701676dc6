"""Putting Python functions where vLLM looks for its compiled kernels."""

from collections.abc import Callable
from typing import Any

import torch

# On import these register a fake for each op that they find, which only a real op can have.
import vllm._cpu_ops
import vllm._custom_ops  # noqa: F401


def provide(namespace: str, *functions: Callable[..., Any]) -> None:
    """Make each function `torch.ops.<namespace>.<its name>`."""
    for function in functions:
        setattr(getattr(torch.ops, namespace), function.__name__, function)
