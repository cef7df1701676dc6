"""`inspect`: counts from a layer's compiled code and launch geometry. They are not times."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels import Experts, Layer, Routing, reference, shapes, tiles
from moe_kernels.fp8 import cdiv
from moe_kernels.gpu import layer as launches
from moe_kernels.gpu import sort
from moe_kernels.gpu.hopper.ring import SIDE_ROWS
from moe_plugin.adapter.rivals import triton_launches

from . import machine_code, offline
from .tables import table

TOKENS = (1, 16, 4096, 16384)
KERNEL_COLUMNS = {
    "fit a multiprocessor": "resident",
    "warps": "warps",
    "registers": "registers",
    "spilled bytes": "stack",
    "shared bytes": "shared",
    "before a wide load": "before_first_copy",
    "before an item's": "before_items_copy",
    "in the loop": "loop",
    "of those, products": "loop_products",
}
LAYER_COLUMNS = (
    *("rows computed ÷ needed", "routing rounds", "MB through memory", "of those, outputs"),
    *("MB more if no token stays in L2", "MB taken to stay in L2"),
)


class Contender(NamedTuple):
    """A way to compute a layer, and what the counts need to know of it.

    Attributes:
        heights: The rows of a token tile and of its tail, for each of the two products.
        inner_bytes: What it writes for each value of the intermediate.
        stores_outputs: Each expert's output goes to memory, for a later launch to add up.
        chunk: The tokens that it takes at a time.
        cached: The bytes that must stay in L2 for those outputs not to.
    """

    name: str
    launch: Callable[[], Any]
    heights: tuple[tuple[int, int], tuple[int, int]]
    inner_bytes: int
    stores_outputs: bool = True
    chunk: int | None = None
    cached: int | None = None


def inspect(described: Sequence[Layer], token_counts: Sequence[int]) -> str:
    """Two tables for an H100: one row for each kernel, and one for each contender's whole layer."""
    launched: Counter[tuple[Any, int]] = Counter()
    offline.compile_instead_of_running(lambda k, grid: launched.update([(k, math.prod(grid))]))
    kernels, layers = [], []
    for layer in described:
        routing, experts = offline.layer_of(layer)
        for tokens in token_counts:
            for who in _contenders(layer, routing, experts, tokens):
                launched.clear()
                who.launch()
                place, routers = (layer.name, tokens, who.name), None
                for (kernel, programs), times in launched.items():
                    facts = machine_code.describe(kernel)
                    numbers = (facts[key] for key in KERNEL_COLUMNS.values())
                    kernels.append((*place, kernel.name, times, programs, *numbers))
                    if kernel.name in ("prepare_kernel", "list_experts_kernel"):
                        routers = facts["resident"] * tiles.H100.sms
                layers.append((*place, *_count(who, layer, experts, tokens, routers)))
    names = ("shape", "tokens", "whose")
    return "\n\n".join(
        [
            *table((*names, "kernel", "launches", "programs", *KERNEL_COLUMNS), kernels),
            *table((*names, *LAYER_COLUMNS), layers),
        ]
    )


def _contenders(
    layer: Layer, routing: Routing, experts: Experts, tokens: int
) -> Iterator[Contender]:
    x = offline.empty(tokens, layer.hidden, dtype=layer.input_dtype)
    logits = offline.empty(tokens, layer.num_experts, dtype=layer.input_dtype)
    width = layer.operand_dtype.itemsize
    for name, plan in _plans(layer, tokens).items():
        tuned = replace(experts, tuning=tiles.dump_tuning([(tokens, tokens, plan)]))
        launch = partial(launches.fused_moe, x, logits, routing, tuned)
        heights = (plan.gate_up.tokens, plan.gate_up.tail), (plan.down.tokens, plan.down.tail)
        if plan.specialized:
            height = max(plan.gate_up.tokens, 8) if plan.path == "decode" else SIDE_ROWS.value
            heights = (height, 0), (height, 0)
        if plan.path == "decode":
            yield Contender(name, launch, heights, 4, stores_outputs=False)
        elif plan.path == "chunked":
            cached = tiles.chunk_bytes(layer, min(plan.chunk, tokens), plan.down.rows)
            yield Contender(name, launch, heights, width, False, plan.chunk, cached)
        else:
            yield Contender(name, launch, heights, 0 if plan.path == "fused" else width)
    if layer.weight_format.bits >= 8 and layer.gated:  # it has other kernels for the rest
        config = triton_launches.default_tiles(experts, layer.top_k, tokens)
        theirs = partial(triton_launches.launch, x, experts, layer.top_k, config)
        tile = (config["BLOCK_SIZE_M"], 0)
        yield Contender("vLLM", theirs, (tile, tile), 2 * x.itemsize + width)


