"""Everything on this machine that decides what a server started here would answer."""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from importlib.metadata import distributions, requires
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub
from packaging.requirements import Requirement

from moe_plugin.model_config import HUB_ERRORS

SOURCES = ("moe_plugin", "moe_kernels")
VARIABLES = ("VLLM_", "MOE_", "TRITON_", "CUDA_", "NCCL_", "TORCH", "FLASHINFER_", "OMP_NUM_")
SET_PER_SIDE = ("VLLM_API_KEY", "MOE_PLUGIN_MODE")


def fingerprint(model: str, arguments: Sequence[str]) -> dict[str, Any]:
    named = [word.partition("=")[2] if word.startswith("-") else word for word in arguments]
    return {
        "weights": _files(model) or _hub_commit(model, revision_in(arguments)),
        "files in the arguments": [_files(word) for word in named],
        "plugin source": _source(),
        "installed packages": _packages(),
        "environment": digest(  # a digest, as values may be secrets
            sorted(
                item
                for item in os.environ.items()
                if item[0].startswith(VARIABLES) and item[0] not in SET_PER_SIDE
            )
        ),
        "hardware": _hardware(),
    }


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def revision_in(arguments: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    return parser.parse_known_args(arguments)[0].revision


def _files(name: str) -> str | None:
    """Sizes and times, as a checkpoint is too large to read."""
    if not name or not os.path.exists(name):  # noqa: PTH110 - `Path` raises on a long JSON argument
        return None
    path = Path(name)
    files = [file for file in sorted(path.iterdir() if path.is_dir() else [path]) if file.is_file()]
    return digest(
        [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    )


def _hub_commit(model: str, revision: str | None) -> str | None:
    try:
        config = huggingface_hub.hf_hub_download(model, "config.json", revision=revision)
    except HUB_ERRORS:  # vLLM takes other kinds of name too, and explains those it cannot load
        return None
    return Path(config).parent.name


def _source() -> str:
    folders = [Path(str(spec.origin)).parent for spec in map(find_spec, SOURCES) if spec]
    files = [file for folder in folders for file in sorted(folder.rglob("*"))]
    return digest([file.read_bytes() for file in files if file.suffix in (".py", ".json")])


def _packages() -> str:
    names = ["vllm", "triton", *(Requirement(line).name for line in requires("vllm") or [])]
    return digest([(name, found.version) for name in names for found in distributions(name=name)])


def _hardware() -> str:
    gpus = ""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True).stdout
    return " ".join([platform.node(), platform.machine(), *gpus.splitlines()])
