"""Reading from a loaded layer what the audit needs to know of it."""

import re
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from moe_kernels import runs_triton
from moe_plugin.adapter.blocks.isolation import physical_experts
from moe_plugin.adapter.layers.device import current_device
from moe_plugin.adapter.layers.routers import beyond_routing
from moe_plugin.adapter.layers.served import kernel_edges
from moe_plugin.audit import keys
from moe_plugin.audit.fit import PLAIN_NOISE
from moe_plugin.audit.reference.base import down_projection, shared_mlp
from moe_plugin.audit.site import Facts, Shard, Source
from moe_plugin.quirks import DEEPSEEK_DECODER, PANGU_DECODER

# The error that rounding may give one token. With 8-bit activations it is usually 0.04 to 0.08,
# and with 4-bit activations, or weights that vLLM itself cuts to four bits, up to 0.3.
PLAIN_PRODUCT_NOISE, EIGHT_BIT_NOISE, FOUR_BIT_NOISE = 0.012, 0.11, 0.4
EIGHT_BITS_OR_MORE = re.compile(r"(?i)fp8|int8|a8|a16|awq|gptq|marlin|mxfp4moe")
FEWER_BITS = re.compile(r"(?i)a[46](?!\d)|nvfp4|asmxfp4|(fp4|int4|lutb).*online")
PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2_no_mul")
MXFP4_GROUP = 32
SIZES = (1, 17)
LARGEST_ON_A_CPU, LARGEST_INTERPRETED = 1024, 32


def facts_of(runner: Any, owners: tuple[nn.Module, ...], source: Source, reloaded: bool) -> Facts:
    block, moe, layer = owners[0], runner.moe_config, runner.routed_experts
    method, device = layer.quant_method, current_device()
    kernel = getattr(method.moe_kernel, "fused_experts", None)
    shared = shared_mlp(block)[1]
    linears = [module for module in block.modules() if isinstance(module, LinearBase)]
    of_shared = set(shared.modules()) if shared else set()
    bias = getattr(runner.router, "e_score_correction_bias", None)
    factor = float(layer.routed_scaling_factor or 1) * (runner.routed_scaling_factor or 1)
    moved = reloaded and runner.router.eplb_state is not None  # the experts may have changed places
    return Facts(
        name=runner.layer_name,
        block=type(block).__name__,
        kernel=type(kernel or method).__name__,
        dtype=moe.in_dtype,
        device=device,
        hidden=keys.flatten(source.config).get("hidden_size", moe.hidden_dim_unpadded),
        experts_hidden=moe.hidden_dim_unpadded,
        num_experts=moe.num_logical_experts,
        num_logits=moe.num_logical_experts if bias is None else len(bias),
        sizes=_sizes(runner, device),
        noise=max(PLAIN_NOISE, *map(_noise, (layer, *linears))),
        gate_noise=max([PLAIN_PRODUCT_NOISE, *(_noise(m) for m in linears if m not in of_shared)]),
        static_scales=any(
            "input" in name and "scale" in name for name, _ in block.named_parameters()
        )
        or getattr(kernel, "a1_scale", None) is not None
        or getattr(kernel, "a1_gscale", None) is not None,
        router_factor=float(layer.routed_scaling_factor or 1),
        runner_factor=float(runner.routed_scaling_factor or 1),
        monolithic=method.is_monolithic,
        own_routing=beyond_routing(runner.router),
        plain_activation=moe.activation.value in PLAIN_ACTIVATIONS
        and not (moe.swiglu_limit or moe.has_bias or layer.apply_router_weight_on_input),
        has_shared=shared is not None,
        stream_divisor=factor if _stream_is_divided(runner, owners) else 1.0,
        known_fault=_float16_fault(runner, owners, source) if factor != 1.0 else None,
        local_experts=local_experts(runner),
        experts_shards=() if moved else _experts_shards(moe),
        shared_shard=None if shared is None else _shard_of(down_projection(shared)),
    )


