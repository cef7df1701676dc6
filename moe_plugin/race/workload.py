"""A layer's random weights and batches, and the one way that a contender is checked and timed."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import moe_kernels
from moe_kernels import Experts, Layer, Routing, accuracy, fp8, reference, shapes, tiles
from moe_kernels.selftest import WEIGHT_ERROR
from moe_plugin.race import timing
from moe_plugin.race.journal import Result

SKEWS = {"uniform": 0.0, "skewed": 1.0}
CACHE_MULTIPLE = 40  # the copies of the weights together are this many times the L2 cache
CPU_CACHE_BYTES = 2**25
MAX_COPIES = 4
CALLS = (2, 32)  # in one graph: the fewest and the most
MARGIN = 0.5
CHECKED_ROWS, CHECKED_ROUTES = 6, 64
# A peer rounds at other points than the reference, so a row is held to a share of its length.
# Two right FP8 layers differ by about 0.07, and a layer that drops one of eight experts by 0.3.
PEER_ERROR = {"fp8": 0.15, "float": 0.03, "routing": 0.02}


@dataclass(frozen=True)
class Batch:
    x: Tensor
    logits: Tensor
    copy: int  # of the weights


Run = Callable[[Batch], Any]


@dataclass(eq=False)
class Workload:
    """Nothing is allocated until it is needed. A `rehearsal` only runs things, to compile them.

    On a CPU things are timed in earnest only if `native`, and otherwise run once.
    """

    layer: Layer
    device: torch.device
    rehearsal: bool = False
    native: bool = False

    @property
    def timed(self) -> bool:
        return (self.device.type == "cuda" or self.native) and not self.rehearsal

    @property
    def dtype(self) -> torch.dtype:
        return shapes.FLOAT_FORMATS.get(self.layer.format, torch.bfloat16)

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
            count = min(fp8.cdiv(CACHE_MULTIPLE * cache, weight_bytes(first)), MAX_COPIES)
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

    def measure(self, run: Run, *, ours: bool) -> Result:
        """Check `run`, time it, and check what the timed calls gave. Raises `KernelMismatch`."""
        first = partial(run, self.batches[0])
        workspace, result = timing.workspace_of(first, self.workload.device)
        self.check(result, ours=ours)
        microseconds, result = self.time(run)
        self.check(result, ours=ours)
        return {"us": microseconds, "workspace_bytes": workspace}

    def time(self, run: Run) -> tuple[float, Any]:
        calls = [partial(run, batch) for batch in self.batches]
        if self.workload.native:
            return timing.time_on_cpu(calls)
        return timing.time_calls(calls, self.workload.timed)

    def check(self, result: Any, *, ours: bool) -> None:
        """Ours is held to the reference element by element, and a peer row by row."""
        expected, allowed = self._answer
        if self.op == "routing":
            weights, ids = (part[self._rows] for part in result)
            got, kind = self._spread(weights, ids), "routing"
        else:
            got = result[self._rows].float()
            kind = "fp8" if self.workload.copies[0].quantized else "float"
        if ours:
            accuracy.compare(self.op, got, expected, allowed)
        else:
            error, length = (got - expected).norm(dim=1), expected.norm(dim=1)
            accuracy.compare("the rows' errors", error, 0 * length, PEER_ERROR[kind] * length)

    def _logits(self, inputs: shapes.Inputs) -> Tensor:
        """The chosen experts lead by a margin, so that no rounding or tie rule changes them."""
        count = self.workload.layer.num_experts
        logits = inputs.logits(self.tokens, count, skew=SKEWS[self.draw])
        shift = torch.full_like(logits, -MARGIN).scatter_(1, self.ids(logits), MARGIN)
        return (logits + shift).to(self.workload.dtype)

    @cached_property
    def _rows(self) -> Tensor:
        """Evenly spread, and the row with the most experts here: zeros alone would prove little."""
        busiest = self.local(self.batches[0].logits).sum(1).argmax()
        count = CHECKED_ROUTES if self.op == "routing" else CHECKED_ROWS
        spread = torch.linspace(0, self.tokens - 1, count, device=busiest.device)
        return torch.cat([spread.round().long(), busiest[None]]).unique()

    @cached_property
    def _answer(self) -> tuple[Tensor, Tensor]:
        """The reference on the checked rows, and how far our kernels may be from it."""
        batch, experts = self.batches[0], self.workload.copies[0]
        weights, ids = reference.grouped_topk(batch.logits[self._rows], self.workload.routing)
        if self.op == "routing":
            expected = self._spread(weights, ids)
            return expected, WEIGHT_ERROR * expected
        x = batch.x[self._rows]
        return (
            reference.fused_experts(x, weights, ids, experts, out_dtype=torch.float32),
            accuracy.tolerance(x, weights, ids, experts, x.dtype),
        )

    def _spread(self, weights: Tensor, ids: Tensor) -> Tensor:
        """[rows, experts] weights, in which the order of a row's choices does not show."""
        every = torch.arange(self.workload.layer.num_experts, device=ids.device)
        return (weights.float()[..., None] * (ids[..., None] == every)).sum(1)


def cloned(experts: Experts) -> Experts:
    tensors = {name: value for name, value in vars(experts).items() if isinstance(value, Tensor)}
    clones: dict[str, Any] = {name: value.clone() for name, value in tensors.items()}
    return dataclasses.replace(experts, **clones)


def weight_bytes(experts: Experts) -> int:
    parts = (experts.w13, experts.w2, experts.w13_scale, experts.w2_scale)
    return sum(part.nbytes for part in parts if part is not None)
