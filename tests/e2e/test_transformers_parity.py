"""Served over HTTP through the Triton kernels, tiny models give transformers' logprobs."""

import pytest

from tests.support.checkpoints import FEW_EXPERTS, PROMPT, make_checkpoint, reference_logprobs
from tests.support.server import serve

FLOAT32 = ("--dtype", "float32")


@pytest.mark.parametrize("family", FEW_EXPERTS)
def test_float32(tmp_path, family):
    model = make_checkpoint(tmp_path, family, **FEW_EXPERTS[family])
    with serve(model, *FLOAT32, MOE_KERNELS_INTERPRET="1") as server:
        prefill = server.logprobs()
        prefill_counts = server.take_counts()
        tokens, decode = server.generate(PROMPT[:5], 3)
        decode_counts = server.take_counts()
        assert {layer["verdict"] for layer in server.layers()} == {"ok"}
    assert (prefill - reference_logprobs(model)).abs().max() < 1e-4
    assert (decode - reference_logprobs(model, PROMPT[:5] + tokens)[-3:]).abs().max() < 1e-4
    assert prefill_counts["fused_moe"] == 2
    assert 2 * 3 < prefill_counts["triton"] <= 2 * 5
    assert decode_counts == {"fused_moe": 3 * 2, "triton": 3 * 2 * 3}
