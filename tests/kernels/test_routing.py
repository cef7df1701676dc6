import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_kernels
from evals.speed.shapes import SHAPES
from moe_kernels import MAX_EXPERTS, MAX_TOP_K, Routing, reference, shapes
from moe_kernels.config import SCORING_FUNCS
from tests.kernels.support import DEVICE, FLOAT_FORMATS, restride, tensor


@pytest.fixture(params=[moe_kernels, reference], ids=["triton", "reference"])
def route(request):
    return request.param.grouped_topk


@pytest.fixture
def inputs():
    return shapes.Inputs(DEVICE)


def by_definition(logits, routing):
    """One token's weights and ids in plain Python, sharing nothing with the reference."""
    total = sum(math.exp(value) for value in logits)
    score = {
        "softmax": lambda value: math.exp(value) / total,
        "sigmoid": lambda value: 1 / (1 + math.exp(-value)),
        "sqrtsoftplus": lambda value: math.log1p(math.exp(value)) ** 0.5,
    }[routing.scoring_func]
    scores = [score(value) for value in logits]
    keys, counted = scores, 1
    if routing.e_score_correction_bias is not None:
        bias = routing.e_score_correction_bias.tolist()
        keys, counted = [s + b for s, b in zip(scores, bias, strict=True)], 2
    size = len(logits) // routing.num_expert_group
    groups = [range(start, start + size) for start in range(0, len(logits), size)]
    groups.sort(key=lambda group: -sum(sorted(keys[e] for e in group)[-counted:]))
    allowed = [expert for group in groups[: routing.topk_group] for expert in group]
    ids = sorted(allowed, key=lambda expert: (-keys[expert], expert))[: routing.top_k]
    divisor = sum(scores[expert] for expert in ids) if routing.renormalize else 1
    factor = 1 if routing.routed_scaling_factor is None else routing.routed_scaling_factor
    return [scores[expert] / divisor * factor for expert in ids], ids


