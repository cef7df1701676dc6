"""Argument checks, shared by the kernels and the reference. Only `check_scales` reads values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_kernels import expect, formats
from moe_kernels.config import ACTIVATIONS, MAX_EXPERTS, MAX_TOP_K, SCORING_FUNCS, Experts, Routing
from moe_kernels.expect import FLOATS
from moe_kernels.fp8 import E4M3, cdiv
from moe_kernels.scales import input_scales

UNGATED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")
INDICES = (torch.int32, torch.int64)
_STATIC_SCALES = ("a13_scale", "a2_scale")
_NONE, _NUMBERS = type(None), (int, float, np.integer, np.floating)
# For each annotation of a field: the types that it takes, and their name in a message.
_ACCEPTED: dict[Any, tuple[Any, str]] = {
    int: ((int, np.integer), "an integer"),
    bool: ((int, np.bool_), "True or False"),
    float: (_NUMBERS, "a number"),
    float | None: ((*_NUMBERS, _NONE), "a number or None"),
    str: (str, "a string"),
    str | None: ((str, _NONE), "a string or None"),
    Tensor: (Tensor, "a tensor"),
    Tensor | None: ((Tensor, _NONE), "a tensor or None"),
    torch.dtype | None: ((torch.dtype, _NONE), "a dtype or None"),
    tuple[int, int] | None: ((tuple, list, _NONE), "a pair or None"),
}
_FIELD_TYPES = {
    kind: [(field.name, *_ACCEPTED[field.type]) for field in dataclasses.fields(kind)]
    for kind in (Routing, Experts)
}


def check_field_types(*descriptions: Routing | Experts) -> None:
    """Before torch's dispatcher sees them: its message would be a RuntimeError with the schema."""
    for description in descriptions:
        kind = Routing if isinstance(description, Routing) else Experts
        for name, types, needed in _FIELD_TYPES[kind]:
            if not isinstance(value := getattr(description, name), types):
                raise ValueError(f"{name} is {value!r}; it needs to be {needed}")


