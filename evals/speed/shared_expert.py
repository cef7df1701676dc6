"""A cell whose contenders run beside the model's shared expert, as they do in a server.

Up to 256 tokens vLLM gives the shared expert a second stream, so the two compete for the
multiprocessors and the memory. Above that it runs first, and adds the same time to every contender.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moe_kernels import Experts, Layer, Routing, reference, shapes
from moe_plugin.race.workload import Batch, Case, Run

OVERLAPPED_TOKENS = 256
# One rank's width of the shared expert, for the layers in `shapes.SHAPES` that have one.
WIDTHS = {
    "deepseek-v3-tp8": 256,
    "deepseek-v3-ep8": 256,
    "kimi-k2-tp8": 256,
    "deepseek-v2-tp4": 768,
    "qwen3.5-35b": 512,
    "qwen3-next-tp2": 256,
}


@dataclass(eq=False)
class SharedCase(Case):
    width: int = 128

    @cached_property
    def shared(self) -> Experts:
        """Each batch has its own, so that no call finds the weights cached."""
        layer, inputs = self.workload.layer, shapes.Inputs(self.workload.device, seed=3)
        return inputs.experts(Layer(len(self.batches), layer.hidden, self.width, Routing(1)))

    def time(self, run: Run) -> tuple[float, Any]:
        return super().time(self._beside(run))

    def _beside(self, run: Run) -> Callable[[Batch], Any]:
        numbers = {id(batch): number for number, batch in enumerate(self.batches)}
        if self.workload.device.type != "cuda":
            return lambda batch: (self._on_cpu(batch.x, numbers[id(batch)]), run(batch))[1]
        from moe_plugin.adapter.rivals.layer import shared_mlp

        shared, side = self.shared, torch.cuda.Stream()

        def both(batch: Batch) -> Any:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                shared_mlp(batch.x, shared, numbers[id(batch)])
            routed = run(batch)
            torch.cuda.current_stream().wait_stream(side)
            return routed

        return both

    def _on_cpu(self, x: Tensor, number: int) -> Tensor:
        ids = torch.full((len(x), 1), number)
        return reference.fused_experts(x, torch.ones(ids.shape), ids, self.shared)
