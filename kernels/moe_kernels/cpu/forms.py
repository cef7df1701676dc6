"""The forms in which native code reads its arguments. Any other is converted for the call."""

import torch
from torch import Tensor

from moe_kernels import fp8
from moe_kernels.cpu.plan import Arguments

_DENSE_ROWS = ("x", "logits")
_INDICES = ("ids", "expert_map")
_FLOAT32 = ("weights", "a13_scale", "a2_scale", "w13_global_scale", "w2_global_scale")
_AS_THEY_LIE = ("w13", "w2", "out", "x_scale")


def converted(arguments: Arguments) -> dict[str, Tensor]:
    """Copies of the tensors that are in another form. Weights are never copied."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    fp8_weights = "w13" in tensors and tensors["w13"].dtype == fp8.E4M3
    copies = {}
    for name, tensor in tensors.items():
        if name in _AS_THEY_LIE or (name in _DENSE_ROWS and has_dense_rows(tensor)):
            continue
        form = tensor
        if name in _INDICES and tensor.dtype != torch.int32:
            form = tensor.clamp(-1, 2**31 - 1).int()  # those that do not fit name nothing
        elif name in _FLOAT32 or (fp8_weights and name in ("w13_scale", "w2_scale")):
            form = fp8.scale_to_float(tensor)
            if tensor.dtype == torch.int32:  # the last word may have spare bytes
                columns = tensors[name.removesuffix("_scale")].shape[2]
                form = form[..., : fp8.cdiv(columns, arguments["block_shape"][1])]
        if (form := form.contiguous()) is not tensor:
            copies[name] = form
    return copies


def has_dense_rows(*tensors: Tensor) -> bool:
    return all(tensor.stride(-1) == 1 or tensor.shape[-1] == 1 for tensor in tensors)