def check_one_device(arguments: dict[str, Any]) -> None:
    """Blame a tensor on the meta device, if there are others that are not."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    devices = [tensor.device for tensor in tensors.values() if tensor.device.type != "meta"]
    for name, tensor in tensors.items() if devices else ():
        expect.on_device(name, tensor, devices[0])


def check_routing(logits: Tensor, routing: Routing, padding: Tensor | None) -> None:
    expect.tensor("logits", logits, FLOATS, ("tokens", "experts"), logits.device)
    tokens, count = logits.shape
    groups, kept = routing.num_expert_group, routing.topk_group
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"logits has {count} experts; it needs 1 to {MAX_EXPERTS}")
    if groups < 1 or count % groups:
        raise ValueError(f"num_expert_group is {groups}; it needs to divide the {count} experts")
    if not 1 <= kept <= groups:
        raise ValueError(f"topk_group is {kept}; it needs to be 1 to {groups}, num_expert_group")
    most = min(MAX_TOP_K, kept * (count // groups))
    if not 1 <= routing.top_k <= most:
        raise ValueError(f"top_k is {routing.top_k}; with these experts it needs to be 1 to {most}")
    expect.one_of("scoring_func", routing.scoring_func, SCORING_FUNCS)
    factor = routing.routed_scaling_factor
    if factor is not None and not -math.inf < factor < math.inf:
        raise ValueError(f"routed_scaling_factor is {factor}; it needs to be finite or None")
    if (bias := routing.e_score_correction_bias) is not None:
        expect.tensor("e_score_correction_bias", bias, FLOATS, (count,), logits.device)
    if padding is not None:
        expect.tensor("padding", padding, (torch.bool,), (tokens,), logits.device)


def check_experts(experts: Experts) -> None:
    device = experts.w13.device
    _check_weights(experts)
    _check_activation(experts)
    if experts.expert_map is not None:
        expect.tensor("expert_map", experts.expert_map, INDICES, ("all experts",), device)
    if experts.batch_invariant and experts.tuning is not None:
        raise ValueError("tuning is given; batch_invariant fixes the tiles and needs it to be None")
    if experts.fp8_activations:
        _check_static_scales(experts)
    else:
        fields = (*_STATIC_SCALES, "block_shape", "ue8m0_activations")
        _at_default(experts, fields, f"{E4M3} weights, and w13 is {experts.format.name}")


def check_scales(experts: Experts) -> None:
    """Raise ValueError, naming the tensor, for scales of the wrong shape or not finite.

    For load time: it waits for the device.
    """
    check_experts(experts)
    for name in ("w13", "w2"):
        experts.format.check_values(name, experts.weights(name))
    for name in _STATIC_SCALES:
        if (scale := getattr(experts, name)) is not None:
            expect.finite(name, scale)
            if scale.item() <= 0:
                raise ValueError(f"{name} is {scale.item()}; it needs to be positive")


def check_fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, padding: Tensor | None
) -> None:
    check_experts(experts)
    dtypes = FLOATS if experts.fp8_activations else (experts.operand_dtype,)
    expect.tensor("x", x, dtypes, ("tokens", experts.hidden), experts.w13.device)
    expect.tensor("logits", logits, FLOATS, (x.shape[0], experts.num_global), x.device)
    check_routing(logits, routing, padding)


def check_fused_experts(
    x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, x_scale: Tensor | None, out: Tensor
) -> None:
    check_experts(experts)
    _check_input_and_output(x, ("tokens", experts.hidden), experts, x_scale, out)
    expect.tensor("ids", ids, INDICES, (x.shape[0], "top_k"), x.device)
    expect.tensor("weights", weights, FLOATS, ids.shape, x.device)
    if ids.shape[1] == 0:
        raise ValueError(f"ids has shape {list(ids.shape)}; it needs at least one column")
    check_apart(out, weights=weights, ids=ids, x_scale=x_scale, **vars(experts))


def check_batched_experts(
    x: Tensor, counts: Tensor, experts: Experts, x_scale: Tensor | None, out: Tensor
) -> None:
    check_experts(experts)
    _at_default(experts, ["weights_on_input"], "router weights, which batched_experts lacks")
    if experts.expert_map is not None:
        raise ValueError("expert_map is given; x is already by local expert and needs it None")
    shape = (experts.num_local, "capacity", experts.hidden)
    _check_input_and_output(x, shape, experts, x_scale, out)
    expect.tensor("counts", counts, INDICES, (experts.num_local,), x.device)
    check_apart(out, counts=counts, x_scale=x_scale, **vars(experts))


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the ranges of addresses that two tensors span have any in common."""
    if first.is_meta or first.numel() == 0 or second.numel() == 0:
        return False
    lower, upper = sorted((first, second), key=Tensor.data_ptr)
    gap = upper.data_ptr() - lower.data_ptr()
    if gap >= lower.untyped_storage().nbytes():  # the usual case, and quick to tell
        return False
    reach = sum((size - 1) * step for size, step in zip(lower.shape, lower.stride(), strict=True))
    return gap < (reach + 1) * lower.itemsize


def output_for(
    x: Tensor, out: Tensor | None, out_dtype: torch.dtype | None, *, zeroed: bool = False
) -> Tensor:
    """`out`, or a new tensor of `x`'s shape in `out_dtype` or else `x`'s type."""
    if out is not None:
        if out_dtype not in (None, out.dtype):
            raise ValueError(f"out_dtype is {out_dtype}; it needs to be out's, {out.dtype}")
        return out
    if out_dtype is not None:
        expect.one_of("out_dtype", out_dtype, FLOATS)
    elif x.dtype == E4M3:
        raise ValueError(f"out and out_dtype are None; x of dtype {x.dtype} needs one of them")
    return (x.new_zeros if zeroed else x.new_empty)(x.shape, dtype=out_dtype)


