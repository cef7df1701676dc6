"""Our series on vLLM's `/metrics`."""

import math
from collections import deque
from typing import Any

from prometheus_client import Gauge

from moe_plugin import load

PLACE = ("data_parallel_rank", "rank", "layer")
FACTS = ("quantization", "router", "experts", "verdict")


def _gauge(name: str, meaning: str, labels: tuple[str, ...]) -> Gauge:
    return Gauge(f"moe_plugin_{name}", meaning, labels, multiprocess_mode="livemostrecent")


class StatusGauges:
    def __init__(self) -> None:
        meanings = {
            "expected_factor": "routed_scaling_factor in the config.",
            "measured_factor": "The factor the audit measured, or NaN.",
        }
        self.factors = {name: _gauge(name, meaning, PLACE) for name, meaning in meanings.items()}
        self.info = _gauge("layer_info", "1 for what is true of the layer now.", PLACE + FACTS)
        self.current: set[tuple[Any, ...]] = set()

    def update(self, ranks: list[dict[str, Any]]) -> None:
        rows = [rank | layer for rank in ranks for layer in rank["layers"]]
        for row in rows:
            for name, gauge in self.factors.items():
                value = math.nan if row[name] is None else row[name]
                gauge.labels(*(row[label] for label in PLACE)).set(value)
        current = {tuple(row[label] for label in PLACE + FACTS) for row in rows}
        for labels in sorted(self.current | current):  # several front ends cannot remove one
            self.info.labels(*labels).set(labels in current)
        self.current = current


class LoadGauges:
    """Three series for each layer. They describe recent tokens, as totals would hide a change."""

    def __init__(self, periods: int) -> None:
        """Recent means since the start of the oldest of `periods` periods."""
        meanings = {
            "recent_tokens": "Tokens that the layer has routed lately.",
            "expert_imbalance": "Of the recent tokens, the busiest expert's over the mean.",
            "idle_experts": "Experts that got none of the recent tokens.",
        }
        self.gauges = [_gauge(name, meaning, ("layer",)) for name, meaning in meanings.items()]
        self.starts: deque[dict[str, load.Layer]] = deque([{}], maxlen=periods)

    def update(self, layers: list[load.Layer], ends_period: bool = False) -> None:
        for layer in layers:
            values = _recent(layer, self.starts[0].get(layer["layer"]))
            for gauge, value in zip(self.gauges, values, strict=True):
                gauge.labels(layer["layer"]).set(value)
        if ends_period:
            self.starts.append({layer["layer"]: layer for layer in layers})


def _recent(now: load.Layer, before: load.Layer | None) -> tuple[float, float, float]:
    tokens, counts = now["tokens"], now["tokens_per_expert"]
    if counts is None:
        return math.nan, math.nan, math.nan
    if before and 0 < (before["tokens"] or 0) <= tokens:  # The total falls if ranks are removed.
        tokens -= before["tokens"]
        counts = [new - old for new, old in zip(counts, before["tokens_per_expert"], strict=True)]
    # With no traffic every expert is idle, which says nothing about the routing.
    return tokens, load.imbalance(counts), load.idle_experts(counts) if tokens else math.nan
