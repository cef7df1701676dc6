"""Stock vLLM's router and experts on a workload's weights, built as its own layers build them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_oracle
from vllm.model_executor.layers.fused_moe.oracle import unquantized as float_oracle
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.platforms import current_platform
from vllm.utils import deep_gemm, flashinfer
from vllm.v1.worker import workspace

from moe_kernels import Experts, fp8
from moe_kernels.formats.int4 import Int4
from moe_plugin.adapter.rivals import int4
from moe_plugin.race.contest import LARGEST_TIMED
from moe_plugin.race.journal import Result, Unavailable
from moe_plugin.race.workload import Batch, Case, Workload, cloned

E8M0 = "VLLM_USE_DEEP_GEMM_E8M0"


def router_for(workload: Workload) -> Any:
    """The factor goes to the router, where it costs vLLM no launch of its own."""
    _start(workload.device)
    routing, shape = workload.routing, workload.layer
    factor = float(routing.routed_scaling_factor or 1)
    return create_fused_moe_router(
        top_k=routing.top_k,
        global_num_experts=shape.num_experts,
        renormalize=routing.renormalize,
        use_grouped_topk=routing.num_expert_group > 1 or shape.biased or factor != 1,
        num_expert_group=routing.num_expert_group,
        topk_group=routing.topk_group,
        scoring_func=routing.scoring_func,
        routed_scaling_factor=factor,
        e_score_correction_bias=routing.e_score_correction_bias,
    )


class VllmLayer:
    """From logits to output through one backend.

    Args:
        backend: A value of `--moe-backend`. "auto" is vLLM's default for this layer.
        e8m0: Whether activation scales are powers of two. None leaves that to the environment.
    """

    def __init__(self, workload: Workload, backend: str, e8m0: bool | None = None) -> None:
        self.workload, self.e8m0 = workload, e8m0
        self.router = router_for(workload)
        layer = workload.layer
        if layer.expert_biases or layer.interleaved or not layer.gated:
            raise Unavailable("vLLM is timed only on gated experts with no biases")
        self.config = self._config(backend)
        with _scales(e8m0):
            if e8m0 and not deep_gemm.is_deep_gemm_e8m0_used():
                raise Unavailable("vLLM rounds scales to powers of two only where DeepGEMM runs")
            try:
                self.backend, self.experts_class = self._select(workload.copies[0])
            except (ValueError, NotImplementedError) as refusal:
                raise Unavailable(str(refusal).partition("\n")[0]) from refusal
            if backend == "deep_gemm":  # alone, without the wrapper that falls back to Triton
                self.experts_class = self.experts_class.get_clses()[0]
            self.kernels = [self._build(experts) for experts in workload.copies]

    def __call__(self, batch: Batch) -> Any:
        kernel, w13, w2 = self.kernels[batch.copy]
        if not kernel.is_monolithic:
            return self.experts(batch, *self.router.select_experts(batch.x, batch.logits))
        routing = self.workload.routing
        return kernel.apply_monolithic(
            batch.x,
            w13,
            w2,
            router_logits=batch.logits,
            num_expert_group=routing.num_expert_group,
            topk_group=routing.topk_group,
            e_score_correction_bias=routing.e_score_correction_bias,
            routed_scaling_factor=float(routing.routed_scaling_factor or 1),
            routing_sink=None,
            **self._layer_arguments(),
        )

    def experts(self, batch: Batch, weights: torch.Tensor, ids: torch.Tensor) -> Any:
        kernel, w13, w2 = self.kernels[batch.copy]
        return kernel.apply(batch.x, w13, w2, weights, ids, **self._layer_arguments())

    def measure(self, case: Case) -> Result:
        self._warm_up(case)
        with self.running():  # with no workspace yet, so that it is counted
            return case.measure(self, ours=False) | {"backend": self.experts_class.__name__}

    @contextlib.contextmanager
    def racing(self) -> Iterator["VllmLayer"]:
        self._warm_up(Case(self.workload, LARGEST_TIMED if self.workload.timed else 1))
        with self.running():
            yield self

    def _warm_up(self, case: Case) -> None:
        """vLLM lets FlashInfer tune itself at start-up. In block FP8 it has nothing to tune."""
        tunes = "FLASHINFER" in self.backend.name and not self.workload.layer.block_shape
        with self.running(), flashinfer.autotune(True) if tunes else contextlib.nullcontext():
            self(case.batches[0])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        workspace.init_workspace_manager(self.workload.device)
        try:
            with _scales(self.e8m0):
                yield
        finally:
            workspace.reset_workspace_manager()

    def _layer_arguments(self) -> dict[str, Any]:
        return {
            "activation": self.config.activation,
            "global_num_experts": self.config.num_experts,
            "expert_map": self.workload.copies[0].expert_map,
            "apply_router_weight_on_input": False,
        }

    def _config(self, backend: str) -> Any:
        """Rank 0's. A tensor-parallel shard is described as a whole layer of that width."""
        layer, experts = self.workload.layer, self.workload.copies[0]
        parallel = moe.FusedMoEParallelConfig.make_no_parallel()
        parallel.ep_size = fp8.cdiv(layer.num_experts, layer.num_held)
        parallel.use_ep = parallel.ep_size > 1
        return moe.FusedMoEConfig(
            num_experts=layer.num_experts,
            experts_per_token=layer.routing.top_k,
            hidden_dim=experts.hidden,
            intermediate_size=experts.intermediate,
            num_local_experts=layer.num_held,
            num_logical_experts=layer.num_experts,
            activation=MoEActivation(experts.activation),
            device=self.workload.device,
            routing_method=self.router.kernel_routing_method_type,
            moe_parallel_config=parallel,
            in_dtype=self.workload.dtype,
            moe_backend=backend,
            swiglu_limit=experts.swiglu_limit,
        )

    @property
    def _per_channel(self) -> bool:
        return self.workload.layer.format == "fp8_channel"

    def _select(self, experts: Experts) -> tuple[Any, Any]:
        if isinstance(experts.format, Int4):
            method = int4.method_for(experts.format, self.config)
            return method.wna16_backend, method.experts_cls
        if experts.weight_format:
            raise Unavailable(f"vLLM is not timed in {experts.weight_format}")
        if not experts.fp8_activations:
            return float_oracle.select_unquantized_moe_backend(self.config)
        if experts.block_shape:
            group = keys.GroupShape(*experts.block_shape)
            pair = keys.create_fp8_quant_key(static=True, group_shape=group), keys.kFp8Dynamic128Sym
        elif self._per_channel:
            pair = keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym
        elif experts.a13_scale is None:
            pair = keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym
        else:
            pair = keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym
        # The methods that load per-channel weights allow vLLM's own CUTLASS; `fp8` does not.
        return fp8_oracle.select_fp8_moe_backend(
            self.config, *pair, allow_vllm_cutlass=self._per_channel
        )

    def _build(self, experts: Experts) -> tuple[Any, torch.Tensor, torch.Tensor]:
        backend, config = self.backend, self.config
        if experts.weight_format:
            return int4.build(experts, config)
        if backend.name != "TRITON":  # the others repack or requantize, some in place
            experts = cloned(experts)
        if not experts.fp8_activations:
            w13, w2 = float_oracle.convert_to_unquantized_kernel_format(
                backend, config, experts.w13, experts.w2
            )
            scales = moe.FusedMoEQuantConfig.make(gemm1_clamp_limit=experts.swiglu_limit)
            make = float_oracle.make_unquantized_moe_kernel
            return make(scales, config, backend, self.experts_class), w13, w2

        block = experts.block_shape and list(experts.block_shape)
        inputs = experts.a13_scale, experts.a2_scale
        layer = SimpleNamespace(
            moe_config=config, activation=config.activation, weight_block_size=block
        )
        weights = experts.w13, experts.w2, experts.w13_scale, experts.w2_scale
        w13, w2, *weight_scales = fp8_oracle.convert_to_fp8_moe_kernel_format(
            self.experts_class, layer, *weights, *inputs
        )
        scales = fp8_oracle.make_fp8_moe_quant_config(
            backend,
            *weight_scales,
            *inputs,
            block_shape=block,
            per_act_token_quant=self._per_channel,
            per_out_ch_quant=self._per_channel,
            swiglu_limit=experts.swiglu_limit,
        )
        return fp8_oracle.make_fp8_moe_kernel(scales, config, self.experts_class, backend), w13, w2