def check(route, logits, routing):
    weights, ids = route(logits, routing)
    rows = [by_definition(row, routing) for row in logits.tolist()]
    assert ids.dtype == torch.int32
    assert ids.tolist() == [row[1] for row in rows]
    torch.testing.assert_close(weights, tensor([row[0] for row in rows]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_published_routers(route, inputs, shape):
    routing = inputs.routing(shape)
    check(route, inputs.decisive(inputs.logits(9, shape.num_experts), routing), routing)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("experts", "groups", "kept", "top_k"),
    [
        (160, 8, 3, 6),
        (288, 1, 1, 8),
        (384, 1, 1, 8),
        (8, 8, 4, 3),
        (1, 1, 1, 1),
        (150, 3, 2, 5),
        (MAX_EXPERTS, 128, 5, MAX_TOP_K),
    ],
)
def test_awkward_sizes(route, inputs, experts, groups, kept, top_k, biased):
    bias = inputs.normal(experts) if biased else None
    routing = Routing(top_k, groups, kept, "sigmoid", True, 2.5, bias)
    check(route, inputs.decisive(inputs.logits(5, experts), routing), routing)


def test_ungrouped_sigmoid_weights_sum_to_the_factor(route, inputs):
    weights, _ = route(inputs.logits(7, 64), Routing(6, 1, 1, "sigmoid", True, 3))
    torch.testing.assert_close(weights.sum(1), tensor([3.0] * 7), rtol=1e-6, atol=0)


def test_unnormalized_weights_are_the_scores_times_the_factor(route, inputs):
    logits = inputs.logits(7, 160)
    weights, ids = route(logits, Routing(6, 8, 3, renormalize=False, routed_scaling_factor=16))
    scores = logits.softmax(1).gather(1, ids.long())
    torch.testing.assert_close(weights, 16 * scores, rtol=1e-5, atol=0)


def test_bias_chooses_once_and_never_weighs(route):
    # Without the bias the best is 0, with it 1, and with twice the bias 2.
    logits = tensor([[0.8, 0.6, 0.2, 0.1]]).logit()
    routing = Routing(1, 1, 1, "sigmoid", False, None, tensor([0.0, 0.3, 0.6, 0.0]))
    weights, ids = route(logits, routing)
    assert ids.tolist() == [[1]]
    assert weights.item() == pytest.approx(0.6, rel=1e-5)


def test_bias_stays_float32_beside_bf16_logits(route, inputs):
    bias = 6.95 + 0.15 * inputs.normal(256).tanh()
    routing = Routing(8, 8, 4, "sigmoid", True, 2.5, bias)
    logits = inputs.decisive(inputs.logits(12, 256, torch.bfloat16), routing)
    check(route, logits, routing)
    rounded = replace(routing, e_score_correction_bias=bias.bfloat16())
    assert not torch.equal(route(logits, rounded)[1], route(logits, routing)[1])


def test_excluded_groups_lose_to_negative_scores(route):
    routing = Routing(2, 2, 1, "sigmoid", e_score_correction_bias=tensor([-1.0, -1, -2, -2]))
    assert route(tensor([[0.0] * 4]), routing)[1].tolist() == [[0, 1]]


def test_a_groups_two_best_may_be_equal(route):
    routing = Routing(1, 2, 1, "sigmoid", e_score_correction_bias=tensor([0.0] * 6))
    logits = tensor([[0.9, 0.3, 0.1, 0.7, 0.7, 0.1]]).logit()
    assert route(logits, routing)[1].tolist() == [[3]]


@pytest.mark.parametrize("scoring_func", SCORING_FUNCS)
@pytest.mark.parametrize("biased", [False, True])
def test_rows_that_are_not_finite(route, inputs, scoring_func, biased):
    routing = Routing(8, 5, 2, scoring_func, True, 2.5, inputs.normal(60) if biased else None)
    clean = inputs.logits(8, 60)
    logits = clean.clone()
    logits[0], logits[2], logits[4] = math.nan, math.inf, -math.inf
    logits[6, ::2], logits[6, 1::4] = math.nan, math.inf
    weights, ids = route(logits, routing)
    for row in ids.tolist():
        assert len(set(row)) == 8
        assert set(row) <= set(range(60))
    right_weights, right_ids = reference.grouped_topk(logits, routing)
    assert torch.equal(ids[::2], right_ids[::2])
    assert weights.isfinite().all()
    torch.testing.assert_close(weights[::2], right_weights[::2])
    for got, untouched in zip((weights, ids), route(clean, routing), strict=True):
        assert torch.equal(got[1::2], untouched[1::2])


@pytest.mark.parametrize("logit", [-100.0, -200.0])
def test_underflowing_scores_give_finite_weights(route, logit):
    weights, _ = route(tensor([[logit] * 16]), Routing(4, scoring_func="sigmoid"))
    assert weights.isfinite().all()


def test_sqrtsoftplus_keeps_its_precision_at_both_ends(route):
    routing = Routing(6, scoring_func="sqrtsoftplus", renormalize=False)
    check(route, tensor([[-30.0, -16, -9, 0, 25, 200]]), routing)


@pytest.mark.parametrize("groups", [1, 4])
def test_ties_go_to_the_lowest_id(route, groups):
    logits = tensor([[0.0] * 128] * 2)
    logits[0, [5, 37, 20, 101]] = 1.0
    ids = route(logits, Routing(3, groups, min(groups, 2)))[1]
    assert ids.tolist() == [[5, 20, 37], [0, 1, 2]]


def test_padding_rows(route, inputs):
    logits, routing = inputs.logits(6, 16), Routing(4, routed_scaling_factor=2.5)
    plain_weights, plain_ids = route(logits, routing)
    padding = tensor([False, True, False, False, True, True])
    logits[padding] = math.nan
    weights, ids = route(logits, routing, padding=padding)
    assert torch.equal(weights, plain_weights.masked_fill(padding[:, None], 0))
    assert torch.equal(ids, plain_ids.masked_fill(padding[:, None], -1))


def test_no_tokens(route, inputs):
    weights, ids = route(inputs.logits(0, 16), Routing(4, 4, 2))
    assert weights.shape == ids.shape == (0, 4)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_any_router_type_and_strides(data):
    inputs = shapes.Inputs(DEVICE, data.draw(st.integers(0, 999)))
    groups, size = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 70))
    kept = data.draw(st.integers(1, groups))
    layouts = st.sampled_from(["dense", "padded", "transposed", "misaligned"])
    dtypes = st.sampled_from(list(FLOAT_FORMATS.values()))
    bias = inputs.normal(groups * size, 2).to(data.draw(dtypes))[:, 0] / 8
    routing = Routing(
        data.draw(st.integers(1, min(12, kept * size))),
        groups,
        kept,
        data.draw(st.sampled_from(SCORING_FUNCS)),
        data.draw(st.booleans()),
        data.draw(st.sampled_from([None, 1.0, 2.827, 16])),
        restride(bias, data.draw(layouts)) if data.draw(st.booleans()) else None,
    )
    logits = inputs.logits(data.draw(st.integers(1, 9)), groups * size, data.draw(dtypes))
    logits = restride(inputs.decisive(logits, routing), data.draw(layouts))
    check(moe_kernels.grouped_topk, logits, routing)
    check(reference.grouped_topk, logits, routing)
