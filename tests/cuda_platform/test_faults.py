"""Healthy deployments that the plugin once broke, or could break by sharing a layer with vLLM."""

from dataclasses import replace

import pytest
import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.utils import weights_already_processed
from vllm.v1.worker import workspace

import moe_kernels
from moe_kernels import ops, tiles
from moe_kernels.accuracy import row_errors
from moe_plugin.adapter.layers import experts, settle
from moe_plugin.race import timing
from tests.cuda_platform import exchanges, kernels
from tests.cuda_platform.deployment import (
    MOST_TOKENS,
    Case,
    Deployment,
    converted_weights,
    observe,
    observe_stock,
)
from tests.support.calls import library_calls

TENSOR, EXPERT, DATA, THROUGHPUT, LATENCY = (
    Case("H200", "fp8_block", layout)
    for layout in ("tensor", "expert", "data", "deepep_ht", "deepep_ll")
)
FP8_ERROR = 0.08
both_modes = pytest.mark.parametrize("mode", ["full", "audit"])


@pytest.fixture
def as_stock(stock):
    def check(deployment):
        exchanges.SENT.clear()
        output, expected = (
            deployment.run(),
            stock(observe_stock, replace(deployment.case, options=())),
        )
        assert row_errors(output, expected.output).max() < FP8_ERROR
        assert expected.sent == exchanges.SENT

    return check


@both_modes
def test_a_failed_probe_leaves_the_shared_expert_usable(mode, monkeypatch, as_stock):
    monkeypatch.setenv("MOE_PLUGIN_MODE", mode)
    with monkeypatch.context() as broken:
        broken.setattr(TritonExperts, "apply", kernels._needs_gpu)
        deployment = Deployment(TENSOR).load()
    assert deployment.report()["verdict"] == "unverified"
    as_stock(deployment)


@pytest.mark.parametrize(
    "case", [LATENCY, replace(LATENCY, gpu="B200"), replace(LATENCY, scheme="bf16")], ids=str
)
def test_vllms_low_latency_experts_can_be_probed(case, monkeypatch, as_stock):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    deployment = Deployment(case).load()
    assert deployment.report()["verdict"] == "ok"
    as_stock(deployment)


@both_modes
def test_a_draft_model_loads_in_another_workspace_lane(mode, monkeypatch, as_stock, wins):
    monkeypatch.setenv("MOE_PLUGIN_MODE", mode)
    wins.remove(1)
    deployment = Deployment(TENSOR)
    with workspace.use_workspace_lane(1):
        report = deployment.load().report()
        assert (report["verdict"], bool(report["speed"])) == ("ok", mode == "full")
        as_stock(deployment)
    assert workspace.current_workspace_manager()._current_workspaces[0] is None


def test_weights_that_the_preload_daemon_converted_are_read_as_they_lie(stock, as_stock):
    deployment = Deployment(EXPERT)
    for name, parameter in deployment.block.named_parameters():
        parameter.data = stock(converted_weights, EXPERT)[name]
    with weights_already_processed():
        deployment.finish()
    assert deployment.report()["experts"] == "moe-plugin"
    as_stock(deployment)


@pytest.mark.parametrize("case", [DATA, THROUGHPUT, LATENCY], ids=str)
def test_a_rank_whose_trial_fails_exchanges_what_the_others_do(case, monkeypatch, as_stock):
    as_stock(Deployment(case).load())
    settle._outcomes.clear()
    for name in ("fused_experts", "batched_experts"):
        monkeypatch.setattr(ops, name, kernels._needs_gpu)
    failed = Deployment(case).load()
    assert "trial of our experts kernels failed" in failed.report()["experts_reason"]
    as_stock(failed)


@pytest.mark.parametrize("case", [TENSOR, DATA], ids=str)
@pytest.mark.parametrize("trouble", ["refusal", "router_refusal", "slower"])
def test_ranks_take_one_result(case, trouble, monkeypatch):
    def gather(mine, group):
        other = {trouble: "it failed there"}
        if trouble == "slower":
            other = {"experts": (replace(mine.experts[0], ours=False), *mine.experts[1:])}
        return [mine, replace(mine, **other)][: group.size()]

    monkeypatch.setattr(settle, "gather", gather)
    deployment = Deployment(case).load()
    report, calls = deployment.report(), library_calls(monkeypatch)
    deployment.run(1)
    if trouble == "router_refusal":
        assert report["router_reason"] == "on another rank, it failed there"
        assert calls == ["fused_experts"]
    else:
        assert calls == ["grouped_topk"] and kernels.RAN


