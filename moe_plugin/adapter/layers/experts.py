"""Our experts beside vLLM's: the same tensors, for the token counts that the race gave us.

vLLM's own objects stay in place. So it converts the weights, sizes its buffers and exchanges tokens
between ranks as it would without the plugin, and its experts serve every other token count.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.v1.worker.ubatch_utils import create_sm_control_context
from vllm.v1.worker.ubatching import dbo_enabled

import moe_kernels
from moe_kernels import Experts, tiles
from moe_plugin import quirks, settings
from moe_plugin.adapter.layers import device, readers
from moe_plugin.race.speed import EVERY_COUNT, Ranges, within

ALL2ALL_BACKENDS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")


class Beside:
    """Our experts for one loaded `RoutedExperts`. Raises `readers.Unreadable` if they cannot be.

    Attributes:
        ranges: The token counts that ours serve. It is empty until the layer is settled.
        alone: No tokens are exchanged with other ranks around the experts. Ours then take the
            layer's input as it is, and quantize it in a launch that they make anyway.
    """

    def __init__(self, layer: Any, vllm_config: Any) -> None:
        if reason := _left_alone(layer, vllm_config):
            raise readers.Unreadable(reason)
        self._experts = readers.read(layer, layer.apply_router_weight_on_input)
        if self._experts.w13.device != device.current_device():
            raise readers.Unreadable("the weights are offloaded")
        self.layer, self.moe, self.kernel = layer, layer.moe_config, layer.quant_method.moe_kernel
        self.stock = self.kernel.fused_experts
        self.batched: bool = self.moe.use_batched_activation_format
        self.alone = isinstance(self.kernel.prepare_finalize, MoEPrepareAndFinalizeNoDPEPModular)
        self.ranges: Ranges = ()
        self._sms_for_communication = 0
        if vllm_config.parallel_config.enable_dbo:
            control = create_sm_control_context(vllm_config.parallel_config)
            self._sms_for_communication = control.comm_sms
        if not self.alone:
            self.stock.apply, self.stock.workspace_shapes = self._apply, self._workspace_shapes

    @property
    def experts(self) -> Experts:
        """The weights as the library takes them."""
        experts, layer = self._experts, self.layer
        expert_map = None if self.batched else layer.expert_map
        if experts.expert_map is not expert_map:
            experts = self._experts = replace(experts, expert_map=expert_map)
        return experts

    def tune(self, tuning: str | None) -> None:
        self._experts = replace(self._experts, tuning=tuning)

    def serves(self, tokens: int) -> bool:
        """vLLM replaces its kernel at some reloads, and a model may hook into it after loading."""
        return (
            within(self.ranges, tokens)
            and self.layer.quant_method.moe_kernel is self.kernel
            and self.stock.post_gemm2_hook is None
            and not self.moe.use_deferred_moe_finalize
        )

    def show_memory_use(self, x: Tensor, weights: Tensor, ids: Tensor, x_scale: Any = None) -> None:
        """vLLM budgets memory by its largest batch. If that is not ours, ours run beside it."""
        tokens = min(max((last for _, last in self.ranges), default=0), len(x))
        profiling = len(x) >= self.moe.max_num_tokens and not device.workspace_is_locked()
        if tokens and profiling and not (self.batched or settings.cpu_host()):
            if x_scale is not None and x_scale.numel() > 1:
                x_scale = x_scale[:tokens]
            rows, dtype = (x[:tokens], weights[:tokens], ids[:tokens]), self.moe.in_dtype
            moe_kernels.fused_experts(*rows, self.experts, x_scale=x_scale, out_dtype=dtype)

    def _apply(self, **call: Any) -> Any:
        """Stands for vLLM's experts between its dispatch and its combine."""
        x, x_scale, out = call["hidden_states"], call["a1q_scale"], call["output"]
        choices = call["topk_weights"], call["topk_ids"]
        if not self.serves(len(call["topk_ids"])):
            self.show_memory_use(x, *choices, x_scale)
            return type(self.stock).apply(self.stock, **call)
        experts, reserved = self.experts, self._sms_for_communication
        with tiles.reserve_multiprocessors(reserved) if dbo_enabled() else nullcontext():
            if self.batched:
                counts = call["expert_tokens_meta"].expert_num_tokens[: experts.num_local]
                out = out[:, : x.shape[1]]
                moe_kernels.batched_experts(x, counts, experts, x_scale=x_scale, out=out)
            else:
                moe_kernels.fused_experts(x, *choices, experts, x_scale=x_scale, out=out)
        return None

    def _workspace_shapes(self, *sizes: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        """If vLLM's experts serve any batch, the largest must size the workspace for them."""
        shapes = type(self.stock).workspace_shapes(self.stock, *sizes, **named)
        return ((0,), (0,), shapes[2]) if self.ranges == EVERY_COUNT and self.serves(1) else shapes


def _left_alone(layer: Any, vllm_config: Any) -> str | None:
    """Why vLLM's experts keep this layer, whatever its weights are."""
    moe, kernel = layer.moe_config, layer.quant_method.moe_kernel
    parallel, stock = moe.moe_parallel_config, getattr(kernel, "fused_experts", None)
    if moe.moe_backend != "auto":
        return f"--moe-backend {moe.moe_backend} was given"
    if "DeepGemm" in type(stock).__name__:
        for variable in filter(envs.is_set, ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")):
            return f"{variable} is set"
    if kernel is not None and kernel.is_monolithic:
        return f"our kernels do not read the weights as {type(stock).__name__} lays them out"
    model_type = vllm_config.model_config.hf_text_config.model_type
    backend = parallel.all2all_backend
    used = {
        "LoRA": moe.is_lora_enabled,
        "a step of the model's own on each expert's output": moe.use_deferred_moe_finalize
        or getattr(stock, "post_gemm2_hook", None) is not None
        or model_type.startswith(quirks.NORMS_EACH_EXPERT),
        "the weight layout that --monokernel reads": vllm_config.kernel_config.monokernel,
        "router weights on the input of an exchange": layer.apply_router_weight_on_input
        and not isinstance(
            getattr(kernel, "prepare_finalize", None), MoEPrepareAndFinalizeNoDPEPModular
        ),
        "fused shared experts": layer.expert_map_manager.num_fused_shared_experts > 0,
        f"the {backend} layout": parallel.use_passthrough_all2all
        or (parallel.use_all2all_kernels and backend not in ALL2ALL_BACKENDS),
    }
    return next((f"our kernels lack {name}" for name, present in used.items() if present), None)
