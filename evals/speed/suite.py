"""Which cells a run measures."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from moe_kernels import Layer, Routing, fp8, tiles
from moe_plugin.race.workload import SKEWS

from ..errors import EvalError
from . import shapes
from .shapes import HELD_OUT, KNOWN
from .shared_expert import OVERLAPPED_TOKENS, WIDTHS

CPU_SHAPES = ("granite-1b", "qwen3-30b-a3b", "deepseek-v3-tp8")
CPU_TOKENS = (1, 4, 16, 64, 512, 2048)
OTHER_FORMATS = (
    "fp8_block64",
    "fp8_block32",
    "fp8_channel",
    "fp8_tensor",
    "fp8_tensor+static",
    "bf16",
    "fp16",
    "fp8_block+clamp",
    "bf16+gelu",
)
OTHER_SHAPE = "qwen3-30b-a3b"
OTHER_TOKENS = (1, 16, 256, 4096)
OPS = ("layer", "shared", "routing")  # "shared" is the layer with the shared expert beside it
TOY_TOKENS = (1, 20)


@dataclass(frozen=True)
class Job:
    """One layer's cells. With `tuned`, the rule's tiles are also compared with a sweep's."""

    layer: Layer
    tokens: Sequence[int] = shapes.TOKENS
    ops: Sequence[str] = OPS
    draws: Sequence[str] = tuple(SKEWS)
    peers: Sequence[str] | None = None  # all that apply
    tuned: bool = False
    native: bool = False  # on the native CPU kernels, beside the CPU's peers

    def cells(self) -> list[tuple[str, str, int]]:
        """(op, draw, tokens). Skew says little about routing alone, or about a few tokens."""
        return [
            (op, draw, tokens)
            for op in self.ops
            for tokens in self.tokens
            for draw in (self.draws if op == "layer" else self.draws[:1])
            if draw == self.draws[0] or tokens > tiles.DECODE_TOKENS
            if op != "shared" or (self.shared_width and tokens <= OVERLAPPED_TOKENS)
        ]

    @property
    def shared_width(self) -> int:
        """Zero if the layer has no shared expert that the benchmark knows of."""
        known = WIDTHS.get(self.layer.name.removeprefix("toy-"), 0)
        return known if self.layer.label == "fp8_block" else 0


def standard() -> list[Job]:
    return [Job(layer) for layer in shapes.SHAPES.values()]


def on_cpu() -> list[Job]:
    formats = ("fp8_block", "bf16")
    layers = [KNOWN[name].labelled(format) for format in formats for name in CPU_SHAPES]
    layers += [KNOWN["qwen3-30b-a3b"].labelled(format) for format in ("int4_g32", "int4_g128")]
    return [Job(layer) for layer in (*layers, KNOWN["gpt-oss-20b"])]


def native(job: Job) -> Job:
    """A job as a CPU runs it. What was left at the GPU's default gets the CPU's."""
    return dataclasses.replace(
        job,
        tokens=CPU_TOKENS if job.tokens == shapes.TOKENS else job.tokens,
        ops=["layer"] if job.ops == OPS else job.ops,
        draws=["uniform"] if job.draws == tuple(SKEWS) else job.draws,
        native=True,
    )


def other_formats() -> list[Job]:
    described = [KNOWN[OTHER_SHAPE].labelled(name) for name in OTHER_FORMATS]
    return [Job(layer, OTHER_TOKENS, ["layer"], ["uniform"]) for layer in described]


def longest() -> list[Job]:
    """Shows whether time and memory still grow with the tokens, and no faster."""
    layer = KNOWN[OTHER_SHAPE]
    return [Job(layer, [4 * shapes.TOKENS[-1]], ["layer"], ["uniform"], ["vllm-triton"])]


def held_out() -> list[Job]:
    return [Job(layer, ops=(), tuned=True) for layer in HELD_OUT.values()]


def named_layer(text: str) -> Layer:
    """A known name, or `experts,hidden,shard,top_k[,local experts]` with softmax routing."""
    if text in KNOWN:
        return KNOWN[text]
    parts = text.split(",")
    if len(parts) not in (4, 5) or not all(part.isdecimal() and int(part) for part in parts):
        raise EvalError(
            f"the shape is {text!r}; it needs experts,hidden,shard,top_k[,local experts] "
            f"or one of {', '.join(KNOWN)}"
        )
    count, hidden, inner, top_k, local = [*map(int, parts), 0][:5]
    if local > count:
        raise EvalError(f"the shape {text} has more local experts than experts")
    return Layer(count, hidden, inner, Routing(top_k), num_local=local or None, name=text)


def toy(job: Job) -> Job:
    """The same kind of layer, small enough for Triton's interpreter."""
    shape, routing = job.layer, job.layer.routing
    groups = min(routing.num_expert_group, 4)
    routing = dataclasses.replace(
        routing,
        top_k=min(routing.top_k, 2),
        num_expert_group=groups,
        topk_group=fp8.cdiv(groups, 2),
    )
    tokens = [tokens for tokens in job.tokens if tokens <= 64]
    if job.tokens in (shapes.TOKENS, OTHER_TOKENS) or not tokens:
        tokens = list(TOY_TOKENS)
    layer = dataclasses.replace(
        job.layer,
        name=f"toy-{shape.name}",
        num_experts=4 * max(groups, 2),
        hidden=128,
        intermediate=128,
        routing=routing,
        num_local=shape.num_local and 4,
    )
    return dataclasses.replace(job, layer=layer, tokens=tokens)
