"""vLLM's layers with 4-bit checkpoints, and with every activation, through our experts."""

import json

import pytest
import torch
import transformers

from tests.support.checkpoints import edit_config, make_checkpoint
from tests.support.quantized import quantize_checkpoint
from tests.support.releases import skip_if_lacking
from tests.support.toy import inputs, load_model, reports, run_block

BF16_ERROR = 0.02  # of a token's norm; rounding to four bits moves it by 0.15
FORMATS = {
    "ct_w4a16": "int4_g32",
    "ct_w4a16_asymmetric": "int4_g64_zp",
    "gptq": "int4_g32",
    "awq": "int4_g32_zp",
    "ct_mxfp4": "mxfp4",
    "gpt_oss_mxfp4": "mxfp4",
    "ct_nvfp4": "nvfp4",
    "modelopt_nvfp4": "nvfp4",
}


def checkpoint(tmp_path, scheme):
    family = "gpt_oss" if "gpt_oss" in scheme else "qwen3_moe"
    source = make_checkpoint(tmp_path / "source", family, num_hidden_layers=1)
    return quantize_checkpoint(source, tmp_path, scheme)


def assert_near(got, right):
    """Two scores may round to the same bfloat16 and swap a token's last expert."""
    errors = (got.float() - right.float()).norm(dim=1) / right.float().norm(dim=1)
    assert (errors > BF16_ERROR).sum() <= 1


def assert_ours_and_vllms_match_transformers(site, rounded):
    model = transformers.AutoModelForCausalLM.from_pretrained(rounded, dtype=torch.bfloat16)
    with torch.no_grad():
        right = model.model.layers[0].mlp(inputs(12)[None])
    right = (right[0] if isinstance(right, tuple) else right)[0]
    assert_near(run_block(site.block, inputs(12), site.vllm_config), right)
    site.runner.routed_experts.beside = None
    assert_near(run_block(site.block, inputs(12), site.vllm_config), right)


@pytest.mark.parametrize("scheme", FORMATS)
def test_checkpoints_stay_packed_and_match_transformers(tmp_path, scheme):
    skip_if_lacking(scheme)
    folder, rounded = checkpoint(tmp_path, scheme)
    (site,) = load_model(folder, dtype="bfloat16")
    (report,) = reports([site])
    assert (report["experts"], report["verdict"]) == ("moe-plugin", "ok"), report
    layer = site.runner.routed_experts
    assert layer.beside.experts.weight_format == FORMATS[scheme]
    held = {tensor.data_ptr(): tensor.nbytes for tensor in layer.parameters()}
    assert sum(held.values()) < 16 * 3 * 128 * 128 * 0.65
    assert_ours_and_vllms_match_transformers(site, rounded)


def test_gpt_oss_in_bfloat16(tmp_path):
    folder = make_checkpoint(tmp_path, "gpt_oss", num_hidden_layers=1)
    (site,) = load_model(folder, dtype="bfloat16")
    assert reports([site])[0]["experts"] == "moe-plugin"
    assert_ours_and_vllms_match_transformers(site, folder)


@pytest.mark.parametrize("scheme", ["gptq", "ct_w4a16"])
def test_an_activation_order_is_refused(tmp_path, scheme):
    folder, _ = checkpoint(tmp_path, scheme)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if scheme == "gptq":
        config["desc_act"] = True
    else:
        config["config_groups"]["experts"]["weights"]["actorder"] = "group"
    edit_config(folder, quantization_config=config)
    with pytest.raises(
        (ValueError, NotImplementedError), match=r"activation order|actorder|desc_act"
    ):
        load_model(folder, dtype="bfloat16")


@pytest.mark.parametrize(
    "layer",
    [
        {"has_bias": True},
        {"has_bias": True, "activation": "swigluoai"},
        {
            "activation": "swigluoai_uninterleave",
            "swiglu_limit": 0.5,
            "swiglu_alpha": 1.702,
            "swiglu_beta": 1.0,
        },
        {"activation": "swiglustep", "swiglu_limit": 0.5},
        {"activation": "situ", "activation_situ_beta": 1.0, "activation_situ_linear_beta": 2.0},
        {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
        {"apply_router_weight_on_input": True, "renormalize": False},
    ],
    ids=lambda layer: str(layer.get("activation", next(iter(layer)))),
)
def test_each_form_of_mlp_gives_what_the_stand_in_does(toy, layer, monkeypatch):
    skip_if_lacking(layer.get("activation"))
    if "apply_router_weight_on_input" in layer:  # vLLM allows that only with one expert a token
        monkeypatch.setattr("tests.support.toy.TOP_K", 1)
    block = toy.build(1.0, **layer)
    report = toy.load(block)
    assert (report["experts"], report["verdict"]) == ("moe-plugin", "ok"), report
    ours = toy.run(block, inputs(12))
    block.experts.routed_experts.beside = None
    assert_near(ours, toy.run(block, inputs(12)))
