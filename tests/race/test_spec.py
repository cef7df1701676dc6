import json

import pytest

from evals.speed.shapes import SHAPES
from moe_plugin.model_config import ConfigError
from moe_plugin.race.spec import model_spec

BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
V3 = {
    "model_type": "deepseek_v3",
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.5,
    "quantization_config": BLOCK,
}


@pytest.fixture
def read(tmp_path):
    def read(config, ranks=1, expert_parallel=False, format=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return model_spec(str(tmp_path), ranks, expert_parallel, format)

    return read


def compressed(strategy, dynamic=True, **weights):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy} | weights
    group = {"weights": weights, "input_activations": {"dynamic": dynamic}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    "config",
    [
        V3,
        {"model_type": "kimi_k25", "hidden_size": 1152, "text_config": V3},
        V3 | {"num_experts": None, "moe_latent_size": None, "hidden_size": 7168.0},
        V3 | {"n_routed_experts": None, "num_local_experts": 256},
        V3 | {"num_experts_per_tok": None, "moe_topk": [8, 8, 8]},
        V3 | {"routed_scaling_factor": None, "route_scale": 2.5},
        V3 | {"scoring_func": None, "topk_method": None},
    ],
)
def test_each_spelling_gives_the_same_shape(read, config):
    for split, name in ((False, "deepseek-v3-tp8"), (True, "deepseek-v3-ep8")):
        spec = read(config, 8, split)
        assert spec == SHAPES[name]


def test_a_config_as_transformers_saves_it(read):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(norm_topk_prob=True).to_json_string(use_diff=False)
    spec = read(json.loads(config))
    assert spec == SHAPES["qwen3-30b-a3b"].labelled("bf16")


@pytest.mark.parametrize(
    ("changes", "ranks", "expected"),
    [
        ({"quantization_config": None}, 1, "bf16"),
        ({"quantization_config": None, "torch_dtype": "float16"}, 1, "fp16"),
        ({"quantization_config": {"quant_method": "fp8"}}, 1, "fp8_tensor"),
        ({"quantization_config": {"quant_algo": "FP8"}}, 1, "fp8_tensor+static"),
        ({"quantization_config": compressed("tensor", False)}, 1, "fp8_tensor+static"),
        ({"quantization_config": compressed("channel")}, 1, "fp8_channel"),
        ({"quantization_config": compressed("block", block_structure=[128, 128])}, 1, "fp8_block"),
        ({"swiglu_limit": 10}, 32, "fp8_block64+clamp"),
        ({"hidden_act": "gelu_pytorch_tanh"}, 64, "fp8_block32+gelu_tanh"),
    ],
)
def test_the_format(read, changes, ranks, expected):
    assert read(V3 | changes, ranks).label == expected


def test_a_given_format_replaces_the_configs(read):
    config = V3 | {"quantization_config": {"quant_method": "awq"}}
    assert read(config, format="fp8_channel").format == "fp8_channel"


@pytest.mark.parametrize(
    ("changes", "options", "said"),
    [
        ({"n_routed_experts": None}, {}, "no MoE layer"),
        ({"hidden_size": "7168"}, {}, "hidden_size"),
        ({"num_experts_per_tok": [8, 4]}, {}, "num_experts_per_tok"),
        ({"num_experts_per_tok": True}, {}, "num_experts_per_tok"),
        ({"n_group": 7}, {}, "cannot route"),
        ({"routed_scaling_factor": -1}, {}, "routed_scaling_factor"),
        ({"hidden_act": "relu2"}, {}, "relu2"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "awq"),
        ({"quantization_config": "fp8"}, {}, "--format"),
        ({"quantization_config": compressed("channel", type="int")}, {}, "--format"),
        ({}, {"ranks": 3}, "3 ranks"),
        ({}, {"ranks": 128}, "shard of 16"),
        ({}, {"ranks": 512, "expert_parallel": True}, "512 ranks"),
        ({}, {"format": "int4"}, "int4"),
        ({}, {"format": "bf16+static"}, "needs fp8_tensor"),
    ],
)
def test_a_bad_config_gets_one_line(read, changes, options, said):
    with pytest.raises(ConfigError, match=said) as caught:
        read(V3 | changes, **options)
    assert "\n" not in str(caught.value)
