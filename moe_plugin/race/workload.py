"""A layer's random weights and batches, and the one way that a contender is checked and timed."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import moe_kernels
from moe_kernels import (
    Experts,
    KernelMismatch,
    Layer,
    Routing,
    accuracy,
    fp8,
    reference,
    selftest,
    shapes,
    tiles,
)
from moe_plugin.race import timing
from moe_plugin.race.contest import peer_error
from moe_plugin.race.journal import Result
from moe_plugin.race.speed import MOST_TOKENS

SKEWS = {"uniform": 0.0, "skewed": 1.0}
CACHE_MULTIPLE = 40  # the copies of the weights together are this many times the L2 cache
CPU_CACHE_BYTES = 2**25
MAX_COPIES = 4
CALLS = (2, 32)  # in one graph: the fewest and the most
LEAD = 0.5  # in logits
CHECKED_ROUTES = 64
ROUTING_ERROR = 0.02  # of a peer's row of weights, which it may hold in 16 bits


@dataclass(frozen=True)
class Batch:
    x: Tensor
    logits: Tensor
    copy: int  # of the weights


Run = Callable[[Batch], Any]


@dataclass(eq=False)
class Workload:
    """Nothing is allocated until it is needed. A `rehearsal` only runs things, to compile them.

    On a CPU a measurement is one round of calls. Only if `native` has it a real size.
    """

    layer: Layer
    device: torch.device
    rehearsal: bool = False
    native: bool = False
    graph_tokens: int = MOST_TOKENS  # on a GPU, larger batches are timed without a CUDA graph

    @property
    def timed(self) -> bool:
        return (self.device.type == "cuda" or self.native) and not self.rehearsal

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.input_dtype

    @cached_property
    def routing(self) -> Routing:
        return shapes.Inputs(self.device, seed=1).routing(self.layer)

    @cached_property
    def copies(self) -> list[Experts]:
        """The same weights at several addresses, so that a call finds none of them cached."""
        first = shapes.Inputs(self.device, seed=2).experts(self.layer)
        count = 1
        if self.timed:
            cache = CPU_CACHE_BYTES
            if not self.native:
                cache = torch.cuda.get_device_properties(self.device).L2_cache_size
            count = min(fp8.cdiv(CACHE_MULTIPLE * cache, first.nbytes), MAX_COPIES)
        return [first, *(cloned(first) for _ in range(count - 1))]

    def ours(self, plan: tiles.Plan | None = None, tokens: int = 0) -> Run:
        """Our layer with the rule's tiles, or with `plan` at `tokens`."""
        return self.tuned(None if plan is None else tiles.dump_tuning([(tokens, tokens, plan)]))

    def tuned(self, tuning: str | None) -> Run:
        copies = [dataclasses.replace(experts, tuning=tuning) for experts in self.copies]
        return lambda batch: moe_kernels.fused_moe(
            batch.x, batch.logits, self.routing, copies[batch.copy]
        )

    def our_routing(self) -> Run:
        return lambda batch: moe_kernels.grouped_topk(batch.logits, self.routing)


