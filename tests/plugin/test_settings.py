"""Our variables, the vLLM version, the factor's spellings, and what `moe-plugin serve` adds."""

import os
from types import SimpleNamespace

import pytest

import moe_plugin
from moe_plugin import settings
from moe_plugin.adapter import releases
from moe_plugin.audit.factor import KEYS, FactorError, configured_factor
from moe_plugin.commands import serve


@pytest.mark.parametrize(
    "name",
    [
        "MOE_PLUGIN_MODE",
        "MOE_PLUGIN_CPU",
        "MOE_PLUGIN_STRICT",
        "MOE_PLUGIN_LOAD",
        "MOE_KERNELS_INTERPRET",
    ],
)
def test_a_bad_value_stops_the_start(monkeypatch, name):
    monkeypatch.setenv(name, "yes")
    with pytest.raises(settings.SettingsError, match=f"{name} is 'yes'; use one of"):
        moe_plugin.register()


@pytest.mark.parametrize("installed", ["0.34.2", "0.37.0", "0.360.0", "1.36.0"])
def test_an_unsupported_vllm_stops_the_start_unless_we_are_off(monkeypatch, installed):
    monkeypatch.setenv("MOE_PLUGIN_CPU", "0")
    monkeypatch.setattr(releases, "version", lambda name: installed)
    with pytest.raises(settings.SettingsError, match=f"needs vLLM 0.35 or 0.36, and {installed}"):
        moe_plugin.register()
    monkeypatch.setenv("MOE_PLUGIN_MODE", "off")
    moe_plugin.register()


def test_serve_with_no_gpu_takes_the_interpreter_and_sets_what_it_needs(monkeypatch):
    started = []
    monkeypatch.setattr(os, "environ", {"MOE_KERNELS_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""})
    monkeypatch.setattr(os, "execv", lambda *command: started.append(moe_plugin.cpu_platform()))
    serve.serve(["some/model"])
    assert started[0].endswith("CpuHostPlatform") and os.environ["TRITON_INTERPRET"] == "1"


def test_the_cpu_host_is_never_on_by_itself(monkeypatch):
    monkeypatch.delenv("MOE_PLUGIN_CPU")
    assert moe_plugin.cpu_platform() is None


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("value", [2.5, 16, None])
def test_every_spelling(key, value):
    outer, _, inner = key.partition(".")
    config = {outer: {inner: value} if inner else value}
    for holder in (config, SimpleNamespace(**config), {"text_config": config}):
        assert configured_factor(holder) == value


@pytest.mark.parametrize("value", ["2.5", True, 0, -1, float("nan"), float("inf"), [2.5]])
def test_a_factor_that_is_no_positive_number(value):
    with pytest.raises(FactorError, match=r"route_scale is .*needs a positive number"):
        configured_factor({"route_scale": value})


def test_a_default_beside_the_key_that_the_model_reads():
    config = {"routed_scaling_factor": 1.0, "route_scale": 2.5}
    assert configured_factor(config, given=2.5) == 2.5
    with pytest.raises(FactorError, match=r"routed_scaling_factor=1 and route_scale=2.5"):
        configured_factor(config, given=1.0)


@pytest.mark.parametrize(
    ("arguments", "command"),
    [
        ([], [serve.DEFAULT_MODEL, "--host", "127.0.0.1"]),
        (["--port", "1"], [serve.DEFAULT_MODEL, "--host", "127.0.0.1", "--port", "1"]),
        (["a b; c", "--host=::1"], ["a b; c", "--host=::1"]),
        (["--model", "m"], ["--host", "127.0.0.1", "--model", "m"]),
    ],
)
def test_serve_adds_only_what_was_not_given(monkeypatch, arguments, command):
    monkeypatch.setenv("MOE_PLUGIN_CPU", "0")
    assert serve.vllm_command(arguments) == ["serve", *command]


def test_serve_respects_a_config_file(monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_PLUGIN_CPU", "0")
    path = tmp_path / "serve.yaml"
    path.write_text("model: m\nhost: 127.0.0.2\n")
    assert serve.vllm_command(["--config", str(path)]) == ["serve", "--config", str(path)]
    assert serve.environment(["--config", str(path)])["VLLM_HOST_IP"] == "127.0.0.1"


def test_ranks_on_several_machines_are_not_kept_to_loopback():
    assert serve.environment(["-tp", "8"])["VLLM_HOST_IP"] == "127.0.0.1"
    assert serve.environment(["--distributed-executor-backend", "mp"])["VLLM_HOST_IP"]
    for arguments in (["--nnodes", "2"], ["--distributed_executor_backend=ray"]):
        assert serve.environment(arguments) == {"VLLM_NO_USAGE_STATS": "1"}


def test_other_plugins_still_load(monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert {"moe_plugin", "lora_filesystem_resolver"} <= set(serve.plugin_list().split(","))
    monkeypatch.setenv("VLLM_PLUGINS", "theirs")
    assert serve.plugin_list() == "moe_plugin,theirs"