def _check_weights(experts: Experts) -> None:
    w13, device = experts.w13, experts.w13.device
    shape = ("experts", "2 * intermediate" if experts.gated else "intermediate", "hidden")
    if experts.weight_format is None:
        if w13.dtype == torch.uint8:
            raise ValueError(f"weight_format is None; w13 in bytes needs one of {formats.PACKED}")
        expect.tensor("w13", w13, (E4M3, *FLOATS), shape, device)
        _at_default(experts, ["activation_dtype"], "a 4-bit weight_format")
    else:
        expect.one_of("weight_format", experts.weight_format, formats.PACKED)
        expect.one_of("activation_dtype", experts.operand_dtype, FLOATS)
        expect.tensor("w13", w13, (torch.uint8,), (*shape[:2], "hidden / 2"), device)
    format, (count, rows, stored) = experts.format, w13.shape
    if (experts.gated and rows % 2) or rows == 0 or stored == 0:
        raise ValueError(
            f"w13 has shape {list(w13.shape)}; it needs columns, and as many up rows as gate rows"
        )
    hidden = format.columns(w13)
    shape_of_w2 = (count, hidden, cdiv(experts.intermediate * stored, hidden))
    expect.tensor("w2", experts.w2, (w13.dtype,), shape_of_w2, device)
    if format.columns(experts.w2) != experts.intermediate:
        raise ValueError(f"w13 has {rows} rows; packed weights need an even intermediate size")
    for name, size in (("w13", rows), ("w2", hidden)):
        format.validate(name, experts.weights(name))
        if (bias := getattr(experts, f"{name}_bias")) is not None:
            expect.tensor(f"{name}_bias", bias, FLOATS, (count, size), device)
    if experts.w13_scale is not None and experts.weight_format and experts.w2_scale is not None:
        expect.one_of("w2_scale's dtype", experts.w2_scale.dtype, (experts.w13_scale.dtype,))


def _check_activation(experts: Experts) -> None:
    activation = experts.activation
    expect.one_of("activation", activation, ACTIVATIONS if experts.gated else UNGATED_ACTIVATIONS)
    for name in ("swiglu_limit", "swiglu_alpha", "gate_cap", "up_cap"):
        if (value := getattr(experts, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}; it needs to be positive and finite")
    if not -math.inf < experts.swiglu_beta < math.inf:
        raise ValueError(f"swiglu_beta is {experts.swiglu_beta}; it needs to be finite")
    if not experts.gated:
        fields = ("interleaved", "up_first", "swiglu_limit", "swiglu_alpha", "swiglu_beta")
        _at_default(experts, fields, "gated experts")
    if activation != "silu":
        _at_default(experts, ("swiglu_alpha", "swiglu_beta"), "the activation silu")
    if activation != "situ":
        _at_default(experts, ("gate_cap", "up_cap"), "the activation situ")


def _at_default(experts: Experts, names: Sequence[str], needs: str) -> None:
    """These fields would be ignored."""
    for name in names:
        value, default = getattr(experts, name), getattr(Experts, name)
        if value is not None and (default is None or value != default):
            raise ValueError(f"{name} is given; it needs {needs}")


def _check_static_scales(experts: Experts) -> None:
    if experts.weights_on_input and experts.a13_scale is not None:
        raise ValueError(
            "weights_on_input is set; a13_scale is for weighted inputs, and needs x to be weighted"
        )
    for name, scale in (("a13_scale", experts.a13_scale), ("a2_scale", experts.a2_scale)):
        if scale is not None:
            if scale.numel() != 1:
                raise ValueError(f"{name} has shape {list(scale.shape)}; it needs one element")
            expect.tensor(name, scale, FLOATS, scale.shape, experts.w13.device)
    if experts.ue8m0_activations and experts.a13_scale is not None and experts.a2_scale is not None:
        raise ValueError("ue8m0_activations is set; it needs a13_scale or a2_scale to be None")


def _check_input_and_output(
    x: Tensor, shape: Sequence[int | str], experts: Experts, x_scale: Tensor | None, out: Tensor
) -> None:
    dtypes = (E4M3, *FLOATS) if experts.fp8_activations else (experts.operand_dtype,)
    expect.tensor("x", x, dtypes, shape, experts.w13.device)
    if x.dtype == E4M3:
        expect.on_device("x_scale", input_scales(x, x_scale, experts).grid, x.device)
    elif x_scale is not None:
        raise ValueError(f"x_scale is given; it needs x in {E4M3}, and x is {x.dtype}")
    expect.tensor("out", out, FLOATS, x.shape, x.device)
    reach = 0
    for step, size in sorted(zip(out.stride(), out.shape, strict=True)) if out.numel() else ():
        if size > 1 and step <= reach:
            raise ValueError(f"out has strides {out.stride()}; it needs memory for every element")
        reach += (size - 1) * step


def check_apart(out: Tensor, **inputs: Any) -> None:
    """Only `x` is read to its end before `out` is written."""
    for name, tensor in inputs.items():
        if isinstance(tensor, Tensor) and overlap(out, tensor):
            raise ValueError(f"out overlaps {name}; it needs memory of its own, or x's")
