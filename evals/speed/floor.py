"""The least that a cell must move and compute, and how fast this machine does each."""

from collections.abc import Callable
from functools import partial

import torch

from moe_kernels import fp8
from moe_plugin.race import timing
from moe_plugin.race.journal import Result
from moe_plugin.race.workload import Case

from .shared_expert import SharedCase


def demand(case: Case) -> Result:
    """Per call, over the very batches that are timed. `unit` names a key of `CEILINGS`."""
    first, top_k = case.batches[0], case.workload.routing.top_k
    if case.op == "routing":  # a float32 weight and an int32 id for each choice
        return {"bytes": first.logits.nbytes + 8 * top_k * case.tokens, "operations": 0}
    experts = case.workload.copies[0]
    chosen = [case.ids(batch.logits)[case.local(batch.logits)] for batch in case.batches]
    distinct = sum(len(ids.unique()) for ids in chosen) / len(chosen)
    pairs = sum(len(ids) for ids in chosen) / len(chosen)
    traffic = 2 * first.x.nbytes + first.logits.nbytes
    shared = case.width / experts.intermediate if isinstance(case, SharedCase) else 0
    products = (pairs + shared * case.tokens) * (2 + experts.gated)
    return {
        "bytes": (distinct + shared) * experts.nbytes / experts.num_local + traffic,
        "operations": 2 * products * experts.hidden * experts.intermediate,
        "unit": "fp8_per_us" if experts.fp8_activations else "bf16_per_us",
    }


def floor_us(needs: Result, ceilings: dict[str, float]) -> float | None:
    """None if the demand or a ceiling that it needs could not be measured."""
    try:
        computing = needs["operations"] and needs["operations"] / ceilings[needs["unit"]]
        return max(needs["bytes"] / ceilings["bytes_per_us"], computing)
    except KeyError:
        return None


def _bandwidth(device: torch.device, native: bool) -> float:
    """The best of copying, with reads and writes both counted, and two ways of only reading."""
    source = torch.randn(2**28 if device.type == "cuda" or native else 2**18, device=device)
    target, rows = torch.empty_like(source), source.view(-1, 2048)
    ways = (
        (2, partial(target.copy_, source)),
        (1, source.sum),
        (1, partial(torch.mv, rows, rows[0])),
    )
    return max(n * source.nbytes / _microseconds(call, device, native) for n, call in ways)


def _matrix_rate(dtype: torch.dtype, device: torch.device, native: bool) -> float:
    """A CPU multiplies both types as bf16 or as float32, whichever it is faster in."""
    types = (torch.bfloat16, torch.float32) if native else (dtype,)
    return max(_rate_in(each, device, native) for each in types)


def _rate_in(dtype: torch.dtype, device: torch.device, native: bool) -> float:
    size = 8192 if device.type == "cuda" else 2048 if native else 64
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    product = partial(torch.mm, left, right.T)
    if left.dtype == fp8.E4M3:
        one = torch.ones((), device=device)
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
        product = partial(torch._scaled_mm, left, right.T, one, one, **options)  # type: ignore[arg-type]
    return 2 * size**3 / _microseconds(product, device, native)


def _microseconds(call: timing.Call, device: torch.device, native: bool) -> float:
    if native:
        return timing.time_eagerly([call], seconds=1)[0]
    return timing.time_calls([call] * 2, graph=device.type == "cuda")[0]


Ceiling = Callable[[torch.device, bool], float]
CEILINGS: dict[str, Ceiling] = {
    "bytes_per_us": _bandwidth,
    "fp8_per_us": partial(_matrix_rate, fp8.E4M3),
    "bf16_per_us": partial(_matrix_rate, torch.bfloat16),
}
