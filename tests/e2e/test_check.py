"""`moe-plugin check`, as a user runs it."""

import json

import pytest

from tests.support.checkpoints import COMMON, FAMILIES
from tests.support.server import run_forked

DEEPSEEK_V3 = (
    COMMON
    | FAMILIES["deepseek_v3"]
    | {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
    }
)
GREEDY_V2 = (
    COMMON
    | FAMILIES["deepseek_v2"]
    | {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "topk_method": "greedy",
        "routed_scaling_factor": 16,
    }
)
KIMI_K2 = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "auto_map": {"AutoConfig": "remote.Config"},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "n_routed_experts": 384,
    "moe_intermediate_size": 2048,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
}


def check(folder, config, *arguments):
    if config is not None:
        text = config if isinstance(config, str) else json.dumps(config)
        (folder / "config.json").write_text(text, encoding="utf-8")
    return run_forked(["moe-plugin", "check", str(folder), *arguments])


def test_a_right_model_and_no_remote_code(tmp_path):
    (tmp_path / "remote.py").write_text("raise SystemExit(77)")
    code, output, _ = check(tmp_path, KIMI_K2, "--json")
    result = json.loads(output)
    assert (code, result["verdict"]) == (0, "ok")
    (layer,) = result["layers"]
    assert (layer["count"], layer["expected_factor"]) == (2, 2.827)
    for side in ("stock", "plugin"):
        assert layer[side]["measured_factor"] == pytest.approx(2.827, rel=0.005)


def test_a_model_that_needs_the_plugin_in_a_file_from_windows(tmp_path):
    code, output, _ = check(
        tmp_path, "\ufeff" + json.dumps(GREEDY_V2, indent=1).replace("\n", "\r\n")
    )
    assert code == 1
    assert " ".join(output.split()).startswith("First layer Layers Expected Stock vLLM With plugin")
    assert "wrong" in output and "16 repaired" in output


def test_a_model_that_the_plugin_refuses(tmp_path):
    config = DEEPSEEK_V3 | {"architectures": ["PanguUltraMoEForCausalLM"], "sandwich_norm": True}
    code, output, _ = check(tmp_path, config, "--dtype", "float16")
    assert code == 3
    assert "--dtype bfloat16" in output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ('{"model_type": ', "cannot be read as JSON"),
        ("[]", "not an object"),
        ({}, "no model_type"),
        ({"model_type": "new", "auto_map": {}}, "--trust-remote-code"),
        (DEEPSEEK_V3 | {"routed_scaling_factor": "2.5"}, "needs a positive number"),
        (DEEPSEEK_V3 | {"route_scale": 16}, "routed_scaling_factor=2.5 and route_scale=16"),
        (DEEPSEEK_V3 | {"hidden_size": "wide"}, "hidden_size"),
        (COMMON | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "no MoE layers"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "no MoE layers"),
    ],
)
def test_one_clear_line(tmp_path, config, message):
    code, output, errors = check(tmp_path, config)
    assert (code, output) == (2, "")
    (line,) = errors.splitlines()
    assert message in line
