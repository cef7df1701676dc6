"""Tuning one layer: try other tiles for as long as there is time, then race vLLM with the best."""

import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path

import torch
from rich.progress import track

from moe_kernels import Layer, tiles
from moe_plugin.race import contest, speed, store, timing
from moe_plugin.race.journal import Journal, Result, supervise
from moe_plugin.race.sweep import sweep
from moe_plugin.race.workload import Case, Run, Workload

# In the order of the sweep, so that a short budget still covers decode, batches and prefill.
TOKENS = (1, 64, 4096, 16, 256, 1024, 4, 8, 2, 32, 128, 512, 2048, 8192, 16384)
GRAPH_TOKENS = 512  # by default, vLLM captures no larger batch in a CUDA graph
SWEEP_SHARE = 0.75  # of the budget; by then no more candidates are begun

Rival = Callable[[Workload], AbstractContextManager[Run]]  # gives vLLM's layer on the same weights


class TuneError(RuntimeError):
    """Nothing could be measured. The message is one line."""


def tune(
    layer: Layer, device: torch.device, rival: Rival, seconds: float, counts: Sequence[int] = TOKENS
) -> Result:
    """Measure, print the gains and save the tiles. Returns what was saved, in short."""
    start = time.time()
    store.folder().mkdir(parents=True, exist_ok=True)  # fail now, and not after the work
    print(
        f"{layer.name} on {store.device_name(device)}: {layer.label}, {layer.num_held} of "
        f"{layer.num_experts} experts, hidden {layer.hidden}, shard {layer.intermediate}, "
        f"top-{layer.top_k}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        path, deadline = Path(folder, "journal"), start + SWEEP_SHARE * seconds
        job = functools.partial(_measure, Workload(layer, device), rival, counts, deadline)
        supervise(job, path, start + seconds)
        journal = Journal(path)
    sweeps = _sweeps(journal)
    for tokens, result in sweeps.items():
        if "error" in result:
            raise TuneError(f"our kernels failed on {tokens} tokens: {result['error']}")
    if not sweeps:
        raise TuneError("out of time; raise --seconds")
    race = journal.results.get(("race",), {"error": "out of time"})
    measured = {"sweeps": [{"tokens": n, **result} for n, result in sweeps.items()], "race": race}
    beats_default = "speed" in race and all(span["ours"] for span in race["speed"])
    saved = store.save_tuning(layer, device, tuning_of(sweeps), measured, beats_default)
    print(_summary(sweeps, race, len(counts)), f"Saved {saved}", sep="\n")
    return {"file": str(saved), "seconds": time.time() - start}


def tuning_of(sweeps: dict[int, Result]) -> str | None:
    """Each token count's best plan, for the counts nearest to it. The counts are in order."""
    # A decode plan holds no more tokens than it was timed on.
    lasts = [
        low if low <= tiles.DECODE_TOKENS else math.isqrt(low * high)
        for low, high in itertools.pairwise(sweeps)
    ]
    ranges: list[tuple[int, int, tiles.Plan]] = []
    first = 1
    for result, last in zip(sweeps.values(), [*lasts, speed.MOST_TOKENS], strict=True):
        for timed, _, plan in tiles.load_tuning(result["tuning"]) if result["tuning"] else ():
            if ranges and ranges[-1][1:] == (first - 1, plan):
                first = ranges.pop()[0]
            ranges.append((first, timed if plan.path == "decode" else last, plan))
        first = last + 1
    return tiles.dump_tuning(ranges) if ranges else None


def _measure(
    workload: Workload, rival: Rival, counts: Sequence[int], deadline: float, journal: Journal
) -> None:
    workload.graph_tokens = GRAPH_TOKENS
    cases = [Case(workload, tokens) for tokens in counts]
    timing.compile_together(functools.partial(workload.ours(), case.batches[0]) for case in cases)
    for case in track(cases, "Trying tiles"):
        if time.time() < deadline:
            sweep(case, journal, deadline)
    if (sweeps := _sweeps(journal)) and not any("error" in each for each in sweeps.values()):
        print("Racing vLLM", flush=True)
        race = functools.partial(_race, workload, rival, tuning_of(sweeps), sorted(counts))
        journal.attempt(("race",), race, hang=0)


def _race(workload: Workload, rival: Rival, tuning: str | None, counts: list[int]) -> Result:
    with rival(workload) as vllm:

        def heat(tokens: int) -> contest.Heat:
            case = Case(workload, tokens)
            return contest.Heat(case.calls(workload.tuned(tuning)), case.calls(vllm), case.in_graph)

        course = contest.Course(
            workload.layer,
            workload.device,
            experts=heat,
            routing=None,
            includes_routing=True,
            max_tokens=counts[-1],
            graph_tokens=GRAPH_TOKENS,
        )
        return {"speed": [asdict(span) for span in contest.run(course, counts).experts]}


def _sweeps(journal: Journal) -> dict[int, Result]:
    found = {int(key[-1]): each for key, each in journal.results.items() if key[0] == "sweep"}
    return dict(sorted(found.items()))


def _summary(sweeps: dict[int, Result], race: Result, wanted: int) -> str:
    row = "{:>6} {:>10} {:>10} {:>6}".format
    gains = {tokens: each["rule_us"] / each["tuned_us"] for tokens, each in sweeps.items()}
    lines = [row("tokens", "untuned µs", "tuned µs", "gain")]
    for tokens, each in sweeps.items():
        times = (f"{each[name]:.1f}" for name in ("rule_us", "tuned_us"))
        lines.append(row(tokens, *times, f"{gains[tokens]:.2f}×"))
    lines.append(f"Tuning gains {statistics.geometric_mean(gains.values()):.2f}×.")
    if len(sweeps) < wanted:
        lines.append(f"Time ran out after {len(sweeps)} token counts. Raise --seconds for all.")
    if rejected := sum(len(each["rejected"]) for each in sweeps.values()):
        lines.append(f"{rejected} candidates failed or gave a wrong result, and were left out.")
    if "speed" in race:
        spans = tuple(speed.Span(**span) for span in race["speed"])
        lines.append(f"Against vLLM's default on this GPU alone: {speed.describe(spans)}.")
    else:
        lines.append(f"vLLM was not raced here: {race.get('error') or race.get('skipped')}.")
    lines.append("The next start races vLLM with these tiles, as that server runs the layer.")
    return "\n".join(lines)
