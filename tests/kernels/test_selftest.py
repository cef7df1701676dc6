import contextlib
import math
from dataclasses import replace

import pytest
import torch

from evals.speed.shapes import SHAPES
from moe_kernels import (
    KernelMismatch,
    Layer,
    Routing,
    ops,
    reference,
    verify,
    verify_batched,
    verify_routing,
)
from moe_kernels.accuracy import tolerance
from tests.kernels.support import DEVICE, make_case

SHAPE = Layer(4, 128, 128, Routing(2, 2, 1, "sigmoid", True, 2.5), biased=True)
TYPES = {"dtype": torch.bfloat16, "logits_dtype": torch.bfloat16}


def spoil(monkeypatch, name, change):
    layer = ops.backend_of(torch.empty(0, device=DEVICE))
    stock = getattr(layer, name)

    def spoiled(*args, **options):
        result = stock(*args, **options)
        change(result)
        return result

    monkeypatch.setattr(layer, name, spoiled)


def test_right_kernels_pass_and_no_seed_is_disturbed(launches):
    case, state = make_case(1, shape=SHAPE), torch.get_rng_state()
    verify(case.routing, case.experts, num_experts=4, max_tokens=17, padding=True, **TYPES)
    verify_batched(case.experts, dtype=torch.bfloat16, capacity=5)
    verify_routing(
        case.routing, num_experts=4, logits_dtype=torch.half, device=DEVICE, max_tokens=9
    )
    assert len(set(launches)) == 10
    assert torch.equal(torch.get_rng_state(), state)


def test_fp8_input_is_verified_on_request(launches):
    case = make_case(1, shape=SHAPE)
    verify(case.routing, case.experts, num_experts=4, max_tokens=1, fp8_input=True, **TYPES)
    assert launches.count("decode_down_kernel") == 3 * 2 + 1  # forms × types of ids, and fused_moe


def test_appended_shared_experts():
    case = make_case(1, shape=replace(SHAPE, num_experts=5, routing=Routing(2), biased=False))
    verify(case.routing, case.experts, num_experts=4, max_tokens=1, **TYPES)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fused_moe", lambda out: out.mul_(2.5)),
        ("fused_moe", lambda out: out[-1, -1].fill_(math.nan)),
        ("fused_experts", lambda out: len(out) > 16 and out[-1].zero_()),
    ],
)
def test_a_wrong_layer_is_named(monkeypatch, name, change):
    case = make_case(1, shape=SHAPE)
    spoil(monkeypatch, name, change)
    with pytest.raises(KernelMismatch, match=rf"^{name} on \d+ tokens: \d+ of"):
        verify(case.routing, case.experts, num_experts=4, max_tokens=17, **TYPES)


@pytest.mark.parametrize("biased", [False, True])
def test_a_rank_with_few_experts_cannot_pass_with_zeros(monkeypatch, biased):
    shape = replace(SHAPES["deepseek-v3-ep8"], hidden=128, intermediate=128, num_local=1)
    case = make_case(1, shape=replace(shape, biased=biased))
    spoil(monkeypatch, "fused_moe", torch.Tensor.zero_)
    with pytest.raises(KernelMismatch):
        verify(case.routing, case.experts, num_experts=256, max_tokens=1, **TYPES)


@pytest.mark.parametrize(
    ("errors", "rows", "passes"),
    [
        ([1.82], 1, True),  # the most that Hopper's accumulator has been seen to do to a right row
        ([1.82, 1.82], 1, False),
        ([1.82], 2, False),
        ([3.0], 1, False),
    ],
)
def test_one_row_just_outside_the_tolerance_gets_one_more_draw(monkeypatch, errors, rows, passes):
    """`errors` are in tolerances, for the first draws of more than one token."""
    case, errors = make_case(1, shape=SHAPE), list(errors)

    def fused_experts(x, weights, ids, experts, **options):
        out = reference.fused_experts(x, weights, ids, experts, out_dtype=torch.float32)
        if len(x) > 1 and errors:
            wrong = [0, -1][:rows]
            out[wrong] += errors.pop() * tolerance(x, weights, ids, experts, x.dtype)[wrong]
        return out

    monkeypatch.setattr(ops, "fused_experts", fused_experts)
    with contextlib.nullcontext() if passes else pytest.raises(KernelMismatch):
        options = {"max_tokens": 17, "arrival": lambda x: (x, None)} | TYPES
        verify(case.routing, case.experts, num_experts=4, **options)
    assert not errors


def test_wrong_routing_is_named(monkeypatch):
    spoil(monkeypatch, "grouped_topk", lambda result: result[0].mul_(1.001))
    with pytest.raises(KernelMismatch, match="grouped_topk's weights"):
        verify_routing(
            Routing(2), num_experts=8, logits_dtype=torch.half, device=DEVICE, max_tokens=4
        )


def test_a_wrong_batched_layout_is_named(monkeypatch):
    spoil(monkeypatch, "batched_experts", lambda out: out[-1, -1].zero_())
    with pytest.raises(KernelMismatch, match="batched_experts, expert 3"):
        verify_batched(make_case(1, shape=SHAPE).experts, dtype=torch.bfloat16, capacity=5)
