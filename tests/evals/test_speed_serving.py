from evals.speed.serving import Serving


def test_vllm_bench_serve_loads_a_server_that_runs_our_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_CPU", "1")
    for name in ("MOE_PLUGIN_MODE", "no_proxy"):  # the load sets them for its whole process
        monkeypatch.setenv(name, "")
    result = Serving([], tmp_path, toy=True).loads("qwen3-30b-a3b", ["decode-64"])
    assert all(result[side]["decode-64"]["tokens_per_s"] > 0 for side in ("on", "off"))
    (experts,) = result["experts"]
    assert experts.startswith("moe-plugin") and experts.endswith(", ok")
