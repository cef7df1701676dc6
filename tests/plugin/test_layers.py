"""Who computes what, and that our ops sit rightly inside vLLM's layer."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from moe_kernels import ops
from moe_plugin.adapter import offline
from moe_plugin.adapter.blocks import trigger
from moe_plugin.adapter.layers import routers
from tests.support.calls import library_calls
from tests.support.checkpoints import make_checkpoint
from tests.support.toy import TOP_K, inputs, run_block


@pytest.fixture
def calls(monkeypatch):
    return library_calls(monkeypatch)


@pytest.mark.parametrize("fused", [True, False])
def test_padding_rows_reach_no_expert(toy, fused):
    block = toy.build(1.0)
    toy.load(block)
    if not fused:
        block.experts.router.set_capture_fn(lambda ids: None)
    x, padding = inputs(6), torch.tensor([False] * 4 + [True] * 2)
    padded = run_block(block, x, toy.vllm_config, is_padding=padding)
    assert torch.equal(padded[:4], toy.run(block, x[:4]))
    assert not padded[4:].any()


def test_ids_are_shown_to_whoever_captures_them(toy, calls):
    block = toy.build(1.0)
    toy.load(block)
    fused, captured = toy.run(block, inputs(5)), []
    block.experts.router.set_capture_fn(captured.append)
    calls.clear()
    assert torch.equal(toy.run(block, inputs(5)), fused)
    assert calls == ["fused_moe_with_ids"]
    assert captured[0].shape == (5, TOP_K)


def test_a_block_compiles_whole_and_still_reaches_our_op(toy, calls):
    block = toy.build(routed_scaling_factor=2.5, shared=True)
    assert toy.load(block)["verdict"] == "repaired"
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (3, 20):
        eager = toy.run(block, inputs(tokens))
        calls.clear()
        assert torch.equal(toy.run(compiled, inputs(tokens)), eager)
        assert calls == ["fused_moe"]


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"activation": "gelu", "swiglu_limit": 7.0}, "gelu with this swiglu_limit"),
        ({"swiglu_limit": 7.0, "swiglu_alpha": 1.702}, "silu with this swiglu_alpha"),
    ],
)
def test_features_we_lack_stay_with_vllm_and_we_still_route(toy, calls, layer, reason):
    block = toy.build(1.0, **layer)
    report = toy.load(block)
    assert report["experts"].endswith("CPUUnquantizedExperts") and report["verdict"] == "ok"
    assert reason in report["experts_reason"]
    calls.clear()
    toy.run(block, inputs(2))
    assert calls == ["grouped_topk"]


def test_a_routing_kernel_that_fails_its_trial_does_not_serve(toy, monkeypatch):
    real = ops.grouped_topk

    def doubled(*args, **kwargs):
        weights, ids = real(*args, **kwargs)
        return 2 * weights, ids

    monkeypatch.setattr(ops, "grouped_topk", doubled)
    monkeypatch.setattr(routers, "_failures", {})
    block = toy.build(1.0)
    report = toy.load(block)
    assert (report["router"], report["experts"]) == ("FusedTopKRouter", "moe-plugin")
    assert "KernelMismatch" in report["router_reason"]
    assert toy.error(block) < 0.02


@pytest.mark.parametrize(("family", "touched"), [("llama", False), ("qwen3_moe", True)])
def test_only_a_model_with_moe_is_touched(tmp_path, family, touched):
    vllm_config = offline.configure(make_checkpoint(tmp_path, family))
    with set_current_vllm_config(vllm_config):
        model = get_model(vllm_config=vllm_config)
    hooks = [vars(module).get("process_weights_after_loading") for module in model.modules()]
    assert any(hook.__module__ == trigger.__name__ for hook in hooks if hook) == touched
    assert any("_holds_moe" in vars(module) for module in model.modules()) == touched
    assert any(module in trigger._reports for module in model.modules()) == touched


def test_a_model_that_slices_its_layers_still_compiles():
    """Slicing registers modules, which brings our hook into the traced code."""

    class Sliced(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            for layer in torch.nn.ModuleList(list(self.layers[1:])):
                x = layer(x)
            return x

    model, x = Sliced(), torch.ones(4)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
