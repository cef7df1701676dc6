"""A load format, `random`, whose weights behave like a trained model's where speed depends on it.

vLLM's `dummy` weights are all below 0.001. In FP8 they are then mostly zeros, which a GPU
multiplies with less power and so at a higher clock, and every token chooses the same few experts.
"""

from typing import Any

import torch
from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

FP8_SPREAD = 64
GAIN = 0.25  # of each projection, so that a token's own embedding still decides its routing
SAMPLE = 2**26  # values; larger tensors repeat them


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        parameters = dict(model.named_parameters())
        generator = torch.Generator(next(iter(parameters.values())).device).manual_seed(0)
        for name, tensor in parameters.items():
            if name.endswith("_scale_inv"):
                columns = parameters[name.removesuffix("_scale_inv")].shape[-1]
                tensor.fill_(GAIN * columns**-0.5 / FP8_SPREAD)
            elif "norm" in name:
                tensor.fill_(1)
            elif tensor.ndim > 1:
                spread = 1 if "embed" in name else tensor.shape[-1] ** -0.5
                _fill(tensor, FP8_SPREAD if tensor.itemsize == 1 else spread, generator)


def _fill(tensor: torch.Tensor, spread: float, generator: torch.Generator) -> None:
    sample = torch.randn(min(tensor.numel(), SAMPLE), generator=generator, device=tensor.device)
    sample = (spread * sample.clamp(-6, 6)).to(tensor.dtype)
    for part in tensor.view(-1).split(SAMPLE):
        part.copy_(sample[: len(part)])


class Register:
    """Naming this as the worker extension makes every worker import the module."""
