"""What a plan for the GPU kernels is, and its JSON form. `tiles.py` chooses among plans."""

import dataclasses
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass

from moe_kernels.constant import Constant

PATHS = ("decode", "batch", "fused", "chunked")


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
