"""Expert load: adding up the ranks' counts, and the figures that sum up a layer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Layer = dict[str, Any]


class NotCounting(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "expert load is not being counted. Start vLLM with MOE_PLUGIN_LOAD=1 on every node, "
            "and with a MOE_PLUGIN_MODE other than off."
        )


def merge(workers: Sequence[list[Layer] | None]) -> dict[str, list[Layer]]:
    """The body of `GET /v1/moe/load`, from each worker's report."""
    parts = defaultdict(list)
    for report in workers or [None]:
        if report is None:
            raise NotCounting
        for part in report:
            parts[part["layer"]].append(part)
    return {"layers": [_merge_layer(name, parts[name]) for name in parts]}


def imbalance(counts: Sequence[int]) -> float:
    """The busiest expert's tokens over the mean: 1 if all are equal, and NaN with no tokens."""
    return max(counts) * len(counts) / sum(counts) if any(counts) else math.nan


def idle_experts(counts: Sequence[int]) -> int:
    return counts.count(0)


def _merge_layer(name: str, parts: list[Layer]) -> Layer:
    reason = next((part["not_counted"] for part in parts if "not_counted" in part), None)
    if reason is None:
        tokens = sum(part["tokens"] for part in parts)
        counts = list(map(sum, zip(*(part["tokens_per_expert"] for part in parts), strict=True)))
        # The tokens come from vLLM's batches and the counts from the routers, so this is a check.
        expected = tokens * parts[0]["top_k"]
        if sum(counts) == expected:
            return {"layer": name, "tokens": tokens, "tokens_per_expert": counts}
        reason = f"its {tokens} tokens made {expected} choices, and {sum(counts)} were seen"
    return {"layer": name, "tokens": None, "tokens_per_expert": None, "not_counted": reason}
