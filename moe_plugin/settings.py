"""The environment variables that we read or set."""

import os

# Without these vLLM probes an outside address for its own, and listens on it.
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1"}


class SettingsError(ValueError):
    """The environment is one that the plugin cannot start in."""


def mode() -> str:
    return _choice("MOE_PLUGIN_MODE", "full", "force", "audit", "off")


def strict() -> bool:
    """Whether a layer that the audit could not verify stops the start too."""
    return _choice("MOE_PLUGIN_STRICT", "0", "1") == "1"


def count_load() -> bool:
    """Whether to count the tokens that each expert gets."""
    return _choice("MOE_PLUGIN_LOAD", "0", "1") == "1"


def cpu_host() -> bool:
    return _choice("MOE_PLUGIN_CPU", "0", "1") == "1"


def validate() -> None:
    """Raise `SettingsError` for a bad value."""
    for read in (mode, cpu_host, strict, count_load):
        read()
    interpreted = _choice("MOE_KERNELS_INTERPRET", "0", "1") == "1"
    if interpreted and not cpu_host() and os.environ.get("TRITON_INTERPRET") != "1":
        raise SettingsError("MOE_KERNELS_INTERPRET=1 needs TRITON_INTERPRET=1 too")


def set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def enter_cpu_host() -> None:
    """Set what the CPU host needs, for this process and its workers, before Triton is imported."""
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    set_defaults({"VLLM_CPU_OMP_THREADS_BIND": "nobind"})
    set_defaults({"THP_MEM_ALLOC_ENABLE": "1"})  # torch then puts the weights on huge pages
    # Long enough to span the Python between two products. Longer spins crawl on a busy machine.
    if "OMP_WAIT_POLICY" not in os.environ:
        set_defaults({"GOMP_SPINCOUNT": "30000"})
    set_defaults(LOOPBACK | NO_TELEMETRY)


def _choice(name: str, *values: str) -> str:
    """One of `values`, the first if the variable is unset or empty."""
    value = os.environ.get(name, "").strip().lower() or values[0]
    if value not in values:
        raise SettingsError(f"{name} is {os.environ[name]!r}; use one of: {', '.join(values)}")
    return value
