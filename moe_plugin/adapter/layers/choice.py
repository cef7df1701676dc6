"""Who computes a layer's experts: our kernels or vLLM's. Decided here and nowhere else."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

import moe_kernels
from moe_kernels import Experts, shapes
from moe_kernels.config import ACTIVATIONS
from moe_plugin import quirks, settings
from moe_plugin.adapter.layers import formats
from moe_plugin.adapter.layers.device import current_device, trial
from moe_plugin.adapter.layers.routers import RoutingKind, routing_of
from moe_plugin.race import store

ALL2ALL_BACKENDS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
# These loaders take weights from another process, which may not have had the plugin.
CONVERTED_ELSEWHERE = ("ipc_cache", "model_share", "modelexpress")
CPU_TRIAL_TOKENS = 20  # past the paths for few tokens; on a CPU no variant follows the batch's size
CPU_TRIAL_EXPERTS = 2  # held on a CPU, where drawing a whole layer's weights would slow the start


@dataclass(frozen=True)
class Choice:
    ours: bool
    reason: str
    tuning: str | None = None
    vllm_token_ranges: tuple[tuple[int, int], ...] = ()  # inclusive


@dataclass(frozen=True)
class LayerKind:
    """All that decides which kernels a layer runs. Layers of one kind share one trial."""

    format: str  # one of `moe_kernels.shapes.FORMATS`
    dtype: torch.dtype
    logits_dtype: torch.dtype
    num_experts: int
    num_local: int
    hidden: int
    intermediate: int
    activation: str
    swiglu_limit: float | None
    routing: RoutingKind
    max_tokens: int
    batched: bool
    fp8_input: bool


def choose_experts(layer: Any, method: Any) -> Choice:
    """Choose for a `RoutedExperts` that is being built, before it has weights."""
    moe, weight_format = layer.moe_config, formats.weight_format(method)
    if settings.mode() == "audit":
        return Choice(False, "MOE_PLUGIN_MODE=audit")
    if moe.moe_backend != "auto":
        return Choice(False, f"--moe-backend {moe.moe_backend} was given")
    if weight_format == "fp8_block" and (variable := _asks_for_deep_gemm()):
        return Choice(False, f"{variable} is set")
    if (loader := get_current_vllm_config().load_config.load_format) in CONVERTED_ELSEWHERE:
        return Choice(False, f"--load-format {loader} gives weights laid out for vLLM's experts")
    if weight_format is None:
        return Choice(False, "our kernels do not compute this weight format")
    if feature := _missing_feature(layer, method):
        return Choice(False, f"our kernels lack {feature}")
    if not (settings.cpu_host() or current_platform.is_cuda()):
        return Choice(False, "our kernels are for NVIDIA GPUs")
    kind = _kind(layer, method, weight_format)
    tuned = _tuned(kind, layer.top_k)
    if tuned is not None:
        if not tuned.ours_faster:
            return Choice(False, "moe-plugin tune measured vLLM's faster")
        reason = "moe-plugin tune measured ours faster"
    elif settings.cpu_host():
        reason = "the CPU host"
    elif not current_platform.is_device_capability(90):
        return Choice(False, "ours have not been measured faster on this GPU")
    elif weight_format != "fp8_block":
        return Choice(False, f"ours have not been measured faster for {weight_format} weights")
    else:
        reason = "block FP8 on Hopper"
    choice = Choice(True, reason)
    if tuned is not None:
        ranges = ", ".join(f"{first} to {last}" for first, last in tuned.vllm_triton_faster)
        reason += f", but vLLM's Triton experts at {ranges} tokens" if ranges else ""
        choice = Choice(True, reason, tuned.tuning, tuned.vllm_triton_faster)
    failure = _try_experts(kind, choice.tuning)
    return Choice(False, failure) if failure else choice


def numerics(block_scaled: bool) -> dict[str, Any]:
    """The `Experts` fields that follow vLLM's environment variables."""
    return {
        "ue8m0_activations": block_scaled and is_deep_gemm_e8m0_used(),
        "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
    }


def arrives_in_fp8(moe: Any, block_scaled: bool) -> bool:
    """We quantize in a launch we make anyway, unless FP8 can halve what ranks exchange."""
    return block_scaled and moe.moe_parallel_config.use_all2all_kernels


def _asks_for_deep_gemm() -> str | None:
    """The variable by which the user chose DeepGEMM's experts, as vLLM's oracle reads the two."""
    names = ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")
    if not all(getattr(envs, name) for name in names):
        return None
    return next(filter(envs.is_set, names), None)