def is_quantized(module: Any) -> bool:
    return not type(module.quant_method).__name__.startswith("Unquantized")


def _noise(module: Any) -> float:
    if not is_quantized(module):
        return 0.0
    scales = getattr(module.quant_method, "moe_quant_config", None)
    activations = getattr(scales, "quant_dtype", None)
    name = type(getattr(module, "scheme", module.quant_method)).__name__
    coarse = FEWER_BITS.search(name) or re.search(r"(fp|int)[46]", str(activations))
    return EIGHT_BIT_NOISE if EIGHT_BITS_OR_MORE.search(name) and not coarse else FOUR_BIT_NOISE


def _sizes(runner: Any, device: torch.device) -> tuple[int, ...]:
    largest = runner.moe_config.max_num_tokens // runner.moe_config.sp_size
    if device.type == "cpu":
        # Identity experts have a Triton kernel of their own, which a CPU interprets.
        interpreted = runs_triton(device) or isinstance(runner.router, ZeroExpertRouter)
        largest = min(largest, LARGEST_INTERPRETED if interpreted else LARGEST_ON_A_CPU)
    return (*sorted({size for size in (*SIZES, *kernel_edges(runner)) if size < largest}), largest)


def local_experts(runner: Any) -> dict[int, int]:
    """At the start, physical expert p is a copy of logical expert p, counted round."""
    physical, expert_map = physical_experts(runner), runner.routed_experts._expert_map
    held = physical >= 0 if expert_map is None else expert_map.cpu()[physical] >= 0
    return {int(i): int(physical[i]) % len(physical) for i in held.nonzero()}


def _experts_shards(moe: Any) -> tuple[Shard, ...]:
    """A padded shard is filled with an even share, with whole groups of MXFP4, or to its end."""
    even, room = moe.intermediate_size_per_partition_unpadded, moe.intermediate_size_per_partition
    if moe.tp_size == 1 or even == room:
        return (Shard(moe.tp_rank, moe.tp_size, even),)
    widths = dict.fromkeys((even, -(-even // MXFP4_GROUP) * MXFP4_GROUP, room))
    return tuple(Shard(moe.tp_rank, moe.tp_size, width, padded=True) for width in widths)


def _shard_of(down: Any) -> Shard:
    if isinstance(down, RowParallelLinear):
        return Shard(down.tp_rank, down.tp_size, down.input_size_per_partition)
    return Shard(0, 1, 0)


def _stream_is_divided(runner: Any, owners: tuple[nn.Module, ...]) -> bool:
    if runner.moe_config.in_dtype != torch.float16:
        return False
    deepseek = _decoder(owners, DEEPSEEK_DECODER)
    guarded = runner.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD
    return guarded or (deepseek is not None and not deepseek.use_mha)


def _float16_fault(runner: Any, owners: tuple[nn.Module, ...], source: Source) -> str | None:
    if runner.moe_config.in_dtype != torch.float16:
        return None
    config = keys.flatten(source.config)
    if deepseek := _decoder(owners, DEEPSEEK_DECODER):
        has_dense = (
            config.get("first_k_dense_replace", 0) > 0 or config.get("moe_layer_freq", 1) != 1
        )
        if deepseek.use_mha and has_dense:
            return "without MLA, vLLM divides the dense layers' output by the factor in float16"
        if not deepseek.use_mha and source.draft and deepseek.layer_idx > 0:
            return (
                "in float16 vLLM divides what a draft layer adds by the factor, but not the "
                "residual stream that it adds it to"
            )
    elif (pangu := _decoder(owners, PANGU_DECODER)) and pangu.sandwich_norm:
        return "with sandwich_norm, the norms undo vLLM's float16 division by the factor"
    return None


def _decoder(owners: tuple[nn.Module, ...], forward: str) -> Any:
    return next((o for o in owners if type(o).forward.__qualname__ == forward), None)
