"""The float32 values of a tensor, from each way in which quantizers store one.

A layout is read only if every tensor that comes with the weight is known. Otherwise the weight is
`Unreadable`, and nothing is concluded from it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels import fp8
from moe_kernels.formats import FORMATS
from moe_kernels.formats.base import Weights

PACKED_SUFFIXES = {".weight_packed": ".weight", ".qweight": ".weight", "_blocks": ""}
METHODS = (None, "fp8", "compressed-tensors", "modelopt", "quark", "mxfp4", "gptq", "awq")
ROTATIONS = ("transform_config", "algo_config")  # these may turn the input before the product
SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_inv", "scales", "qscale_weight")
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
OF_ACTIVATIONS = ("input_scale", "input_global_scale", "activation_scale", "qscale_act", "bias")


class Unreadable(Exception):
    """The tensor is stored in a way that we do not know."""


def plain_name(name: str) -> str:
    """What a tensor would be called if it were not packed."""
    for suffix, plain in PACKED_SUFFIXES.items():
        if name.endswith(suffix):
            return name.removesuffix(suffix) + plain
    return name


def is_plain(values: Tensor) -> bool:
    return values.is_floating_point() and values.itemsize > 1


def decode(values: Tensor, others: Mapping[str, Tensor], quantization: Mapping[str, Any]) -> Tensor:
    """One matrix. `others` are the tensors stored with it, by the last part of their names."""
    if is_plain(values):
        return values.float()
    method = quantization.get("quant_method")
    if method not in METHODS or any(map(quantization.get, ROTATIONS)):
        raise Unreadable
    parts = {name: part for name, part in others.items() if name not in OF_ACTIVATIONS}
    scale = next((parts.pop(name) for name in SCALES if name in parts), None)
    if scale is None:
        raise Unreadable
    if values.dtype == torch.int32:
        decoded = _integers(values, scale, parts, quantization)
    elif values.dtype == torch.uint8 or (values.dtype == torch.int8 and scale.itemsize == 1):
        decoded = _four_bit_floats(values, scale, parts)
    elif values.dtype in (torch.int8, fp8.E4M3):
        decoded = _scaled(values, scale, quantization.get("weight_block_size"))
    else:
        raise Unreadable
    if parts:
        raise Unreadable
    return decoded


def _scaled(values: Tensor, scale: Tensor, block: Any = None) -> Tensor:
    """A scale for the tensor, for each row, or for each block whose sides are powers of two."""
    grid = fp8.scale_to_float(scale)
    grid = grid[:, 0, :, 0] if grid.ndim == 4 else grid.reshape(-1, 1) if grid.ndim < 2 else grid
    if grid.ndim != 2 or values.ndim != 2:
        raise Unreadable
    if scale.dtype == torch.int32 and block:  # four to a word, and the last word may have spares
        grid = grid[:, : fp8.cdiv(values.shape[1], block[1])]
    shares = list(map(fp8.cdiv, values.shape, grid.shape))
    sides = [
        share if count == 1 else 1 << (share - 1).bit_length()
        for share, count in zip(shares, grid.shape, strict=True)
    ]
    if list(map(fp8.cdiv, values.shape, sides)) != list(grid.shape):
        raise Unreadable
    return fp8.dequantize(values if values.is_floating_point() else values.float(), grid, sides)


def _four_bit_floats(values: Tensor, scale: Tensor, parts: dict[str, Tensor]) -> Tensor:
    """MXFP4 and NVFP4. compressed-tensors stores the inverse of NVFP4's second scale."""
    parts.pop("weight_shape", None)
    codes, second = values.view(torch.uint8).flatten(1)[None], None
    for name, power in (("weight_scale_2", 1), ("weight_global_scale", -1)):
        if name in parts and parts[name].numel() == 1:
            second = parts.pop(name).float().reshape(1) ** power
    kind = FORMATS["mxfp4" if second is None else "nvfp4"]
    try:
        return kind.dequantize(Weights(codes, scale[None], global_scale=second))[0]
    except ValueError as error:
        raise Unreadable from error


def _integers(
    words: Tensor, scale: Tensor, parts: dict[str, Tensor], quantization: Mapping[str, Any]
) -> Tensor:
    """Codes of 4 or 8 bits in int32 words. Nothing here is shared with the kernels' own layouts."""
    method = quantization.get("quant_method")
    if words.ndim != 2 or scale.ndim != 2:
        raise Unreadable
    if method == "compressed-tensors" and "weight_shape" in parts:
        bits = 32 * words.shape[1] / int(parts.pop("weight_shape")[1])
        codes, zeros = _unpacked(words, bits), parts.pop("weight_zero_point", None)
        zeros = None if zeros is None else _unpacked(zeros.T, bits).T[: len(codes)]
    elif "qzeros" in parts and (method == "awq" or quantization.get("sym", True)):
        zeros, scale = parts.pop("qzeros"), scale.T
        bits = 32 * zeros.shape[1] / len(scale)  # a config may give each layer its own
        if method == "awq" and bits == 4:
            codes, zeros = (_unpacked(each, bits, AWQ_PLACES).T for each in (words, zeros))
        elif method == "gptq":
            codes, zeros = _unpacked(words.T, bits), None
        else:
            raise Unreadable
    else:
        raise Unreadable
    order = parts.pop("g_idx", None)
    order = parts.pop("weight_g_idx", order if quantization.get("desc_act") else None)
    if order is not None:  # each column then has a scale of its own
        if order.shape != codes.shape[1:] or order.min() < 0 or order.max() >= scale.shape[1]:
            raise Unreadable
        scale, zeros = scale[:, order.long()], None if zeros is None else zeros[:, order.long()]
    if len(scale) != len(codes) or codes.shape[1] % scale.shape[1]:
        raise Unreadable
    groups = codes.unflatten(1, (scale.shape[1], -1))
    groups -= 2 ** (bits - 1) if zeros is None else zeros[..., None]
    return groups.mul_(scale[..., None].float()).flatten(1)


def _unpacked(words: Tensor, bits: float, places: Sequence[int] | None = None) -> Tensor:
    """Each word of a row as its unsigned codes, which lie at these places from its low end."""
    if bits not in (4, 8) or words.dtype != torch.int32:
        raise Unreadable
    codes = words.flatten().contiguous().view(torch.uint8)
    if bits == 4:  # give each half of a byte a byte of its own
        codes = codes.short()
        codes = ((codes | codes << 4) & 0x0F0F).view(torch.uint8)
    return (codes.view(-1, 8)[:, list(places)] if places else codes).reshape(len(words), -1).float()
