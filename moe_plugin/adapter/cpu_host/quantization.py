"""Stand-ins for the kernels that quantize and repack weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels import fp8
from moe_plugin.adapter.cpu_host.stand_ins import provide

AWQ = 0  # vLLM's CPUQuantAlgo
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where AWQ keeps each of eight columns in an int32


def install() -> None:
    provide(
        "_C",
        convert_weight_packed_scale_zp,
        prepack_moe_weight,
        static_scaled_fp8_quant,
        dynamic_scaled_fp8_quant,
        dynamic_per_token_scaled_fp8_quant,
    )


def prepack_moe_weight(weight: Tensor, packed: Tensor, _isa: str) -> None:
    packed.copy_(weight)


def convert_weight_packed_scale_zp(
    weight: Tensor, zeros: Tensor, scales: Tensor, algorithm: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Unpack int4 to int8 [..., out, in], with zero points and scales as [..., out, groups]."""
    if algorithm == AWQ:
        values, zeros = _nibbles(weight, AWQ_NIBBLES).mT, _nibbles(zeros, AWQ_NIBBLES)
    else:  # GPTQ packs weights along the input, and stores each zero point less one
        values, zeros = _nibbles(weight.mT, range(8)), _nibbles(zeros, range(8)) + 1
    return values.contiguous(), zeros.mT.contiguous(), scales.mT.contiguous()


def static_scaled_fp8_quant(output: Tensor, x: Tensor, scale: Tensor, _group: Any = None) -> None:
    output[: len(x)] = fp8.to_e4m3(x.float(), scale)


def dynamic_scaled_fp8_quant(output: Tensor, x: Tensor, scale: Tensor) -> None:
    output[: len(x)], scale[:] = fp8.quantize(x, x.shape)


def dynamic_per_token_scaled_fp8_quant(
    output: Tensor, x: Tensor, scale: Tensor, limit: Tensor | None
) -> None:
    bounded = x if limit is None else x.clamp(-limit, limit)
    output[: len(x)], scale[: len(x)] = fp8.quantize(bounded, (1, x.shape[1]))


def _nibbles(packed: Tensor, order: Sequence[int]) -> Tensor:
    shifts = 4 * torch.tensor(order, dtype=torch.int32)
    return ((packed[..., None] >> shifts) & 15).flatten(-2).to(torch.int8)
