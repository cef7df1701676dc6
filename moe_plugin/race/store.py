"""The files that outlast a start: tunings, the results of races, and device faults.

None of them is needed. One that is missing, damaged or cannot be written costs only time.
"""

import functools
import hashlib
import json
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
from llvmlite.binding import get_host_cpu_name
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

import moe_kernels
from moe_kernels import Layer, tiles
from moe_plugin.files import write_json
from moe_plugin.log import first_fault, logger, summary
from moe_plugin.race.speed import EVERY_COUNT, Ranges, Speed

FORMAT_VERSION = 2
# What a time depends on, besides the device and our own kernels.
PACKAGES = ("moe-plugin", "vllm", "torch", "triton", "numba", "flashinfer-python", "deep-gemm")


class _File(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


File = TypeVar("File", bound=_File)


class Tuned(_File):
    """A tuning file. Format 1 also said where vLLM's experts serve, which the race now decides.

    Attributes:
        beats_default: The tuner timed ours faster than vLLM's default at every token count.
    """

    format_version: Literal[1, 2]
    gpu: str
    triton: str
    kernels: str
    layer: dict[str, Any]
    plans: Annotated[list[dict[str, Any]] | None, Field(alias="tuning")]
    beats_default: bool = False
    vllm_triton_faster: tuple[tuple[PositiveInt, PositiveInt], ...] = ()
    ours_faster: bool = True

    @field_validator("vllm_triton_faster")
    @classmethod
    def _ascending(cls, ranges: Ranges) -> Ranges:
        if any(first > last for first, last in ranges):
            raise ValueError("a range ends before it begins")
        return ranges

    @property
    def tuning(self) -> str | None:
        """For `Experts.tuning`. None where the rule's tiles were the best throughout."""
        return json.dumps(self.plans) if self.plans else None

    @property
    def conceded(self) -> Ranges:
        """The token counts at which a file of format 1 gives the layer to vLLM."""
        return self.vllm_triton_faster if self.ours_faster else EVERY_COUNT


class Raced(_File):
    """The result of a race. The file's name stands for what was raced."""

    experts: Speed
    routing: Speed

    @field_validator("experts", "routing")
    @classmethod
    def _whole(cls, speed: Speed) -> Speed:
        ends = [0, *(span.last for span in speed)]
        if not all(end + 1 == s.first <= s.last for end, s in zip(ends, speed, strict=False)):
            raise ValueError("the ranges of token counts leave a gap or overlap")
        if not all(0 < us < torch.inf for span in speed for us in (span.ours_us, span.vllm_us)):
            raise ValueError("a time is not a positive number")
        return speed


def lookup_tuning(layer: Layer, device: torch.device) -> Tuned | None:
    """The tuning for this layer. A file that is of no use is named in the log, once."""
    path, advice = _tuning_path(layer, device), "Run `moe-plugin tune` again."
    if (tuned := _read(path, Tuned, advice)) is None:
        return None
    try:
        for name, here in _origin(layer, device).items():
            if (there := getattr(tuned, name)) != here:
                raise ValueError(f"its {name} is {there!r}, and here it is {here!r}")
        for entry in tiles.load_tuning(tuned.tuning) if tuned.tuning else ():
            alone = tiles.dump_tuning([entry])  # or an earlier range that overlaps it would answer
            tiles.choose(layer, entry[1], tiles.machine_of(device), alone)
    except ValueError as error:
        _warn(path, str(error), advice)
        return None
    return tuned


def save_tuning(
    layer: Layer,
    device: torch.device,
    tuning: str | None,
    measured: Any,
    beats_default: bool = False,
) -> Path:
    """`measured` is kept in the file for people to read."""
    content = {"format_version": FORMAT_VERSION, **_origin(layer, device)}
    content |= {"tuning": tuning and json.loads(tuning), "beats_default": beats_default}
    content |= {"measured": measured}
    return write_json(_tuning_path(layer, device), content)


def lookup_race(conditions: dict[str, Any], device: torch.device) -> Raced | None:
    return _read(_record("races", conditions, device), Raced, "The race will run again.")


def save_race(conditions: dict[str, Any], device: torch.device, raced: Raced) -> None:
    content = {"conditions": conditions, "software": _software(device), **raced.model_dump()}
    try_to_write(_record("races", conditions, device), content)


def fault_record(what: str, kind: dict[str, Any], device: torch.device) -> Path:
    """The file that exists if our `what` once faulted the device on this kind of layer."""
    return _record("faults", {"what": what, **kind}, device)


def exists(path: Path) -> bool:
    return os.access(path, os.F_OK)  # `Path.exists` raises in a folder that may not be read


def try_to_write(path: Path, content: Any) -> bool:
    try:
        write_json(path, content)
    except OSError as error:
        _warn(path.parent, summary(error), "The next start will not know what this one found.")
        return False
    return True


def folder() -> Path:
    if chosen := os.environ.get("MOE_PLUGIN_TUNING_DIR"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111  (pathlib's raises with no home)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = os.environ.get("VLLM_CACHE_ROOT") or cache / "vllm"
    return Path(os.path.expanduser(root), "moe_plugin")  # noqa: PTH111


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


@functools.cache
def kernels_digest(backend: str = "gpu") -> str:
    """Changes with the source of one back end's kernels, after which old timings say nothing."""
    root = Path(moe_kernels.__file__).parent
    other = root / ("cpu" if backend == "gpu" else "gpu")
    sources = sorted(path for path in root.rglob("*.py") if other not in path.parents)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@functools.cache
def versions(*packages: str) -> dict[str, str | None]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {name: package.version if package else None for name, package in found.items()}


def _software(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        machine = {"multiprocessors": gpu.multi_processor_count, "kernels": kernels_digest()}
    else:
        machine = {"cpu": get_host_cpu_name(), "threads": torch.get_num_threads()}
        machine["kernels"] = kernels_digest("cpu")
    return versions(*PACKAGES) | machine


def _record(kind: str, key: dict[str, Any], device: torch.device) -> Path:
    text = json.dumps([key, _software(device)], sort_keys=True)
    name = f"{hashlib.sha256(text.encode()).hexdigest()[:20]}.json"
    return folder() / slug(device_name(device)) / kind / name


def _sizes(layer: Layer) -> dict[str, Any]:
    """All that the tiles depend on."""
    names = ("format", "num_experts", "hidden", "intermediate", "top_k")
    return {name: getattr(layer, name) for name in names} | {"num_local": layer.num_held}


def _tuning_path(layer: Layer, device: torch.device) -> Path:
    name = "{format}-e{num_experts}-l{num_local}-h{hidden}-i{intermediate}-k{top_k}.json"
    return folder() / slug(device_name(device)) / name.format(**_sizes(layer))


def _origin(layer: Layer, device: torch.device) -> dict[str, Any]:
    return {
        "gpu": device_name(device),
        "triton": versions(*PACKAGES)["triton"],
        "kernels": kernels_digest(),
        "layer": _sizes(layer),
    }


def _read(path: Path, model: type[File], advice: str) -> File | None:
    try:
        return model.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        _warn(path, summary(error), advice)
    except ValidationError as invalid:
        _warn(path, f"it is damaged ({first_fault(invalid)})", advice)
    return None


@functools.cache  # every layer of a model asks
def _warn(path: Path, reason: str, advice: str) -> None:
    logger.warning("moe-plugin: not using %s: %s. %s", path, reason, advice)
