"""The vLLM releases that the adapter is written for. This imports nothing of vLLM's."""

from importlib.metadata import version

from moe_plugin import settings

SUPPORTED = ("0.35", "0.36")


def series() -> str:
    """The installed release, such as "0.36" for any of its patch releases and local builds."""
    return ".".join(version("vllm").split(".")[:2])


def check() -> None:
    """Raise `SettingsError` if the plugin or the CPU host would run on another release."""
    if (settings.mode() != "off" or settings.cpu_host()) and series() not in SUPPORTED:
        raise settings.SettingsError(
            f"moe-plugin needs vLLM {' or '.join(SUPPORTED)}, and {version('vllm')} is installed. "
            f"Install 'vllm=={SUPPORTED[-1]}.*', or set MOE_PLUGIN_MODE=off to run without the "
            "plugin."
        )
