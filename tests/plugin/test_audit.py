"""The audit catches a factor dropped or doubled anywhere, and passes models that are right."""

import re

import pytest
import torch
from torch import nn
from vllm.v1.worker import workspace

import moe_kernels
from moe_plugin.adapter.blocks.trigger import Refusal
from moe_plugin.audit.verdict import audit
from tests.support import monolithic
from tests.support.toy import HIDDEN, IN_ROUTER, IN_RUNNER, SIGMOID, Block, scale_result

MEASURED = {2.5: r"6\.2", 0.4: r"(1|0\.99)"}
scale_modes = pytest.mark.parametrize("layer", [IN_ROUTER, IN_RUNNER], ids=["router", "runner"])
faults = pytest.mark.parametrize("fault", [2.5, 0.4], ids=["doubled", "dropped"])


def refusal(toy, block, measured):
    pattern = (
        rf"{block.experts.layer_name}: expected routed_scaling_factor 2.5, measured {measured}"
    )
    with pytest.raises(Refusal, match=pattern) as caught:
        toy.load(block)
    return str(caught.value)


@scale_modes
def test_a_right_layer_is_ok(toy, mode, layer):
    block = toy.build(**layer)
    report = toy.load(block)
    assert (report["verdict"], report["expected_factor"]) == ("ok", 2.5)
    assert report["measured_factor"] == pytest.approx(2.5, rel=0.003)
    assert toy.error(block, scoring_func="sigmoid", routed_scaling_factor=2.5) < 0.02


@scale_modes
@faults
def test_fault_in_the_router(toy, monkeypatch, layer, fault):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    block = toy.build(**layer)
    scale_result(monkeypatch, block.experts.router, "_compute_routing", fault, index=0)
    refusal(toy, block, MEASURED[fault])


@scale_modes
@faults
def test_fault_in_our_fused_kernel(toy, monkeypatch, layer, fault):
    scale_result(monkeypatch, moe_kernels, "fused_moe", fault)
    refusal(toy, toy.build(**layer), MEASURED[fault])


def test_fault_in_only_the_batch_path(toy, monkeypatch):
    real = moe_kernels.fused_moe
    monkeypatch.setattr(
        moe_kernels, "fused_moe", lambda x, *a, **k: real(x, *a, **k) * (2.5 if len(x) > 16 else 1)
    )
    refusal(toy, toy.build(**IN_ROUTER), MEASURED[2.5])


@scale_modes
@faults
def test_fault_wired_into_a_modular_kernel(toy, monkeypatch, layer, fault):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    block = toy.build(**layer)
    scale_result(monkeypatch, block.experts.routed_experts.quant_method, "apply", fault)
    refusal(toy, block, MEASURED[fault])


