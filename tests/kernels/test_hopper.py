"""The Gluon kernels: on a Hopper GPU if there is one, else in `gluon_interpreter`."""

import math
from dataclasses import replace

import pytest
import torch

from moe_kernels import Layer, Routing, fp8, fused_experts, fused_moe, tiles
from tests.kernels import gluon_interpreter, support
from tests.kernels.support import (
    DEVICE,
    HOPPER,
    SMALL,
    both_paths,
    only_triton,
    restride,
)

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu" and not HOPPER, reason="needs Hopper or the interpreter"),
    pytest.mark.usefixtures("poisoned"),
    only_triton,
]
KERNELS = {"stream_down_kernel", "grouped_mlp_kernel"}


def make_case(*arguments, **options):
    case = support.make_case(*arguments, **options)
    problem = tiles.Problem.of(case.experts, case.routing.top_k)
    tuning = tiles.specialized_tuning(problem, tiles.machine_of(case.x.device))
    return replace(case, experts=replace(case.experts, tuning=tuning))


@pytest.fixture(autouse=True)
def hopper(request, monkeypatch):
    """Each test has a schedule of its own. Three programs make every one take many items."""
    from moe_kernels.gpu import layer  # noqa: F401

    if DEVICE == "cpu":
        machine = replace(tiles.H100, sms=3, dependent_launch=False)
        gluon_interpreter.install(monkeypatch, seed=request.node.name)
        monkeypatch.setattr(tiles, "machine_of", lambda device: machine)


@pytest.fixture
def moe(launches):
    def run(case, **options):
        got = fused_moe(case.x, case.logits, case.routing, case.experts, **options)
        assert launches[-1] in KERNELS or launches[-2] in KERNELS
        return got

    return run


@pytest.mark.parametrize("tokens", [1, 5, 8, 9, 16])
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (1280, 384)])
def test_decode(tokens, hidden, intermediate, moe):
    shape = Layer(4, hidden, intermediate, Routing(2, routed_scaling_factor=2.5))
    case = make_case(tokens, shape=shape)
    case.check(moe(case))


@pytest.mark.parametrize("tokens", [17, 64, 65, 128, 129, 193])
def test_tiles_with_one_side_or_two(tokens, moe):
    case = make_case(tokens, shape=Layer(1, 768, 256, Routing(1)))
    case.check(moe(case))


@pytest.mark.parametrize(
    ("count", "hidden", "intermediate"), [(24, 256, 128), (11, 512, 256), (2, 512, 1152)]
)
def test_every_item_runs_and_waits_for_its_input(count, hidden, intermediate, moe):
    case = make_case(40, shape=Layer(count, hidden, intermediate, Routing(2)))
    case.check(moe(case))


@both_paths
def test_a_deepseek_router_with_padding_and_some_experts_elsewhere(tokens, moe):
    case = make_case(tokens, shape=replace(SMALL, num_local=5))
    padding = torch.arange(tokens, device=DEVICE) % 3 == 1
    case.x[padding], case.logits[padding], case.ids[padding] = math.nan, math.nan, -1
    case.check(moe(case, padding=padding))


@both_paths
def test_no_token_chooses_an_expert(tokens, moe):
    padding = torch.ones(tokens, dtype=torch.bool, device=DEVICE)
    assert not moe(make_case(tokens), padding=padding).any()


@both_paths
@pytest.mark.parametrize(
    "options",
    [
        {"ue8m0_activations": True},
        {"activation": "gelu", "dtype": torch.float32},
        {"swiglu_limit": 0.5},
    ],
    ids=str,
)
def test_options(tokens, options, moe):
    case = make_case(tokens, shape=replace(SMALL, num_experts=4, routing=Routing(2)), **options)
    case.check(moe(case))


@both_paths
@pytest.mark.parametrize("layout", ["dense", "padded"])
def test_input_in_fp8_is_taken_only_if_dense(tokens, layout, launches):
    case = make_case(tokens)
    values, scale = fp8.quantize(case.x, (1, 128))
    case.x = restride(values, layout)
    case.run(x_scale=scale, out=restride(torch.empty_like(case.x, dtype=torch.bfloat16), "padded"))
    assert KERNELS.isdisjoint(launches) == (layout == "padded")


@both_paths
def test_values_that_are_not_finite_spoil_only_their_own_tokens(tokens):
    case = make_case(tokens)
    case.ids %= 7
    case.ids[1, 0] = 7
    clean = case.run()
    case.experts.w2[7, 5, 9] = case.x[2, 7] = math.nan
    got = fused_experts(case.x, case.weights, case.ids, case.experts)
    assert got[1, 5].isnan() and got[2].isnan().all()
    got[1, 5], got[2] = clean[1, 5], clean[2]
    assert torch.equal(got, clean)


def test_the_schedule_does_not_change_the_bits(moe):
    case = make_case(150, shape=Layer(3, 512, 128, Routing(2)), dtype=torch.float32)
    first = moe(case)
    for _ in range(2 if DEVICE == "cpu" else 50):
        assert torch.equal(moe(case), first)
