"""Real multi-process servers give transformers' logprobs through our ops."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.support.checkpoints import (
    PROMPT,
    add_draft_layer,
    edit_weights,
    make_checkpoint,
    reference_logprobs,
)
from tests.support.quantized import assert_factor_once, quantize_checkpoint
from tests.support.server import DidNotStart, serve

FLOAT32 = ("--dtype", "float32")
TWO_RANKS = (*FLOAT32, "--tensor-parallel-size", "2")
FAULTY = "tests.support.faulty_rank.Faulty"
REFUSAL = (
    "refuses to serve model.layers.0.mlp.experts: expected routed_scaling_factor 2.5, measured 6.25"
)
EXPERT_PARALLEL = ("--enable-expert-parallel", "--api-server-count", "1")


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path, "deepseek_v3")


def assert_right(server, model, requests=1):
    with ThreadPoolExecutor(requests) as pool:
        prompts = [PROMPT[: len(PROMPT) - index] for index in range(requests)]
        answers = list(pool.map(server.logprobs, prompts))
    right = reference_logprobs(model)
    for served in answers:
        assert (served - right[: len(served)]).abs().max() < 1e-4
    assert {(layer["verdict"], layer["experts"]) for layer in server.layers()} == {
        ("ok", "moe-plugin")
    }


def test_two_tensor_parallel_ranks_and_their_reloads(model):
    with serve(model, *TWO_RANKS, extension=FAULTY) as server:
        assert_right(server, model)
        assert [counts["fused_moe"] for counts in server.rpc("take_counts")] == [2, 2]
        assert [rank["tensor_rank"] for rank in server.ranks()] == [0, 1]

        edit_weights(model, lambda name, tensor: -tensor if ".experts.1" in name else tensor)
        server.rpc("reload_weights")
        assert all(counts["fused_moe"] for counts in server.rpc("take_counts"))  # the audit's
        assert_right(server, model)

        server.rpc("double_the_factor")
        with pytest.raises(httpx.HTTPError):
            server.rpc("reload_weights")
        with pytest.raises(httpx.HTTPError):
            server.logprobs()
        assert REFUSAL in server.log


def test_two_pipeline_stages(model):
    with serve(model, *FLOAT32, "--pipeline-parallel-size", "2") as server:
        assert_right(server, model)
        assert [counts["fused_moe"] for counts in server.rpc("take_counts")] == [1, 1]
        layers = [[layer["layer"] for layer in rank["layers"]] for rank in server.ranks()]
    assert layers == [["model.layers.0.mlp.experts"], ["model.layers.1.mlp.experts"]]


def test_16_experts_on_three_ranks(model):
    with serve(model, *FLOAT32, "--data-parallel-size", "3", *EXPERT_PARALLEL) as server:
        assert_right(server, model, requests=4)
        assert server.take_counts().keys() == {"grouped_topk", "fused_experts"}
        assert [rank["data_parallel_rank"] for rank in server.ranks()] == [0, 1, 2]


def test_sequence_parallel_ranks_in_fp8(model, tmp_path_factory):
    model, rounded = quantize_checkpoint(model, tmp_path_factory.mktemp("fp8"), "fp8_block")
    sizes = ("--data-parallel-size", "2", "--tensor-parallel-size", "2")
    with serve(model, "--dtype", "bfloat16", *sizes, *EXPERT_PARALLEL) as server:
        served = server.logprobs()
        assert server.take_counts().keys() == {"grouped_topk", "fused_experts"}
        assert [layer["verdict"] for layer in server.layers()] == ["ok"] * 4 * 2
    assert_factor_once(served, rounded)


def test_load_balancing_with_redundant_experts(model):
    balancing = {"num_redundant_experts": 4, "window_size": 2, "step_interval": 2}
    balancing |= {"use_async": False, "communicator": "torch_gloo"}
    arguments = ("--enable-eplb", "--eplb-config", json.dumps(balancing), *EXPERT_PARALLEL)
    with serve(model, *TWO_RANKS, *arguments) as server:
        for _ in range(4):  # the experts move between these
            assert_right(server, model)
        assert server.take_counts().keys() == {"grouped_topk", "fused_experts"}
        assert "Rearranged experts" in server.log


def test_a_speculative_layer_is_audited_too(model):
    add_draft_layer(model)
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 1})
    with serve(model, *FLOAT32, "--speculative-config", speculation) as server:
        tokens, logprobs = server.generate(PROMPT, 4)
        layers = server.layers()
        assert server.take_counts()["fused_moe"] > 0
    assert [layer["verdict"] for layer in layers] == ["ok"] * 3
    assert torch.allclose(
        logprobs, reference_logprobs(model, PROMPT + tokens)[-4:], rtol=0, atol=1e-4
    )


def test_a_refusal_on_one_rank_stops_them_all(model):
    with (
        pytest.raises(DidNotStart, match=REFUSAL),
        serve(model, *TWO_RANKS, extension=FAULTY, FAULTY_FROM_THE_START="1"),
    ):
        pass
