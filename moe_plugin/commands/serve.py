"""`moe-plugin serve`: `vllm serve` with safe defaults, the status route and the CPU host."""

import os
import shutil
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import NoReturn

import yaml

from moe_plugin import settings
from moe_plugin.adapter import releases
from moe_plugin.log import summary

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# With these, or with Ray, the ranks may be on several machines and must reach each other.
MULTI_NODE_FLAGS = (
    "--nnodes",
    "-n",
    "--master-addr",
    "--headless",
    "--data-parallel-address",
    "-dpa",
    "--kv-transfer-config",
)


def serve(arguments: list[str]) -> NoReturn:
    cpu_build = "cpu" in version("vllm")  # which has its own kernels
    if not (os.environ.get("MOE_PLUGIN_CPU") or cpu_build or _has_gpu()):
        print(
            "moe-plugin: no GPU found, so this is the CPU host. MOE_PLUGIN_CPU=0 turns it off.",
            file=sys.stderr,
        )
        os.environ["MOE_PLUGIN_CPU"] = "1"
    settings.validate()
    releases.check()
    command = vllm_command(arguments)
    settings.set_defaults(environment(arguments))
    if settings.cpu_host():
        # A forked engine shares what the server has imported, which saves a quarter of the start.
        # It also inherits OpenMP's settings, so those are made before anything is loaded.
        settings.enter_cpu_host()
        settings.set_defaults({"VLLM_WORKER_MULTIPROC_METHOD": "fork"})
    os.environ["VLLM_PLUGINS"] = plugin_list()
    os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *command])


def vllm_command(arguments: list[str]) -> list[str]:
    """The user's arguments, and our defaults for what they leave out."""
    named = bool(arguments) and not arguments[0].startswith("-")
    model, rest = (arguments[:1], arguments[1:]) if named else ([], arguments)
    given = _words(rest)
    if not named and "--model" not in given:
        model = [DEFAULT_MODEL]
    defaults = {"--host": "127.0.0.1"}
    if settings.cpu_host():
        defaults["--max-model-len"] = "auto"  # what fits the host's KV cache
    added = [word for pair in defaults.items() if pair[0] not in given for word in pair]
    return ["serve", *model, *added, *rest]


def environment(arguments: list[str]) -> dict[str, str]:
    one_machine = _words(arguments).isdisjoint([*MULTI_NODE_FLAGS, "ray"])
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


def _words(arguments: list[str]) -> set[str]:
    """The flags and values on the command line, and in its `--config` file."""
    words = [part for word in arguments for part in word.split("=", 1)]
    if "--config" in words[:-1]:
        path = Path(words[words.index("--config") + 1])
        try:
            pairs = dict(yaml.safe_load(path.read_bytes()) or {}).items()
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise settings.SettingsError(
                f"{path} is not a YAML mapping: {summary(error)}"
            ) from error
        words += [word for key, value in pairs for word in (f"--{key}", str(value))]
    return {word.replace("_", "-") for word in words}


def _has_gpu() -> bool:
    """Whether the machine has one at all. If its driver is broken, vLLM should say so."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    nodes = ("nvidiactl", "kfd", "dxg")  # NVIDIA, AMD, WSL
    return any(Path("/dev", node).exists() for node in nodes) or bool(shutil.which("nvidia-smi"))
