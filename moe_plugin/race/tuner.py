"""Tuning one layer: race vLLM, sweep the tiles in the time left, and decide who serves."""

import argparse
import functools
import itertools
import logging
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_kernels import Layer, tiles
from moe_plugin import settings
from moe_plugin.race import store, timing
from moe_plugin.race.journal import Journal, Result, WorkerError, supervise
from moe_plugin.race.spec import model_spec
from moe_plugin.race.sweep import NOISE, sweep
from moe_plugin.race.workload import Case, Workload

# In the order of the sweep, so that a short budget still covers decode, batches and prefill.
TOKENS = (1, 64, 4096, 16, 256, 1024, 4, 8, 2, 32, 128, 512, 2048, 8192, 16384)
MOST_TOKENS = 2**30
SWEEP_SHARE = 0.85  # of the budget; by then no more candidates are begun
CONTENDERS = {
    "ours": "our kernels",
    "auto": "vLLM's default experts",
    "triton": "vLLM's Triton experts",
}


class TuneError(RuntimeError):
    """The measurements allow no decision. The message is one line."""


@dataclass(frozen=True)
class Point:
    """Microseconds at one token count. `plan` is None where the rule's stands."""

    tokens: int
    rule_us: float
    tuned_us: float
    triton_us: float | None
    default_us: float
    plan: tiles.Plan | None = None

    @property
    def served_us(self) -> float:
        """vLLM's Triton experts serve where they win by more than noise."""
        wins = self.triton_us is not None and self.triton_us < (1 - NOISE) * self.tuned_us
        return self.triton_us if wins and self.triton_us else self.tuned_us


def tune_model(arguments: argparse.Namespace, device: torch.device) -> int:
    ranks, whole_experts = arguments.tensor_parallel_size, arguments.enable_expert_parallel
    layer = model_spec(arguments.model, ranks, whole_experts, arguments.format)
    try:
        tune(layer, device, arguments.seconds)
    except (TuneError, WorkerError) as error:
        print(f"moe-plugin: nothing was saved: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def tune(
    layer: Layer, device: torch.device, seconds: float, counts: Sequence[int] = TOKENS
) -> Result:
    """Measure, print the gains and save the file. Returns what was saved, in short."""
    start, shape = time.time(), layer
    store.folder().mkdir(parents=True, exist_ok=True)  # fail now, and not after the work
    print(
        f"{layer.name} on {store.device_name(device)}: {layer.label}, {layer.num_held} of "
        f"{shape.num_experts} experts, hidden {shape.hidden}, shard {shape.intermediate}, "
        f"top-{shape.routing.top_k}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal")
        job = functools.partial(_measure, layer, device, counts, start + SWEEP_SHARE * seconds)
        supervise(job, path, start + seconds)
        journal = Journal(path)
    points = [_point(layer, tokens, journal) for tokens in sorted(counts)]
    tuned = decide(points)
    saved = store.save(
        tuned,
        device=device,
        measured=[{**vars(point), "plan": point.plan and repr(point.plan)} for point in points],
        format=layer.format,
        num_experts=shape.num_experts,
        num_local=layer.num_held,
        hidden=shape.hidden,
        intermediate=shape.intermediate,
        top_k=shape.routing.top_k,
    )
    sweeps = [result for key, result in journal.results.items() if key[0] == "sweep"]
    print(_summary(points, tuned, sweeps), f"Saved {saved}", sep="\n")
    return {"file": str(saved), "seconds": time.time() - start, "ours_faster": tuned.ours_faster}


def decide(points: Sequence[Point]) -> store.Tuned:
    """`points` are in ascending order. Each speaks for the token counts nearest to it."""
    ends = [_last_served(low.tokens, high.tokens) for low, high in itertools.pairwise(points)]
    spans = list(zip([1, *(end + 1 for end in ends)], [*ends, MOST_TOKENS], strict=True))
    plans = _runs(spans, [point.plan for point in points])
    losses = _runs(spans, [point.served_us < point.tuned_us for point in points])
    return store.Tuned(
        tiles.dump_tuning(plans) if plans else None,
        tuple((first, last) for first, last, _ in losses),
        _mean_ratio((point.served_us, point.default_us) for point in points) < 1 - NOISE,
    )


