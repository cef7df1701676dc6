"""Each way in which stock vLLM loses the factor or the routing, numbered as in docs/audit.md.

Faults 3 and 11 are served, in tests/e2e/test_repairs.py.
"""

import json

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.platforms import current_platform

from moe_kernels import Routing, reference
from moe_plugin.adapter.blocks.trigger import Refusal
from tests.support import monolithic
from tests.support.checkpoints import edit_config, edit_weights, make_checkpoint
from tests.support.toy import inputs, load_model, reports, run_block

RIGHT, WRONG = 0.02, 0.2
DEEPSEEK = {
    "bias": True,
    "use_grouped_topk": True,
    "num_expert_group": 4,
    "topk_group": 2,
    "scoring_func": "sigmoid",
}
DEEPSEEK_ROUTING = {"num_expert_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}


def with_and_without(toy, stock, make, **routing):
    """The report, once the block is right with the plugin and wrong without it."""
    block = make()
    report = toy.load(block)
    assert toy.error(block, routed_scaling_factor=2.5, **routing) < RIGHT
    assert report["measured_factor"] == pytest.approx(2.5, rel=0.01)
    stock()
    block = make()
    toy.load(block)
    assert toy.error(block, routed_scaling_factor=2.5, **routing) > WRONG
    return report


@pytest.mark.parametrize("scoring_func", ["softmax", "sigmoid"])
def test_1_ungrouped_router_is_not_given_the_factor(toy, stock, mode, scoring_func):
    def make():
        return toy.build(routed_scaling_factor=2.5, scoring_func=scoring_func, shared=True)

    report = with_and_without(toy, stock, make, scoring_func=scoring_func)
    assert (report["verdict"], report["router"]) == ("repaired", "moe-plugin")


@pytest.mark.parametrize("groups", [16, 3])
def test_2_groups_that_do_not_fit(toy, stock, mode, groups):
    def make():
        grouping = {"use_grouped_topk": True, "num_expert_group": groups, "topk_group": 2}
        return toy.build(routed_scaling_factor=2.5, scoring_func="sigmoid", **grouping)

    report = with_and_without(toy, stock, make, scoring_func="sigmoid")
    assert report["verdict"] == {"full": "ok", "audit": "repaired"}[mode]


@pytest.mark.parametrize("bias", [False, True])
def test_4_cpu_router(toy, stock, mode, monkeypatch, bias):
    monkeypatch.setattr(router_factory, "current_platform", current_platform)
    report = with_and_without(toy, stock, lambda: toy.build(routed_scaling_factor=2.5, bias=bias))
    assert report["verdict"] == "repaired"


def custom_routing(factor, **fields):
    def route(hidden_states, gating_output, topk, renormalize):
        routing = Routing(topk, renormalize=renormalize, routed_scaling_factor=factor, **fields)
        return reference.grouped_topk(gating_output, routing)

    return route


@pytest.mark.parametrize("renormalize", [True, False])
def test_5_custom_routing_without_the_factor_is_refused(toy, mode, renormalize):
    block = toy.build(
        routed_scaling_factor=2.5,
        renormalize=renormalize,
        custom_routing_function=custom_routing(None),
    )
    with pytest.raises(Refusal, match=r"factor 2.5, measured (1|0.99).*own routing function"):
        toy.load(block)


@pytest.mark.parametrize("renormalize", [True, False])
def test_5_custom_routing_that_applies_it_is_left_alone(toy, mode, renormalize):
    routing = {"scoring_func": "sigmoid"}
    block = toy.build(
        routed_scaling_factor=2.5,
        renormalize=renormalize,
        custom_routing_function=custom_routing(2.5, **routing),
        config=routing,
    )
    assert toy.load(block)["verdict"] == "ok"
    assert toy.error(block, routed_scaling_factor=2.5, renormalize=renormalize, **routing) < RIGHT


def test_6_trtllm_mxint4_is_passed_none(toy, stock, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")

    def make():
        block = toy.build(routed_scaling_factor=2.5, **DEEPSEEK)
        monolithic.use_mxint4(block, monkeypatch)
        return block

    report = with_and_without(toy, stock, make, **DEEPSEEK_ROUTING)
    assert report["verdict"] == "repaired"
    assert report["router_reason"] == "this kernel routes for itself"


def test_7_gpt_oss_triton_ignores_it(toy, stock, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")

    def make():
        block = toy.build(routed_scaling_factor=2.5)
        monolithic.use_gpt_oss_triton(block, monkeypatch)
        return block

    report = with_and_without(toy, stock, make)
    assert report["detail"] == "vLLM's OAITritonMxfp4ExpertsMonolithic dropped the factor"


def refused_only_in_float16(folder, pattern, **options):
    with pytest.raises(Refusal, match=f"{pattern}.*--dtype bfloat16"):
        load_model(folder, dtype="float16", **options)
    assert verdicts(folder, dtype="bfloat16", **options) == {"ok"}


def verdicts(folder, **options):
    return {report["verdict"] for report in reports(load_model(folder, **options))}


def test_8_float16_deepseek_without_shared_experts(tmp_path):
    def unshared(config):
        vars(config)["n_shared_experts"] = None  # only a model's own config class allows this
        return config

    folder = make_checkpoint(tmp_path, "deepseek_v3")
    assert verdicts(folder, dtype="float16") == {"ok"}
    edit_weights(folder, lambda name, tensor: None if "shared_experts" in name else tensor)
    refused_only_in_float16(folder, r"factor 2.5, measured 6.2", hf_overrides=unshared)


def test_8_float16_deepseek_in_router_mode(tmp_path, monkeypatch):
    from vllm.model_executor.models import deepseek_v2

    def in_router_mode(self, *, routed_scale_mode, **arguments):
        stock_init(self, **arguments)

    stock_init = deepseek_v2.DeepseekV2MoE.__init__
    monkeypatch.setattr(deepseek_v2.DeepseekV2MoE, "__init__", in_router_mode)
    refused_only_in_float16(make_checkpoint(tmp_path, "deepseek_v3"), r"measured 6.2")


def test_9_float16_deepseek_without_mla(tmp_path):
    folder = make_checkpoint(tmp_path, "glm4_moe", first_k_dense_replace=1)
    edit_config(
        folder,
        architectures=["DeepseekForCausalLM"],
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )
    refused_only_in_float16(folder, "without MLA")


def test_10_float16_pangu_with_sandwich_norm(tmp_path):
    folder = make_checkpoint(tmp_path, "deepseek_v3")
    edit_weights(folder, lambda name, tensor: None if "correction_bias" in name else tensor)
    edit_config(
        folder,
        architectures=["PanguUltraMoEForCausalLM"],
        topk_method="greedy",
        scoring_func="sigmoid",
    )
    assert verdicts(folder, dtype="float16") == {"ok"}
    edit_config(folder, sandwich_norm=True)
    with pytest.raises(Refusal, match=r"sandwich_norm.*--dtype bfloat16"):
        load_model(folder, dtype="float16", load_format="dummy")


def test_12_deepseek_v3_whose_config_lacks_scoring_func(tmp_path, stock):
    def output():
        site = load_model(tmp_path, dtype="float32")[0]
        return run_block(site.block, inputs(8, torch.float32), site.vllm_config)

    path = make_checkpoint(tmp_path, "deepseek_v3") / "config.json"
    right, config = output(), json.loads(path.read_text())
    del config["scoring_func"]
    path.write_text(json.dumps(config))
    assert verdicts(tmp_path) == {"repaired"}
    assert torch.equal(output(), right)
    stock()
    assert (output() - right).norm() > WRONG * right.norm()
