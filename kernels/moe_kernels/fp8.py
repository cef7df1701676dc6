"""FP8 (e4m3) values with one scale per block, and the UE8M0 form of those scales.

A UE8M0 scale is an unsigned byte b that stands for 2 ** (b − 127). It comes loose (uint8 or
float8_e8m0fnu) or four to an int32 along the last dimension, lowest byte first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
MIN_AMAX = 1e-10  # gives a block of zeros a scale that can be inverted
UE8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu, torch.int32)
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, *UE8M0_DTYPES)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def quantize(
    tensor: Tensor,
    block_shape: Sequence[int],
    *,
    ue8m0: bool = False,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize [..., rows, columns] to e4m3 values and a float32 scale for each block.

    Blocks at the edges may be partial. With `ue8m0` the scales are powers of two. If `tensor` is
    already quantized in these blocks, pass its `scale` and the product is requantized.
    """
    _check_blocks("tensor", tensor, block_shape)
    values = tensor.float() if scale is None else dequantize(tensor, scale, block_shape)
    blocks = _to_blocks(values, block_shape)
    new_scale = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=MIN_AMAX) * (1 / E4M3_MAX)
    if ue8m0:
        new_scale = ceil_to_power_of_two(new_scale)
    return _from_blocks(to_e4m3(blocks, new_scale), tensor).contiguous(), new_scale[..., 0, :, 0]


def dequantize(values: Tensor, scale: Tensor, block_shape: Sequence[int]) -> Tensor:
    """Multiply each block of [..., rows, columns] by its float or UE8M0 scale, in float32."""
    _check_blocks("values", values, block_shape)
    rows, columns = map(cdiv, values.shape[-2:], block_shape)
    needed = (*values.shape[:-2], rows, stored_width(columns, scale.dtype))
    if scale.shape != needed:
        raise ValueError(
            f"scale has shape {list(scale.shape)}; {list(values.shape)} values in blocks of "
            f"{list(block_shape)} need {list(needed)}"
        )
    blocks = _to_blocks(_to_float(values), block_shape)
    blocks *= scale_to_float(scale)[..., :, None, :columns, None]
    return _from_blocks(blocks, values)


def to_e4m3(values: Tensor, scale: Tensor) -> Tensor:
    """Round `values / scale` to e4m3, saturating. One reciprocal per scale, as in the kernels."""
    return (values * scale.reciprocal()).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3)


def ceil_to_power_of_two(scale: Tensor) -> Tensor:
    """Round positive float32 values up to powers of two, exactly."""
    return ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def pack_ue8m0(scale: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """Store power-of-two scales as UE8M0, four to an int32 or loose. Waits for the device."""
    if dtype not in UE8M0_DTYPES:
        raise ValueError(f"dtype is {dtype}; it needs to be one of {UE8M0_DTYPES}")
    exponents = (scale.float().view(torch.int32) >> 23).to(torch.uint8)
    if not (unpack_ue8m0(exponents) == scale).all():
        raise ValueError(
            "scale holds values that are not powers of two; requantize first with "
            "quantize(values, block_shape, scale=scale, ue8m0=True)"
        )
    if dtype == torch.int32:
        exponents = pad(exponents, (0, -scale.shape[-1] % 4), value=127)
    return _view_last(exponents, dtype)


def unpack_ue8m0(scale: Tensor, count: int | None = None) -> Tensor:
    """Read UE8M0 scales as float32, keeping the first `count` of the last dimension."""
    if scale.dtype not in UE8M0_DTYPES:
        raise ValueError(f"scale has dtype {scale.dtype}; it needs one of {UE8M0_DTYPES}")
    exponents = _view_last(scale, torch.uint8)[..., :count].int()
    return (exponents << 23).clamp(min=1 << 22).view(torch.float32)  # byte 0 is subnormal


def scale_to_float(scale: Tensor) -> Tensor:
    """Any of `SCALE_DTYPES` as float32."""
    return unpack_ue8m0(scale) if scale.dtype in UE8M0_DTYPES else scale.float()


def stored_width(count: int, dtype: torch.dtype) -> int:
    """How many elements of `dtype` hold `count` scales."""
    return cdiv(count, 4) if dtype == torch.int32 else count


def take(tensor: Tensor, rows: Tensor | tuple[Tensor, ...]) -> Tensor:
    """`tensor[rows]`, which torch lacks for some 8-bit types and devices."""
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return bits[rows].view(tensor.dtype)


def _view_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterpret the last dimension's bytes, whatever the strides."""
    tensor = torch.atleast_1d(tensor)
    width = tensor.shape[-1] * tensor.dtype.itemsize // dtype.itemsize
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    return dense.copy_(tensor.flatten()).view(dtype).view(*tensor.shape[:-1], width)


def _to_float(values: Tensor) -> Tensor:
    """A float32 copy. On a CPU torch converts e4m3 one value at a time, and fp16 in vectors."""
    if values.dtype != E4M3 or not values.is_cpu or not values.numel():
        return values.to(torch.float32, copy=True)
    signed = values.view(torch.int8)
    if signed.max() == 0x7F or values.view(torch.uint8).max() == 0xFF:  # the two NaNs
        return values.float()
    # e4m3 is fp16 with one exponent bit fewer, and so a bias smaller by 8.
    bits = signed.to(torch.int16).mul_(1 << 7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(2.0**8)


def _check_blocks(name: str, tensor: Tensor, block_shape: Sequence[int]) -> None:
    if tensor.ndim < 2 or not tensor.is_floating_point():
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)}; it needs to be floating "
            "point with at least two dimensions"
        )
    if len(block_shape) != 2 or min(block_shape) < 1:
        raise ValueError(f"block_shape is {block_shape}; it needs two positive sizes")


def _to_blocks(values: Tensor, block_shape: Sequence[int]) -> Tensor:
    """[..., row blocks, block rows, column blocks, block columns], padded with zeros."""
    (rows, columns), (height, width) = values.shape[-2:], block_shape
    if rows % height or columns % width:
        values = pad(values, (0, -columns % width, 0, -rows % height))
    return values.reshape(
        *values.shape[:-2], cdiv(rows, height), height, cdiv(columns, width), width
    )


def _from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : like.shape[-2], : like.shape[-1]]
