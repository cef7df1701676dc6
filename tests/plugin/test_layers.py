"""Who computes what, and that our ops sit rightly inside vLLM's layer."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.model_loader import get_model

import moe_kernels
from moe_plugin import settings
from moe_plugin.adapter.layers import choice, routers
from moe_plugin.adapter.layers.device import trial
from moe_plugin.audit import trigger
from moe_plugin.commands.check import build
from moe_plugin.race import store
from tests.support.checkpoints import make_checkpoint
from tests.support.quantized import quantize_checkpoint
from tests.support.toy import EXPERTS, HIDDEN, TOP_K, inputs, load_model, reports, run_block

GROUPS = {"num_expert_group": 4, "topk_group": 2}
ROUTERS = {
    GroupedTopKRouter: {"use_grouped_topk": True, "bias": True, "scoring_func": "sigmoid"} | GROUPS,
    FusedTopKBiasRouter: {"bias": True, "scoring_func": "sqrtsoftplus"},
    FusedTopKRouter: {"renormalize": False, "routed_scale_mode": RoutedScaleMode.OUTPUT},
}


@pytest.fixture
def calls(monkeypatch):
    """The names of the library functions that ran."""
    names = []

    def record(name, real):
        def recorded(*args, **kwargs):
            names.append(name)
            return real(*args, **kwargs)

        monkeypatch.setattr(moe_kernels, name, recorded)

    for name in ("grouped_topk", "fused_experts", "fused_moe", "batched_experts"):
        record(name, getattr(moe_kernels, name))
    return names


@pytest.fixture
def fresh_trials():
    yield
    choice._try_experts.cache_clear()
    routers._try_routing.cache_clear()


@pytest.mark.parametrize("stock_router", ROUTERS)
def test_each_standard_router_gives_what_vllm_gives(toy, stock, calls, stock_router):
    def output():
        block = toy.build(routed_scaling_factor=2.5, shared=True, **ROUTERS[stock_router])
        toy.load(block)
        assert isinstance(block.experts.router, stock_router)
        calls.clear()
        return toy.run(block, inputs(30)).float()

    ours = output()
    assert calls == ["fused_moe"]
    stock()
    theirs = output()
    assert calls == []
    # vLLM scores grouped routing in bfloat16, which may swap a token's last expert.
    close = (ours - theirs).abs().amax(1) < 0.03 * theirs.abs().amax(1)
    assert close.sum() >= 28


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
    assert calls == ["grouped_topk", "fused_experts"]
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
    "layer", [{"swiglu_limit": 0.5}, {"activation": "gelu"}, {"activation": "gelu_tanh"}], ids=str
)
def test_activations_match_vllm(toy, stock, layer):
    ours = toy.build(1.0, **layer)
    assert toy.load(ours)["experts"] == "moe-plugin"
    stock()
    theirs = toy.build(1.0, **layer)
    toy.load(theirs)
    got, right = toy.run(ours, inputs(8)).float(), toy.run(theirs, inputs(8)).float()
    assert (got - right).abs().max() < 0.02 * right.abs().max()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"has_bias": True}, "expert biases"),
        ({"activation": "swigluoai"}, "the swigluoai activation"),
        ({"swiglu_limit": 7.0, "swiglu_alpha": 1.702}, "alpha and beta"),
    ],
)
def test_features_we_lack_stay_with_vllm_and_we_still_route(toy, calls, layer, reason):
    block = toy.build(1.0, **layer)
    report = toy.load(block)
    assert (report["experts"], report["verdict"]) == ("CPUUnquantizedExperts", "ok")
    assert reason in report["experts_reason"]
    calls.clear()
    toy.run(block, inputs(2))
    assert calls == ["grouped_topk"]


@pytest.mark.parametrize(
    ("capability", "scheme", "ours"),
    [(90, "fp8_block", True), (100, "fp8_block", False), (90, "fp8_tensor", False)],
)
def test_on_a_gpu_only_block_fp8_on_hopper_is_ours(tmp_path, monkeypatch, capability, scheme, ours):
    class Gpu:
        def is_cuda(self):
            return True

        def is_device_capability(self, wanted):
            return wanted == capability

    monkeypatch.setattr(choice, "current_platform", Gpu())
    monkeypatch.setattr(settings, "cpu_host", lambda: False)
    source = make_checkpoint(tmp_path / "source", "qwen3_moe")
    report, _ = reports(load_model(quantize_checkpoint(source, tmp_path, scheme)[0]))
    assert (report["experts"] == "moe-plugin") == ours


def test_weights_that_another_process_converted_keep_vllms_experts(toy, monkeypatch):
    monkeypatch.setattr(toy.vllm_config.load_config, "load_format", "ipc_cache")
    report = toy.load(toy.build(1.0))
    assert report["experts"] == "CPUUnquantizedExperts"
    assert "ipc_cache" in report["experts_reason"]


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({}, None),
        ({"VLLM_USE_DEEP_GEMM": "1"}, "VLLM_USE_DEEP_GEMM"),
        ({"VLLM_USE_DEEP_GEMM": "1", "VLLM_MOE_USE_DEEP_GEMM": "0"}, None),
    ],
)
def test_the_users_choice_of_deep_gemm_is_seen(variables, chosen, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert choice._asks_for_deep_gemm() == chosen


def test_a_device_fault_in_a_trial_stops_the_start(monkeypatch):
    def fault(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch.cpu, "synchronize", fault)
    with pytest.raises(RuntimeError, match=r"faulted in the trial of our routing.*illegal memory"):
        trial("routing kernel", fault)


@pytest.mark.usefixtures("fresh_trials")
def test_kernels_that_fail_their_trial_do_not_serve(toy, monkeypatch):
    from moe_kernels import ops

    def doubled(name):
        real = getattr(ops, name)

        def wrong(*args, **kwargs):
            result = real(*args, **kwargs)
            return (result[0] * 2, result[1]) if isinstance(result, tuple) else result * 2

        monkeypatch.setattr(ops, name, wrong)

    choice._try_experts.cache_clear()
    routers._try_routing.cache_clear()
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "1")
    doubled("grouped_topk")
    doubled("fused_experts")
    block = toy.build(1.0)
    report = toy.load(block)
    assert (report["router"], report["experts"]) == ("FusedTopKRouter", "CPUUnquantizedExperts")
    assert "KernelMismatch" in report["router_reason"]
    assert "KernelMismatch" in report["experts_reason"]
    assert toy.error(block) < 0.02


def save_tuning(**fields):
    sizes = {"num_experts": EXPERTS, "num_local": EXPERTS, "hidden": HIDDEN, "intermediate": 128}
    tuned = store.Tuned(**{"tuning": None, "vllm_triton_faster": (), "ours_faster": True} | fields)
    store.save(tuned, device=torch.device("cpu"), format="bf16", top_k=TOP_K, **sizes)


def test_tuning_can_hand_the_layer_to_vllm(toy):
    save_tuning(ours_faster=False)
    report = toy.load(toy.build(1.0))
    assert report["experts_reason"] == "moe-plugin tune measured vLLM's faster"


def test_tuning_can_hand_some_batch_sizes_to_vllm(toy, calls):
    save_tuning(vllm_triton_faster=((4, 5),))
    block = toy.build(1.0)
    assert "4 to 5 tokens" in toy.load(block)["experts_reason"]
    for tokens, ran in [(3, "fused_moe"), (5, "grouped_topk"), (6, "fused_moe")]:
        calls.clear()
        assert toy.error(block, tokens) < 0.02
        assert calls == [ran]


@pytest.mark.parametrize("invariant", [False, True])
def test_batch_invariance_reaches_the_kernels(toy, monkeypatch, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    # vLLM picks its own experts first. On a GPU it has batch-invariant ones.
    monkeypatch.setattr(CPUUnquantizedExperts, "_supports_batch_invariance", lambda: True)
    block = toy.build(1.0)
    toy.load(block)
    given = []

    def fused_moe(x, logits, routing, experts, **_):
        given.append(experts.batch_invariant)
        return x

    monkeypatch.setattr(moe_kernels, "fused_moe", fused_moe)
    toy.run(block, inputs(2))
    assert given == [invariant]


@pytest.mark.parametrize(("family", "touched"), [("llama", False), ("qwen3_moe", True)])
def test_only_a_model_with_moe_is_touched(tmp_path, family, touched):
    vllm_config = build.configure(make_checkpoint(tmp_path, family))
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