def _plans(layer: Layer, tokens: int) -> dict[str, tiles.Plan]:
    """The rule's plan, and the first of each other kind that the tuner would try."""
    rule, *others = tiles.candidates(layer, tokens, tiles.H100)
    kinds: dict[str, Callable[[tiles.Plan], bool]] = {
        "Triton, paired": lambda plan: (
            plan.path == rule.path == "batch"
            and min(plan.gate_up.occupancy, plan.down.occupancy) > rule.gate_up.occupancy
        ),
        "Triton, fused": lambda plan: plan.path == "fused",
        "Triton, chunked": lambda plan: plan.path == "chunked",
        "Gluon": lambda plan: plan.specialized,
    }
    found = {name: next(filter(fits, others), None) for name, fits in kinds.items()}
    return {"Triton": rule} | {name: plan for name, plan in found.items() if plan}


def _count(
    who: Contender, layer: Layer, experts: Experts, tokens: int, routers: int | None
) -> tuple[Any, ...]:
    """`LAYER_COLUMNS`, for one draw of uniform routing. `routers` programs can route at once.

    A chunk reads its experts' weights once, and what one launch hands to the next is written once
    and read once.
    """
    logits = shapes.Inputs("cpu").logits(tokens, layer.num_experts)
    chunks = reference.grouped_topk(logits, layer.routing)[1].split(who.chunk or tokens)
    counts = [ids.flatten().bincount(minlength=layer.num_experts) for ids in chunks]
    rows = torch.stack(counts)[:, : layer.num_held]
    pairs, size, width = int(rows.sum()), layer.input_dtype.itemsize, layer.operand_dtype.itemsize

    gate_up, down = (_rows_computed(rows, *heights) for heights in who.heights)
    computed = ((1 + layer.gated) * gate_up + down) / (2 + layer.gated)
    weights = int(rows.count_nonzero()) * experts.nbytes / layer.num_held
    handed = tokens * layer.hidden * experts.fp8_activations
    handed += pairs * layer.intermediate * who.inner_bytes
    outputs = 2 * pairs * layer.hidden * size * who.stores_outputs
    total = weights + 2 * tokens * layer.hidden * size + 2 * handed + outputs
    # Each of a token's experts reads its row, and they may do so far apart in time.
    rereads = max(pairs - tokens, 0) * layer.hidden * width
    rounds = routers and sum(_routing_rounds(len(ids), routers) for ids in chunks)
    megabytes = (n if n is None else n / 1e6 for n in (total, outputs, rereads, who.cached))
    return f"{computed / max(pairs, 1):.2f}", rounds, *megabytes


def _rows_computed(rows: Tensor, height: int, tail: int) -> int:
    left = rows % height
    last = torch.where(left <= tail, tail, height) * (left > 0)
    return int((rows - left + last).sum())


def _routing_rounds(tokens: int, routers: int) -> int:
    """A program's rounds, times the turns that the programs take if they do not all fit at once."""
    rounds = sort.routing_rounds(tokens)
    return rounds * cdiv(cdiv(tokens, rounds * sort.WARPS), routers)
