"""The layers the kernels are written for, and seeded random inputs for tests and benchmarks."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from moe_kernels import fp8, reference
from moe_kernels.config import Experts, Routing

TOKENS = (1, 2, 4, 8, 16, 64, 256, 1024, 4096, 16384)
BLOCK_SHAPES = {"fp8_block": (128, 128), "fp8_block64": (64, 64), "fp8_block32": (32, 32)}
FLOAT_FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORMATS = (*BLOCK_SHAPES, "fp8_channel", "fp8_tensor", *FLOAT_FORMATS)


@dataclasses.dataclass(frozen=True)
class Shape:
    """One rank's share of a layer. `num_local` is set under expert parallelism."""

    num_experts: int
    hidden: int
    intermediate: int
    routing: Routing
    biased: bool = False
    num_local: int | None = None


_DEEPSEEK_V3 = Routing(8, 8, 4, "sigmoid", routed_scaling_factor=2.5)
_KIMI_K2 = Routing(8, scoring_func="sigmoid", routed_scaling_factor=2.827)
_DEEPSEEK_V2 = Routing(6, 8, 3, renormalize=False, routed_scaling_factor=16)
SHAPES = {
    "deepseek-v3-tp8": Shape(256, 7168, 256, _DEEPSEEK_V3, biased=True),
    "deepseek-v3-ep8": Shape(256, 7168, 2048, _DEEPSEEK_V3, biased=True, num_local=32),
    "kimi-k2-tp8": Shape(384, 7168, 256, _KIMI_K2, biased=True),
    "deepseek-v2-tp4": Shape(160, 5120, 384, _DEEPSEEK_V2),
    "qwen3-30b-a3b": Shape(128, 2048, 768, Routing(8)),
    "qwen3.5-35b": Shape(256, 2048, 512, Routing(8)),
    "qwen3-next-tp2": Shape(512, 2048, 256, Routing(10)),
}


class Inputs:
    """Random tensors from a private generator, so that no other seed is disturbed."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(size, generator=self.generator, device=self.device, dtype=dtype)

    def routing(self, shape: Shape) -> Routing:
        bias = 0.02 * self.normal(shape.num_experts) if shape.biased else None
        return dataclasses.replace(shape.routing, e_score_correction_bias=bias)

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

    def experts(self, shape: Shape, weight_format: str = "fp8_block", **options: Any) -> Experts:
        """Weights in one of `FORMATS` that keep unit inputs near unit size."""
        if weight_format not in FORMATS:
            raise ValueError(f"weight_format is {weight_format!r}; it needs one of {FORMATS}")
        count = shape.num_local or shape.num_experts
        w13, w13_scale = self._weights(count, 2 * shape.intermediate, shape.hidden, weight_format)
        w2, w2_scale = self._weights(count, shape.hidden, shape.intermediate, weight_format)
        if shape.num_local is not None:
            ids = torch.arange(shape.num_experts, dtype=torch.int32, device=self.device)
            options = {"expert_map": ids.masked_fill(ids >= count, -1), **options}
        return Experts(w13, w2, w13_scale, w2_scale, BLOCK_SHAPES.get(weight_format), **options)

    def _weights(
        self, count: int, rows: int, columns: int, weight_format: str
    ) -> tuple[Tensor, Tensor | None]:
        dtype = FLOAT_FORMATS.get(weight_format, fp8.E4M3)
        values = torch.empty(count, rows, columns, dtype=dtype, device=self.device)
        if dtype != fp8.E4M3:
            return values.normal_(std=columns**-0.5, generator=self.generator), None
        for expert in values:  # one at a time: a float32 copy of all may not fit
            expert.copy_((64 * self.normal(rows, columns)).clamp(-fp8.E4M3_MAX, fp8.E4M3_MAX))
        if block := BLOCK_SHAPES.get(weight_format):
            grid: tuple[int, ...] = (fp8.cdiv(rows, block[0]), fp8.cdiv(columns, block[1]))
        else:
            grid = (rows, 1) if weight_format == "fp8_channel" else ()
        # Neighbouring scales differ severalfold, so that reading the wrong one shows.
        return values, (0.5 * self.normal(count, *grid)).exp() * (columns**-0.5 / 80)
