"""The audit around a load: reloads, the log, and what it leaves behind."""

import gc
import logging

import pytest
import torch
from torch import nn
from vllm.config import CUDAGraphMode
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.v1.worker import workspace

import moe_kernels
from moe_plugin.adapter.blocks import trigger
from moe_plugin.audit.verdict import audit
from moe_plugin.log import logger
from tests.support import monolithic
from tests.support.toy import IN_ROUTER, IN_RUNNER, scale_result


def reload(toy, block):
    with toy.current():
        finalize_model_weights(block)
    return trigger.report_of(block.experts)


def test_a_reload_keeps_the_repair_and_a_new_fault_stops_the_worker(toy, monkeypatch):
    block = toy.build(routed_scaling_factor=2.5)
    toy.load(block)
    assert reload(toy, block)["verdict"] == "repaired"
    assert toy.error(block, routed_scaling_factor=2.5) < 0.02
    scale_result(monkeypatch, moe_kernels, "fused_moe", 2.5)
    with pytest.raises(SystemExit, match=r"measured 6.2"):
        reload(toy, block)


def test_a_reload_under_another_default_device(toy):
    block = toy.build(**IN_ROUTER)
    toy.load(block)
    with torch.device("meta"):
        assert reload(toy, block)["verdict"] == "ok"


def test_a_reload_does_not_run_lora_layers(toy):
    block = toy.build(**IN_ROUTER)
    toy.load(block)
    block.adapter = BaseLayerWithLoRA()
    report = reload(toy, block)
    assert (report["verdict"], report["measured_factor"]) == ("unverified", None)
    assert "LoRA" in report["detail"]


def test_without_weights_the_router_is_still_repaired(toy, monkeypatch):
    monkeypatch.setattr(toy.vllm_config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL)
    block = toy.build(routed_scaling_factor=2.5)
    with monkeypatch.context() as dummy_weights:
        scale_result(dummy_weights, block.experts.routed_experts, "forward_modular", 0.0)
        report = toy.load(block, real_weights=False)
    assert (report["verdict"], report["measured_factor"]) == ("repaired", None)
    assert "only its router was measured" in report["detail"]
    report = reload(toy, block)
    assert report["measured_factor"] == pytest.approx(2.5, rel=0.01)
    assert report["detail"] == "vLLM's router dropped the factor"
    assert toy.error(block, routed_scaling_factor=2.5) < 0.02


def test_no_repair_behind_a_captured_graph(toy, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    monkeypatch.setattr(toy.vllm_config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL)
    block = toy.build(**IN_ROUTER)
    monolithic.use_mxint4(block, monkeypatch)
    with monkeypatch.context() as dummy_weights:
        scale_result(dummy_weights, block.experts.routed_experts, "forward_monolithic", 0.0)
        assert toy.load(block, real_weights=False)["verdict"] == "unverified"
    with pytest.raises(SystemExit, match="CUDA graphs"):
        reload(toy, block)


def test_leaves_no_trace(toy):
    block = toy.build(**IN_RUNNER)
    toy.load(block)
    captured = []
    block.experts.router.set_capture_fn(captured.append)

    def snapshot():
        gc.collect()
        return (
            [tensor.tolist() for tensor in block.state_dict().values()],
            [sorted(vars(module)) for module in block.modules()],
            torch.get_rng_state().tolist(),
            workspace._manager,
            sum(type(thing) is torch.Tensor for thing in gc.get_objects()),
        )

    before = snapshot()
    assert audit(toy.site(block)).verdict == "ok"
    assert snapshot() == before
    assert not captured


def test_one_line_for_each_kind_of_layer(toy, caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    model = nn.ModuleList(
        [toy.build(**IN_ROUTER) for _ in range(3)] + [toy.build(1.0, swiglu_beta=1.0)]
    )
    for block in model:
        toy.load(block)
    ours, theirs = (record.getMessage() for record in caplog.records)
    assert "routing by moe-plugin" in ours and "experts by moe-plugin" in ours
    assert "expected 2.5, measured 2.5: ok" in ours
    assert (
        "experts by CPUUnquantizedExperts (our kernels lack silu with this swiglu_beta)" in theirs
    )


def test_experts_that_go_around_the_runner_are_unverified():
    model = nn.Module()
    model.experts = type("SomeMegaMoEExperts", (nn.Module,), {})()
    assert trigger.report_of(model.experts)["verdict"] == "unverified"


def test_an_attribute_that_vllm_lacks_stops_the_start_and_is_not_unverified(toy, monkeypatch):
    block = toy.build(**IN_ROUTER)
    toy.load(block)
    site = toy.site(block)
    monkeypatch.delattr(type(site.moe.moe_parallel_config), "use_moonep_kernels")
    with pytest.raises(AttributeError, match="use_moonep_kernels"):
        audit(site)
