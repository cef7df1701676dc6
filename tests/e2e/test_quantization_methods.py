"""Behind each quantization method, a served model has its factor exactly once."""

import pytest

from tests.support.checkpoints import FEW_EXPERTS, make_checkpoint, reference_logprobs
from tests.support.quantized import assert_factor_once, quantize_checkpoint
from tests.support.server import serve

EXPERTS = {
    "fp8_tensor": "moe-plugin",
    "ct_fp8_channel": "moe-plugin",
    "modelopt_fp8": "moe-plugin",
    "ct_int8": "CPUExpertsInt8",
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


@pytest.mark.parametrize(
    ("family", "scheme", "ranks"),
    [
        ("deepseek_v3", "ct_w4a16", 1),
        ("gpt_oss", "gpt_oss_mxfp4", 1),
        ("deepseek_v3", "awq", 2),
        ("deepseek_v3", "modelopt_nvfp4", 2),
        ("gpt_oss", "gpt_oss_mxfp4", 2),
    ],
)
def test_four_bits_give_the_logprobs_of_transformers(tmp_path, family, scheme, ranks):
    """They are far nearer to those of the rounded weights than the rounding moved them."""
    source = make_checkpoint(tmp_path / "source", family, num_hidden_layers=1)
    model, rounded = quantize_checkpoint(source, tmp_path, scheme)
    with serve(model, "--dtype", "bfloat16", "--tensor-parallel-size", str(ranks)) as server:
        served = server.logprobs()
        counts, layers = server.take_counts(), server.layers()
    assert counts == {"fused_moe": 1}
    assert [(layer["experts"], layer["verdict"]) for layer in layers] == [
        ("moe-plugin", "ok")
    ] * ranks
    right, unrounded = ((served - reference_logprobs(f)).abs().median() for f in (rounded, source))
    print(f"median error {right:.4f}, and {unrounded:.4f} from the unrounded model")
    assert right < unrounded / 3


def test_block_fp8_through_the_triton_kernels(tmp_path):
    source = make_checkpoint(tmp_path / "source", "deepseek_v3", **FEW_EXPERTS["deepseek_v3"])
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