def _missing_feature(layer: Any, method: Any) -> str | None:
    moe, block = layer.moe_config, formats.block_shape(method)
    parallel, activation = moe.moe_parallel_config, moe.activation.value
    backend = parallel.all2all_backend
    config = get_current_vllm_config()
    model_type = config.model_config.hf_text_config.model_type if config.model_config else ""
    used = {
        "LoRA": moe.is_lora_enabled,
        "a norm on each expert's output": model_type.startswith(quirks.NORMS_EACH_EXPERT),
        "the weight layout that --monokernel reads": config.kernel_config.monokernel,
        "expert biases": moe.has_bias,
        f"the {activation} activation": activation not in ACTIVATIONS,
        "SwiGLU's alpha and beta": moe.swiglu_alpha not in (None, 1) or bool(moe.swiglu_beta),
        f"a clamp on {activation}": moe.swiglu_limit is not None and activation != "silu",
        "router weights on the input": layer.apply_router_weight_on_input,
        "fused shared experts": layer.expert_map_manager.num_fused_shared_experts > 0,
        f"the {backend} layout": parallel.use_passthrough_all2all
        or (parallel.use_all2all_kernels and backend not in ALL2ALL_BACKENDS),
        f"blocks of {block}": block not in (None, *shapes.BLOCK_SHAPES.values()),
    }
    return next((feature for feature, present in used.items() if present), None)


def _kind(layer: Any, method: Any, weight_format: str) -> LayerKind:
    moe = layer.moe_config
    hidden, intermediate = moe.hidden_dim, moe.intermediate_size_per_partition
    if weight_format != "unquantized":  # that one rounds for the backend we are about to replace
        hidden, intermediate = method.maybe_roundup_sizes(
            hidden, intermediate, moe.in_dtype, moe.moe_parallel_config
        )
    names = {value: name for name, value in (shapes.BLOCK_SHAPES | shapes.FLOAT_FORMATS).items()}
    detail: Any = moe.in_dtype if weight_format == "unquantized" else formats.block_shape(method)
    return LayerKind(
        format=names.get(detail, weight_format),
        dtype=moe.in_dtype,
        logits_dtype=moe.router_logits_dtype,
        num_experts=moe.num_experts,
        num_local=moe.num_local_experts,
        hidden=hidden,
        intermediate=intermediate,
        activation=moe.activation.value,
        swiglu_limit=moe.swiglu_limit or None,
        routing=RoutingKind.of(routing_of(layer, moe.num_experts)),
        max_tokens=moe.max_num_tokens * moe.dp_size,
        batched=moe.use_batched_activation_format,
        fp8_input=arrives_in_fp8(moe, weight_format == "fp8_block"),
    )


def _tuned(kind: LayerKind, top_k: int) -> store.Tuned | None:
    if kind.batched or envs.VLLM_BATCH_INVARIANT:  # not tuned for; tiles must not follow the batch
        return None
    return store.lookup(
        format=kind.format,
        num_experts=kind.num_experts,
        num_local=kind.num_local,
        hidden=kind.hidden,
        intermediate=kind.intermediate,
        top_k=top_k,
        device=current_device(),
    )


@functools.cache
def _try_experts(kind: LayerKind, tuning: str | None) -> str | None:
    """The trial also compiles every variant that a request can reach."""

    def verify(device: torch.device) -> None:
        experts = replace(_example(kind, device), tuning=tuning)
        tokens = kind.max_tokens if device.type == "cuda" else CPU_TRIAL_TOKENS
        if kind.batched:
            moe_kernels.verify_batched(experts, dtype=kind.dtype, capacity=tokens)
            return
        moe_kernels.verify(
            kind.routing.example(kind.num_experts, device),
            experts,
            num_experts=kind.num_experts,
            dtype=kind.dtype,
            logits_dtype=kind.logits_dtype,
            max_tokens=tokens,
            padding=True,
            fp8_input=kind.fp8_input,
        )

    return trial("experts kernels", verify)


def _example(kind: LayerKind, device: torch.device) -> Experts:
    """Random weights of this kind: the real ones, once loaded, can no longer go to vLLM."""
    held = kind.num_local if device.type == "cuda" else min(kind.num_local, CPU_TRIAL_EXPERTS)
    mapped = held < kind.num_experts and not kind.batched
    shape = moe_kernels.Layer(
        kind.num_experts if mapped else held,
        kind.hidden,
        kind.intermediate,
        kind.routing.example(kind.num_experts, device),
        num_local=held if mapped else None,
        format=kind.format,
    )
    return shapes.Inputs(device).experts(
        shape,
        activation=kind.activation,
        swiglu_limit=kind.swiglu_limit,
        **numerics(kind.format in shapes.BLOCK_SHAPES),
    )
