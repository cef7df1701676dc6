"""Small layers, and the one way their results are compared."""

from dataclasses import dataclass, replace

import pytest
import torch

from moe_kernels import Experts, Layer, Routing, formats, fused_experts, reference, shapes, tiles
from moe_kernels.accuracy import compare, tolerance

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HOPPER = tiles.machine_of(torch.device(DEVICE)).hopper
DECODE, BATCH = 3, 19  # a token count for each path
UNPACKED = [name for name in formats.FORMATS if name not in formats.PACKED]
FLOAT_FORMATS = {name: f.dtype for name, f in formats.FORMATS.items() if not f.parts}
SMALL = Layer(8, 256, 128, Routing(3, 4, 2, "sigmoid", True, 2.5), biased=True)

both_paths = pytest.mark.parametrize("tokens", [DECODE, BATCH], ids=["decode", "batch"])
only_triton = pytest.mark.backends("triton")
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(DEVICE != "cpu", reason="controls the interpreter")


@dataclass
class Case:
    x: torch.Tensor
    logits: torch.Tensor
    routing: Routing
    experts: Experts
    weights: torch.Tensor
    ids: torch.Tensor

    def check(self, got, x_scale=None):
        """`got` is what the reference gives for this case's x, weights and ids."""
        arguments = (self.x, self.weights, self.ids, self.experts)
        expected = reference.fused_experts(*arguments, x_scale=x_scale, out_dtype=torch.float32)
        compare("the output", got, expected, tolerance(*arguments, got.dtype, x_scale))

    def run(self, **options):
        got = fused_experts(self.x, self.weights, self.ids, self.experts, **options)
        self.check(got, options.get("x_scale"))
        return got


def make_case(tokens, weight_format="fp8_block", shape=SMALL, *, dtype=None, seed=0, **options):
    inputs = shapes.Inputs(DEVICE, seed)
    routing, experts = (
        inputs.routing(shape),
        inputs.experts(replace(shape, format=weight_format), **options),
    )
    dtype = dtype or Layer.of(experts, routing).input_dtype
    x = inputs.normal(tokens, shape.hidden, dtype=dtype)
    logits = inputs.decisive(inputs.logits(tokens, shape.num_experts), routing)
    return Case(x, logits, routing, experts, *reference.grouped_topk(logits, routing))


def with_plan(experts, tokens, plan):
    return replace(experts, tuning=tiles.dump_tuning([(tokens, tokens, plan)]))


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def restride(source, layout):
    """The same values in other memory: "dense", "padded", "transposed" or "misaligned"."""
    if layout == "dense" or source is None:
        return source
    if layout == "transposed":
        order = list(reversed(range(source.ndim)))
        return source.permute(order).contiguous().permute(order)
    start = 1 if layout == "misaligned" else 0
    wider = source.new_empty((*source.shape[:-1], source.shape[-1] + 16 + start))
    return wider[..., start : start + source.shape[-1]].copy_(source)
