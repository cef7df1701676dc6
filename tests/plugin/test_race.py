"""The race at start-up on the CPU host, by the real clock and by times that a test dictates."""

import json

import pytest
import torch
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

import moe_kernels
from moe_kernels import Layer, Routing, ops
from moe_plugin.adapter.layers import readers, settle
from moe_plugin.adapter.layers.served import kernel_edges, served_by
from moe_plugin.race import store, timing, trial
from tests.support.calls import library_calls
from tests.support.toy import EXPERTS, HIDDEN, TOP_K, inputs

CPU = torch.device("cpu")
STOCK = "CPUUnquantizedExperts"


@pytest.fixture(autouse=True)
def full(plugin, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "full")


@pytest.fixture
def calls(monkeypatch):
    return library_calls(monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    """vLLM takes 100 µs for the experts and 10 for routing. Ours take what the test says."""

    class Clock:
        experts = staticmethod(lambda tokens: 50)
        routing = staticmethod(lambda tokens: 10)
        heats = 0

    def time_in_turns(ours, theirs, graph):
        Clock.heats += 1
        result, _ = ours[0](), theirs[0]()
        if isinstance(result, tuple):
            return Clock.routing(len(result[0])), 10
        return Clock.experts(len(result)), 100

    monkeypatch.setattr(timing, "time_in_turns", time_in_turns)
    return Clock


def start(toy, **layer):
    """As a new process would, which knows only what the files say."""
    settle._outcomes.clear()
    block = toy.build(1.0, **layer)
    toy.load(block)
    return block, served_by(block.experts)


def serving(served):
    return [(*span["tokens"], span["serves"]) for span in served.speed]


def test_a_real_race_times_both_and_its_result_is_what_serves(toy, calls):
    block, served = start(toy, shared=True)
    assert [served.speed[0]["tokens"][0], len(served.speed)] == [1, 3]
    assert served.speed[-1]["tokens"][1] == block.experts.moe_config.max_num_tokens
    for span in served.speed:
        assert min(span["ours_us"], span["vllm_us"]) > 1
        assert span["serves"] == "vllm" or span["ours_us"] < span["vllm_us"]
        calls.clear()
        assert toy.error(block, span["tokens"][0]) < 0.02
        assert ("fused_moe" in calls) == (span["serves"] == "moe-plugin")


def test_ours_gets_only_the_counts_where_it_wins_by_the_margin(toy, clock, calls):
    clock.experts = {1: 50, 16: 50, 256: 98}.get
    block, served = start(toy)
    most = block.experts.moe_config.max_num_tokens
    assert serving(served) == [(1, 1, "moe-plugin"), (2, 16, "moe-plugin"), (17, most, "vllm")]
    assert served.experts_reason.startswith("2.00× vLLM at 1 to 16 tokens, vLLM's at 17 to")
    assert kernel_edges(block.experts) == [1, 17]
    for tokens, ran in [(16, "fused_moe"), (17, "grouped_topk")]:
        calls.clear()
        assert toy.error(block, tokens) < 0.02
        assert calls == [ran]


def test_our_experts_get_no_credit_for_our_routing(toy, clock):
    clock.experts, clock.routing = (lambda tokens: 93), (lambda tokens: 4)
    _, served = start(toy)
    assert served.router == "moe-plugin"
    assert served.experts.endswith(STOCK)


def test_a_layer_that_loses_everywhere_is_stock_vllm_bit_for_bit(toy, clock, calls, stock):
    clock.experts, clock.routing = (lambda tokens: 200), (lambda tokens: 20)
    block, served = start(toy)
    assert served.router == "FusedTopKRouter" and served.experts.endswith(STOCK)
    calls.clear()
    output = toy.run(block, inputs(9))
    assert calls == []
    stock()
    plain = toy.build(1.0)
    toy.load(plain)
    assert torch.equal(output, toy.run(plain, inputs(9)))


def test_a_repaired_router_is_ours_although_it_lost(toy, clock, calls):
    clock.experts, clock.routing = (lambda tokens: 200), (lambda tokens: 20)
    block, _ = start(toy)
    block.experts.router.correct(routed_scaling_factor=2.5)
    assert served_by(block.experts).router == "moe-plugin"
    assert toy.error(block, routed_scaling_factor=2.5) < 0.02


@pytest.mark.parametrize(("last_us", "ours"), [(50, True), (99, False)])
def test_batch_invariance_gets_one_kernel_for_all_sizes(toy, clock, monkeypatch, last_us, ours):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # On a GPU vLLM has batch-invariant experts of its own.
    monkeypatch.setattr(CPUUnquantizedExperts, "_supports_batch_invariance", lambda: True)
    clock.experts = {1: 50, 16: 50, 256: last_us}.get
    block, served = start(toy)
    assert {span["serves"] for span in served.speed} == {"moe-plugin" if ours else "vllm"}
    assert block.experts.routed_experts.beside.experts.batch_invariant


def test_layers_of_one_kind_share_a_race_and_a_reload_keeps_it(toy, clock):
    block, served = start(toy)
    heats, clock.experts = clock.heats, lambda tokens: 200
    other = toy.build(1.0)
    for each in (other, block):
        toy.load(each)
        assert served_by(each.experts).speed == served.speed
    assert clock.heats == heats == 6


def test_a_later_start_chooses_the_same_without_a_race(toy, clock, monkeypatch):
    clock.experts = {1: 50, 16: 200, 256: 50}.get
    _, first = start(toy)
    clock.heats, clock.experts = 0, lambda tokens: 200
    assert (start(toy)[1].speed, clock.heats) == (first.speed, 0)
    monkeypatch.setattr(store, "kernels_digest", lambda *_: "other kernels")
    assert start(toy)[1].experts.endswith(STOCK)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b'{"experts": [{"fir',
        lambda content: b"\xff\xfe",
        lambda content: content | {"experts": []},
        lambda content: content | {"experts": content["experts"][1:]},
        lambda content: content | {"routing": [content["routing"][0] | {"ours_us": 0}]},
        lambda content: content | {"experts": [content["experts"][0] | {"ours": "no"}]},
    ],
)
def test_a_damaged_record_costs_only_a_race(toy, clock, damage):
    _, first = start(toy)
    (path,) = store.folder().rglob("races/*.json")
    good = path.read_bytes()
    bad = damage(json.loads(good))
    path.write_bytes(bad if isinstance(bad, bytes) else json.dumps(bad).encode())
    assert (start(toy)[1].speed, clock.heats) == (first.speed, 12)
    assert path.read_bytes() == good


