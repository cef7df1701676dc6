"""DeepEP's low-latency layout, filled from this rank's own tokens with no exchange."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize


class LocalBatches(BatchedPrepareAndFinalize):
    """vLLM's own stand-in, with the shapes and types that the real exchange gives the experts."""

    def __init__(self, real: Any, moe: Any) -> None:
        super().__init__(
            real.max_num_tokens_per_rank(),
            moe.num_local_experts,
            real.num_dispatchers(),
            moe.ep_rank,
        )

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> tuple[Any, ...]:
        if defer_input_quant or isinstance(quant_config.quant_dtype, str):  # NVFP4 and MXFP8
            quant_config = FUSED_MOE_UNQUANTIZED_CONFIG  # their experts quantize for themselves
        x, scales, counts, *rest = super().prepare(
            a1,
            topk_weights,
            topk_ids,
            num_experts,
            expert_map,
            apply_router_weight_on_input,
            quant_config,
        )
        counts.expert_num_tokens = counts.expert_num_tokens[: self.num_local_experts]
        by_token = scales is not None and not quant_config.is_per_tensor
        return (
            self._at_capacity(x),
            self._at_capacity(scales) if by_token else scales,
            counts,
            *rest,
        )

    def _at_capacity(self, rows: Tensor) -> Tensor:
        shape = (len(rows), self.max_num_tokens * self.num_dispatchers(), rows.shape[2])
        padded = torch.zeros(shape, dtype=rows.dtype, device=rows.device)
        padded[:, : rows.shape[1]] = rows
        return padded
