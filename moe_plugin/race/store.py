"""The tuning files: one for each GPU and layer, written by `tune` and read at start-up."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton

import moe_kernels
from moe_kernels import tiles
from moe_plugin.log import logger

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tuned:
    """What was measured for one layer on one GPU.

    Attributes:
        tuning: For `Experts.tuning`. None where the rule's tiles were the best throughout.
        vllm_triton_faster: Inclusive ranges of token counts where vLLM's Triton experts won.
        ours_faster: Ours, with vLLM's Triton experts in those ranges, beat vLLM's default.
    """

    tuning: str | None
    vllm_triton_faster: tuple[tuple[int, int], ...]
    ours_faster: bool


@dataclass(frozen=True)
class Layer:
    """One rank's experts. `format` is one of `moe_kernels.shapes.FORMATS`."""

    format: str
    num_experts: int
    num_local: int
    hidden: int
    intermediate: int
    top_k: int


def lookup(*, device: torch.device, **layer: Any) -> Tuned | None:
    """The tuning for the `Layer` with these fields. A file that is of no use is logged, once."""
    key = Layer(**layer)
    path: Path | str = "the tuning file"
    try:
        path = _path(key, device)
        return _parse(json.loads(path.read_bytes()), key, device)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except _Foreign as error:
        _warn(path, str(error))
    except Exception as error:
        _warn(path, f"it is damaged ({type(error).__name__}: {error})")
    return None


def save(tuned: Tuned, *, device: torch.device, measured: Any = None, **layer: Any) -> Path:
    """Write the file that `lookup` finds. `measured` is kept in it for people to read."""
    key = Layer(**layer)
    content = {
        **_origin(key, device),
        "tuning": tuned.tuning and json.loads(tuned.tuning),
        "vllm_triton_faster": tuned.vllm_triton_faster,
        "ours_faster": tuned.ours_faster,
        "measured": measured,
    }
    return write_json(_path(key, device), content)


def write_json(path: Path, content: Any) -> Path:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w") as file:
            file.write(json.dumps(content, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def folder() -> Path:
    if chosen := os.environ.get("MOE_PLUGIN_TUNING_DIR"):
        return Path(chosen).expanduser()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("VLLM_CACHE_ROOT") or cache / "vllm").expanduser() / "moe_plugin"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


@functools.cache
def kernels_digest(backend: str = "gpu") -> str:
    """Changes with the kernels' source, after which old timings say nothing."""
    rule = Path(tiles.__file__)
    sources = [rule, *sorted(rule.parent.glob(f"{backend}/**/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class _Foreign(ValueError):
    """The file is whole, but was not made for this."""


def _path(layer: Layer, device: torch.device) -> Path:
    name = "{format}-e{num_experts}-l{num_local}-h{hidden}-i{intermediate}-k{top_k}.json"
    return folder() / slug(device_name(device)) / name.format(**dataclasses.asdict(layer))


def _origin(layer: Layer, device: torch.device) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "gpu": device_name(device),
        "triton": triton.__version__,
        "kernels": kernels_digest(),
        "layer": dataclasses.asdict(layer),
    }


def _parse(content: Any, layer: Layer, device: torch.device) -> Tuned:
    for name, here in _origin(layer, device).items():
        if content[name] != here:
            raise _Foreign(f"its {name} is {content[name]!r}, and here it is {here!r}")
    ranges = tuple((first, last) for first, last in content["vllm_triton_faster"])
    if not all(type(first) is type(last) is int and 1 <= first <= last for first, last in ranges):
        raise ValueError(f"vllm_triton_faster is {ranges}")
    if not isinstance(content["ours_faster"], bool):
        raise ValueError(f"ours_faster is {content['ours_faster']!r}")
    tuning = None if content["tuning"] is None else json.dumps(content["tuning"])
    whole = moe_kernels.Layer(
        layer.num_experts,
        layer.hidden,
        layer.intermediate,
        moe_kernels.Routing(layer.top_k),
        format=layer.format,
    )
    for entry in tiles.load_tuning(tuning) if tuning else ():
        alone = tiles.dump_tuning([entry])  # or an earlier range that overlaps it would answer
        tiles.choose(whole, entry[1], tiles.machine_of(device), alone)  # raises if unfit
    return Tuned(tuning, ranges, content["ours_faster"])


@functools.cache  # every layer of a model asks
def _warn(path: Path | str, reason: str) -> None:
    logger.warning("moe-plugin: not using %s: %s. Run `moe-plugin tune` again.", path, reason)
