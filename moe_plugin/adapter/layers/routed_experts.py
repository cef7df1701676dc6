"""The layer that holds the weights: it installs our experts, and checks FP8 scales as they load."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moe_kernels import fp8
from moe_plugin.adapter.layers import formats, splits
from moe_plugin.adapter.layers.choice import choose_experts
from moe_plugin.adapter.layers.experts import PluginBatchedExperts, PluginExperts


# compressed-tensors finds its targets by class name, so this one must contain "RoutedExperts".
class PluginRoutedExperts(RoutedExperts):
    kernel_correction = 1.0  # the factor that the audit saw a monolithic kernel drop

    def forward_monolithic(self, *args: Any, **kwargs: Any) -> Tensor:
        output = super().forward_monolithic(*args, **kwargs)
        return output if self.kernel_correction == 1.0 else output * self.kernel_correction

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = super()._get_quant_method(prefix, quant_config, moe_config)
        if formats.reads_fp8_checkpoint(method):
            splits.refine_blocks(method, moe_config)
        self.choice = choose_experts(self, method)
        if self.choice.ours:
            self._use_experts(
                method,
                PluginBatchedExperts if moe_config.use_batched_activation_format else PluginExperts,
            )
        return method

    @staticmethod
    def _use_experts(method: Any, experts_cls: type) -> None:
        """Under the Triton backend's name, vLLM leaves the weights in the checkpoint's layout."""
        method.experts_cls = experts_cls
        if formats.weight_format(method) == "unquantized":
            method.unquantized_backend = UnquantizedMoeBackend.TRITON
        else:
            method.fp8_backend = Fp8MoeBackend.TRITON

    def weight_loader(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        if "scale" in weight_name and formats.reads_fp8_checkpoint(self.quant_method):
            projection = {"w1": "gate", "w3": "up", "w2": "down"}[shard_id]
            name = f"{weight_name} (expert {expert_id}, {projection} projection)"
            loaded_weight = self._checked_scale(param, loaded_weight, name, shard_id)
        return super().weight_loader(
            param, loaded_weight, weight_name, shard_id, expert_id, return_success
        )

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def _checked_scale(self, param: Any, stored: Tensor, name: str, shard_id: str) -> Tensor:
        """A scale as float32. vLLM would read UE8M0 bytes as integers, and pad a short tensor."""
        scale = fp8.scale_to_float(stored) if stored.dtype in fp8.SCALE_DTYPES else stored
        if getattr(param, "quant_method", None) == "block":
            scale = self._block_grid(scale, stored, name, shard_id)
        if not scale.is_meta and not scale.isfinite().all():
            raise ValueError(f"{name} holds scales that are not finite")
        return scale

    def _block_grid(self, scale: Tensor, stored: Tensor, name: str, shard_id: str) -> Tensor:
        moe, method = self.moe_config, self.quant_method
        sizes = [
            moe.intermediate_size_per_partition_unpadded * moe.tp_size,
            moe.hidden_dim_unpadded,
        ]
        if shard_id == "w2":
            sizes.reverse()
        refinement = getattr(method, "weight_scale_refine", None) or (1, 1)
        block = [a * b for a, b in zip(formats.block_shape(method) or (), refinement, strict=True)]
        rows, columns = map(fp8.cdiv, sizes, block)
        needed = (rows, fp8.stored_width(columns, stored.dtype))
        if stored.shape == (rows, 1, columns, 1):  # as ModelOpt exports them
            return scale.reshape(rows, columns)
        if stored.shape[-2:] != needed:
            raise ValueError(
                f"{name} has shape {list(stored.shape)}; a weight of {sizes} in blocks of "
                f"{block} needs {list(needed)}"
            )
        return scale[..., :columns]
