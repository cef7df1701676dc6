"""Models whose own subclass of vLLM's experts layer changes only how weights are loaded."""

import functools
from typing import Any

from moe_plugin.adapter.layers.routed_experts import PluginRoutedExperts

ONLY_LOAD_DIFFERENTLY = ("GptOssRoutedExperts", "TransformersRoutedExperts")


def adopt(layer: Any) -> None:
    """Let our experts stand beside this layer's, if it is one of those.

    vLLM's seam for a layer needs its class, and importing these models would slow every start.
    """
    kind: Any = type(layer)
    if kind.__name__ in ONLY_LOAD_DIFFERENTLY and not isinstance(layer, PluginRoutedExperts):
        layer.__class__ = _with_ours(kind)


@functools.cache
def _with_ours(kind: type) -> type:
    return type(kind.__name__, (kind, PluginRoutedExperts), {"__module__": kind.__module__})