def test_a_folder_that_cannot_be_written_costs_only_a_race(toy, clock):
    store.folder().write_text("a file, where the folder should be")
    assert [start(toy)[1].experts for _ in range(2)] == ["moe-plugin"] * 2
    assert clock.heats == 12


def test_force_serves_with_no_race_and_leaves_no_record(toy, clock, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "force")
    _, served = start(toy)
    assert (served.experts, served.speed, clock.heats) == ("moe-plugin", [], 0)
    assert not store.folder().exists()


@pytest.mark.parametrize("mode", ["full", "force"])
def test_experts_that_fail_their_check_do_not_serve(toy, clock, monkeypatch, mode):
    monkeypatch.setenv("MOE_PLUGIN_MODE", mode)
    real = ops.fused_moe
    monkeypatch.setattr(ops, "fused_moe", lambda *args, **kwargs: 1.1 * real(*args, **kwargs))
    block, served = start(toy)
    assert served.router == "moe-plugin" and served.experts.endswith(STOCK)
    assert "KernelMismatch" in served.experts_reason
    assert toy.error(block) < 0.02


def test_a_misread_layout_is_caught_by_vllms_own_output(toy, clock, monkeypatch):
    """The reference would agree with us, because it reads the weights as we say they lie."""
    monkeypatch.setattr(readers.unquantized, "row_order", lambda kernel: {"up_first": True})
    block, served = start(toy)
    assert "differ from vLLM's" in served.experts_reason
    assert toy.error(block) < 0.02


def test_a_race_that_fails_leaves_stock_vllm_and_is_not_remembered(toy, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(timing, "time_in_turns", out_of_memory)
    block, served = start(toy, shared=True)
    assert served.router == "FusedTopKRouter" and served.experts.endswith(STOCK)
    assert "no room" in served.experts_reason
    assert toy.error(block) < 0.02
    assert not store.folder().exists()


def test_a_device_fault_stops_the_start_and_the_next_leaves_the_kernel_out(toy, clock, monkeypatch):
    poisoned = []

    def fault(*_, **__):
        poisoned.append(True)
        raise RuntimeError("CUDA error")

    def synchronize():
        if poisoned:
            raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(trial, "synchronize", synchronize)
    monkeypatch.setattr(ops, "fused_moe", fault)
    with pytest.raises(trial.DeviceLost, match=r"faulted .* experts.*illegal memory.*Start again"):
        start(toy)
    poisoned.clear()
    block, served = start(toy)
    (record,) = store.folder().rglob("faults/*.json")
    assert served.experts.endswith(STOCK) and str(record) in served.experts_reason
    assert toy.error(block) < 0.02
    assert not poisoned


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ours_faster": False}, ["vllm"] * 3),
        ({"vllm_triton_faster": [[4, 5]]}, ["moe-plugin", "vllm", "moe-plugin", "moe-plugin"]),
    ],
)
def test_a_tuning_file_of_format_1_still_gives_counts_to_vllm(toy, clock, fields, expected):
    path = store.save_tuning(
        Layer(EXPERTS, HIDDEN, 128, Routing(TOP_K), format="bf16"), CPU, None, []
    )
    first = {"format_version": 1, "vllm_triton_faster": [], "ours_faster": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | first | fields))
    assert [span["serves"] for span in start(toy)[1].speed] == expected


def test_tuned_tiles_are_raced_and_served(toy, clock, monkeypatch):
    layer = Layer(EXPERTS, HIDDEN, 128, Routing(TOP_K), format="bf16")
    start(toy)
    plan = moe_kernels.tiles.candidates(layer, 40, moe_kernels.tiles.machine_of(CPU))[-1]
    tuning = moe_kernels.tiles.dump_tuning([(33, 64, plan)])
    store.save_tuning(layer, CPU, tuning, [])
    block, _ = start(toy)
    assert (block.experts.routed_experts.beside.experts.tuning, clock.heats) == (tuning, 12)