@dataclass(eq=False)
class Case:
    """One cell: an op ("layer" or "routing") on batches of `tokens`, drawn as `SKEWS` names."""

    workload: Workload
    tokens: int
    draw: str = "uniform"
    op: str = "layer"

    @cached_property
    def batches(self) -> list[Batch]:
        """The one that gives this rank the most work comes first, and is the one checked."""
        workload, shape = self.workload, self.workload.layer
        inputs = shapes.Inputs(workload.device, seed=self.tokens + 2)
        budget = 64 if workload.native else 2048  # tokens in all
        count = min(max(budget // self.tokens, CALLS[0]), CALLS[1])
        drawn = [self._logits(inputs) for _ in range(count)]
        drawn.sort(key=lambda logits: -int(self.local(logits).sum()))
        return [
            Batch(
                inputs.normal(self.tokens, shape.hidden, dtype=workload.dtype),
                logits,
                index % len(workload.copies),
            )
            for index, logits in enumerate(drawn if workload.timed else drawn[:1])
        ]

    def ids(self, logits: Tensor) -> Tensor:
        return reference.grouped_topk(logits, self.workload.routing)[1].long()

    def local(self, logits: Tensor) -> Tensor:
        """Which of the chosen experts this rank holds. It holds the first ones."""
        return self.ids(logits) < self.workload.layer.num_held

    @property
    def in_graph(self) -> bool:
        workload = self.workload
        return workload.timed and not workload.native and self.tokens <= workload.graph_tokens

    def calls(self, run: Run) -> list[timing.Call]:
        return [partial(run, batch) for batch in self.batches]

    def measure(self, run: Run, *, ours: bool) -> Result:
        """Check `run`, time it, and check what the timed calls gave. Raises `KernelMismatch`."""
        workspace, result = timing.workspace_of(self.calls(run)[0], self.workload.device)
        self.check(result, ours=ours)
        microseconds, result = self.time(run)
        error = self.check(result, ours=ours)
        return {"us": microseconds, "workspace_bytes": workspace, "row_error": error}

    @torch.inference_mode()  # as in a server
    def time(self, run: Run) -> tuple[float, Any]:
        if self.workload.timed and not (self.in_graph or self.workload.native):
            return timing.time_eagerly(self.calls(run))
        return timing.time_calls(self.calls(run), self.in_graph)

    def check(self, result: Any, *, ours: bool) -> float:
        """Ours is held to the reference element by element, and a peer row by row.

        Returns the worst row's error, as a share of its length.
        """
        if self.op == "routing":
            count, limit = self.workload.layer.num_experts, ROUTING_ERROR
            got, expected = (
                accuracy.dense_weights(weights[self._rows], ids[self._rows], count)
                for weights, ids in (result, self._routes)
            )
            if ours:
                accuracy.compare(self.op, got, expected, selftest.WEIGHT_ERROR * expected)
        else:
            got, expected = result[self._rows], self._answer.expected
            limit = peer_error(self.workload.layer)
            if ours:
                self._answer.check(self.op, result)
        error = float(accuracy.row_errors(got, expected).max())
        if not (ours or error <= limit):
            raise KernelMismatch(f"a row's error is {error:.2g} of its length, above {limit}")
        return error

    def _logits(self, inputs: shapes.Inputs) -> Tensor:
        """The chosen experts lead by a margin, so that no rounding or tie rule changes them."""
        count = self.workload.layer.num_experts
        logits = inputs.logits(self.tokens, count, skew=SKEWS[self.draw])
        shift = torch.full_like(logits, -LEAD).scatter_(1, self.ids(logits), LEAD)
        return (logits + shift).to(self.workload.dtype)

    @cached_property
    def _rows(self) -> Tensor:
        """Evenly spread, and the row with the most experts here: zeros alone would prove little."""
        busiest = self.local(self.batches[0].logits).sum(1).argmax()
        count = CHECKED_ROUTES if self.op == "routing" else selftest.SAMPLED_ROWS
        spread = selftest.spread_rows(self.tokens, busiest.device, count)
        return torch.cat([spread, busiest[None]]).unique()

    @cached_property
    def _routes(self) -> tuple[Tensor, Tensor]:
        return reference.grouped_topk(self.batches[0].logits, self.workload.routing)

    @cached_property
    def _answer(self) -> selftest.Answer:
        x, experts = self.batches[0].x, self.workload.copies[0]
        return selftest.Answer(x, *self._routes, experts, rows=self._rows, out_dtype=x.dtype)


def cloned(experts: Experts) -> Experts:
    tensors = {name: value for name, value in vars(experts).items() if isinstance(value, Tensor)}
    clones: dict[str, Any] = {name: value.clone() for name, value in tensors.items()}
    return dataclasses.replace(experts, **clones)
