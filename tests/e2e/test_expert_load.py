"""On several ranks, the expert load is exactly what transformers' routers give."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import PROMPT, make_checkpoint
from tests.support.expert_load import reference_load, served_load
from tests.support.offline_llm import status_and_load
from tests.support.server import serve

PROMPTS = [PROMPT[first:] for first in range(5)]  # odd and even lengths


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path, "qwen3_moe")


def test_data_and_sequence_parallel_ranks(model):
    """An idle rank runs dummy batches, and an odd batch is padded before it is split in two."""
    split = "--data-parallel-size 2 --tensor-parallel-size 2 --enable-expert-parallel"
    arguments = f"--dtype float32 --api-server-count 1 {split}".split()
    with serve(model, *arguments, MOE_PLUGIN_LOAD="1") as server:
        assert served_load(server) == [[0] * 16] * 2
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(server.logprobs, PROMPTS))
        generated, _ = server.generate(PROMPT[::-1], 5)
        load = served_load(server)
    # The last token is sampled, and never read.
    assert load == reference_load(model, [*PROMPTS, PROMPT[::-1] + generated[:-1]])


def test_the_offline_class_with_pipeline_stages_and_experts_that_move(model):
    balancing = {"num_redundant_experts": 4, "window_size": 2, "step_interval": 2}
    status, load = status_and_load(
        model,
        PROMPTS,
        pipeline_parallel_size=2,
        tensor_parallel_size=2,
        enable_expert_parallel=True,
        enable_eplb=True,
        eplb_config=balancing | {"use_async": False, "communicator": "torch_gloo"},
    )
    assert (status["verdict"], len(status["ranks"])) == ("ok", 4)
    assert load["layers"] == [
        {"layer": f"model.layers.{index}.mlp.experts", "tokens": 110, "tokens_per_expert": counts}
        for index, counts in enumerate(reference_load(model, PROMPTS))
    ]
