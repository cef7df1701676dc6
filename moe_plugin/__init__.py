"""The functions that vLLM finds by entry point, and those for users of its offline `LLM` class.

vLLM only logs a plugin that fails to import, and then serves without it. So this module imports
nothing that can fail, and the real imports happen inside the calls, whose errors stop the start.
"""

from typing import Any


def register() -> None:
    """Attach to vLLM. Runs once in each of its processes."""
    from moe_plugin import settings
    from moe_plugin.adapter import releases

    settings.validate()
    releases.check()
    if settings.mode() != "off":
        from moe_plugin.adapter import seams

        with seams.checked("start"):
            from moe_plugin.adapter.attach import attach
        attach()


def cpu_platform() -> str | None:
    """Offer the CPU host as vLLM's platform, if it was asked for."""
    from moe_plugin import settings

    if not settings.cpu_host():
        return None
    settings.enter_cpu_host()
    return "moe_plugin.adapter.cpu_host.platform.CpuHostPlatform"


def get_status(llm: Any) -> dict[str, Any]:
    """What `GET /v1/moe/status` would say of `llm`, a `vllm.LLM`."""
    from moe_plugin.status import summarize

    return summarize(_ask_workers(llm, "moe_plugin_status"))


def get_load(llm: Any) -> dict[str, Any]:
    """What `GET /v1/moe/load` would say of `llm`. It needs `MOE_PLUGIN_LOAD=1`."""
    from moe_plugin.load import merge

    return merge(_ask_workers(llm, "moe_plugin_load"))


def _ask_workers(llm: Any, method: str) -> list[Any]:
    """By name, because vLLM sends a function to its workers only if it may use pickle."""
    from moe_plugin import settings

    return [] if settings.mode() == "off" else llm.collective_rpc(method)
