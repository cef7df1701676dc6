"""Argument checks, shared by the kernels and the reference. Only `check_scales` reads values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_kernels.config import ACTIVATIONS, MAX_EXPERTS, MAX_TOP_K, SCORING_FUNCS, Experts, Routing
from moe_kernels.fp8 import E4M3, cdiv, scale_to_float
from moe_kernels.scales import input_scales, weight_scales

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
_SCALES = ("w13_scale", "w2_scale", "a13_scale", "a2_scale")
_NONE = type(None)
_INTEGER = ((int, np.integer), "an integer")
_NUMBER = ((int, float, np.integer, np.floating, _NONE), "a number or None")
_FLAG = ((int, np.bool_), "True or False")
_TEXT = (str, "a string")
_FIELD_TYPES: dict[type, dict[str, tuple[Any, str]]] = {
    Routing: {
        **dict.fromkeys(("top_k", "num_expert_group", "topk_group"), _INTEGER),
        "scoring_func": _TEXT,
        "renormalize": _FLAG,
        "routed_scaling_factor": _NUMBER,
        "e_score_correction_bias": ((Tensor, _NONE), "a tensor or None"),
    },
    Experts: {
        **dict.fromkeys(("w13", "w2"), (Tensor, "a tensor")),
        **dict.fromkeys((*_SCALES, "expert_map"), ((Tensor, _NONE), "a tensor or None")),
        **dict.fromkeys(("ue8m0_activations", "batch_invariant"), _FLAG),
        "block_shape": ((tuple, list, _NONE), "a pair or None"),
        "activation": _TEXT,
        "swiglu_limit": _NUMBER,
        "tuning": ((str, _NONE), "a string or None"),
    },
}


def check_field_types(*descriptions: Routing | Experts) -> None:
    """Before torch's dispatcher sees them: its message would be a RuntimeError with the schema."""
    for description in descriptions:
        kind = Routing if isinstance(description, Routing) else Experts
        for name, (types, needed) in _FIELD_TYPES[kind].items():
            if not isinstance(value := getattr(description, name), types):
                raise ValueError(f"{name} is {value!r}; it needs to be {needed}")


