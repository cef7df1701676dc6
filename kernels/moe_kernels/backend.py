"""What a back end offers, and which one a tensor goes to."""

import functools
import importlib
import os
from typing import Protocol, cast

import torch
from torch import Tensor

from moe_kernels.config import Experts, Routing


class Backend(Protocol):
    """The modules `gpu.layer`, `cpu.layer` and `reference`. Each checks its own arguments.

    The functions are those of `ops`, which describes them.
    """

    def grouped_topk(
        self, logits: Tensor, routing: Routing, *, padding: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def fused_experts(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        experts: Experts,
        *,
        x_scale: Tensor | None,
        out: Tensor,
    ) -> Tensor: ...

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        experts: Experts,
        *,
        padding: Tensor | None = None,
    ) -> Tensor: ...

    def batched_experts(
        self, x: Tensor, counts: Tensor, experts: Experts, *, x_scale: Tensor | None, out: Tensor
    ) -> Tensor: ...


def runs_triton(device: torch.device) -> bool:
    """Whether tensors on `device` go through the Triton kernels, and not the native CPU ones."""
    return device.type == "cuda" or interpreting()


def interpreting() -> bool:
    interpret = os.environ.get("MOE_KERNELS_INTERPRET") or "0"
    if interpret not in ("0", "1"):
        raise ValueError(f"MOE_KERNELS_INTERPRET is {interpret!r}; it needs to be 0 or 1")
    return interpret == "1"


def backend_of(tensor: Tensor) -> Backend:
    return _load("gpu" if tensor.is_cuda or interpreting() else "cpu")


@functools.cache
def _load(folder: str) -> Backend:
    # As late as possible: Triton reads TRITON_INTERPRET when a kernel is defined.
    return cast(Backend, importlib.import_module(f"moe_kernels.{folder}.layer"))
