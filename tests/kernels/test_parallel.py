"""The ranks' outputs add up to what one rank computes."""

from dataclasses import replace

import pytest
import torch

from moe_kernels import Experts, Layer, Routing, fp8, fused_experts, fused_moe, reference
from moe_kernels.accuracy import compare, tolerance
from tests.kernels.support import BATCH, DECODE, DEVICE, both_paths, make_case

pytestmark = pytest.mark.usefixtures("poisoned")


def holding(experts, mine):
    expert_map = torch.full((experts.num_local,), -1, dtype=torch.int32, device=DEVICE)
    expert_map[mine] = torch.arange(len(mine), dtype=torch.int32, device=DEVICE)
    w13, w2 = (w.view(torch.uint8)[mine].view(fp8.E4M3) for w in (experts.w13, experts.w2))
    scales = (experts.w13_scale[mine], experts.w2_scale[mine])
    return Experts(w13, w2, *scales, experts.block_shape, expert_map=expert_map)


@both_paths
@pytest.mark.parametrize(("count", "ranks"), [(16, 3), (128, 6), (64, 7), (288, 9), (64, 10)])
def test_expert_parallel(tokens, count, ranks):
    shape = Layer(count, 128, 128, Routing(4, 4, 2, "sigmoid", True, 2.5), biased=True)
    case = make_case(tokens, shape=shape, dtype=torch.float32)
    placement = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    shares = [holding(case.experts, mine) for mine in placement.tensor_split(ranks)]
    case.check(sum(fused_moe(case.x, case.logits, case.routing, share) for share in shares))


@both_paths
@pytest.mark.parametrize("held", [0, 2])
def test_a_rank_that_gets_no_token_contributes_zeros(tokens, held):
    case = make_case(tokens)
    share = holding(case.experts, torch.arange(held, device=DEVICE))
    assert not fused_experts(case.x, case.weights, case.ids.clamp(min=2), share).any()


@pytest.mark.parametrize(("intermediate", "ranks", "tokens"), [(1536, 8, DECODE), (768, 4, BATCH)])
def test_tensor_parallel_shards_of_192(intermediate, ranks, tokens):
    """The checkpoint's blocks of 128 are cut into the blocks of 64 that the shards share."""
    case = make_case(tokens, shape=Layer(2, 128, intermediate, Routing(2)), dtype=torch.float32)
    w13, w2 = case.experts.w13, case.experts.w2
    s13, s2 = (
        scale.repeat_interleave(2, 1).repeat_interleave(2, 2)
        for scale in (case.experts.w13_scale, case.experts.w2_scale)
    )
    total = allowed = 0
    for rank in range(ranks):
        rows = [t.unflatten(1, (2, ranks, -1))[:, :, rank].flatten(1, 2) for t in (w13, s13)]
        columns = [t.unflatten(2, (ranks, -1))[:, :, rank] for t in (w2, s2)]
        shard = Experts(rows[0], columns[0], rows[1], columns[1], (64, 64))
        assert shard.intermediate == 192
        total += fused_moe(case.x, case.logits, case.routing, shard)
        allowed += tolerance(case.x, case.weights, case.ids, shard, torch.float32)
    whole = replace(case.experts, w13_scale=s13, w2_scale=s2, block_shape=(64, 64))
    compare(
        "the sum", total, reference.fused_moe(case.x, case.logits, case.routing, whole), allowed
    )
