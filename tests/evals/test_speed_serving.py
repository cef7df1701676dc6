import pytest

from evals.speed import models
from evals.speed.serving import Serving
from evals.speed.shapes import SHAPES
from moe_plugin.race.spec import model_spec


@pytest.mark.parametrize("name", models.MODELS)
def test_the_served_models_have_the_benchmarks_layers(name, tmp_path):
    spec = model_spec(str(models.write(name, tmp_path, toy=False)), 1, False)
    assert spec == SHAPES[name]


def test_vllm_bench_serve_loads_a_server_that_runs_our_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_CPU", "1")
    for name in ("MOE_PLUGIN_MODE", "no_proxy"):  # the load sets them for its whole process
        monkeypatch.setenv(name, "")
    result = Serving([], tmp_path, toy=True).loads("qwen3-30b-a3b", ["decode-64"])
    assert all(result[side]["decode-64"]["tokens_per_s"] > 0 for side in ("on", "off"))
    (experts,) = result["experts"]
    assert experts.startswith("moe-plugin") and experts.endswith(", ok")
