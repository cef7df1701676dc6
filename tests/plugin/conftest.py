import pytest
from vllm.model_executor import custom_op

import moe_plugin
from moe_plugin import settings
from moe_plugin.adapter import offline
from moe_plugin.adapter.blocks import trigger
from tests.support.checkpoints import make_checkpoint
from tests.support.toy import Toys


@pytest.fixture(autouse=True)
def plugin(monkeypatch, tmp_path):
    if not settings.cpu_host():
        pytest.skip("needs the CPU host: run with MOE_PLUGIN_CPU=1")
    monkeypatch.setenv("MOE_PLUGIN_MODE", "force")
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "0")
    monkeypatch.setenv("MOE_PLUGIN_TUNING_DIR", str(tmp_path / "tuning"))
    moe_plugin.register()


@pytest.fixture
def stock(monkeypatch):
    """Call it, and layers built from then on are vLLM's own, and go unaudited."""

    def detach():
        monkeypatch.setattr(custom_op, "op_registry_oot", {})
        monkeypatch.setattr(trigger, "_run", lambda *_: None)

    return detach


@pytest.fixture(params=["full", "audit"])
def mode(request, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", request.param.replace("full", "force"))
    return request.param


@pytest.fixture(scope="session")
def _toy_config(tmp_path_factory):
    moe_plugin.register()
    folder = make_checkpoint(tmp_path_factory.mktemp("toy"), "qwen3_moe")
    return offline.configure(folder, dtype="bfloat16")


@pytest.fixture
def toy(plugin, _toy_config):
    return Toys(_toy_config)
