"""The device this worker serves on, and trying our kernels on it before they serve."""

import os
from collections.abc import Callable

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_kernels import runs_triton
from moe_plugin.log import logger, summary


def current_device() -> torch.device:
    if current_platform.is_cpu():
        return torch.device("cpu")
    return torch.device(current_platform.device_type, torch.accelerator.current_device_index())


def implementation() -> str:
    """What our ops run here."""
    if not runs_triton(current_device()):
        return "native CPU kernels"
    return "Triton, interpreted" if os.environ.get("TRITON_INTERPRET") == "1" else "Triton"


def trial(what: str, verify: Callable[[torch.device], None]) -> str | None:
    """Run `verify`, which compiles kernels and compares them with the reference. Why it failed."""
    device = current_device()
    try:
        # The model is being built under its own default dtype, and maybe on the meta device.
        with device, set_default_torch_dtype(torch.float32):
            verify(device)
    except Exception as error:
        _stop_if_faulted(what, device)
        logger.warning("moe-plugin: our %s failed here; vLLM's will serve", what, exc_info=True)
        return f"our {what} failed on this device: {summary(error)}"
    return None


def _stop_if_faulted(what: str, device: torch.device) -> None:
    """After a fault every later call on the GPU fails, so vLLM's kernels could not serve either."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        raise RuntimeError(
            f"moe-plugin: the device faulted in the trial of our {what} ({summary(error)}). "
            "MOE_PLUGIN_MODE=audit starts with vLLM's kernels."
        ) from error
