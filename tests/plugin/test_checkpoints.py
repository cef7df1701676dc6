"""Checkpoints that stock vLLM serves wrongly, or cannot load: each is repaired or refused."""

import json
import re
from fnmatch import fnmatch

import pytest
import torch
import transformers
from vllm.model_executor.layers.fused_moe.router import zero_expert_router
from vllm.model_executor.model_loader import get_model_loader

from moe_plugin.adapter import offline
from moe_plugin.adapter.blocks import trigger
from moe_plugin.adapter.blocks.trigger import Refusal
from moe_plugin.audit import checkpoint
from tests.support.checkpoints import add_draft_layer, edit_config, edit_weights, make_checkpoint
from tests.support.quantized import SCHEMES, quantize_checkpoint
from tests.support.releases import skip_if_lacking
from tests.support.toy import inputs, load_model, reports, run_block

ONE = {"num_hidden_layers": 1}
BIAS = "e_score_correction_bias"


def without_keys(folder, *keys):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in keys}))


def transformers_block(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return next(module for module in model.modules() if hasattr(module, "experts"))


@torch.no_grad()
def error(site, block):
    x = inputs(64)
    right = block(x.float()[None])[0]
    got = run_block(site.block, x, site.vllm_config)
    return float(((got - right).norm(dim=1) / right.norm(dim=1)).median())


def refused(folder, pattern, **options):
    with pytest.raises(Refusal, match=pattern):
        load_model(folder, **options)


def test_the_status_names_the_reference_and_what_was_read(tmp_path):
    (report,) = reports(load_model(make_checkpoint(tmp_path, "deepseek_v3", **ONE)))
    assert report["verdict"] == "ok"
    assert re.fullmatch(
        r"transformers' DeepseekV3MoE and the checkpoint's router; the block and the decoder "
        r"layer; a slice of every expert and the shared expert from the checkpoint; "
        r"experts (\d+, ){15}15 and the shared expert from the checkpoint",
        report["compared_with"],
    )


@pytest.mark.parametrize(
    ("family", "absent"),
    [
        ("kimi_k2", ["scoring_func"]),
        ("deepseek_v3", ["scoring_func", "topk_method"]),
        ("deepseek_v3", ["topk_method"]),
    ],
)
def test_a_config_that_leaves_its_routing_to_the_class(
    tmp_path, monkeypatch, stock, family, absent
):
    monkeypatch.setattr(transformers.DeepseekV3Config, "model_type", "deepseek_v3")  # vLLM sets it
    block = transformers_block(make_checkpoint(tmp_path, "deepseek_v3", **ONE))
    edit_config(tmp_path, model_type=family)
    without_keys(tmp_path, *absent)
    (site,) = load_model(tmp_path)
    assert trigger.report_of(site.runner)["verdict"] == "repaired"
    assert error(site, block) < 0.02
    if "topk_method" not in absent:  # without which stock vLLM does not load at all
        stock()
        assert error(load_model(tmp_path)[0], block) > 0.2


def test_a_key_that_vllm_follows_and_transformers_does_not(tmp_path):
    make_checkpoint(tmp_path, "cohere2_moe", norm_topk_prob=False, **ONE)
    refused(tmp_path, "vLLM follows the config's norm_topk_prob")
    (site,) = load_model(tmp_path, hf_overrides={"norm_topk_prob": True})
    assert error(site, transformers_block(tmp_path)) < 0.02


def test_deepseek_v2_that_renormalizes(tmp_path):
    make_checkpoint(tmp_path, "deepseek_v2", norm_topk_prob=True, **ONE)
    refused(tmp_path, "DeepSeek-V2's own code renormalizes and leaves the factor out")
    (report,) = reports(load_model(tmp_path, hf_overrides={"routed_scaling_factor": 1}))
    assert (report["verdict"], report["expected_factor"]) == ("ok", 1.0)
    assert report["compared_with"].startswith("the config's keys")


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"quantization": "fp8_per_block"}], ids=str
)
def test_an_activation_that_vllm_ignores(tmp_path, options):
    make_checkpoint(tmp_path, "qwen3_moe", hidden_act="gelu", **ONE)
    refused(tmp_path, r"off expert \d+ .* Its activation|activation of expert \d+", **options)


@pytest.mark.parametrize("scheme", ["modelopt_fp8", "modelopt_nvfp4"])
def test_an_activation_that_rounding_could_hide(tmp_path, scheme):
    """Static scales are tried on small inputs too, and four bits are allowed a large error."""
    source = make_checkpoint(tmp_path / "source", "qwen3_moe", hidden_act="gelu", **ONE)
    folder = quantize_checkpoint(source, tmp_path, scheme)[0]
    refused(folder, r"does not follow the activation of expert \d+", dtype="bfloat16")


