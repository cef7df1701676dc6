"""One MoE layer, where it stands in its model."""

from dataclasses import dataclass
from typing import Any

from torch import nn


class Unmeasurable(Exception):
    """The probes cannot tell what this layer does. The message says why."""


class Broken(Exception):
    """The layer cannot be right, whatever its factor. The message says why."""


@dataclass(frozen=True)
class Site:
    runner: Any
    owners: tuple[nn.Module, ...]  # the model's MoE block, its decoder layer, and so on up
    vllm_config: Any

    @property
    def block(self) -> nn.Module:
        return self.owners[0]

    @property
    def layer(self) -> Any:
        return self.runner.routed_experts

    @property
    def method(self) -> Any:
        return self.layer.quant_method

    @property
    def kernel(self) -> Any:
        """The experts object of a method that uses vLLM's kernel interface, else None."""
        return getattr(self.method.moe_kernel, "fused_experts", None)

    @property
    def has_real_weights(self) -> bool:
        return self.vllm_config.load_config.load_format != "dummy"

    @property
    def config(self) -> Any:
        """The nearest transformers config: a draft model or a second tower has its own."""
        configs = (getattr(owner, "config", None) for owner in self.owners)
        nearest = (config for config in configs if hasattr(config, "model_type"))
        return next(nearest, self.vllm_config.model_config.hf_text_config)