def check_one_device(arguments: dict[str, Any]) -> None:
    """Blame a tensor on the meta device, if there are others that are not."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    devices = [tensor.device for tensor in tensors.values() if tensor.device.type != "meta"]
    for name, tensor in tensors.items() if devices else ():
        _on_device(name, tensor, devices[0])


def check_routing(logits: Tensor, routing: Routing, padding: Tensor | None) -> None:
    _tensor("logits", logits, FLOATS, ("tokens", "experts"), logits.device)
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
    _one_of("scoring_func", routing.scoring_func, SCORING_FUNCS)
    factor = routing.routed_scaling_factor
    if factor is not None and not -math.inf < factor < math.inf:
        raise ValueError(f"routed_scaling_factor is {factor}; it needs to be finite or None")
    if (bias := routing.e_score_correction_bias) is not None:
        _tensor("e_score_correction_bias", bias, FLOATS, (count,), logits.device)
    if padding is not None:
        _tensor("padding", padding, (torch.bool,), (tokens,), logits.device)


def check_experts(experts: Experts) -> None:
    w13, device = experts.w13, experts.w13.device
    _tensor("w13", w13, (E4M3, *FLOATS), ("experts", "2 * intermediate", "hidden"), device)
    count, rows, hidden = w13.shape
    if rows % 2 or rows == 0 or hidden == 0:
        raise ValueError(
            f"w13 has shape {list(w13.shape)}; it needs columns, and as many up rows as gate rows"
        )
    _tensor("w2", experts.w2, (w13.dtype,), (count, hidden, rows // 2), device)
    _one_of("activation", experts.activation, ACTIVATIONS)
    if (limit := experts.swiglu_limit) is not None and not 0 < limit < math.inf:
        raise ValueError(f"swiglu_limit is {limit}; it needs to be positive and finite, or None")
    if experts.expert_map is not None:
        _tensor("expert_map", experts.expert_map, INDICES, ("all experts",), device)
    if experts.batch_invariant and experts.tuning is not None:
        raise ValueError("tuning is given; batch_invariant fixes the tiles and needs it to be None")
    if experts.quantized:
        _check_quantization(experts)
        return
    for name in (*_SCALES, "block_shape", "ue8m0_activations"):
        value = getattr(experts, name)
        if value is not None and value is not False:
            raise ValueError(f"{name} is given; it needs {E4M3} weights, and w13 is {w13.dtype}")


def check_scales(experts: Experts) -> None:
    """Raise ValueError, naming the tensor, for scales of the wrong shape or not finite.

    For load time: it waits for the device.
    """
    check_experts(experts)
    for name in _SCALES:
        if (scale := getattr(experts, name)) is None:
            continue
        values = scale_to_float(scale)
        if scale.dtype == torch.int32:  # the last word's spare bytes may hold anything
            columns = getattr(experts, name.removesuffix("_scale")).shape[-1]
            values = values[..., : cdiv(columns, experts.group)]
        if bad := int((~values.isfinite()).sum()):
            raise ValueError(f"{name} has {bad} values that are not finite; it needs none")
        if name in ("a13_scale", "a2_scale") and values.item() <= 0:
            raise ValueError(f"{name} is {values.item()}; it needs to be positive")


def check_fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, padding: Tensor | None
) -> None:
    check_experts(experts)
    dtypes = FLOATS if experts.quantized else (experts.w13.dtype,)
    _tensor("x", x, dtypes, ("tokens", experts.hidden), experts.w13.device)
    _tensor("logits", logits, FLOATS, (x.shape[0], experts.num_global), x.device)
    check_routing(logits, routing, padding)


def check_fused_experts(
    x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, x_scale: Tensor | None, out: Tensor
) -> None:
    check_experts(experts)
    _check_input_and_output(x, ("tokens", experts.hidden), experts, x_scale, out)
    _tensor("ids", ids, INDICES, (x.shape[0], "top_k"), x.device)
    _tensor("weights", weights, FLOATS, ids.shape, x.device)
    if ids.shape[1] == 0:
        raise ValueError(f"ids has shape {list(ids.shape)}; it needs at least one column")
    _check_apart(out, weights=weights, ids=ids, x_scale=x_scale, **vars(experts))


def check_batched_experts(
    x: Tensor, counts: Tensor, experts: Experts, x_scale: Tensor | None, out: Tensor
) -> None:
    check_experts(experts)
    if experts.expert_map is not None:
        raise ValueError("expert_map is given; x is already by local expert and needs it None")
    shape = (experts.num_local, "capacity", experts.hidden)
    _check_input_and_output(x, shape, experts, x_scale, out)
    _tensor("counts", counts, INDICES, (experts.num_local,), x.device)
    _check_apart(out, counts=counts, x_scale=x_scale, **vars(experts))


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
        _one_of("out_dtype", out_dtype, FLOATS)
    elif x.dtype == E4M3:
        raise ValueError(f"out and out_dtype are None; x of dtype {x.dtype} needs one of them")
    return (x.new_zeros if zeroed else x.new_empty)(x.shape, dtype=out_dtype)


def _check_quantization(experts: Experts) -> None:
    block = experts.block_shape
    if block is not None and (len(block) != 2 or block[0] < 1 or block[1] not in (32, 64, 128)):
        raise ValueError(f"block_shape is {block}; it needs to be (rows, 32 or 64 or 128)")
    for name in ("w13", "w2"):
        _on_device(f"{name}_scale", weight_scales(experts, name).grid, experts.w13.device)
    for name, scale in (("a13_scale", experts.a13_scale), ("a2_scale", experts.a2_scale)):
        if scale is not None:
            if scale.numel() != 1:
                raise ValueError(f"{name} has shape {list(scale.shape)}; it needs one element")
            _tensor(name, scale, FLOATS, scale.shape, experts.w13.device)
    if experts.ue8m0_activations and experts.a13_scale is not None and experts.a2_scale is not None:
        raise ValueError("ue8m0_activations is set; it needs a13_scale or a2_scale to be None")


def _check_input_and_output(
    x: Tensor, shape: Sequence[int | str], experts: Experts, x_scale: Tensor | None, out: Tensor
) -> None:
    dtypes = (E4M3, *FLOATS) if experts.quantized else (experts.w13.dtype,)
    _tensor("x", x, dtypes, shape, experts.w13.device)
    if x.dtype == E4M3:
        _on_device("x_scale", input_scales(x, x_scale, experts).grid, x.device)
    elif x_scale is not None:
        raise ValueError(f"x_scale is given; it needs x in {E4M3}, and x is {x.dtype}")
    _tensor("out", out, FLOATS, x.shape, x.device)
    reach = 0
    for step, size in sorted(zip(out.stride(), out.shape, strict=True)) if out.numel() else ():
        if size > 1 and step <= reach:
            raise ValueError(f"out has strides {out.stride()}; it needs memory for every element")
        reach += (size - 1) * step


def _check_apart(out: Tensor, **inputs: Any) -> None:
    """Only `x` is read to its end before `out` is written."""
    for name, tensor in inputs.items():
        if isinstance(tensor, Tensor) and overlap(out, tensor):
            raise ValueError(f"out overlaps {name}; it needs memory of its own, or x's")


def _tensor(
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device,
) -> None:
    """A string in `shape` names a dimension of any size."""
    if tensor.dtype not in dtypes:
        needed = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} has dtype {tensor.dtype}; it needs {needed}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for size, got in zip(shape, sizes, strict=False):
        fits = fits and (size == got or isinstance(size, str))
    if not fits:
        needed = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it needs [{needed}]")
    _on_device(name, tensor, device)


def _on_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it needs to be on {device}")


def _one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it needs to be one of {choices}")
