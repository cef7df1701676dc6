"""The step of EPLB that maps experts to their replicas. On a CPU vLLM skips it."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.worker.cpu import shm


def install() -> None:
    base_router.eplb_map_to_physical_and_record = _map_and_record
    shm._EventPlaceholder.elapsed_time = lambda self, end: 0.0  # EPLB logs how long a move took


def _map_and_record(
    topk_ids: Tensor,
    expert_load_view: Tensor,
    logical_to_physical_map: Tensor,
    logical_replica_count: Tensor,
    record_enabled: Tensor,
    num_unpadded_tokens: Tensor | None = None,
) -> Tensor:
    experts = topk_ids.long().clamp(min=0)
    replicas = torch.arange(len(experts))[:, None] % logical_replica_count[experts]
    physical = logical_to_physical_map[experts, replicas].masked_fill(topk_ids < 0, -1)
    if record_enabled:
        real = physical if num_unpadded_tokens is None else physical[: int(num_unpadded_tokens)]
        expert_load_view += real[real >= 0].bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)
