"""The checks and the search, on the reference, with times that the tests dictate."""

from dataclasses import replace

import pytest
import torch

import moe_kernels
from moe_kernels import KernelMismatch, Layer, Routing, reference, tiles
from moe_plugin.race import timing
from moe_plugin.race.journal import Journal
from moe_plugin.race.sweep import sweep
from moe_plugin.race.workload import Case, Workload

ROUTING = Routing(4, 4, 2, "sigmoid", routed_scaling_factor=2.5)
SHAPE = Layer(16, 128, 128, ROUTING, biased=True)
TOKENS = 20


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "0")


def case_of(format="fp8_block", tokens=TOKENS, op="layer", shape=SHAPE):
    return Case(Workload(shape.labelled(format), torch.device("cpu")), tokens, op=op)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("fault", ["factor", "expert", "clamp", "nan"])
def test_a_wrong_layer_is_not_timed(fault, ours):
    case = case_of("fp8_block+clamp")
    experts = case.workload.copies[0]

    def layer(batch, fault=fault):
        weights, ids = reference.grouped_topk(batch.logits, case.workload.routing)
        weights *= {"factor": 0.4, "nan": torch.nan}.get(fault, 1)
        ids[:, -1] = -1 if fault == "expert" else ids[:, -1]
        used = replace(experts, swiglu_limit=None) if fault == "clamp" else experts
        return reference.fused_experts(batch.x, weights, ids, used)

    assert case.measure(lambda batch: layer(batch, None), ours=ours)["us"] > 0
    with pytest.raises(KernelMismatch):
        case.measure(layer, ours=ours)


def test_a_peer_may_round_differently():
    case = case_of()
    experts = replace(case.workload.copies[0], ue8m0_activations=True)
    batch = case.batches[0]
    result = reference.fused_moe(batch.x, batch.logits, case.workload.routing, experts)
    case.check(result, ours=False)
    with pytest.raises(KernelMismatch):
        case.check(result, ours=True)


def test_zeros_do_not_pass_on_a_rank_with_few_experts():
    case = case_of(tokens=1, shape=replace(SHAPE, num_local=1))
    with pytest.raises(KernelMismatch):
        case.measure(lambda batch: torch.zeros_like(batch.x), ours=False)


def test_routing_may_come_in_any_order_but_not_with_other_ids():
    case = case_of(op="routing")
    weights, ids = reference.grouped_topk(case.batches[0].logits, case.workload.routing)
    case.check((weights.flip(1), ids.flip(1)), ours=False)
    with pytest.raises(KernelMismatch):
        case.check((weights, (ids + 1) % SHAPE.num_experts), ours=False)


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Sweeps with `cost(plan, rule)` as the time. A plan that costs 1 also computes wrongly."""

    def race(cost, **options):
        case, running = case_of(), []
        rule = tiles.choose(case.workload.layer, TOKENS, tiles.INTERPRETER)

        def layer(x, logits, routing, experts):
            running.append(cost(tiles.load_tuning(experts.tuning)[0][2], rule))
            return reference.fused_moe(x, logits, routing, experts) * (2 if running[-1] == 1 else 1)

        def time_calls(calls, graph):
            result = calls[0]()
            return running[-1], result

        monkeypatch.setattr(moe_kernels, "fused_moe", layer)
        monkeypatch.setattr(timing, "time_calls", time_calls)
        return sweep(case, Journal(tmp_path / "journal"), **options)

    return race


def test_the_best_tile_of_each_product_is_combined(race):
    outcome = race(
        lambda plan, rule: 60 + 20 * (plan.gate_up == rule.gate_up) + 20 * (plan.down == rule.down)
    )
    assert (outcome["rule_us"], outcome["tuned_us"], outcome["rejected"]) == (100, 60, {})
    assert tiles.load_tuning(outcome["tuning"])[0][:2] == (TOKENS, TOKENS)


def test_a_fast_wrong_candidate_and_a_gain_within_noise_leave_the_rule(race):
    outcome = race(lambda plan, rule: 100 if plan == rule else 99 if plan.down == rule.down else 1)
    assert (outcome["tuned_us"], outcome["tuning"]) == (100, None)
    assert {error.partition(":")[0] for error in outcome["rejected"].values()} == {"KernelMismatch"}


def test_past_the_deadline_only_the_rule_is_timed(race):
    outcome = race(lambda plan, rule: 100 if plan == rule else 50, deadline=0)
    assert (outcome["tried"], outcome["tuning"]) == (1, None)


def test_a_wrong_rule_is_an_error(race):
    assert "KernelMismatch" in race(lambda plan, rule: 1)["error"]