def test_kernel_of_an_unknown_format_that_reads_the_factor(toy, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    block = toy.build(**IN_ROUTER)
    method = block.experts.routed_experts.quant_method
    real = method.apply
    method.apply = lambda layer, **call: real(layer, **call).flip(1) * layer.routed_scaling_factor
    refusal(toy, block, MEASURED[2.5])


@scale_modes
@faults
def test_fault_in_the_runner(toy, mode, monkeypatch, layer, fault):
    block = toy.build(**layer)
    scale_result(monkeypatch, block.experts, "_maybe_apply_routed_scale_to_output", fault, index=1)
    refusal(toy, block, MEASURED[fault])


def scaling_block(factor):
    class Scaling(Block):
        def forward(self, x):
            return super().forward(x) * factor

    return Scaling


@scale_modes
@faults
def test_fault_in_the_block(toy, mode, layer, fault):
    message = refusal(toy, toy.build(cls=scaling_block(fault), **layer), MEASURED[fault])
    assert "Scaling by" in message


def test_a_block_that_never_applies_it_is_not_repaired_on_a_guess(toy, mode):
    assert "--hf-overrides" in refusal(toy, toy.build(**SIGMOID), MEASURED[0.4])


def test_a_block_that_scales_the_shared_experts_too(toy, mode):
    block = toy.build(cls=scaling_block(2.5), shared=True, **SIGMOID)
    assert "shared experts" in refusal(toy, block, r"2\.[45]")


@pytest.mark.parametrize("layer", [SIGMOID, {"routed_scaling_factor": 2.5}], ids=["kept", "passed"])
def test_a_block_that_applies_it_itself_starts_unrepaired(toy, mode, layer):
    block = toy.build(cls=scaling_block(2.5), **layer)
    assert toy.load(block)["verdict"] == "ok"
    scoring_func = layer.get("scoring_func", "softmax")
    assert toy.error(block, scoring_func=scoring_func, routed_scaling_factor=2.5) < 0.02


class Decoder(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.mlp, self.routed_scaling_factor = block, 2.5

    def forward(self, x):
        return x + self.mlp(x) * self.routed_scaling_factor


def test_a_decoder_that_applies_it_in_the_blocks_place(toy):
    decoder = Decoder(toy.build(**SIGMOID))
    report = toy.load(decoder.mlp)
    assert report["verdict"] == "ok"
    assert "the decoder layer" in report["compared_with"]


def test_a_decoder_that_applies_it_again(toy, mode):
    decoder = Decoder(toy.build(**IN_ROUTER))
    assert "the decoder layer multiplies" in refusal(toy, decoder.mlp, MEASURED[2.5])


def test_a_decoder_that_cannot_be_run_and_names_the_factor(toy):
    class Masked(Decoder):
        def forward(self, x, mask):
            return mask * self.mlp(x) * self.routed_scaling_factor

    for layer in (SIGMOID, IN_ROUTER):
        decoder = Masked(toy.build(**layer))
        report = toy.load(decoder.mlp)
        assert report["verdict"] == "unverified"
        assert "above the block" in report["detail"]


@scale_modes
def test_tells_2_446_from_2_5(toy, mode, layer):
    refusal(toy, toy.build(**layer | {"routed_scaling_factor": 2.446}), r"2\.4[45]")


@pytest.mark.parametrize(
    ("tamper", "measured"),
    [
        (
            lambda call: call | {"routed_scaling_factor": call["routed_scaling_factor"] ** 2},
            r"6\.2",
        ),
        (lambda call: call | {"n_group": 1, "topk_group": 1}, ".*does not choose"),
    ],
    ids=["doubled", "ungrouped"],
)
def test_flashinfer_block_fp8(toy, monkeypatch, tamper, measured):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    layer = IN_ROUTER | {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
    block = toy.build(**layer)
    monolithic.use_flashinfer_fp8(block, monkeypatch)
    assert toy.load(block)["verdict"] == "ok"
    block = toy.build(**layer)
    monolithic.use_flashinfer_fp8(block, monkeypatch, tamper)
    refusal(toy, block, measured)


def test_a_latent_layer_is_measured_through_its_projections(toy):
    def latent(fault):
        down, up = (nn.Linear(a, b, bias=False).bfloat16() for a, b in [(HIDDEN, 64), (64, HIDDEN)])
        transforms = {"routed_input_transform": down, "routed_output_transform": up}
        options = {"cls": scaling_block(fault), "config": {"moe_latent_size": 64}}
        return toy.build(hidden_size=64, **options, **transforms, **IN_RUNNER)

    assert toy.load(latent(1.0))["verdict"] == "ok"
    refusal(toy, latent(2.5), MEASURED[2.5])


class NeedsMask(Block):
    def forward(self, x, mask):
        return super().forward(x) * mask


def test_a_block_that_cannot_be_run_is_unverified_but_its_router_is_still_checked(toy):
    report = toy.load(toy.build(cls=NeedsMask, **IN_ROUTER))
    assert (report["verdict"], report["measured_factor"]) == ("unverified", None)
    assert toy.load(toy.build(cls=NeedsMask, routed_scaling_factor=2.5))["verdict"] == "repaired"
    with pytest.raises(Refusal, match="applied twice"):
        toy.load(toy.build(cls=NeedsMask, **IN_ROUTER | {"routed_scaling_factor": 6.25}))


def test_strict_mode_refuses_what_could_not_be_run(toy, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_STRICT", "1")
    assert toy.load(toy.build(**IN_ROUTER))["verdict"] == "ok"
    assert toy.load(toy.build(routed_scaling_factor=2.5))["verdict"] == "repaired"
    for layer in (IN_ROUTER, {"routed_scaling_factor": 2.5}):
        with pytest.raises(Refusal, match=r"MOE_PLUGIN_STRICT=1.*only its router"):
            toy.load(toy.build(cls=NeedsMask, **layer))


def test_a_config_that_does_not_say_how_to_score_cannot_show_a_block_right(toy):
    report = toy.load(toy.build(config={"scoring_func": None}, **IN_ROUTER))
    assert report["verdict"] == "unverified"
    assert "does not say how they are scored" in report["detail"]


def test_a_factor_under_a_key_of_the_models_own(toy):
    block = toy.build(None, scaling_block(3.0), {"moe_output_scale": 3.0}, **SIGMOID)
    assert toy.load(block)["expected_factor"] == 3.0
    with pytest.raises(Refusal, match="Scaling by 3"):
        toy.load(toy.build(None, scaling_block(3.0), **SIGMOID))


@pytest.mark.parametrize(("fault", "said"), [(0.0, "measured 0;"), (torch.nan, "not finite")])
def test_a_block_that_gives_zero_or_nan(toy, fault, said):
    with pytest.raises(Refusal, match=said):
        toy.load(toy.build(cls=scaling_block(fault), **IN_ROUTER))


def test_experts_that_give_nothing(toy):
    block = toy.build(**IN_ROUTER)
    toy.load(block)
    block.experts.routed_experts.w2_weight.zero_()
    assert audit(toy.site(block)).detail == "its experts give only zeros."


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("bias", "3 of the 16"),
        ("gate.weight", "48 of the 2048"),
        ("shared.down_proj.weight", "384 of the 4096"),
        ("experts.routed_experts.w2_weight", "6144 of the 262144"),
    ],
)
def test_weights_that_are_not_finite_are_refused(toy, mode, name, said):
    block = toy.build(**IN_ROUTER)
    toy.load(block)
    block.get_parameter(name)[..., :3] = torch.nan
    finding = audit(toy.site(block))
    assert finding.verdict == "refused"
    assert re.fullmatch(rf"{said} values of toy.\d+.{name} are not finite.", finding.detail)


def test_a_gate_that_gives_nan_from_finite_weights_is_refused(toy, monkeypatch):
    block = toy.build(**IN_ROUTER)
    scale_result(monkeypatch, block.gate, "forward", torch.nan)
    with pytest.raises(Refusal, match="its gate gives NaN"):
        toy.load(block)


def test_a_failed_probe_leaves_the_shared_experts_ready(toy, monkeypatch):
    block = toy.build(**IN_ROUTER)
    with monkeypatch.context() as broken:
        broken.setattr(moe_kernels, "fused_moe", None)
        assert toy.load(block)["verdict"] == "unverified"
    assert toy.error(block, scoring_func="sigmoid", routed_scaling_factor=2.5) < 0.02


def test_the_probes_workspace_has_a_draft_models_lane(toy, monkeypatch):
    def with_workspace(*arguments, real=moe_kernels.fused_moe, **options):
        workspace.current_workspace_manager().get_persistent("scratch", (1,), torch.float32)
        return real(*arguments, **options)

    monkeypatch.setattr(moe_kernels, "fused_moe", with_workspace)
    first = workspace._workspace_lane.set(1)
    try:
        assert toy.load(toy.build(**IN_ROUTER))["verdict"] == "ok"
    finally:
        workspace._workspace_lane.reset(first)


def test_a_null_factor_is_one(toy, mode):
    block = toy.build(None, **IN_RUNNER | {"routed_scaling_factor": None})
    assert toy.load(block)["verdict"] == "ok"
    assert toy.error(block, scoring_func="sigmoid") < 0.02


def test_an_ambiguous_config_is_refused(toy):
    block = toy.build(config={"routed_scaling_factor": 2.5, "route_scale": 16}, **IN_ROUTER)
    with pytest.raises(Refusal, match=r"routed_scaling_factor=2.5 and route_scale=16"):
        toy.load(block)
