"""Whole models that reach vLLM's layer by an unusual way, or whose config is not a clean one."""

import pytest

from moe_plugin.adapter.blocks.trigger import Refusal
from tests.support.checkpoints import FEW_EXPERTS, edit_config, make_checkpoint
from tests.support.toy import load_model, reports


def findings(folder, **options):
    keys = ("verdict", "expected_factor")
    return {tuple(report[key] for key in keys) for report in reports(load_model(folder, **options))}


@pytest.mark.parametrize(("written", "meant"), [(16, 16.0), (None, 1.0)])
def test_an_integer_or_null_factor(tmp_path, written, meant):
    edit_config(make_checkpoint(tmp_path, "deepseek_v2"), routed_scaling_factor=written)
    assert findings(tmp_path) == {("ok", meant)}


def test_a_null_that_could_mean_one_or_the_default(tmp_path):
    edit_config(make_checkpoint(tmp_path, "deepseek_v3"), routed_scaling_factor=None)
    with pytest.raises(Exception, match="'routed_scaling_factor' expected float, got NoneType"):
        load_model(tmp_path)


def test_the_factor_under_a_key_that_the_model_does_not_read(tmp_path):
    edit_config(make_checkpoint(tmp_path, "qwen3_moe"), route_scale=2.5)
    with pytest.raises(Refusal, match="Qwen3MoeSparseMoeBlock never applies the factor"):
        load_model(tmp_path)
    assert findings(tmp_path, hf_overrides={"route_scale": 1}) == {("ok", 1.0)}


@pytest.mark.parametrize("norm_topk_prob", [True, False])
def test_transformers_own_block_is_not_refused(tmp_path, norm_topk_prob):
    make_checkpoint(tmp_path, "glm4_moe", norm_topk_prob=norm_topk_prob)
    first, second = reports(load_model(tmp_path, model_impl="transformers"))
    for report in (first, second):
        assert (report["verdict"], report["expected_factor"]) == ("ok", 2.5)
        assert report["experts"] == "moe-plugin"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dummy_weights_are_not_refused(tmp_path, dtype):
    make_checkpoint(tmp_path, "deepseek_v3")
    assert findings(tmp_path, dtype=dtype, load_format="dummy") <= {
        ("ok", 2.5),
        ("unverified", 2.5),
    }


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_lora": True}, "our kernels lack LoRA"),
        ({"moe_backend": "triton"}, "--moe-backend triton was given"),
    ],
)
def test_vllms_own_triton_experts_are_audited(tmp_path, options, reason):
    make_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=1, **FEW_EXPERTS["deepseek_v3"])
    (report,) = reports(load_model(tmp_path, **options))
    assert (report["experts"], report["experts_reason"]) == ("TritonExperts", reason)
    assert (report["router"], report["verdict"]) == ("moe-plugin", "ok")
