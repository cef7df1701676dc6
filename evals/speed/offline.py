"""Compiling the kernels with no GPU, exactly as their launchers would.

It needs a process without TRITON_INTERPRET, which then compiles in place of every launch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_kernels import Experts, Layer, Routing, shapes, tiles

# By compute capability: an A100, an L40S, an H100, a B200 and an RTX PRO 6000.
MACHINES = {
    80: tiles.Machine(108, 166912, dependent_launch=False),
    89: tiles.Machine(142, 101376, dependent_launch=False),
    90: tiles.H100,
    100: tiles.Machine(148, 232448, dependent_launch=True),
    120: tiles.Machine(188, 101376, dependent_launch=True),
}


class _Driver:
    """As much of one as compiling takes."""

    def __init__(self, capability: int) -> None:
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target


def compile_instead_of_running(found: Callable[[Any, Any], object], capability: int = 90) -> None:
    """From now on a launch only calls `found` with its compiled kernel and its grid."""
    triton.runtime.driver.set_active(_Driver(capability))
    vars(tiles)["machine_of"] = lambda device: MACHINES[capability]
    # vLLM serves with such a hook, for which Triton must be able to serialize every constant.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    run = triton.JITFunction.run

    def compile_only(self: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        found(kernel, grid(options) if callable(grid) else grid)

    triton.JITFunction.run = compile_only


def empty(*size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="meta")


def layer_of(layer: Layer) -> tuple[Routing, Experts]:
    """A layer whose tensors have no memory. They are shaped after those of one real expert."""
    one = shapes.Inputs("cpu").experts(replace(layer, num_experts=1, num_local=None))
    tensors = {
        name: empty(*(layer.num_held, *value.shape[1:])[: value.ndim], dtype=value.dtype)
        for name, value in vars(one).items()
        if isinstance(value, torch.Tensor)
    }
    if layer.num_local:
        tensors["expert_map"] = empty(layer.num_experts, dtype=torch.int32)
    bias = empty(layer.num_experts) if layer.biased else None
    return replace(layer.routing, e_score_correction_bias=bias), replace(one, **tensors)  # type: ignore[arg-type]
