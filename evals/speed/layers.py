"""The worker that measures jobs: each cell's contenders side by side, then the sweep if asked."""

import functools
import gc
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch

from moe_kernels import KernelMismatch, tiles
from moe_plugin.race import timing
from moe_plugin.race.journal import Journal, Result, Unavailable
from moe_plugin.race.sweep import sweep
from moe_plugin.race.workload import Case, Run, Workload

from . import floor, peers
from .results import GLUON
from .shared_expert import SharedCase
from .suite import Job


def measure(
    jobs: Sequence[Job], device: torch.device, save: Callable[[Journal], object], journal: Journal
) -> None:
    """`save` is called whenever there is a new cell."""
    for name, ceiling in floor.CEILINGS.items():
        journal.attempt(("ceiling", name), partial(_rate, ceiling, device, jobs[0].native))
    for job in jobs:
        print(f"Measuring {job.layer.name}, {job.layer.label}", flush=True)
        _run(job, Workload(job.layer, device, native=job.native), journal, save)
        gc.collect()  # a workload and its peers refer to each other, and hold gigabytes


def rehearse(job: Job, device: torch.device, journal: Journal) -> None:
    """Run everything once and keep no figure, to fill the compilers' caches on disk."""
    _run(job, Workload(job.layer, device, rehearsal=True), journal, lambda _: None)


def _rate(ceiling: floor.Ceiling, device: torch.device, native: bool) -> Result:
    return {"rate": ceiling(device, native)}


def _ours(case: Case, run: Run) -> Result:
    """A result that is only as close as a peer's is a failure, but its time is still of use."""
    try:
        return case.measure(run, ours=True)
    except KernelMismatch as mismatch:
        return case.measure(run, ours=False) | {"error": f"timed, but imprecise: {mismatch}"}


def _turns(job: Job, tokens: int) -> int:
    """A CPU's memory is shared and its speed drifts, so there the contenders take turns."""
    return 1 if not job.native else 9 if tokens <= 64 else 3


def _median(turns: list[Result]) -> Result:
    if failed := [turn for turn in turns if "us" not in turn or "error" in turn]:
        return failed[-1]
    return sorted(turns, key=lambda turn: turn["us"])[len(turns) // 2]


def _run(job: Job, workload: Workload, journal: Journal, save: Callable[[Journal], object]) -> None:
    layer = job.layer
    peer = functools.cache(partial(peers.make, workload=workload))

    @functools.cache
    def compile_ours() -> None:
        run = workload.ours()
        timing.compile_together(partial(run, Case(workload, n).batches[0]) for n in job.tokens)

    @functools.cache
    def gluon() -> Run:
        machine = tiles.machine_of(workload.device)
        tuning = tiles.specialized_tuning(workload.layer, machine)
        if not tiles.choose(workload.layer, 1, machine, tuning).specialized:
            raise Unavailable("they need Hopper, and FP8 in whole blocks of 128")
        return workload.tuned(tuning)

    def contend(name: str, case: Case) -> Result:
        if name == GLUON:
            return _ours(case, gluon())
        if name != "ours":
            return peer(name)(case)
        if case.op == "routing":
            return _ours(case, workload.our_routing())
        compile_ours()
        return _ours(case, workload.ours())

    for op, draw, tokens in job.cells():
        if workload.rehearsal and draw != job.draws[0]:
            continue
        case, known = Case(workload, tokens, draw, op), len(journal.results)
        if op == "shared":
            case = SharedCase(workload, tokens, draw, op, job.shared_width)
        ours = ["ours", GLUON] if op != "routing" and not job.native else ["ours"]
        place, names = (op, layer.label, layer.name, draw, tokens), ours + peers.applicable(op, job)
        journal.attempt(("cell", *place, "floor"), partial(floor.demand, case))
        found: dict[str, list[Result]] = {name: [] for name in names}
        for turn, name in itertools.product(range(_turns(job, tokens)), names):
            # Few tokens and many take other kernels, so a crash in one says little of the other.
            suspect = f"{name} {op} {layer.name} {layer.label} {tokens <= tiles.DECODE_TOKENS}"
            if all("us" in result for result in found[name]):
                key = ("turn", turn, *place, name)
                found[name].append(journal.attempt(key, partial(contend, name, case), suspect))
        for name, turns in found.items():
            journal.attempt(("cell", *place, name), partial(_median, turns))
        if len(journal.results) > known:
            save(journal)
    for tokens in job.tokens if job.tuned else ():
        sweep(Case(workload, tokens), journal)
        save(journal)
