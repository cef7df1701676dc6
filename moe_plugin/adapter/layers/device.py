"""The device that this worker serves on, and using it before the worker is ready."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from moe_kernels import runs_triton
from moe_plugin import settings
from moe_plugin.patching import patched
from moe_plugin.race.trial import attempt

OLDEST_GPU = 80  # the compute capability from which our kernels compile
T = TypeVar("T")


def current_device() -> torch.device:
    if current_platform.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(current_platform.device_type, torch.accelerator.current_device_index())


def unsupported() -> str | None:
    """Why none of our kernels run on this platform, if none do."""
    if settings.cpu_host():
        return None
    if current_platform.is_cpu():
        return "this is vLLM's own CPU build"
    if not (current_platform.is_cuda() and current_platform.has_device_capability(OLDEST_GPU)):
        return "our kernels are for NVIDIA GPUs from Ampere on"
    return None


def interpreted() -> bool:
    return runs_triton(current_device()) and os.environ.get("TRITON_INTERPRET") == "1"


def implementation() -> str:
    """What our ops run here."""
    if not runs_triton(current_device()):
        return "native CPU kernels"
    return "Triton, interpreted" if interpreted() else "Triton"


def trial(what: str, kind: dict[str, Any], work: Callable[[], T]) -> T:
    """`race.trial.attempt` on this worker's device."""
    device, cpu = current_device(), torch.device("cpu")
    # A model is built under its own default dtype and device, and serves under torch's. Setting a
    # default device slows every torch call, so that is done only if it differs.
    usual_device = nullcontext() if torch.get_default_device() == cpu else cpu
    with usual_device, set_default_torch_dtype(torch.float32):
        return attempt(what, kind, device, work)


def workspace_is_locked() -> bool:
    """vLLM sizes its workspace by running the largest batch, and then lets it grow no more."""
    return workspace._manager is not None and workspace._manager.is_locked()


@contextmanager
def own_workspace(device: torch.device) -> Iterator[None]:
    """Until vLLM has locked its workspace, whatever we grew it by would stay."""
    if workspace_is_locked():
        yield
        return
    lanes = workspace._workspace_lane.get() + 1  # a draft model loads in a later one
    with patched(workspace, _manager=workspace.WorkspaceManager(device, num_lanes=lanes)):
        yield
