"""Grouped top-k routing, one token at a time."""

import functools
import math
from typing import Any

import numpy as np
from numpy import float32, float64, int32, uint8

from moe_kernels import reference
from moe_kernels.config import SCORING_FUNCS
from moe_kernels.cpu import threads
from moe_kernels.cpu.arithmetic import TYPE_CODES, read_row
from moe_kernels.cpu.native import entry_point, float_of, native, pointer, record
from moe_kernels.cpu.plan import Arguments, At, Plan, address_of

SOFTMAX, SIGMOID = SCORING_FUNCS.index("softmax"), SCORING_FUNCS.index("sigmoid")
RENORMALIZE_EPS = float32(reference.RENORMALIZE_EPS)
TOKENS_PER_ITEM = 32
LOWEST = float32(-np.inf)
TAKEN = float32(np.nan)  # no key compares as better than another's
SCRATCH_ROWS = 4  # of float32, each as long as there are experts

JOB = threads.job_layout(
    *("logits", "logits_stride", "logits_type", "bias", "bias_type", "padding"),
    *("weights", "ids", "scratch", "tokens", "experts"),
    *("top_k", "groups", "kept_groups", "scoring", "renormalize", "factor"),
)


def plan_routing(plan: Plan, arguments: Arguments, count: int, weights: At, ids: At) -> None:
    """`arguments` has dense `logits`, `padding` and the fields of a `Routing`."""
    logits, bias = arguments["logits"], arguments["e_score_correction_bias"]
    (tokens, experts), factor = logits.shape, arguments["routed_scaling_factor"]
    count = count if tokens > TOKENS_PER_ITEM else 1
    fields = (
        *(At("logits"), logits.stride(0) * logits.itemsize, TYPE_CODES[logits.dtype]),
        *((0, 0) if bias is None else (At("e_score_correction_bias"), TYPE_CODES[bias.dtype])),
        address_of(arguments, "padding"),
        *(weights, ids, plan.reserve(count * SCRATCH_ROWS * 4 * experts), tokens, experts),
        *(arguments[name] for name in ("top_k", "num_expert_group", "topk_group")),
        *(SCORING_FUNCS.index(arguments["scoring_func"]), arguments["renormalize"]),
        threads.float_field(1.0 if factor is None else factor),
    )
    plan.add(_compiled(), fields, count)


@functools.cache
def _compiled() -> Any:
    def work(address: int) -> None:
        job = record(address, JOB)
        scratch = job.scratch + threads.thread_number(address) * SCRATCH_ROWS * 4 * job.experts
        while True:
            first = threads.draw_ticket(address) * TOKENS_PER_ITEM
            if first >= job.tokens:
                return
            for token in range(first, min(first + TOKENS_PER_ITEM, job.tokens)):
                _route_token(job, token, scratch)

    return entry_point(work)


@native
def _route_token(job: Any, token: int, scratch: int) -> None:
    count, top_k = job.experts, job.top_k
    weights = pointer(job.weights + 4 * token * top_k, float32)
    ids = pointer(job.ids + 4 * token * top_k, int32)
    if job.padding and pointer(job.padding, uint8)[token]:
        for choice in range(top_k):
            weights[choice], ids[choice] = 0, -1
        return

    scores, keys = pointer(scratch, float32), pointer(scratch + 4 * count, float32)
    read_row(job.logits + token * job.logits_stride, job.logits_type, scratch, count)
    _score(scores, count, job.scoring)
    if job.bias:
        read_row(job.bias, job.bias_type, scratch + 4 * count, count)
    for expert in range(count):
        keys[expert] = _nan_last(scores[expert] + keys[expert] if job.bias else scores[expert])
    if job.kept_groups < job.groups:
        _leave_best_groups(job, scratch + 4 * count, pointer(scratch + 8 * count, float32))

    total = float32(0)
    for choice in range(top_k):
        ids[choice] = _take_best(keys, count)
        score = scores[ids[choice]]
        weights[choice] = score if score < np.inf else 0
        total += weights[choice]
    for choice in range(top_k):
        if job.renormalize:
            weights[choice] /= total + RENORMALIZE_EPS
        weights[choice] *= float_of(job.factor)  # the only place that applies the factor


@native
def _score(values: Any, count: int, scoring: int) -> None:
    if scoring == SOFTMAX:
        peak, total = LOWEST, 0.0
        for i in range(count):
            peak = max(peak, values[i])
        for i in range(count):
            values[i] = math.exp(values[i] - peak)
            total += values[i]
        for i in range(count):
            values[i] *= float32(1 / total)
        return
    for i in range(count):
        value = float64(values[i])
        if scoring == SIGMOID:
            values[i] = 1 / (1 + math.exp(-value))
        else:
            values[i] = math.sqrt((value if value > 0 else 0) + math.log1p(math.exp(-abs(value))))


@native
def _leave_best_groups(job: Any, all_keys: int, group_keys: Any) -> None:
    size = job.experts // job.groups
    for group in range(job.groups):
        keys, best, second = pointer(all_keys + 4 * group * size, float32), LOWEST, LOWEST
        for i in range(size):
            best, second = max(best, keys[i]), max(second, min(best, keys[i]))
        group_keys[group] = _nan_last(best + second) if job.bias and size > 1 else best
    for _ in range(job.kept_groups):
        _take_best(group_keys, job.groups)
    for group in range(job.groups):
        if not math.isnan(group_keys[group]):
            for i in range(size):
                pointer(all_keys, float32)[group * size + i] = TAKEN


@native
def _take_best(keys: Any, count: int) -> int:
    """The lowest index of the largest key that is not yet taken. There always is one."""
    best, best_key = 0, LOWEST
    for i in range(count - 1, -1, -1):
        if keys[i] >= best_key:
            best, best_key = i, keys[i]
    keys[best] = TAKEN
    return best


@native
def _nan_last(key: float32) -> float32:
    return LOWEST if math.isnan(key) else key
