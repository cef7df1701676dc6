"""`moe-plugin serve`: `vllm serve` with safe defaults, the status route, and the CPU host if need be."""

import os
import shutil
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import NoReturn

import yaml

from moe_plugin import settings

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CPU_MAX_MODEL_LEN = "auto"
# With these the ranks are on several machines, and must reach each other.
MULTI_NODE_FLAGS = (
    "--nnodes",
    "-n",
    "--master-addr",
    "--headless",
    "--data-parallel-address",
    "-dpa",
    "--data-parallel-backend",
    "-dpb",
    "--distributed-executor-backend",
    "--kv-transfer-config",
    "--config",
)


def serve(arguments: list[str]) -> NoReturn:
    settings.validate()
    if not os.environ.get("MOE_PLUGIN_CPU") and not _has_gpu():
        print(
            "moe-plugin: no GPU found, so this is the CPU host. It is slow, and meant for trying "
            "things out. MOE_PLUGIN_CPU=0 turns it off.",
            file=sys.stderr,
        )
        os.environ["MOE_PLUGIN_CPU"] = "1"
    command = vllm_command(arguments)
    settings.set_defaults(environment(arguments))
    os.environ["VLLM_PLUGINS"] = plugin_list()
    os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *command])


def vllm_command(arguments: list[str]) -> list[str]:
    """Our defaults come first, so that the user's arguments win."""
    named = bool(arguments) and not arguments[0].startswith("-")
    model, rest = (arguments[:1], arguments[1:]) if named else ([], arguments)
    if not named and not _flags(rest) & {"--model", "--config"}:
        model = [DEFAULT_MODEL]
    defaults = {"--host": "127.0.0.1"}
    if settings.cpu_host():
        defaults["--max-model-len"] = CPU_MAX_MODEL_LEN  # what fits the host's KV cache
    given = _flags(rest) | _config_flags(rest)
    added = [
        word for flag, value in defaults.items() if flag not in given for word in (flag, value)
    ]
    return ["serve", *model, *added, *rest]


def environment(arguments: list[str]) -> dict[str, str]:
    one_machine = _flags(arguments).isdisjoint(MULTI_NODE_FLAGS)
    return settings.NO_TELEMETRY | (settings.LOOPBACK if one_machine else {})


def plugin_list() -> str:
    """vLLM loads routes only from plugins in `VLLM_PLUGINS`, and then loads no others at all."""
    if (chosen := os.environ.get("VLLM_PLUGINS")) is not None:
        names = set(filter(None, chosen.split(",")))
    else:
        installed = entry_points()
        groups = {g for g in installed.groups if g.startswith("vllm.")} - {"vllm.endpoint_plugins"}
        names = {plugin.name for group in groups for plugin in installed.select(group=group)}
    return ",".join(sorted(names | {"moe_plugin"}))


def _flags(arguments: list[str]) -> set[str]:
    return {word.partition("=")[0].replace("_", "-") for word in arguments if word.startswith("-")}


def _config_flags(arguments: list[str]) -> set[str]:
    """The flags in a `--config` file, which any on the command line would override."""
    words = [part for word in arguments for part in word.split("=", 1)]
    if "--config" not in words[:-1]:
        return set()
    with Path(words[words.index("--config") + 1]).open() as file:
        return _flags([f"--{key}" for key in yaml.safe_load(file) or {}])


def _has_gpu() -> bool:
    """Whether the machine has one at all. If its driver is broken, vLLM should say so."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    nodes = ("nvidiactl", "kfd", "dxg")  # NVIDIA, AMD, WSL
    return any(Path("/dev", node).exists() for node in nodes) or bool(shutil.which("nvidia-smi"))
