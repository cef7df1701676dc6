"""Faults planted in the routing, in one size of batch, or in the sum over the ranks."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import moe_kernels
from moe_kernels import reference
from moe_plugin.adapter.blocks.trigger import Refusal
from tests.support import monolithic
from tests.support.checkpoints import make_checkpoint
from tests.support.toy import Block, Shared, load_model, reports

BIASED = {"bias": True, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}


@pytest.mark.parametrize(
    ("config", "right"),
    [
        ({"norm_topk_prob": False}, {"renormalize": False}),
        ({"scoring_func": "softmax"}, {"scoring_func": "softmax"}),
        ({"n_group": 4, "topk_group": 2}, {"num_expert_group": 4, "topk_group": 2}),
    ],
    ids=["renormalize", "scoring", "groups"],
)
def test_code_that_contradicts_the_config_is_repaired(toy, mode, config, right):
    block = toy.build(config=config, **BIASED)
    assert toy.load(block)["verdict"] == "repaired"
    routing = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5} | right
    assert toy.error(block, **routing) < 0.02


def test_code_that_takes_too_few_experts_is_refused(toy, mode):
    with pytest.raises(Refusal, match="get other experts"):
        toy.load(toy.build(top_k=3, **BIASED))


def plant(monkeypatch, route):
    """Our fused op routes by `route(logits, routing)`."""

    def fused_moe(x, logits, routing, experts, padding=None):
        return moe_kernels.fused_experts(x, *route(logits, routing), experts)

    monkeypatch.setattr(moe_kernels, "fused_moe", fused_moe)


def test_renormalizing_unasked_in_a_model_with_no_factor(toy, monkeypatch):
    plant(monkeypatch, lambda x, r: reference.grouped_topk(x, replace(r, renormalize=True)))
    with pytest.raises(Refusal, match="does not choose or weigh"):
        toy.load(toy.build(None, renormalize=False))


def without_bias(logits, routing):
    return reference.grouped_topk(logits, replace(routing, e_score_correction_bias=None))


def with_bias_in_the_weights(logits, routing):
    ids = reference.grouped_topk(logits, routing)[1]
    weights = (logits.float().sigmoid() + routing.e_score_correction_bias).gather(1, ids.long())
    return weights / weights.sum(1, keepdim=True) * routing.routed_scaling_factor, ids


@pytest.mark.parametrize("fault", [reference.grouped_topk, without_bias, with_bias_in_the_weights])
@pytest.mark.parametrize("kernel", ["ours", "monolithic"])
def test_a_small_bias_among_256_experts(toy, monkeypatch, kernel, fault):
    if kernel == "monolithic":
        monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    layer = BIASED | GROUPS | {"experts": 256, "top_k": 8, "intermediate_size": 32}
    block = toy.build(config={"num_experts_per_tok": 8}, **layer)
    if kernel == "monolithic":
        monolithic.use_flashinfer_fp8(block, monkeypatch, route=fault)
    else:
        plant(monkeypatch, fault)
    if fault is reference.grouped_topk:
        assert toy.load(block)["verdict"] == "ok"
        assert block.bias.std() == pytest.approx(0.02, rel=0.2)
    else:
        with pytest.raises(Refusal, match="does not choose or weigh"):
            toy.load(block)


@pytest.mark.parametrize(
    "faulty",
    [
        lambda n: n == 1,
        lambda n: 1 < n < 24,
        lambda n: n > 24,
        lambda n: n > 256,
        lambda n: n > 600,
    ],
    ids=["1", "2 to 23", "over 24", "over 256", "over 600"],
)
def test_a_factor_doubled_only_at_some_sizes(toy, monkeypatch, faulty):
    real = moe_kernels.fused_moe
    monkeypatch.setattr(
        moe_kernels, "fused_moe", lambda x, *a, **k: real(x, *a, **k) * (2 if faulty(len(x)) else 1)
    )
    with pytest.raises(Refusal, match=r"measured (5|4\.99)"):
        toy.load(toy.build(shared=True, **BIASED))


def test_a_factor_doubled_only_in_a_later_layers_batches(toy, monkeypatch):
    model = nn.ModuleList([toy.build(**BIASED) for _ in range(3)])
    last, real = model[2].experts.routed_experts, moe_kernels.fused_moe

    def fused_moe(x, logits, routing, experts, **options):
        faulty = len(x) > 24 and experts.w13.data_ptr() == last.w13_weight.data_ptr()
        return real(x, logits, routing, experts, **options) * (2 if faulty else 1)

    monkeypatch.setattr(moe_kernels, "fused_moe", fused_moe)
    assert [toy.load(block)["verdict"] for block in model[:2]] == ["ok", "ok"]
    with pytest.raises(Refusal, match=r"measured (5|4\.99)"):
        toy.load(model[2])


@pytest.mark.parametrize("scale", [1.0, 2.5])
def test_a_shared_expert_that_the_block_holds_itself(toy, scale):
    class Holder(Block):
        def __init__(self, config, **layer):
            super().__init__(config, **layer)
            self.shared_expert = Shared()

        def forward(self, x):
            return self.shared_expert(x) * scale + super().forward(x)

    block = toy.build(cls=Holder, **BIASED)
    if scale == 1:
        assert toy.load(block)["verdict"] == "ok"
    else:
        with pytest.raises(Refusal, match=r"shared experts .* count 2.5 times"):
            toy.load(block)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("whole_experts", [False, True], ids=["tensor", "expert"])
def test_the_sum_over_two_ranks(tmp_path, monkeypatch, whole_experts, rank):
    def load():
        split = {"tensor_parallel_size": 2, "enable_expert_parallel": whole_experts}
        return reports(load_model(tmp_path, rank, **split))

    make_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=1)
    (report,) = load()
    assert report["verdict"] == "ok"
    assert "the shared expert" in report["compared_with"]
    assert report["compared_with"].endswith("from the checkpoint")

    with monkeypatch.context() as twice:
        twice.setattr(
            MoERunner,
            "_maybe_reduce_shared_expert_output",
            lambda self, shared, *_: tensor_model_parallel_all_reduce(shared),
        )
        with pytest.raises(Refusal, match=r"shared experts .* count 2 times"):
            load()
    monkeypatch.setattr(MoERunner, "_maybe_reduce_final_output", lambda self, states, *_: states)
    with pytest.raises(Refusal, match=r"measured 1\.25"):
        load()


def test_near_ties_are_counted_and_never_refuse(toy, mode):
    """A gate of 16 bits rounds the logits, and many of 256 experts then tie."""
    block = toy.build(1.0, experts=256, intermediate_size=32)
    report = toy.load(block)
    assert report["verdict"] == "ok"
    x = torch.randn(4000, 128, generator=torch.Generator().manual_seed(3)).bfloat16()
    exact, rounded = (
        reference.grouped_topk(logits, moe_kernels.Routing(4))[1].sort(1).values
        for logits in (x.float() @ block.gate.weight.float().T, block.gate(x))
    )
    share = (exact != rounded).any(1).float().mean()
    assert share / 3 < report["rounding_share"] < share * 3
