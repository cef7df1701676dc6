"""Seeded random inputs for a `Layer`, for the self-test, the race, tests and benchmarks."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from moe_kernels import reference
from moe_kernels.config import Experts, Routing
from moe_kernels.layer import SHARED_FIELDS, Layer

STATIC_SCALES = {"a13_scale": 1 / 56, "a2_scale": 0.25}  # they suit inputs of unit size


class Inputs:
    """Random tensors from a private generator, so that no other seed is disturbed."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(size, generator=self.generator, device=self.device, dtype=dtype)

    def routing(self, layer: Layer) -> Routing:
        bias = 0.02 * self.normal(layer.num_experts) if layer.biased else None
        return dataclasses.replace(layer.routing, e_score_correction_bias=bias)

    def logits(
        self, tokens: int, num_experts: int, dtype: torch.dtype = torch.float32, skew: float = 0.0
    ) -> Tensor:
        """`skew` is the spread of the experts' popularity, where a token's own taste has 1."""
        return (self.normal(tokens, num_experts) + skew * self.normal(num_experts)).to(dtype)

    def decisive(self, logits: Tensor, routing: Routing) -> Tensor:
        """Redraw the rows of `logits` whose choice hangs on the last bits of an exponential."""
        bias = routing.e_score_correction_bias
        for _ in range(16):
            nudge = self.normal(logits.shape[1])
            choices = []
            for step in (nudge, -nudge):
                if bias is None:
                    ids = reference.grouped_topk(logits.float() + 1e-4 * step, routing)[1]
                else:
                    moved = bias.float() + 1e-5 * (1 + bias.float().abs()) * step
                    nudged = dataclasses.replace(routing, e_score_correction_bias=moved)
                    ids = reference.grouped_topk(logits, nudged)[1]
                choices.append(ids)
            close = (choices[0] != choices[1]).any(1, keepdim=True)
            if not close.any():
                break
            logits = torch.where(close, self.normal(*logits.shape).to(logits.dtype), logits)
        return logits

    def experts(self, layer: Layer, **options: Any) -> Experts:
        """Weights that keep unit inputs near unit size. `options` override fields of `Experts`."""
        count, format = layer.num_held, layer.weight_format
        rows = {"w13": (1 + layer.gated) * layer.intermediate, "w2": layer.hidden}
        w13 = format.sample((count, rows["w13"], layer.hidden), self.generator)
        w2 = format.sample((count, rows["w2"], layer.intermediate), self.generator)
        fields = {name: getattr(layer, name) for name in SHARED_FIELDS}
        for name, size in rows.items() if layer.expert_biases else ():
            fields[f"{name}_bias"] = self.normal(count, size, dtype=layer.input_dtype) / 2
        if layer.static_scales:
            fields |= {n: torch.tensor(s, device=self.device) for n, s in STATIC_SCALES.items()}
        if layer.num_local is not None:
            ids = torch.arange(layer.num_experts, dtype=torch.int32, device=self.device)
            fields["expert_map"] = ids.masked_fill(ids >= count, -1)
        return Experts.of(format, w13, w2, **fields | options)
