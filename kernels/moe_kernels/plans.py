"""What a plan for the GPU kernels is, what it needs, and its JSON form. `tiles.py` chooses one."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from moe_kernels.config import MAX_EXPERTS, MAX_TOP_K
from moe_kernels.constant import Constant
from moe_kernels.formats import Format
from moe_kernels.layer import Layer

PATHS = ("decode", "batch", "fused", "chunked")
DECODE_TOKENS = 16  # the decode path's token axis, which it folds when there are fewer
MMA_ROWS = 64  # Hopper's matrix instruction takes this many rows per four warps
_MAX_FUSED = 512  # the widest intermediate that may stay on chip


@dataclass(frozen=True)
class Tile(Constant):
    """How one of the two products is cut up.

    Attributes:
        tokens: Tokens that a program handles at once.
        rows: Weight rows that it multiplies them by, gate and up rows together.
        warps: Warps per program.
        stages: Depth of the pipeline of asynchronous copies.
        occupancy: Programs launched per multiprocessor.
        tail: If no more than this many of an expert's tokens are left for its last tile, that tile
            computes this many and not `tokens`. Zero turns that off.
    """

    tokens: int
    rows: int
    warps: int
    stages: int
    occupancy: int
    tail: int = 0


@dataclass(frozen=True)
class Plan:
    """Which kernels compute a call, and with which tiles.

    Attributes:
        path: "decode" takes up to 16 tokens, with no sort. The others sort the tokens by expert.
            "batch" then has one launch for each product. "fused" has one for both, and keeps the
            intermediate on chip. "chunked" runs the down product and the combine on `chunk` tokens
            and `down.rows` columns at a time, so that the experts' outputs can stay in L2.
        prefetch: Decode asks L2 for weights before the launch that reads them.
        specialized: Hopper's Gluon kernels compute the products of "decode" or "batch". They have
            their own tiles, and leave these for tensors that they do not take.
    """

    path: str
    gate_up: Tile
    down: Tile
    prefetch: bool = False
    specialized: bool = False
    chunk: int = 0


def dump_tuning(ranges: Iterable[tuple[int, int, Plan]]) -> str:
    """`Experts.tuning` for (first token count, last token count, plan) triples. It is JSON."""
    return json.dumps(
        [{"tokens": [first, last], **dataclasses.asdict(plan)} for first, last, plan in ranges]
    )


@functools.lru_cache(maxsize=256)
def load_tuning(tuning: str) -> tuple[tuple[int, int, Plan], ...]:
    """The inverse of `dump_tuning`. Raises ValueError for anything else."""
    try:
        ranges = []
        for entry in json.loads(tuning):
            first, last = entry.pop("tokens")
            plan = Plan(**entry | {name: Tile(**entry[name]) for name in ("gate_up", "down")})
            counts = [("first", first), ("last", last), ("chunk", plan.chunk)]
            for name, count in (*counts, *plan.gate_up.items(), *plan.down.items()):
                least = 0 if name in ("chunk", "tail") else 1
                if type(count) is not int or count < least:
                    raise ValueError(f"{name} is {count!r}, not an integer of at least {least}")
            flags = (plan.prefetch, plan.specialized)
            if plan.path not in PATHS or not all(type(flag) is bool for flag in flags):
                raise ValueError(f"no such plan: {plan}")
            ranges.append((first, last, plan))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"tuning is not what tiles.dump_tuning writes: {error!r}") from error
    return tuple(ranges)


def step_columns(format: Format, operand_dtype: torch.dtype, group: int) -> int:
    """The columns that a product takes in one step: `Experts.group`, or more of packed weights.

    A group of those is only 32 bytes of a row. In bf16 it has no scale, so a step can take two.
    """
    return 2 * group if format.bits < 8 and operand_dtype == torch.bfloat16 else group


def step_of(layer: Layer) -> int:
    return step_columns(layer.weight_format, layer.operand_dtype, layer.group)


def can_decode(layer: Layer) -> bool:
    """Decode orders its sums by the whole batch's experts, which it holds in registers.

    It adds up the weights of an expert that a token names twice, so they must multiply outputs.
    """
    if layer.weights_on_input and layer.top_k > 1:
        return False
    fits = layer.num_experts <= MAX_EXPERTS and layer.top_k <= MAX_TOP_K
    return fits and not layer.batch_invariant and not layer.batched


def can_fuse(layer: Layer) -> bool:
    return not layer.batched and layer.intermediate <= _MAX_FUSED and step_of(layer) >= MMA_ROWS


def lacking(plan: Plan, layer: Layer, tokens: int) -> str | None:
    """What `plan` lacks to compute the right result, if anything."""
    for tile in (plan.gate_up, plan.down):
        if any(size & (size - 1) for size in (tile.tokens, tile.rows, tile.warps, tile.tail)):
            return "powers of two for tokens, rows, warps and tail"
        if tile.tail and not 16 <= tile.tail < tile.tokens:
            return "a tail of at least 16 tokens, and fewer than its tile's"
        if tile.rows < MMA_ROWS:
            return f"at least {MMA_ROWS} rows"
    if bool(plan.chunk) != (plan.path == "chunked") or plan.chunk % 16:
        return "a chunk that 16 divides on the chunked path, and none on any other"
    if plan.specialized and plan.path not in ("decode", "batch"):
        return "the decode or the batch path for the Gluon kernels"
    if plan.path == "chunked" and (layer.batched or layer.hidden % plan.down.rows):
        return "another path for this layer"
    if plan.path == "fused":
        if not can_fuse(layer):
            return "another path for this layer"
        if (plan.gate_up.rows, plan.gate_up.tokens) != (2 * step_of(layer), plan.down.tokens):
            return f"{2 * step_of(layer)} gate and up rows, and as many tokens in both products"
    if plan.path == "decode":
        if not can_decode(layer):
            return "the batch path for this layer"
        if not max(tokens, 4) <= plan.gate_up.tokens <= plan.down.tokens == DECODE_TOKENS:
            return f"{max(tokens, 4)} to 16 tokens in gate_up, and 16 in down"
    elif plan.prefetch:
        return "the decode path to prefetch"
    elif min(plan.gate_up.tokens, plan.down.tokens) < 16:
        return "at least 16 tokens per tile"
    elif plan.gate_up.rows < 2 * step_of(layer):
        return f"at least {2 * step_of(layer)} gate and up rows, to quantize whole groups"
    return None
