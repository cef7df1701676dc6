"""A loaded block's tensors: which are the router's, whether all are finite, and plain copies."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase

from moe_kernels import reference
from moe_kernels.fp8 import E4M3
from moe_plugin import settings
from moe_plugin.adapter.blocks.facts import is_quantized
from moe_plugin.audit import calling
from moe_plugin.audit.reference.base import DOWN_NAMES, shared_mlp, tensors_of

FIRST_NAMES = ("gate_up_proj", "input_linear", "gate_proj", "w1", "up_proj", "w3")
PLAIN_BACKENDS = ("TRITON", "BATCHED_TRITON")
EXPERTS_TENSORS = {
    "gate_up": "w13_weight",
    "down": "w2_weight",
    "gate_up_bias": "w13_bias",
    "down_bias": "w2_bias",
}
# What every checkpoint of a quantized module holds. Its method allocates more, such as the scales
# of activations, that a healthy checkpoint may leave unwritten and no kernel then reads.
STORED = re.compile(r"(weight|scales|weight_scale(_inv|_2)?|weight_global_scale|_packed|bias)$")


def own_parameters(block: nn.Module, runner: Any) -> dict[str, Tensor]:
    """Those that a checkpoint has to fill.

    Where the block is a whole decoder layer, its attention and dense MLP are left out.
    """
    others = tuple(f"{name}." for name in calling.beside(block, runner))
    unused = () if runner.moe_config.has_bias else ("w13_bias", "w2_bias")
    optional = {
        id(parameter)
        for module in block.modules()
        if getattr(module, "quant_method", None) and is_quantized(module)
        for name, parameter in module.named_parameters(recurse=False)
        if name in unused or not STORED.search(name)
    }
    return {
        name: parameter
        for name, parameter in block.named_parameters()
        if not name.startswith(others) and id(parameter) not in optional
    }


def small_tensors(block: nn.Module, runner: Any) -> dict[str, Tensor]:
    """As `Site.small_tensors`. A quantized matrix shows only its shape."""
    layer, shared = runner.routed_experts, shared_mlp(block)[1]
    large = [layer, *calling.beside(block, runner).values()]
    large += [
        getattr(shared, name) for name in (*FIRST_NAMES, *DOWN_NAMES) if hasattr(shared, name)
    ]
    routers = {
        id(getattr(runner.router, name, None))
        for name in ("e_score_correction_bias", "_hash_indices_table")
    }
    hidden = {id(t) for module in large if module is not None for t in tensors_of(module).values()}
    hidden -= routers
    # Tensorizer gives the gate and the router each a copy of the bias that they shared.
    bias = getattr(runner.router, "e_score_correction_bias", None)
    for name, other in block.named_parameters():
        if name.endswith("gate.e_score_correction_bias") and bias is not None and other is not bias:
            hidden |= {id(bias)} if torch.equal(other.to(bias), bias) else set()
    small: dict[str, Tensor] = {}
    for name, module in block.named_modules():
        is_small = isinstance(module, LinearBase) and hidden.isdisjoint(
            map(id, module.parameters())
        )
        if is_small and is_quantized(module):
            hidden |= {id(p) for own, p in tensors_of(module).items() if "bias" not in own}
            shape = (module.output_size, module.input_size)
            small[f"{name}.weight"] = torch.empty(shape, dtype=E4M3, device="meta")
    return small | {name: t for name, t in tensors_of(block).items() if id(t) not in hidden}


def not_finite(block: nn.Module, runner: Any, experts_too: bool) -> str | None:
    """Padded experts are left to the probes, because their padding may hold anything."""
    moe, bias = runner.moe_config, getattr(runner.router, "e_score_correction_bias", None)
    skipped = {id(p) for p in runner.routed_experts.parameters() if p is not bias}
    if experts_too and not is_padded(moe):
        skipped = set()
    prefix = runner.layer_name.rpartition(".")[0]
    for name, tensor in own_parameters(block, runner).items():
        if id(tensor) not in skipped and not tensor.is_meta and not _is_finite(tensor):
            bad = sum(int((~row.float().isfinite()).sum()) for row in torch.atleast_2d(tensor))
            return f"{bad} of the {tensor.numel()} values of {prefix}.{name} are not finite"
    return None


def is_padded(moe: Any) -> bool:
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    return sizes != (moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded)


def loaded_expert(runner: Any, physical: int) -> dict[str, Tensor] | None:
    """As our own experts read it, if they do. Otherwise only if vLLM left it as it was stored."""
    layer, beside = runner.routed_experts, getattr(runner.routed_experts, "beside", None)
    if is_padded(runner.moe_config):
        return None
    local = physical if layer._expert_map is None else int(layer._expert_map[physical])
    if beside is not None and not (beside.experts.up_first and beside.experts.w13_bias is not None):
        experts = beside.experts
        gate_up, down = (reference.matrix(experts, name, local) for name in ("w13", "w2"))
        biases = {"gate_up_bias": experts.w13_bias, "down_bias": experts.w2_bias}
        return {
            "gate_up": gate_up.roll(len(gate_up) // 2, 0) if experts.up_first else gate_up,
            "down": down,
            **{role: bias[local] for role, bias in biases.items() if bias is not None},
        }
    backend = getattr(getattr(layer.quant_method, "unquantized_backend", None), "name", None)
    plain = backend in PLAIN_BACKENDS or (backend == "CPU" and settings.cpu_host())
    if not plain or is_quantized(layer):
        return None
    tensors = {role: getattr(layer, name, None) for role, name in EXPERTS_TENSORS.items()}
    if runner.moe_config.tp_size == 1:  # a norm of the expert's output needs all of that output
        tensors["norm"] = next((p for name, p in layer.named_parameters() if "norm" in name), None)
    return {role: tensor[local] for role, tensor in tensors.items() if tensor is not None}


def loaded_shared(mlp: nn.Module) -> dict[str, Tensor] | None:
    tensors = {}
    for role, names in (("gate_up", FIRST_NAMES), ("down", DOWN_NAMES)):
        linears = [linear for name in names if (linear := getattr(mlp, name, None)) is not None]
        for linear in linears:
            if isinstance(linear, LinearBase) and is_quantized(linear):
                return None
            if linear.weight.ndim != 2 or not linear.weight.numel():  # packed for a CPU's library
                return None
        tensors[role] = torch.cat([linear.weight for linear in linears])
        if linears[0].bias is not None:
            tensors[f"{role}_bias"] = torch.cat([linear.bias for linear in linears])
    return tensors


def _is_finite(tensor: Tensor) -> bool:
    """In one or two passes, and with no copy: these tensors are most of the model."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.dtype == E4M3:  # its two NaNs are the largest bytes, signed and unsigned
        return bool(tensor.view(torch.int8).amax() < 127 and tensor.view(torch.uint8).amax() < 255)
    return tensor.itemsize == 1 or all(bound.isfinite() for bound in tensor.aminmax())
