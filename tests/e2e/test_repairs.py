"""Two real models that stock vLLM serves wrongly (faults 3 and 11 in docs/audit.md)."""

import pytest

from tests.support.checkpoints import edit_config, make_checkpoint, reference_logprobs
from tests.support.server import serve


def mimo_v2(folder):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0}
    make_checkpoint(
        folder,
        "mimo_v2_flash",
        layer_types=["full_attention"] * 2,
        rope_parameters={"full_attention": rope},
    )
    right = reference_logprobs(folder)
    # vLLM reads the published config's spelling of these.
    edit_config(
        folder,
        hybrid_layer_pattern=[0, 0],
        moe_layer_freq=[0, 1],
        layernorm_epsilon=1e-5,
        rope_theta=rope["rope_theta"],
    )
    return right


def greedy_deepseek_v2(folder):
    return reference_logprobs(make_checkpoint(folder, "deepseek_v2", topk_method="greedy"))


@pytest.mark.parametrize(
    ("make", "mode", "op"),
    [
        (mimo_v2, "force", "fused_moe"),
        (greedy_deepseek_v2, "force", "fused_moe"),
        (greedy_deepseek_v2, "audit", "grouped_topk"),
    ],
)
def test_right_with_the_plugin(tmp_path, make, mode, op):
    right = make(tmp_path)
    with serve(tmp_path, "--dtype", "float32", MOE_PLUGIN_MODE=mode) as server:
        assert (server.logprobs() - right).abs().max() < 1e-4
        assert server.take_counts().keys() == {op}
        assert {layer["verdict"] for layer in server.layers()} == {"repaired"}
        assert ": repaired (vLLM" in server.log


@pytest.mark.parametrize("make", [mimo_v2, greedy_deepseek_v2])
def test_wrong_without_it(tmp_path, make):
    right = make(tmp_path)
    with serve(tmp_path, "--dtype", "float32", MOE_PLUGIN_MODE="off") as server:
        served = server.logprobs()
        assert server.take_counts() == {}
        assert server.ranks() == []
    assert (served - right).abs().max() > 0.05
    # It is wrong in just the way that we say.
    fault = {"routed_scaling_factor": 1.0}
    if make is greedy_deepseek_v2:
        fault = {"topk_method": "group_limited_greedy"}
    assert (served - reference_logprobs(tmp_path, **fault)).abs().max() < 1e-4
