"""Our routes and gauges, behind vLLM's API key, on a model that torch.compile traced."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moe_plugin.commands import load as load_command
from tests.support.checkpoints import PROMPT, make_checkpoint, reference_logprobs
from tests.support.expert_load import reference_load
from tests.support.server import serve

KEY = {"Authorization": "Bearer secret"}


def test_status_load_and_metrics_of_a_compiled_model(tmp_path, monkeypatch):
    model = make_checkpoint(tmp_path, "glm4_moe")
    compiled = ("--compilation-config", '{"mode": "DYNAMO_TRACE_ONCE", "backend": "aot_eager"}')
    arguments = ("--dtype", "float32", "--api-key", "secret", *compiled)
    with serve(model, *arguments, MOE_PLUGIN_LOAD="1") as server:
        for route in ("status", "load"):
            assert httpx.get(f"{server.url}/v1/moe/{route}").status_code == 401
        server.http.headers.update(KEY)
        status = server.http.get("/v1/moe/status?at_least=ok").raise_for_status().json()
        assert (server.logprobs() - reference_logprobs(model)).abs().max() < 1e-4
        assert server.take_counts() == {"fused_moe_with_ids": 2}
        assert server.rpc("is_compiled") == ["True"]
        monkeypatch.setenv("VLLM_API_KEY", "secret")
        load = load_command.fetch(server.url)
        metrics = httpx.get(f"{server.url}/metrics").text

    assert next(iter(status.items())) == ("verdict", "ok")
    layers = status["ranks"][0]["layers"]
    names = [f"model.layers.{index}.mlp.experts" for index in range(2)]
    assert [layer["layer"] for layer in layers] == [layer.layer for layer in load] == names
    gauges = {family.name: family.samples for family in text_string_to_metric_families(metrics)}
    for index, layer in enumerate(layers):
        assert layer["measured_factor"] == pytest.approx(2.5, rel=1e-3)
        assert gauges["moe_plugin_expected_factor"][index].value == layer["expected_factor"] == 2.5
        assert gauges["moe_plugin_measured_factor"][index].value == layer["measured_factor"]
        info = gauges["moe_plugin_layer_info"][index]
        assert info.value == 1
        for label in ("layer", "quantization", "router", "experts", "verdict"):
            assert info.labels[label] == layer[label]

    # vLLM's warm-up and the audit have run the layers too, and none of that is counted.
    for index, counts in enumerate(reference_load(model, [PROMPT])):
        assert load[index].tokens_per_expert == counts
        assert gauges["moe_plugin_recent_tokens"][index].value == 24
        assert gauges["moe_plugin_expert_imbalance"][index].value == max(counts) / (24 * 4 / 16)
        assert gauges["moe_plugin_idle_experts"][index].value == counts.count(0)
