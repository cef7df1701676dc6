"""`vllm serve` on a Hopper GPU, through our kernels, with torch.compile and CUDA graphs on."""

import pytest
import torch

from tests.support.checkpoints import PROMPT, make_checkpoint
from tests.support.quantized import assert_factor_once, quantize_checkpoint
from tests.support.server import serve

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)
STEPS = 16


def test_block_fp8_with_cuda_graphs(tmp_path):
    source = make_checkpoint(tmp_path / "source", "glm4_moe")
    model, rounded = quantize_checkpoint(source, tmp_path, "fp8_block")
    arguments = ("--dtype", "bfloat16", "--gpu-memory-utilization", "0.2")
    with serve(model, *arguments, VLLM_WORKER_MULTIPROC_METHOD="spawn") as server:
        for layer in server.layers():
            assert (layer["router"], layer["router_reason"]) == ("moe-plugin", "Triton")
            assert (layer["experts"], layer["verdict"]) == ("moe-plugin", "ok")
        prefill = server.logprobs()
        tokens, decode = server.generate(PROMPT, STEPS)
        # A replayed graph runs no Python, so it does not count.
        assert server.take_counts().get("fused_moe", 0) < STEPS
    assert_factor_once(prefill, rounded)
    assert_factor_once(decode, rounded, PROMPT + tokens)


def test_the_race_runs_in_cuda_graphs_and_a_second_start_chooses_the_same(tmp_path):
    source = make_checkpoint(tmp_path / "source", "glm4_moe")
    model, rounded = quantize_checkpoint(source, tmp_path, "fp8_block")
    arguments = ("--dtype", "bfloat16", "--gpu-memory-utilization", "0.2")
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "MOE_PLUGIN_MODE": "full"}
    speeds = []
    for _ in range(2):
        with serve(model, *arguments, **variables) as server:
            speeds += [layer["speed"] for layer in server.layers()]
            assert_factor_once(server.logprobs(), rounded)
    assert len(speeds[0]) > 8 and all(speed == speeds[0] for speed in speeds)