@pytest.mark.parametrize("hidden", [256, 384])
def test_longcats_identity_experts(tmp_path, monkeypatch, hidden):
    make_checkpoint(tmp_path, "longcat_flash", hidden_size=hidden)
    if hidden == 384:  # vLLM's kernel writes only whole blocks of 256 columns
        refused(tmp_path, "off that of transformers' LongcatFlashMoE|identity experts")
        return
    assert reports(load_model(tmp_path))[0]["verdict"] == "ok"
    real = zero_expert_router.zero_experts_compute_triton
    monkeypatch.setattr(
        zero_expert_router, "zero_experts_compute_triton", lambda **k: real(**k) / 2.5
    )
    refused(tmp_path, r"identity experts .* count 0\.4 times")


@pytest.mark.parametrize("absent", [[], ["topk_method"]])
def test_a_bias_that_is_absent(tmp_path, absent):
    make_checkpoint(tmp_path, "deepseek_v3", **ONE)
    edit_weights(tmp_path, lambda name, tensor: None if BIAS in name else tensor)
    without_keys(tmp_path, *absent)
    refused(tmp_path, f"checkpoint (gave nothing for|lacks) model.layers.0.mlp.gate.{BIAS}")


@pytest.mark.parametrize("name", [BIAS, "experts.13.up_proj.weight"])
def test_values_that_are_not_finite(tmp_path, name):
    def spoil(stored, tensor):
        return tensor.index_fill(0, torch.arange(3), torch.nan) if name in stored else tensor

    edit_weights(make_checkpoint(tmp_path, "deepseek_v3", **ONE), spoil)
    refused(tmp_path, rf"values of model.layers.0.mlp.\S*({BIAS}|w13_weight) are not finite")


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8_per_block"}], ids=["bf16", "online"])
@pytest.mark.parametrize(
    "absent", [".experts.", ".experts.13.up_proj", "experts.*.up_proj", "shared_experts.down"]
)
def test_experts_that_are_absent(tmp_path, absent, options):
    make_checkpoint(tmp_path, "deepseek_v3", **ONE)
    edit_weights(
        tmp_path,
        lambda name, tensor: (
            None
            if fnmatch(name, f"*{absent}*") and ("shared" in name) == ("shared" in absent)
            else tensor
        ),
    )
    lacks = "gave nothing for|lacks|lacks the other half of|has no tensors under"
    refused(tmp_path, rf"checkpoint ({lacks}) model.layers.0.mlp", **options)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if "gpt_oss" not in name])
def test_no_healthy_quantized_checkpoint_is_refused(tmp_path, scheme):
    skip_if_lacking(scheme)
    source = make_checkpoint(tmp_path / "source", "deepseek_v3", **ONE)
    folder, _ = quantize_checkpoint(source, tmp_path, scheme)
    (report,) = reports(load_model(folder, dtype="bfloat16"))
    assert report["verdict"] == "ok", report
    assert "a slice of every expert and the shared expert" in report["compared_with"]


def test_block_fp8_without_the_experts_scales(tmp_path):
    source = make_checkpoint(tmp_path / "source", "deepseek_v3", **ONE)
    folder = quantize_checkpoint(source, tmp_path, "fp8_block")[0]
    edit_weights(folder, lambda name, tensor: None if "scale_inv" in name else tensor)
    refused(folder, r"gave nothing for \S+w13_weight_scale_inv")


@pytest.mark.parametrize("name", ["mlp.gate", "shared_experts.down_proj"])
def test_block_fp8_whose_float_layer_is_not_listed_as_ignored(tmp_path, name):
    family = "qwen3_moe" if name == "mlp.gate" else "deepseek_v3"
    folder = quantize_checkpoint(
        make_checkpoint(tmp_path / "s", family, **ONE), tmp_path, "fp8_block"
    )[0]
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    listed = [each for each in quantization["ignored_layers"] if not each.endswith(name)]
    edit_config(folder, quantization_config=quantization | {"ignored_layers": listed})
    refused(
        folder, rf"gave nothing for \S+{name}.weight_scale_inv\. If that layer is not quantized"
    )


