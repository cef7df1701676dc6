"""From times at a few token counts to who serves at every token count."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

MARGIN = 0.03  # a smaller difference counts as noise
MOST_TOKENS = 2**30
OURS, VLLM = "moe-plugin", "vllm"

Ranges = tuple[tuple[int, int], ...]  # each is a first and a last token count
EVERY_COUNT: Ranges = ((0, MOST_TOKENS),)


@dataclass(frozen=True)
class Point:
    """Microseconds at one token count, and whether ours won there."""

    tokens: int
    ours_us: float
    vllm_us: float
    won: bool


@dataclass(frozen=True)
class Span:
    """Who serves from `first` to `last` tokens. The times are from one count among those."""

    first: int
    last: int
    ours_us: float
    vllm_us: float
    ours: bool

    def as_status(self) -> dict[str, Any]:
        return {
            "tokens": [self.first, self.last],
            "ours_us": round(self.ours_us, 1),
            "vllm_us": round(self.vllm_us, 1),
            "serves": OURS if self.ours else VLLM,
        }


Speed = tuple[Span, ...]  # in order and without gaps, from 1 token to the largest batch


def decide(points: Sequence[Point], max_tokens: int, *, one_kernel: bool = False) -> Speed:
    """`points` are in ascending order. The counts between two are ours only if we won at both.

    Args:
        one_kernel: One contender serves every count. It is ours only if we won at all of them.
    """
    if one_kernel and not all(point.won for point in points):
        points = [replace(point, won=False) for point in points]
    lasts = [
        high.tokens - 1 if high.won and not low.won else low.tokens
        for low, high in itertools.pairwise(points)
    ]
    firsts = [1, *(last + 1 for last in lasts)]
    return tuple(
        Span(first, last, point.ours_us, point.vllm_us, point.won)
        for first, last, point in zip(firsts, [*lasts, max_tokens], points, strict=True)
    )


def agree(speeds: Sequence[Speed]) -> Speed:
    """One result for several ranks: ours where all of them chose ours, at the slowest's times."""
    if not all(speeds):
        return ()
    lasts = sorted({span.last for speed in speeds for span in speed})
    agreed = []
    for first, last in zip([1, *(last + 1 for last in lasts)], lasts, strict=False):
        spans = [next((s for s in speed if last <= s.last), speed[-1]) for speed in speeds]
        times = max(span.ours_us for span in spans), max(span.vllm_us for span in spans)
        agreed.append(Span(first, last, *times, all(span.ours for span in spans)))
    return tuple(agreed)


def our_ranges(speed: Speed) -> Ranges:
    """The first range also takes an empty batch, and the last any batch beyond it."""
    return tuple(
        (
            run[0].first if run[0].first > 1 else 0,
            MOST_TOKENS if run[-1] is speed[-1] else run[-1].last,
        )
        for run in _runs(speed)
        if run[0].ours
    )


def within(ranges: Ranges, tokens: int) -> bool:
    for first, last in ranges:  # noqa: SIM110  (every layer asks at every step, and this is faster)
        if first <= tokens <= last:
            return True
    return False


def describe(speed: Speed) -> str:
    """Such as "1.6× vLLM at 1 to 16 tokens, vLLM's at 17 to 8192 tokens (ours 0.9×)"."""
    parts = []
    for run in _runs(speed):
        first, last = run[0].first, run[-1].last
        tokens = (
            f"{first} to {last} tokens" if first < last else f"{first} token{'s' * (first > 1)}"
        )
        ratio = f"{statistics.geometric_mean(s.vllm_us / s.ours_us for s in run):.2f}×"
        parts.append(
            f"{ratio} vLLM at {tokens}" if run[0].ours else f"vLLM's at {tokens} (ours {ratio})"
        )
    return ", ".join(parts)


def _runs(spans: Iterable[Span]) -> list[list[Span]]:
    return [list(run) for _, run in itertools.groupby(spans, key=lambda span: span.ours)]