@pytest.mark.parametrize(
    ("variables", "options", "chosen", "reason"),
    [
        ({"VLLM_USE_DEEP_GEMM": "1"}, {}, "TritonOrDeepGemmExperts", "VLLM_USE_DEEP_GEMM is set"),
        ({}, {"moe_backend": "triton"}, "TritonExperts", "--moe-backend triton was given"),
        ({"VLLM_USE_DEEP_GEMM": "0"}, {}, "moe-plugin", "MOE_PLUGIN_MODE=force"),
    ],
)
def test_a_back_end_that_the_user_chose_is_left_alone(
    environment, variables, options, chosen, reason
):
    environment(MOE_PLUGIN_MODE="force", **variables)
    report = observe(replace(TENSOR, options=tuple(options.items())))[1].report()
    assert (report["experts"], report["experts_reason"].partition(":")[0]) == (chosen, reason)


@pytest.mark.parametrize(("overlapping", "reserved"), [(True, 20), (False, 0)])
def test_dual_batch_overlap_keeps_its_multiprocessors(monkeypatch, overlapping, reserved):
    deployment = Deployment(THROUGHPUT)
    monkeypatch.setattr(deployment.config.parallel_config, "enable_dbo", True)
    deployment.load()
    real, used = moe_kernels.fused_experts, []

    def fused_experts(x, *arguments, **options):
        used.append(tiles.persistent_programs(x.device))
        return real(x, *arguments, **options)

    monkeypatch.setattr(moe_kernels, "fused_experts", fused_experts)
    monkeypatch.setattr(tiles, "machine_of", lambda device: tiles.H100)
    monkeypatch.setattr(experts, "dbo_enabled", lambda: overlapping)
    deployment.run()
    assert used == [tiles.H100.sms - reserved]


@pytest.mark.parametrize("case", [TENSOR, DATA], ids=str)
def test_vllms_experts_have_their_workspace_although_the_largest_batch_was_ours(case, wins):
    wins.remove(1)
    deployment = Deployment(case).load()
    deployment.run(MOST_TOKENS)
    assert not kernels.RAN
    workspace.lock_workspace()
    deployment.run(MOST_TOKENS - 1)
    assert kernels.RAN


@pytest.mark.parametrize("case", [TENSOR, DATA], ids=str)
def test_vllm_sees_our_memory_although_the_largest_batch_is_its_own(case, wins, monkeypatch):
    wins.intersection_update({1})
    deployment, calls = Deployment(case).load(), library_calls(monkeypatch)
    for locked in (False, True):
        calls.clear()
        deployment.run(MOST_TOKENS)
        assert kernels.RAN and ("fused_experts" in calls) != locked
        workspace.lock_workspace()


def test_the_shared_expert_runs_beside_both_contenders_in_the_race(monkeypatch):
    deployment, heats = Deployment(TENSOR), []
    shared, ran = deployment.runner.shared_experts, []
    shared._layer.register_forward_hook(lambda *_: ran.append(True))

    def time_in_turns(ours, theirs, graph):
        ran.clear()
        if torch.is_tensor(ours[0]()):
            theirs[0]()
            heats.append(len(ran))
        return 50, 100

    monkeypatch.setattr(timing, "time_in_turns", time_in_turns)
    deployment.load()
    assert heats == [2, 2]


def test_no_workspace_is_kept_for_experts_that_never_serve():
    Deployment(TENSOR).load().run(MOST_TOKENS)
    assert workspace.current_workspace_manager()._current_workspaces == [None, None]
    deployment = Deployment(DATA).load()
    deployment.run(MOST_TOKENS)
    held, _ = workspace.current_workspace_manager()._current_workspaces
    assert held.nbytes == MOST_TOKENS * DATA.hidden * torch.bfloat16.itemsize  # only the output
