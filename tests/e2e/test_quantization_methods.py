"""Behind each quantization method, a served model has its factor exactly once."""

import pytest

from tests.support.checkpoints import make_checkpoint, reference_logprobs
from tests.support.quantized import assert_factor_once, quantize_checkpoint
from tests.support.server import serve

EXPERTS = {
    "fp8_tensor": "moe-plugin",
    "ct_fp8_channel": "moe-plugin",
    "modelopt_fp8": "moe-plugin",
    "ct_int8": "CPUExpertsInt8",
    "ct_w4a16": "CPUExpertsInt4",
    "gptq": "CPUExpertsInt4",
    "awq": "CPUExpertsInt4",
}


@pytest.mark.parametrize("scheme", EXPERTS)
def test_served(tmp_path, scheme):
    source = make_checkpoint(tmp_path / "source", "deepseek_v3", num_hidden_layers=1)
    model, rounded = quantize_checkpoint(source, tmp_path, scheme)
    with serve(model, "--dtype", "bfloat16") as server:
        served = server.logprobs()
        counts, (layer,) = server.take_counts(), server.layers()
    assert counts == {"fused_moe" if EXPERTS[scheme] == "moe-plugin" else "grouped_topk": 1}
    assert (layer["router"], layer["experts"]) == ("moe-plugin", EXPERTS[scheme])
    assert (layer["verdict"], layer["expected_factor"]) == ("ok", 2.5)
    assert_factor_once(served, rounded)


def test_block_fp8_through_the_triton_kernels(tmp_path):
    source = make_checkpoint(tmp_path / "source", "deepseek_v3")
    model, rounded = quantize_checkpoint(source, tmp_path, "fp8_block")
    with serve(model, "--dtype", "bfloat16", MOE_KERNELS_INTERPRET="1") as server:
        served = server.logprobs()
        assert server.take_counts()["triton"] > 0
    assert_factor_once(served, rounded)


def test_qwen3_block_fp8_through_the_triton_kernels(tmp_path):
    source = make_checkpoint(tmp_path / "source", "qwen3_moe", num_hidden_layers=1)
    model, rounded = quantize_checkpoint(source, tmp_path, "ct_fp8_block")
    with serve(model, "--dtype", "bfloat16", MOE_KERNELS_INTERPRET="1") as server:
        served = server.logprobs()
        assert server.take_counts()["triton"] > 0
    right, unnormalized = (
        (served - reference_logprobs(rounded, norm_topk_prob=normalized)).abs().median()
        for normalized in (True, False)
    )
    assert right < unnormalized / 5
