"""The layer that the tuner and the benchmarks take from a model's config."""

import json
from argparse import Namespace

import pytest

from evals.speed import models
from evals.speed.shapes import SHAPES
from moe_plugin.commands.model_layer import build
from moe_plugin.model_config import ConfigError
from tests.support.quantized import SCHEMES

WHOLE = {"moe_intermediate_size": 2048, "intermediate_size": 18432, "num_attention_heads": 128}
V3 = models.COMMON | models.MODELS["deepseek-v3-tp8"] | WHOLE | {"num_hidden_layers": 1}
V3 |= {"num_key_value_heads": 128}


def split(ranks=1, whole_experts=False):
    return Namespace(
        tensor_parallel_size=ranks, enable_expert_parallel=whole_experts, trust_remote_code=False
    )


@pytest.fixture
def read(tmp_path):
    def read(config, *arguments, label=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return build(str(tmp_path), split(*arguments), label)

    return read


@pytest.mark.parametrize("name", models.MODELS)
def test_the_served_models_have_the_benchmarks_layers(name, tmp_path):
    assert build(str(models.write(name, tmp_path, toy=False)), split()) == SHAPES[name]


def test_each_split_gives_the_first_ranks_share(read):
    assert read(V3, 8) == SHAPES["deepseek-v3-tp8"]
    assert read(V3, 8, True) == SHAPES["deepseek-v3-ep8"]


@pytest.mark.parametrize(
    ("scheme", "ranks", "label"),
    [
        (None, 1, "bf16"),
        ("fp8_block", 32, "fp8_block64"),
        ("fp8_tensor", 1, "fp8_tensor"),
        ("modelopt_fp8", 1, "fp8_tensor+static"),
        ("ct_fp8_channel", 1, "fp8_channel"),
        ("ct_w4a16", 1, "int4_g32"),
        ("ct_w4a16_asymmetric", 1, "int4_g64_zp"),
        ("gptq", 1, "int4_g32"),
        ("awq", 1, "int4_g32_zp"),
        ("ct_mxfp4", 1, "mxfp4"),
        ("modelopt_nvfp4", 1, "nvfp4"),
    ],
)
def test_the_format(read, scheme, ranks, label):
    quantization = {"quantization_config": scheme and SCHEMES[scheme][1]([])}
    assert read(V3 | quantization, ranks).label == label


def test_a_given_format_replaces_the_configs(read):
    assert read(V3, label="fp8_channel").format == "fp8_channel"


@pytest.mark.parametrize(
    ("changes", "arguments", "label", "said"),
    [
        ({"n_routed_experts": None}, (), None, "cannot build"),
        ({"hidden_size": "7168"}, (), None, "hidden_size"),
        ({"quantization_config": SCHEMES["ct_int8"][1]([])}, (), None, "--format"),
        ({}, (3,), None, "divisible"),
        ({}, (128,), "fp8_block", "shard of 16"),
        ({}, (), "int4", "int4"),
        ({}, (), "bf16+static", "needs fp8_tensor"),
    ],
)
def test_a_bad_config_gets_one_line(read, changes, arguments, label, said):
    with pytest.raises(ConfigError, match=said) as caught:
        read(V3 | changes, *arguments, label=label)
    assert "\n" not in str(caught.value)
