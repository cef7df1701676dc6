"""The status route and the gauges, behind vLLM's API key, on a model that torch.compile traced."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import make_checkpoint, reference_logprobs
from tests.support.server import serve

KEY = {"Authorization": "Bearer secret"}


def test_status_and_metrics_of_a_compiled_model(tmp_path):
    model = make_checkpoint(tmp_path, "glm4_moe")
    compiled = ("--compilation-config", '{"mode": "DYNAMO_TRACE_ONCE", "backend": "aot_eager"}')
    with serve(model, "--dtype", "float32", "--api-key", "secret", *compiled) as server:
        assert httpx.get(f"{server.url}/v1/moe/status").status_code == 401
        metrics = server.http.get("/metrics").text
        server.http.headers.update(KEY)
        layers = server.layers()
        assert (server.logprobs() - reference_logprobs(model)).abs().max() < 1e-4
        assert server.take_counts() == {"fused_moe": 2}
        assert server.rpc("is_compiled") == ["True"]

    names = [f"model.layers.{index}.mlp.experts" for index in range(2)]
    assert [layer["layer"] for layer in layers] == names
    gauges = {family.name: family.samples for family in text_string_to_metric_families(metrics)}
    for index, layer in enumerate(layers):
        assert layer["measured_factor"] == pytest.approx(2.5, rel=1e-3)
        assert gauges["moe_plugin_expected_factor"][index].value == layer["expected_factor"] == 2.5
        assert gauges["moe_plugin_measured_factor"][index].value == layer["measured_factor"]
        info = gauges["moe_plugin_layer_info"][index]
        assert info.value == 1
        for label in ("layer", "quantization", "router", "experts", "verdict"):
            assert info.labels[label] == layer[label]
