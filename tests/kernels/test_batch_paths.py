"""The sort, tails, and the paths for batches that only tuning chooses."""

from dataclasses import replace

import pytest
import torch

from moe_kernels import Layer, Routing, fp8, fused_experts, fused_moe, tiles
from tests.kernels import sanitizer
from tests.kernels.support import DEVICE, SMALL, make_case, only_triton, tensor, with_plan

pytestmark = [only_triton, pytest.mark.usefixtures("poisoned")]
LAST_LAUNCHES = {
    "batch": ["gate_up_kernel", "down_kernel", "combine_kernel"],
    "fused": ["sort_kernel", "fused_mlp_kernel", "combine_kernel"],
    "chunked": ["combine_kernel", "down_kernel", "combine_kernel"],
}


def on_path(case, path, chunk=32):
    """`case` with the tiles that its layer would get for 64 tokens to each expert."""
    layer = Layer.of(case.experts, case.routing)
    plans = tiles.candidates(layer, 64 * layer.num_experts // layer.top_k, tiles.H100)
    plan = next(plan for plan in plans if plan.path == ("fused" if path == "fused" else "batch"))
    assert plan.gate_up.tail and plan.down.tail
    plan = replace(plan, path=path, chunk=chunk * (path == "chunked"))
    return replace(case, experts=with_plan(case.experts, len(case.x), plan))


def test_the_sort_is_stable_whatever_the_schedule(monkeypatch):
    from moe_kernels.gpu import routing, sort

    if DEVICE == "cpu":
        sanitizer.reverse_schedule(monkeypatch)
    monkeypatch.setattr(sort, "routing_rounds", lambda tokens: 3)  # several blocks in a chunk
    case = make_case(150, "bf16", Layer(7, 16, 16, Routing(6), num_local=5))
    case.ids[::4, 1] = case.ids[::4, 0]
    choices = routing.Choices.given(case.weights, case.ids, 7)
    _, rows = sort.sort_pairs(case.x, None, choices, case.experts, (64, 16))

    experts, order = case.ids.flatten().sort(stable=True)
    order, counts = order[experts < 5], experts.bincount()[:5].tolist()
    assert rows.order[: len(order)].tolist() == order.tolist()
    assert rows.inverse_order[order].tolist() == list(range(len(order)))
    assert (rows.inverse_order[case.ids.flatten() >= 5] == -1).all()
    for table, height in ((rows.tables.gate_up, 64), (rows.tables.down, 16)):
        expected = [
            [expert, sum(counts[:expert]) + first, min(height, count - first)]
            for expert, count in enumerate(counts)
            for first in range(0, count, height)
        ]
        assert table[1 : 1 + table[0, 0], :3].tolist() == expected


@pytest.mark.parametrize("weight_format", ["fp8_block", "fp16"])
@pytest.mark.parametrize("path", LAST_LAUNCHES)
def test_remainders_on_both_sides_of_a_tail(path, weight_format, launches):
    counts = [1, 32, 33, 0, 65]
    case = make_case(sum(counts), weight_format, Layer(5, 256, 192, Routing(1, renormalize=False)))
    case.ids = torch.repeat_interleave(tensor(counts))[:, None]
    on_path(case, path, chunk=112).run()
    assert launches[-3:] == LAST_LAUNCHES[path]


@pytest.mark.parametrize("path", ["fused", "chunked"])
def test_routing_with_padding_and_some_experts_elsewhere(path):
    case = on_path(make_case(37, shape=replace(SMALL, num_local=3)), path)
    padding = torch.arange(37, device=DEVICE) % 5 == 1
    case.ids[padding] = -1
    case.check(fused_moe(case.x, case.logits, case.routing, case.experts, padding=padding))


def test_chunks_take_their_own_scales():
    case = on_path(make_case(37, shape=Layer(2, 256, 128, Routing(1))), "chunked")
    case.x, scale = fp8.quantize(case.x * torch.arange(1, 38, device=DEVICE)[:, None], (1, 128))
    case.run(x_scale=scale, out_dtype=torch.bfloat16)


def test_a_chunks_result_does_not_overwrite_the_next_chunks_input():
    case = on_path(make_case(37, "bf16", Layer(2, 128, 64, Routing(1))), "chunked")
    memory = torch.cat([case.x, case.x])
    case.check(fused_experts(memory[:37], case.weights, case.ids, case.experts, out=memory[9:46]))
