"""`moe-plugin check`, as a user runs it."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import COMMON, FAMILIES, edit_weights, make_checkpoint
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


PUBLISHED = Path(__file__).parents[3] / "shared" / "configs"


def check(folder, config, *arguments):
    if config is not None:
        text = json.dumps(config) if isinstance(config, dict) else config
        (folder / "config.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    return run_forked(["moe-plugin", "check", str(folder), *arguments])


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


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
    code, output, _ = check(tmp_path, json.dumps(GREEDY_V2, indent=1).replace("\n", "\r\n"))
    assert code == 1
    assert " ".join(output.split()).startswith("First layer Layers Expected Stock vLLM With plugin")
    assert "wrong" in output and "16 repaired" in output


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_a_config_as_transformers_saves_it(tmp_path, model_type):
    config = without(DEEPSEEK_V3, "scoring_func", "topk_method")
    code, output, _ = check(tmp_path, config | {"model_type": model_type, "q_lora_rank": 64})
    assert code == 1
    assert "scoring_func=softmax for sigmoid, no gate.e_score_correction_bias" in output
    assert output.endswith("With the plugin they match, with random unquantized weights.\n")


def test_overrides_and_a_split_that_loads(tmp_path):
    overrides = '{"routed_scaling_factor": 1, "num_attention_heads": 4, "num_key_value_heads": 4}'
    code, output, _ = check(
        tmp_path, DEEPSEEK_V3, "-tp", "4", "--hf-overrides", overrides, "--json"
    )
    result = json.loads(output)
    assert (code, result["ranks"], result["split"]["loads"]) == (0, 4, True)
    assert result["layers"][0]["expected_factor"] == 1


@pytest.mark.parametrize(
    ("changes", "arguments", "said"),
    [
        ({}, ["-tp", "4"], "attention heads"),
        ({"moe_intermediate_size": 101}, ["-tp", "2"], "intermediate size, 101"),
    ],
)
def test_a_split_that_will_not_load(tmp_path, changes, arguments, said):
    code, output, _ = check(tmp_path, DEEPSEEK_V3 | {"n_shared_experts": 2} | changes, *arguments)
    assert code == 3
    assert output.splitlines()[-1].startswith("This split will not load")
    assert said in output


def test_a_folder_with_weights(tmp_path):
    make_checkpoint(tmp_path, "deepseek_v3")
    code, output, _ = check(tmp_path, None, "-tp", "2", "--enable-expert-parallel")
    assert code == 0
    assert "The MoE tensors of 2 layers have the reference's names and shapes." in output
    edit_weights(tmp_path, lambda n, t: torch.zeros(5, 7) if "1.mlp.experts.9.down" in n else t)
    code, output, _ = check(tmp_path, None)
    assert code == 3
    assert "model.layers.1.mlp.experts.9.down_proj.weight has shape [5, 7]" in output


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs published configs in ../shared/configs")
@pytest.mark.parametrize(
    "model",
    [
        "meta-llama--Llama-4-Scout-17B-16E-Instruct",
        "meituan-longcat--LongCat-Flash-Lite",
        "mistralai--Mistral-Large-3-675B-Instruct-2512",
        "mistralai--Mistral-Small-4-119B-2603",
        "moonshotai--Kimi-K3",
        "google--gemma-4-26B-A4B",
    ],
)
def test_published_configs_that_are_unusual(model):
    code, output, errors = check(PUBLISHED / model, None)
    assert code == 0, output + errors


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
        ("\ufeff" + json.dumps(DEEPSEEK_V3), "vLLM will not read"),
        (json.dumps(DEEPSEEK_V3).encode("utf-16"), "because it is in UTF-16"),
        (b"GGUF\3\0\0\0", "is a GGUF file"),
        ('{"a":' * 985 + "1" + "}" * 985, "nested more than|cannot be read as JSON"),
        (DEEPSEEK_V3 | {"topk_group": 5}, "topk_group is 5, which is more than its n_group, 4"),
        (DEEPSEEK_V3 | {"num_hidden_layers": 100_000}, "num_hidden_layers is 100000; the limit"),
        (DEEPSEEK_V3 | {"routed_scaling_factor": 10**400}, "too large to be a number"),
        (DEEPSEEK_V3 | {"hidden_act": "\x1b[2Jsilu"}, r"\\x1b\[2Jsilu"),
        ({"model_type": "new", "auto_map": {}}, "--trust-remote-code"),
        (DEEPSEEK_V3 | {"routed_scaling_factor": "2.5"}, "needs a positive number"),
        (DEEPSEEK_V3 | {"route_scale": 16}, "routed_scaling_factor=2.5 and route_scale=16"),
        (DEEPSEEK_V3 | {"hidden_size": "wide"}, "hidden_size"),
        (COMMON | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "no MoE layers"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "no MoE layers"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_one_clear_line(tmp_path, config, message):
    code, output, errors = check(tmp_path, config)
    assert (code, output) == (2, "")
    (line,) = errors.splitlines()
    assert re.search(message, line) and line.isprintable()


def test_an_error_as_json():
    code, output, errors = run_forked(["moe-plugin", "check", "~nouser/x", "--json"])
    assert (code, errors) == (2, "moe-plugin: ~nouser/x does not exist\n")
    assert json.loads(output) == {"model": "~nouser/x", "verdict": None, "error": errors[12:-1]}
