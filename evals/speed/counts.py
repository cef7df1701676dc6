"""`inspect`: counts from a layer's compiled code and launch geometry. They are not times."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from moe_kernels import Experts, Layer, reference, shapes, tiles
from moe_kernels.fp8 import E4M3, cdiv
from moe_kernels.gpu import layer as launches
from moe_kernels.gpu import sort
from moe_kernels.gpu.hopper.ring import SIDE_ROWS
from moe_plugin.race.workload import weight_bytes

from . import machine_code, offline
from .tables import table

TOKENS = (1, 16, 4096, 16384)
KERNEL_COLUMNS = {
    "warps": "warps",
    "registers": "registers",
    "spilled bytes": "stack",
    "shared bytes": "shared",
    "before a wide load": "before_first_copy",
    "in the loop": "loop",
    "of those, products": "loop_products",
}
LAYER_COLUMNS = ("rows computed ÷ needed", "routing rounds", "MB through memory", "MB of outputs")


def inspect(described: Sequence[Layer], token_counts: Sequence[int]) -> str:
    """Two tables for an H100: one row for each launch, and one for each contender's whole layer."""
    launched: list[tuple[Any, Any]] = []
    offline.compile_instead_of_running(lambda *launch: launched.append(launch))
    kernels, layers = [], []
    for layer in described:
        for tokens in token_counts:
            for who, launch, counts in _contenders(layer, tokens):
                launched.clear()
                launch()
                layers.append((layer.name, tokens, who, *counts))
                for kernel, grid in launched:
                    facts = machine_code.describe(kernel)
                    numbers = (facts[key] for key in KERNEL_COLUMNS.values())
                    kernels.append(
                        (layer.name, tokens, who, kernel.name, math.prod(grid), *numbers)
                    )
    place = ("shape", "tokens", "whose")
    return "\n\n".join(
        [
            *table((*place, "kernel", "programs", *KERNEL_COLUMNS), kernels),
            *table((*place, *LAYER_COLUMNS), layers),
        ]
    )


def _contenders(
    layer: Layer, tokens: int
) -> Iterator[tuple[str, Callable[[], Any], tuple[Any, ...]]]:
    routing, experts = offline.layer_of(layer)
    dtype = shapes.FLOAT_FORMATS.get(layer.format, torch.bfloat16)
    x = offline.empty(tokens, experts.hidden, dtype=dtype)
    logits = offline.empty(tokens, layer.num_experts, dtype=dtype)
    rows = _rows_by_expert(layer, tokens)
    pairs, width = int(rows.sum()), experts.w2.itemsize

    def counts(
        tile_rows: int, rounds: int | None, inner_bytes: int, stores: bool
    ) -> tuple[Any, ...]:
        """Weights count once, and whatever a launch hands to the next is written and read once."""
        outputs = 2 * pairs * experts.hidden * x.itemsize * stores
        handed = x.numel() * experts.fp8_activations + pairs * experts.intermediate * inner_bytes
        weights = int(rows.count_nonzero()) * weight_bytes(experts) / experts.num_local
        computed = int((-(-rows // tile_rows)).sum()) * tile_rows
        total = weights + 2 * x.nbytes + 2 * handed + outputs
        return f"{computed / max(pairs, 1):.2f}", rounds, total / 1e6, outputs / 1e6

    tunings = {"Triton": None, "Gluon": tiles.specialized_tuning(layer, tiles.H100)}
    for who, tuning in tunings.items():
        plan = tiles.choose(layer, tokens, tiles.H100, tuning)
        if who == "Gluon" and not plan.specialized:
            continue
        if plan.path == "decode":
            found = counts(max(plan.gate_up.tokens, 8 * plan.specialized), 1, 4, stores=False)
        else:
            tile_rows = SIDE_ROWS.value if plan.specialized else plan.gate_up.tokens
            found = counts(tile_rows, sort.routing_rounds(tokens), width, stores=True)
        tuned = replace(experts, tuning=tuning)
        yield who, lambda tuned=tuned: launches.fused_moe(x, logits, routing, tuned), found  # type: ignore[misc]
    config = _vllm_tiles(experts, routing.top_k, tokens)
    found = counts(config["BLOCK_SIZE_M"], None, 2 * x.itemsize + width, stores=True)
    yield "vLLM", lambda: _launch_vllm(x, experts, routing.top_k, config), found


def _rows_by_expert(layer: Layer, tokens: int) -> Tensor:
    """One draw of uniform routing."""
    inputs = shapes.Inputs("cpu")
    logits = inputs.logits(tokens, layer.num_experts)
    ids = reference.grouped_topk(logits, layer.routing)[1]
    return ids.flatten().bincount(minlength=layer.num_experts)[: layer.num_held]


def _vllm_tiles(experts: Experts, top_k: int, tokens: int) -> dict[str, int]:
    """Its default rule's. On a GPU for which it ships tuned tiles it uses those."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_default_config

    sizes = (experts.num_local, experts.intermediate, experts.hidden, top_k)
    block = experts.block_shape and list(experts.block_shape)
    return get_default_config(
        tokens, *sizes, "fp8_w8a8" if experts.fp8_activations else None, block
    )


def _launch_vllm(x: Tensor, experts: Experts, top_k: int, config: dict[str, int]) -> None:
    """Its two Triton products. The launches between them are not Triton's."""
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

    pairs, tile = len(x) * top_k, config["BLOCK_SIZE_M"]
    padded = pairs + experts.num_local * (tile - 1)
    order, owners, total = (
        offline.empty(n, dtype=torch.int32) for n in (padded, cdiv(padded, tile), 1)
    )
    for name, rows, repeats in (("w13", len(x), top_k), ("w2", pairs, 1)):
        w, w_scale = getattr(experts, name), getattr(experts, f"{name}_scale")
        scale = (
            offline.empty(rows, cdiv(w.shape[2], experts.group))
            if experts.fp8_activations
            else None
        )
        weights = offline.empty(len(x), top_k) if name == "w2" else None
        invoke_fused_moe_triton_kernel(
            offline.empty(rows, w.shape[2], dtype=w.dtype),
            *(w, offline.empty(len(x), top_k, w.shape[1], dtype=x.dtype), scale, w_scale, weights),
            *(order, owners, total, weights is not None, repeats, config),
            tl.float16 if x.dtype == torch.float16 else tl.bfloat16,
            *(w.dtype == E4M3, False, False, False, False),
            experts.block_shape and list(experts.block_shape),
        )
