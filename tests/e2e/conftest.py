import pytest

from moe_plugin import settings


@pytest.fixture(autouse=True, scope="session")
def cpu_host():
    if not settings.cpu_host():
        pytest.skip("needs the CPU host: run with MOE_PLUGIN_CPU=1")
