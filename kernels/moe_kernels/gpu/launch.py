"""Starting kernels, and ordering them under programmatic dependent launch.

A dependent launch lets a kernel be scheduled while the one before it still runs. Every program of
every kernel here calls `begin` before it writes, or reads what the last launch wrote. So a kernel's
end implies the end of all before it, and workspace may be freed and reused in stream order as
usual. And when one of our kernels starts behind another, the launch before those two is done.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moe_kernels import interpreter, tiles


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    """Run `kernel`, which also has a parameter `PDL`, on `device`'s current stream."""
    interpreted = not isinstance(kernel, triton.JITFunction)
    if interpreted:
        interpreter.mend()
    elif device.type == "cpu":
        raise ValueError(
            "MOE_KERNELS_INTERPRET is 1; it needs TRITON_INTERPRET=1 before Triton is imported"
        )
    pdl = tiles.machine_of(device).dependent_launch and not interpreted
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[grid](**arguments, PDL=pdl, launch_pdl=pdl)


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


@triton.jit
def begin(PDL: tl.constexpr) -> None:
    """Wait for the kernel before this one, then let the next be scheduled."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