def test_weights_that_the_loader_scrambles(tmp_path, monkeypatch):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    def swapped(self, param, weight, name, shard_id, *rest, real=RoutedExperts.weight_loader):
        return real(self, param, weight, name, {"w1": "w3", "w3": "w1"}.get(shard_id, "w2"), *rest)

    monkeypatch.setattr(RoutedExperts, "weight_loader", swapped)
    refused(make_checkpoint(tmp_path, "qwen3_moe", **ONE), r"off expert \d+ .* from the checkpoint")


def test_one_expert_that_the_loader_gives_anothers_weights(tmp_path, monkeypatch):
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    def load_weights(self, weights, real=Qwen3MoeForCausalLM.load_weights):
        tensors, name = dict(weights), "model.layers.0.mlp.experts.{}.down_proj.weight".format
        return real(self, (tensors | {name(11): tensors[name(10)]}).items())

    monkeypatch.setattr(Qwen3MoeForCausalLM, "load_weights", load_weights)
    refused(make_checkpoint(tmp_path, "qwen3_moe", **ONE), r"off expert 11 .* from the checkpoint")


def test_a_gate_that_is_not_the_checkpoints(tmp_path, monkeypatch):
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    def load_weights(self, weights, real=Qwen3MoeForCausalLM.load_weights):
        return real(self, ((n, t.roll(1, 0) if "mlp.gate." in n else t) for n, t in weights))

    monkeypatch.setattr(Qwen3MoeForCausalLM, "load_weights", load_weights)
    refused(make_checkpoint(tmp_path, "qwen3_moe", **ONE), "its gate's logits are not those of")


def test_a_large_bias_that_vllm_rounds(tmp_path, monkeypatch):
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

    def build(self, *args, real=DeepseekV2MoE.__init__, **kwargs):
        real(self, *args, **kwargs)
        bias = self.gate.e_score_correction_bias
        bias.data = bias.data.bfloat16()

    monkeypatch.setattr(DeepseekV2MoE, "__init__", build)
    make_checkpoint(tmp_path, "deepseek_v3", **ONE)
    edit_weights(tmp_path, lambda name, tensor: tensor + 7 if BIAS in name else tensor)
    (site,) = load_model(tmp_path)
    assert trigger.report_of(site.runner)["detail"] == f"vLLM rounded gate.{BIAS} to bfloat16"
    assert error(site, transformers_block(tmp_path)) < 0.02


def test_deepseeks_draft_layer(tmp_path):
    def draft(dtype):
        speculation = {"method": "mtp", "num_speculative_tokens": 1}
        config = offline.configure(tmp_path, dtype=dtype, speculative_config=speculation)
        with offline.as_rank(config):
            loader = get_model_loader(config.load_config)
            model = loader.load_model(config, config.speculative_config.draft_model_config)
        return trigger.report_of(offline.runners(model)[0][0])

    add_draft_layer(make_checkpoint(tmp_path, "deepseek_v3"))
    report = draft("bfloat16")
    assert report["verdict"] == "ok"
    assert report["compared_with"].endswith("from the checkpoint")
    with pytest.raises(Refusal, match=r"draft layer .* --dtype bfloat16"):
        draft("float16")


def test_only_a_small_share_of_a_large_checkpoint_is_read(tmp_path, monkeypatch):
    read = {}

    def getitem(self, name, real=checkpoint.Checkpoint.__getitem__):
        tensor = real(self, name)
        monkeypatch.setattr(tensor, "to", lambda *a: read.setdefault(name, tensor), raising=False)
        return tensor

    monkeypatch.setattr(checkpoint, "FIRST_BYTES", 0)
    monkeypatch.setattr(checkpoint.Checkpoint, "__getitem__", getitem)
    make_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=8)
    found = reports(load_model(tmp_path))
    assert {report["verdict"] for report in found} == {"ok"}
    assert 1 < sum(report["compared_with"].endswith("as loaded") for report in found) < 7
    share = sum(t.nbytes for t in read.values()) / (tmp_path / "model.safetensors").stat().st_size
    assert 0.01 < share < 0.05


def test_the_layers_together_read_every_expert_and_the_last_one_early(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FIRST_BYTES", 0)
    monkeypatch.setattr(checkpoint, "SHARE_OF_LAYER", 0.15)  # under 5 of a layer's 32
    make_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=8, num_experts=32)
    said = (report["compared_with"].rpartition(";")[2] for report in reports(load_model(tmp_path)))
    read = [set(map(int, re.findall(r"\d+", phrase))) for phrase in said]
    assert 31 in read[0]
    assert max(map(len, read)) < 8
    assert set().union(*read) == set(range(32))
