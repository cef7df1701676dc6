"""Addresses past 2 ** 31 elements. On a CPU the memory in between is mapped but never touched."""

import math
from dataclasses import replace

import pytest
import torch

from moe_kernels import Layer, Routing, batched_experts, fused_experts, fused_moe
from tests.kernels import sanitizer
from tests.kernels.support import DEVICE, both_paths, make_case, only_triton, tensor


def spread(source, stride):
    """`source` with its first dimension `stride` elements apart."""
    memory = sanitizer.sparse(len(source) * stride, source.dtype, DEVICE)
    return memory.as_strided(source.shape, (stride, *source.stride()[1:])).copy_(source)


@both_paths
@pytest.mark.parametrize("stride", [4096 * 2048, 4096 * 2048 + 1], ids=["aligned", "unaligned"])
def test_expert_300_of_512(tokens, stride):
    case = make_case(tokens, shape=Layer(512, 32, 16, Routing(1)))
    case.ids[:] = 300
    w13, w2 = spread(case.experts.w13, stride), spread(case.experts.w2, stride)
    case.check(fused_experts(case.x, case.weights, case.ids, replace(case.experts, w13=w13, w2=w2)))


@both_paths
@pytest.mark.parametrize("weight_format", ["fp8_block", "bf16"])
def test_rows_far_apart(tokens, weight_format):
    case = make_case(tokens, weight_format)
    stride = 2**31 // (tokens - 1) // 16 * 16 + 16
    x = spread(case.x, stride)
    case.check(fused_moe(x, spread(case.logits, stride), case.routing, case.experts))
    case.check(fused_experts(x, case.weights, case.ids, case.experts, out=x))


def test_batched_experts_far_apart():
    case = make_case(3, shape=Layer(3, 128, 128, Routing(1)))
    case.ids, case.weights = tensor([[0], [1], [2]]), tensor([[1.0]] * 3)
    x = spread(case.x[:, None], 2**30)
    case.check(batched_experts(x, tensor([1, 1, 1]), case.experts, out=x)[:, 0])


@only_triton
def test_the_last_of_56000_tokens(monkeypatch):
    from moe_kernels.gpu import combine

    tokens, hidden = 56000, 7168
    case = make_case(1, "bf16", Layer(8, hidden, 16, Routing(8)))
    case.ids[:, :-1] = -1
    x = sanitizer.sparse(tokens * hidden, torch.bfloat16, DEVICE).view(tokens, hidden)
    ids = torch.full((tokens, 8), -1, dtype=torch.int32, device=DEVICE)
    x[-1], ids[-1] = case.x, case.ids
    if DEVICE == "cpu":
        stock = torch.Tensor.new_empty

        def new_empty(self, size, **options):
            if size != (tokens * 8, hidden):
                return stock(self, size, **options)
            return sanitizer.sparse(math.prod(size), self.dtype, DEVICE).view(size)

        monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
        sanitizer.run_last_programs(monkeypatch, combine, hidden // combine.VALUES)
    case.check(fused_experts(x, case.weights.expand(tokens, 8), ids, case.experts, out=x)[-1:])
