"""`fused_moe` and `fused_experts`, on both paths."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_kernels import (
    Experts,
    Layer,
    Routing,
    fused_experts,
    fused_moe,
    reference,
    tiles,
)
from moe_kernels.config import ACTIVATIONS
from tests.kernels import sanitizer
from tests.kernels.support import (
    BATCH,
    DEVICE,
    FLOAT_FORMATS,
    SMALL,
    UNPACKED,
    both_paths,
    make_case,
    needs_interpreter,
    only_triton,
    restride,
    tensor,
    with_plan,
)

pytestmark = pytest.mark.usefixtures("poisoned")


def moe(case, **options):
    return fused_moe(case.x, case.logits, case.routing, case.experts, **options)


@both_paths
@pytest.mark.parametrize("weight_format", UNPACKED)
def test_every_format(tokens, weight_format):
    case = make_case(tokens, weight_format, replace(SMALL, num_experts=4, routing=Routing(2)))
    case.check(moe(case))


@pytest.mark.parametrize("tokens", [1, 4, 5, 8, 9, 16, 17, 150])
def test_token_counts_with_a_deepseek_router(tokens):
    case = make_case(tokens, shape=replace(SMALL, hidden=384, intermediate=256))
    case.check(moe(case))


@pytest.mark.parametrize("tokens", [1, 5, 9, 17, 257, 641, 3073])
@pytest.mark.parametrize("intermediate", [256, 1152], ids=["narrow", "wide"])
@only_triton
def test_the_tiles_an_h100_gets(tokens, intermediate, monkeypatch):
    """`tokens` picks DeepSeek's plan. It runs on a few busy experts, with the H100's splits."""
    problem = Layer(256, 7168, intermediate, Routing(8))
    plan = tiles.choose(problem, tokens, tiles.H100)
    rows = tokens if plan.path == "decode" else plan.gate_up.tokens + 7
    case = make_case(rows, shape=Layer(2, 512, intermediate, Routing(2 - (rows < 17))))
    case.experts = with_plan(case.experts, rows, plan)
    if DEVICE == "cpu":
        monkeypatch.setattr(tiles, "machine_of", lambda device: replace(tiles.H100, sms=6))
    case.check(moe(case))


@both_paths
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_activation_types_on_fp8_weights(tokens, dtype):
    case = make_case(tokens, dtype=dtype)
    assert case.run().dtype == dtype


@both_paths
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"swiglu_limit": 0.5},
    ],
    ids=str,
)
def test_activations(tokens, options):
    make_case(tokens, "fp32", replace(SMALL, hidden=32, intermediate=32), **options).run()


@both_paths
def test_clamped_swiglu(tokens):
    w13 = tensor([[[50.0], [50.0]]], torch.bfloat16)
    experts = Experts(w13, tensor([[[1.0]]], torch.bfloat16), swiglu_limit=10)
    ones = tensor([[1.0]] * tokens)
    assert fused_experts(ones.bfloat16(), ones, ones.int() - 1, experts).unique().tolist() == [100]


@both_paths
@pytest.mark.parametrize("weight_format", ["fp8_tensor", "fp8_block"])
def test_static_activation_scales_saturate(tokens, weight_format):
    make_case(tokens, weight_format, a13_scale=tensor(0.004), a2_scale=tensor([0.003])).run()


@both_paths
def test_power_of_two_activation_scales(tokens):
    make_case(tokens, ue8m0_activations=True).run()


@both_paths
def test_padding_rows_add_nothing_and_spoil_nothing(tokens):
    case = make_case(tokens)
    padding = torch.arange(tokens, device=DEVICE) % 3 == 1
    case.x[padding], case.logits[padding], case.ids[padding] = math.nan, math.nan, -1
    case.check(moe(case, padding=padding))


@both_paths
def test_a_token_of_nan_spoils_only_itself(tokens):
    case = make_case(tokens)
    clean = case.run()
    case.x[1, 7] = math.nan
    got = fused_experts(case.x, case.weights, case.ids, case.experts)
    assert got[1].isnan().all()
    got[1] = clean[1]
    assert torch.equal(got, clean)


@both_paths
@pytest.mark.parametrize("weight_format", ["fp8_block", "bf16"])
def test_a_weight_that_is_not_finite_spoils_only_its_experts_tokens(tokens, weight_format):
    case = make_case(tokens, weight_format)
    case.ids = case.ids % 7
    case.ids[1, 0] = 7
    clean = case.run()
    case.experts.w2[7, 5, 9] = math.inf if weight_format == "bf16" else math.nan
    got = fused_experts(case.x, case.weights, case.ids, case.experts)
    assert not got[1, 5].isfinite()
    got[1, 5] = clean[1, 5]
    assert torch.equal(got, clean)


@both_paths
@pytest.mark.parametrize("stranger", [-1, -7, 8, 2**32 + 3])
def test_ids_that_name_no_expert_add_nothing(tokens, stranger):
    case = make_case(tokens)
    case.ids, case.weights = tensor([[3, stranger]] * tokens), tensor([[0.7, math.nan]] * tokens)
    got = fused_experts(case.x, case.weights, case.ids, case.experts)
    replace(case, ids=case.ids[:, :1], weights=case.weights[:, :1]).check(got)


@both_paths
def test_an_expert_named_twice_counts_twice(tokens):
    case = make_case(tokens)
    case.ids[:, 2] = case.ids[:, 0]
    case.run()


@both_paths
def test_a_shared_expert_appended_to_the_ids(tokens):
    case = make_case(tokens, shape=Layer(33, 128, 128, Routing(3)))
    case.ids %= 2
    case.ids[:, -1], case.weights[:, -1] = 32, 1.0
    case.run()


def test_no_tokens():
    case = make_case(0)
    assert moe(case).shape == case.run().shape == (0, SMALL.hidden)


@both_paths
def test_out_may_be_x(tokens):
    case = make_case(tokens)
    x = case.x.clone()
    assert fused_experts(x, case.weights, case.ids, case.experts, out=x) is x
    case.check(x)


@both_paths
@pytest.mark.parametrize(
    ("gate", "w2", "weights", "expected"),
    [
        (64, (1.25, -1.125), (16, 16), 8192),  # outputs near 5000, whose weighted values overflow
        (64, (32, 32), (0.125, 0.125), 32768),  # outputs that overflow until they are weighted
        (512, (2**-8, 2**-8), (1, 1), 2048),  # an intermediate value that overflows
    ],
)
def test_fp16_does_not_overflow_on_the_way(tokens, gate, w2, weights, expected):
    w13 = tensor([[[gate], [gate]]] * 2, torch.float16)
    experts = Experts(w13, tensor(w2, torch.float16).view(2, 1, 1))
    x, ids = tensor([[1.0]] * tokens, torch.float16), tensor([[0, 1]] * tokens)
    for run in (fused_experts, reference.fused_experts):
        got = run(x, tensor([weights] * tokens, torch.float32), ids, experts)
        assert got.unique().tolist() == [expected]


@both_paths
def test_every_run_gives_the_same_bits(tokens):
    case = make_case(tokens, dtype=torch.float32)
    first = moe(case)
    for _ in range(20 if DEVICE == "cuda" else 1):  # the interpreter has only one schedule
        assert torch.equal(moe(case), first)


@needs_interpreter
@both_paths
@only_triton
def test_the_schedule_does_not_change_the_bits(tokens, monkeypatch):
    monkeypatch.setattr(tiles, "machine_of", lambda device: replace(tiles.H100, sms=5))
    case = make_case(tokens, dtype=torch.float32)
    forwards = case.run()
    sanitizer.reverse_schedule(monkeypatch)
    assert torch.equal(case.run(), forwards)


@pytest.mark.parametrize("weight_format", ["fp8_block", "bf16"])
@pytest.mark.parametrize("run", [fused_moe, reference.fused_moe], ids=["triton", "reference"])
def test_batch_invariance(weight_format, run):
    dtype = torch.float32 if weight_format == "fp8_block" else None
    case = make_case(70, weight_format, dtype=dtype, batch_invariant=True)
    whole = run(case.x, case.logits, case.routing, case.experts)
    case.check(whole)
    for rows in (slice(69, 70), slice(3, 9), slice(20, 20 + BATCH)):
        part = run(case.x[rows], case.logits[rows], case.routing, case.experts)
        assert torch.equal(part, whole[rows])


@pytest.mark.parametrize(("tokens", "most"), [(1, 3), (16, 3), (17, 5)])
def test_launch_counts(launches, tokens, most):
    case = make_case(tokens)
    moe(case)
    assert len(launches) == most
    case.run()
    assert len(launches) == 2 * most


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_any_shape_type_and_strides(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def scatter(value):
        return restride(value, draw("dense", "padded", "transposed", "misaligned"))

    weight_format = draw(*UNPACKED)
    count = draw(1, 2, 3, 5)
    hidden, intermediate = draw(1, 40, 128, 200, 257), draw(1, 16, 64, 136, 192)
    shape = Layer(count, hidden, intermediate, Routing(draw(*range(1, count + 1))))
    case = make_case(
        draw(1, 2, 7, 13, 17, 40, 131),
        weight_format,
        shape,
        seed=data.draw(st.integers(0, 999)),
        activation=draw(*ACTIVATIONS),
    )
    names = ("w13", "w2", "w13_scale", "w2_scale")
    experts = replace(case.experts, **{n: scatter(getattr(case.experts, n)) for n in names})
    out = scatter(torch.empty_like(case.x, dtype=draw(*FLOAT_FORMATS.values())))
    case.weights = case.weights.to(draw(torch.float32, torch.bfloat16))
    ids = scatter(case.ids.to(draw(torch.int32, torch.int64)))
    case.check(fused_experts(scatter(case.x), scatter(case.weights), ids, experts, out=out))
