"""Running our kernels on the device for the first time, which can fail in two ways.

After an ordinary failure vLLM's kernels serve. After a device fault every later call on the GPU
fails, so the start has to stop, and the next one leaves the kernel out.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from moe_plugin.log import logger, summary
from moe_plugin.race import store

T = TypeVar("T")


class DeviceLost(RuntimeError):
    """The process cannot be trusted to use the GPU again."""


class Failed(Exception):
    """Our kernel may not serve. The message says why, and the device is still sound."""


def attempt(what: str, kind: dict[str, Any], device: torch.device, work: Callable[[], T]) -> T:
    """`work()`, which runs our `what` for a `kind` of layer. Raises `Failed` or `DeviceLost`."""
    record = store.fault_record(what, kind, device)
    if store.exists(record):
        raise Failed(f"our {what} faulted the device at an earlier start; delete {record} to retry")
    synchronize()  # a fault from before now is not ours to record
    try:
        result = work()
        synchronize()
    except Exception as error:  # a compiler, a driver or vLLM may raise anything
        if fault := device_fault(error):
            advice = "MOE_PLUGIN_MODE=audit starts with vLLM's kernels."
            if store.try_to_write(record, {"what": what, "layer": kind, "fault": fault}):
                advice = f"Start again: vLLM's will serve for as long as {record} exists."
            raise DeviceLost(
                f"moe-plugin: the device faulted in the trial of our {what} ({fault}). {advice}"
            ) from error
        logger.warning("moe-plugin: the trial of our %s failed; vLLM's serve", what, exc_info=True)
        raise Failed(f"the trial of our {what} failed: {summary(error)}") from None
    return result


def device_fault(error: Exception) -> str | None:
    """What is wrong with the GPU after `error`, if anything is."""
    if isinstance(error, DeviceLost):
        return str(error)
    try:
        synchronize()
    except RuntimeError as fault:
        return summary(fault)
    return None


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