def shared_mlp(x: torch.Tensor, shared: Experts, number: int) -> torch.Tensor:
    """One expert, through the launches of vLLM's dense block-FP8 MLP on Hopper."""

    def product(name: str, values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        weight, weight_scale = (getattr(shared, n)[number].T for n in (name, f"{name}_scale"))
        return ops.cutlass_scaled_mm(values, weight, scale, weight_scale, x.dtype)

    group = shared.group
    quantized = per_token_group_quant_fp8(x, group, column_major_scales=True, use_ue8m0=False)
    gate_up = product("w13", *quantized)
    inner = ops.silu_and_mul_per_block_quant(gate_up, group, fp8.E4M3, is_scale_transposed=True)
    return product("w2", *inner)


@functools.cache
def _start(device: torch.device) -> contextlib.ExitStack:
    """What a vLLM worker has set up by the time it builds a layer, for the rest of this process."""
    os.environ["MOE_PLUGIN_MODE"] = "off"
    torch._dynamo.config.recompile_limit = 64  # one compiled router serves every shape here
    stack = contextlib.ExitStack()
    stack.enter_context(set_current_vllm_config(VllmConfig()))
    if device.type == "cpu":
        from moe_plugin.adapter.cpu_host import triton_experts

        current_platform.register_triton_kernel_overrides()
        triton_experts.make_default()
    return stack


@contextlib.contextmanager
def _scales(e8m0: bool | None) -> Iterator[None]:
    """vLLM reads the variable once, and keeps the answer in two places."""

    def choose(value: str) -> None:
        os.environ[E8M0] = value
        deep_gemm.is_deep_gemm_e8m0_used.cache_clear()
        deep_gemm.DeepGemmQuantScaleFMT._oracle_cache = None

    usual = os.environ.get(E8M0, "1")
    choose(usual if e8m0 is None else str(int(e8m0)))
    try:
        yield
    finally:
        choose(usual)
