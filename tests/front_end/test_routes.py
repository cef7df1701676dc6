"""The routes and the gauges, on made-up reports from workers."""

import asyncio
import math
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client import REGISTRY

import moe_plugin
from moe_plugin import load
from moe_plugin.status import RECENT_REFRESHES, StatusPlugin

LAYER = {"layer": "a", "quantization": "", "router": "", "experts": ""}
LAYER |= {"expected_factor": 1, "measured_factor": None}


@pytest.fixture
def front_end(monkeypatch):
    """Two engines of one worker each. `answers` has their two answers to each method."""
    monkeypatch.delenv("MOE_PLUGIN_MODE", raising=False)
    answers, plugin, app = {}, StatusPlugin(), FastAPI()

    async def ask(utility, method, *_):
        return [[answer] for answer in answers[method]]

    engine = SimpleNamespace(engine_core=SimpleNamespace(call_utility_all_async=ask))
    before = set(REGISTRY._collector_to_names)
    plugin.attach_router(app)
    asyncio.run(plugin.init_state(engine, None, None))
    yield SimpleNamespace(get=TestClient(app).get, answers=answers, plugin=plugin)
    for gauge in set(REGISTRY._collector_to_names) - before:
        REGISTRY.unregister(gauge)


def rank(*verdicts):
    layers = [LAYER | {"verdict": verdict} for verdict in verdicts]
    return {"data_parallel_rank": 0, "rank": 0, "layers": layers}


def part(tokens, counts):
    return {"layer": "a", "tokens": tokens, "top_k": 2, "tokens_per_expert": counts}


@pytest.mark.parametrize(
    ("ranks", "verdict", "codes"),
    [
        ([rank("ok"), rank("ok")], "ok", [200, 200, 200]),
        ([rank("ok"), rank("repaired", "ok")], "repaired", [503, 200, 200]),
        ([rank("unverified", "repaired"), rank("ok")], "unverified", [503, 503, 200]),
        ([rank("unverified"), rank("refused")], "refused", [503, 503, 503]),
        ([rank(), rank()], None, [503, 503, 503]),
    ],
)
def test_the_verdict_is_the_worst_of_any_rank(front_end, ranks, verdict, codes):
    front_end.answers["moe_plugin_status"] = ranks
    assert front_end.get("/v1/moe/status").raise_for_status().json()["verdict"] == verdict
    probes = [f"/v1/moe/status?at_least={word}" for word in ("ok", "repaired", "unverified")]
    assert [front_end.get(probe).status_code for probe in probes] == codes
    assert front_end.get("/v1/moe/status?at_least=okay").is_client_error


def test_with_the_plugin_off_there_is_no_verdict_and_no_load(front_end, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "off")
    assert front_end.get("/v1/moe/status").json()["verdict"] is None
    assert front_end.get("/v1/moe/status?at_least=unverified").status_code == 503
    assert front_end.get("/v1/moe/load").status_code == 409
    assert moe_plugin.get_status(llm=None)["verdict"] is None
    with pytest.raises(load.NotCounting, match="MOE_PLUGIN_LOAD=1"):
        moe_plugin.get_load(llm=None)


def test_one_worker_that_does_not_count_means_no_load(front_end):
    front_end.answers["moe_plugin_load"] = [[part(1, [1, 1, 0])], None]
    response = front_end.get("/v1/moe/load")
    assert response.status_code == 409
    assert "MOE_PLUGIN_LOAD=1 on every node" in response.text


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (part(2, [1, 0, 1]), "its 3 tokens made 6 choices, and 4 were seen"),
        ({"layer": "a", "not_counted": "a reason"}, "a reason"),
    ],
)
def test_counts_that_are_not_whole_are_withheld(front_end, second, reason):
    front_end.answers["moe_plugin_load"] = [[part(1, [1, 1, 0])], [second]]
    assert front_end.get("/v1/moe/load").json()["layers"] == [
        {"layer": "a", "tokens": None, "tokens_per_expert": None, "not_counted": reason}
    ]
    assert math.isnan(REGISTRY.get_sample_value("moe_plugin_recent_tokens", {"layer": "a"}))


def test_the_gauges_forget_old_tokens_and_the_route_does_not(front_end):
    def refresh(tokens, counts):
        front_end.answers["moe_plugin_load"] = [[part(tokens, counts)], [part(0, [0] * 4)]]
        asyncio.run(front_end.plugin._load(ends_period=True))
        names = ("recent_tokens", "expert_imbalance", "idle_experts")
        return [REGISTRY.get_sample_value(f"moe_plugin_{name}", {"layer": "a"}) for name in names]

    for _ in range(RECENT_REFRESHES):
        assert refresh(100, [50] * 4) == [100, 1, 0]
    assert refresh(100, [50] * 4) == pytest.approx([0, math.nan, math.nan], nan_ok=True)
    assert refresh(110, [60, 55, 55, 50]) == [10, 2, 1]
    layer = front_end.get("/v1/moe/load").json()["layers"][0]
    assert layer == {"layer": "a", "tokens": 110, "tokens_per_expert": [60, 55, 55, 50]}