def _last_served(tokens: int, following: int) -> int:
    """A decode plan holds no more tokens than it was timed on."""
    return tokens if tokens <= tiles.DECODE_TOKENS else math.isqrt(tokens * following)


def _runs(spans: Sequence[tuple[int, int]], values: Sequence[Any]) -> list[tuple[int, int, Any]]:
    """Neighbouring spans with the same value joined, and those with none left out."""
    groups = itertools.groupby(zip(spans, values, strict=True), key=lambda pair: pair[1])
    joined = [(value, [span for span, _ in group]) for value, group in groups if value]
    return [(run[0][0], run[-1][1], value) for value, run in joined]


def _mean_ratio(pairs: Iterable[tuple[float, float]]) -> float:
    return statistics.geometric_mean(above / below for above, below in pairs)


def _measure(
    layer: Layer, device: torch.device, counts: Sequence[int], deadline: float, journal: Journal
) -> None:
    settings.set_defaults(settings.LOOPBACK | settings.NO_TELEMETRY)
    from rich.progress import track

    from moe_plugin.adapter.vllm_layer import VllmLayer

    logging.getLogger("vllm").setLevel(logging.ERROR)  # its advice would break up the progress bar
    workload = Workload(layer, device)
    cases = [Case(workload, tokens) for tokens in counts]
    peer = functools.cache(functools.partial(VllmLayer, workload))

    def race(name: str, case: Case) -> Result:
        if name == "ours":
            return case.measure(workload.ours(), ours=True)
        return peer(name).measure(case)

    timing.compile_together(functools.partial(workload.ours(), case.batches[0]) for case in cases)
    for name, case in track(list(itertools.product(CONTENDERS, cases)), "Racing vLLM  "):
        journal.attempt((name, case.tokens), functools.partial(race, name, case), name, hang=0)
    for case in track(cases, "Trying tiles "):
        if time.time() < deadline:
            sweep(case, journal, deadline)


def _point(layer: Layer, tokens: int, journal: Journal) -> Point:
    results = {name: journal.results.get((name, tokens), {}) for name in CONTENDERS}
    for name in ("ours", "auto"):
        if "us" not in (result := results[name]):
            reason = result.get("error") or result.get("skipped") or "out of time; raise --seconds"
            raise TuneError(f"{CONTENDERS[name]} could not be timed on {tokens} tokens: {reason}")
    swept = journal.results.get(("sweep", layer.label, layer.name, tokens), {})
    rule_us: float = swept.get("rule_us") or results["ours"]["us"]
    return Point(
        tokens,
        rule_us,
        swept.get("tuned_us", rule_us),
        results["triton"].get("us"),
        results["auto"]["us"],
        tiles.load_tuning(swept["tuning"])[0][2] if swept.get("tuning") else None,
    )


def _summary(points: Sequence[Point], tuned: store.Tuned, sweeps: Sequence[Result]) -> str:
    row = "{:>6} {:>10} {:>10} {:>6} {:>12} {:>13}".format
    lines = [row("tokens", "untuned µs", "tuned µs", "gain", "vLLM Triton", "vLLM default")]
    for point in points:
        times = (point.rule_us, point.tuned_us, point.triton_us, point.default_us)
        rule, best, *peers = ("-" if us is None else f"{us:.1f}" for us in times)
        lines.append(
            row(point.tokens, rule, best, f"{point.rule_us / point.tuned_us:.2f}×", *peers)
        )
    gain = _mean_ratio((point.rule_us, point.tuned_us) for point in points)
    lead = _mean_ratio((point.default_us, point.served_us) for point in points)
    lines.append(f"Tuning gains {gain:.2f}×. That is {lead:.2f}× the speed of vLLM's default.")
    if len(sweeps) < len(points):
        lines.append(f"Time ran out after {len(sweeps)} token counts. Raise --seconds for all.")
    if rejected := sum(len(result.get("rejected", ())) for result in sweeps):
        lines.append(f"{rejected} candidates failed or gave a wrong result, and were left out.")
    if not tuned.ours_faster:
        lines.append("vLLM's default experts will serve this layer.")
    for first, last in tuned.vllm_triton_faster if tuned.ours_faster else ():
        span = f"{first} tokens and more" if last == MOST_TOKENS else f"{first} to {last} tokens"
        lines.append(f"vLLM's Triton experts will serve {span}.")
    return "\n".join(lines)
