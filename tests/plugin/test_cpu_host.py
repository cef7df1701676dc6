"""The CPU host's native stand-ins, against the PyTorch forms that they replace."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import ir

from moe_plugin.adapter.cpu_host import paged, pointwise, prefill, sampling

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


def normal(*size, dtype):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size))).to(dtype)


def assert_rounded_once(got, exact):
    torch.testing.assert_close(got.float(), exact, rtol=torch.finfo(got.dtype).eps, atol=1e-5)


def stock(op, *arguments):
    """vLLM's own form, in float32."""
    wide = [a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in arguments]
    return inspect.unwrap(op.impls["native"].impl_fn)(*wide)


@DTYPES
def test_norms(dtype):
    x, weight = normal(3, 2, 70, dtype=dtype), normal(70, dtype=dtype)
    assert_rounded_once(pointwise.rms_norm(x, weight, 0.1), stock(ir.ops.rms_norm, x, weight, 0.1))
    arguments = (x, x.flip(0), weight, 0.1)
    exact = stock(ir.ops.fused_add_rms_norm, *arguments)
    for got, expected in zip(pointwise.fused_add_rms_norm(*arguments), exact, strict=True):
        assert_rounded_once(got, expected)
    assert pointwise.rms_norm(x[:, 0], weight, 0.1) is None


@DTYPES
@pytest.mark.parametrize("halves", [True, False])
@pytest.mark.parametrize("rotated", [24, 8])
def test_rotary_embedding(dtype, halves, rotated):
    query, key, _ = normal(3, 6 * 24, dtype=dtype).split([4 * 24, 24, 24], 1)
    arguments = (torch.tensor([0, 9, 4]), query, key, 24, normal(10, rotated, dtype=dtype), halves)
    exact = stock(ir.ops.rotary_embedding, *arguments)
    for got, expected in zip(pointwise.rotary_embedding(*arguments), exact, strict=True):
        assert_rounded_once(got, expected)


@DTYPES
def test_paged_attention_reads_what_was_written(dtype):
    caches = torch.full((5, 2, 2 * 64, 24), torch.nan, dtype=dtype).chunk(2, 2)
    table, lengths = torch.tensor([[4, 0, 2], [1, 9, 9]]), torch.tensor([150, 7])
    keys, values = normal(157, 4, 24, dtype=dtype).chunk(2, 1)
    positions = [torch.arange(length) for length in lengths]
    slots = torch.cat(
        [row[at // 64] * 64 + at % 64 for row, at in zip(table, positions, strict=True)]
    )
    assert paged.takes(*caches, keys, values)
    paged.write(keys, values, *caches, slots)
    paged.write(keys, values, *caches, torch.tensor([-1, 5 * 64]))  # padding, and past the cache

    query = normal(2, 6, 24, dtype=dtype)
    paged.attend(query, *caches, out := torch.empty_like(query), lengths, table, 0.3)
    for request, own in enumerate((slice(150), slice(150, None))):
        inputs = (t.transpose(0, 1).float() for t in (query[request][None], keys[own], values[own]))
        exact = scaled_dot_product_attention(*inputs, scale=0.3, enable_gqa=True)
        assert_rounded_once(out[request], exact[:, 0])


@DTYPES
@pytest.mark.parametrize(
    ("tokens", "length", "window", "sinks"),
    [
        (1, 1, 0, False),
        (2, 75, 0, True),
        (150, 150, 0, False),
        (70, 1500, -1, False),
        (90, 200, 8, True),
    ],
)
def test_attention_over_a_prompt(dtype, tokens, length, window, sinks):
    query, (keys, values) = (
        normal(tokens, 6, 40, dtype=dtype),
        normal(2, 2, length, 40, dtype=dtype),
    )
    sinks = normal(6, dtype=dtype) if sinks else None
    got = prefill.attend(query, keys, values, 0.3, window, sinks)

    keys, values = (t.repeat_interleave(3, 0).double() for t in (keys, values))
    age = torch.arange(length - tokens, length)[:, None] - torch.arange(length)
    hidden = (age < 0) | (age >= (window if window > 0 else length))
    scores = (query.transpose(0, 1).double() @ keys.mT * 0.3).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, tokens, 1)], 2)
    weights = scores.softmax(2)[..., :length]
    # The weights and the result are each rounded once.
    allowed = max(torch.finfo(dtype).eps, 1e-5) * (weights @ values.abs())
    assert ((got.transpose(0, 1) - weights @ values).abs() <= allowed).all()


def test_ranks_count_the_tokens_that_are_at_least_as_likely():
    from vllm.v1.worker.gpu.sample import logprob

    sampling.install()
    logits = torch.tensor([[3.0, 1, 2, 9], [5, 5, 4, 9], [0, -torch.inf, 1, 9]]).bfloat16()
    scores = logprob.compute_topk_scores(logits[:, :3], 0, torch.tensor([0, 1, 1]).int())
    assert scores.selected_token_ranks.tolist() == [1, 2, 3]


def test_a_process_that_has_used_its_threads_can_fork_an_engine():
    script = """
import os, signal, torch
import moe_plugin.adapter.cpu_host.platform
torch.set_num_threads(2)
torch.ones(2**22).sum()
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int(torch.ones(2**22).sum() != 2**22))
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
