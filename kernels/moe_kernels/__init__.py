"""Mixture-of-experts routing and experts for GPUs and CPUs, with a PyTorch reference."""

from moe_kernels import formats, fp8, interpreter, reference, tiles
from moe_kernels.accuracy import KernelMismatch
from moe_kernels.backend import runs_triton
from moe_kernels.checks import check_scales
from moe_kernels.config import MAX_EXPERTS, MAX_TOP_K, Experts, Routing
from moe_kernels.layer import Layer
from moe_kernels.ops import (
    batched_experts,
    fused_experts,
    fused_moe,
    fused_moe_with_ids,
    grouped_topk,
)
from moe_kernels.selftest import verify, verify_batched, verify_routing

__all__ = [
    "MAX_EXPERTS",
    "MAX_TOP_K",
    "Experts",
    "KernelMismatch",
    "Layer",
    "Routing",
    "batched_experts",
    "check_scales",
    "formats",
    "fp8",
    "fused_experts",
    "fused_moe",
    "fused_moe_with_ids",
    "grouped_topk",
    "interpreter",
    "reference",
    "runs_triton",
    "tiles",
    "verify",
    "verify_batched",
    "verify_routing",
]
