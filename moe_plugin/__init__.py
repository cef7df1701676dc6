"""The functions that vLLM finds by entry point.

vLLM only logs a plugin that fails to import, and then serves without it. So this module imports
nothing that can fail, and the real imports happen inside the calls, whose errors stop the start.
"""


def register() -> None:
    """Attach to vLLM. Runs once in each of its processes."""
    from moe_plugin import settings

    settings.validate()
    if settings.mode() != "off":
        from moe_plugin.adapter.attach import attach

        attach()


def cpu_platform() -> str | None:
    """Offer the CPU host as vLLM's platform, if it was asked for."""
    from moe_plugin import settings

    if not settings.cpu_host():
        return None
    settings.enter_cpu_host()
    return "moe_plugin.adapter.cpu_host.platform.CpuHostPlatform"
