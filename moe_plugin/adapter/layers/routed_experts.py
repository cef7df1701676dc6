"""The layer that holds the weights: it runs our experts, and checks FP8 scales as they load."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

import moe_kernels
from moe_kernels.formats.e4m3 import read_scale
from moe_kernels.fp8 import cdiv
from moe_plugin.adapter.layers import int4_layout, splits
from moe_plugin.adapter.layers.experts import Beside
from moe_plugin.adapter.layers.readers import fp8
from moe_plugin.patching import patched


# compressed-tensors finds its targets by class name, so this one must contain "RoutedExperts".
class PluginRoutedExperts(RoutedExperts):
    kernel_correction = 1.0  # the factor that the audit saw a monolithic kernel drop
    beside: Beside | None = None

    def forward_modular(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if (beside := self.beside) is not None and beside.alone:
            if beside.serves(len(x)):
                return moe_kernels.fused_experts(x, topk_weights, topk_ids, beside.experts)
            beside.show_memory_use(x, topk_weights, topk_ids)
        return self.forward_as_vllm(x, topk_weights, topk_ids, *args, **kwargs)

    def forward_as_vllm(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward_modular(*args, **kwargs)

    def forward_monolithic(self, *args: Any, **kwargs: Any) -> Tensor:
        output = super().forward_monolithic(*args, **kwargs)
        return output if self.kernel_correction == 1.0 else output * self.kernel_correction

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = super()._get_quant_method(prefix, quant_config, moe_config)
        if fp8.reads_checkpoint(method):
            splits.refine_blocks(method, moe_config)
        if int4_layout.needs_rows(method, moe_config):
            # vLLM raises if that back end lacks something that the layer needs.
            with patched(moe_config, moe_backend="triton"), suppress(ValueError):
                return super()._get_quant_method(prefix, quant_config, moe_config)
        return method

    def weight_loader(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        place = weight_name, shard_id, expert_id, return_success
        if "scale" not in weight_name or not fp8.reads_checkpoint(self.quant_method):
            return super().weight_loader(param, loaded_weight, *place)
        projection = {"w1": "gate", "w3": "up", "w2": "down"}[shard_id]
        name = f"{weight_name} (expert {expert_id}, {projection} projection)"
        # vLLM would read UE8M0 bytes as integers, and pad a tensor that is too short.
        if getattr(param, "quant_method", None) == "block":
            scale = self._block_scales(loaded_weight, name, shard_id)
        else:
            scale = read_scale(name, loaded_weight)
        with patched(self.quant_method, weight_scale_refine=None):  # they are refined already
            return super().weight_loader(param, scale, *place)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def _block_scales(self, stored: Tensor, name: str, shard_id: str) -> Tensor:
        """The checkpoint's scales of a whole projection, on the grid of the method's blocks."""
        moe, method = self.moe_config, self.quant_method
        size = moe.intermediate_size_per_partition_unpadded * moe.tp_size, moe.hidden_dim_unpadded
        size = size[::-1] if shard_id == "w2" else size
        block = fp8.block_shape(method) or ()
        repeats = getattr(method, "weight_scale_refine", None) or (1, 1)
        scale = read_scale(name, stored, size, [a * b for a, b in zip(block, repeats, strict=True)])
        # The checkpoint's last block may be partial, and then holds fewer of the finer ones.
        rows, columns = map(cdiv, size, block)
        fine = scale.repeat_interleave(repeats[0], -2).repeat_interleave(repeats[1], -1)
        return fine[..., :rows, :columns]
