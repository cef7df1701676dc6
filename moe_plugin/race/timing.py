"""Timing calls as replays of a CUDA graph, and compiling their kernels beforehand."""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch.utils._pytree import tree_leaves

from moe_plugin.race.trial import DeviceLost, synchronize

REPLAYS = (5, 40)  # the fewest and the most
SAMPLE_MS = 20.0
EAGER_ROUNDS = 3  # at least
GRAPH_TURNS, EAGER_TURNS = 2, 4
CLEAR_LEAD, SLOW_CALL_US = 2, 20_000

Call = Callable[[], Any]


def time_calls(calls: Sequence[Call], graph: bool) -> tuple[float, Any]:
    """Microseconds per call, and what the first call returned when it was timed.

    With `graph`, the calls are captured in a row, and the time is the median replay's. Without,
    they run once, by the host's clock.
    """
    synchronize()
    start = time.perf_counter()
    first = _run(calls)
    synchronize()
    if not graph:
        return (time.perf_counter() - start) * 1e6 / len(calls), first

    captured = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(captured):
            first = _run(calls)
    except RuntimeError as error:  # the stream and the allocator may be left capturing
        raise DeviceLost(f"graph capture failed: {error.__context__ or error}") from error
    for tensor in tree_leaves(first):
        tensor.zero_()  # a launch that escaped the capture must not leave a right answer behind
    (estimate,) = _replay(captured, 1)
    count = min(max(round(SAMPLE_MS / max(estimate, 1e-3)), REPLAYS[0]), REPLAYS[1])
    return statistics.median(_replay(captured, count)) * 1e3 / len(calls), first


def time_in_turns(ours: Sequence[Call], theirs: Sequence[Call], graph: bool) -> tuple[float, float]:
    """Microseconds per call of two contenders. They take turns, and each one's best turn counts.

    A clock that drifts then favours neither, and a turn that another process disturbed is dropped.
    """
    for calls in (ours, theirs):
        calls[0]()  # the first call may compile
    best = [math.inf, math.inf]
    for _ in range(GRAPH_TURNS if graph else EAGER_TURNS):
        for side, calls in enumerate((ours, theirs)):
            best[side] = min(best[side], time_calls(calls, graph)[0])
        if best[1] > max(CLEAR_LEAD * best[0], SLOW_CALL_US):
            break  # a disturbance could not explain this, and more turns would delay the start
    return best[0], best[1]


def time_eagerly(calls: Sequence[Call], seconds: float = 0) -> tuple[float, Any]:
    """Microseconds per call in the median round of them all, and what the first call returned."""
    rounds: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < EAGER_ROUNDS or time.perf_counter() < deadline:
        microseconds, first = time_calls(calls, graph=False)
        rounds.append(microseconds)
    return statistics.median(rounds), first


def workspace_of(call: Call, device: torch.device) -> tuple[int | None, Any]:
    """The most bytes that `call` holds beyond its result, and that result. None on a CPU."""
    if device.type != "cuda":
        return None, call()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = call()
    kept = sum(tensor.nbytes for tensor in tree_leaves(result))
    return max(torch.cuda.max_memory_allocated(device) - before - kept, 0), result


def compile_together(calls: Iterable[Call]) -> None:
    """Compile the Triton kernels that `calls` would launch, on every core, and launch none.

    Errors are left for the real call to raise. Interpreted kernels have nothing to compile.
    """
    if triton.knobs.runtime.interpret:
        return
    run = triton.JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        return run(self, *args, warmup=True, **options)

    triton.JITFunction.run = compile_only
    try:
        with ThreadPoolExecutor(cores()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for call in calls:
                with contextlib.suppress(ValueError, RuntimeError, triton.TritonError):
                    call()
    finally:
        triton.JITFunction.run = run


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _run(calls: Sequence[Call]) -> Any:
    """Only the first result is kept, so the others share their memory as a model's layers do."""
    first = calls[0]()
    for call in calls[1:]:
        call()
    return first


def _replay(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    """Milliseconds for each. One more goes first, so that the GPU never waits for the host."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [marks[index].elapsed_time(marks[index + 1]) for index in range(count)]
