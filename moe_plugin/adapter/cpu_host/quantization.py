"""Stand-ins for the kernels that quantize and repack weights."""

from typing import Any

from torch import Tensor

from moe_kernels import fp8
from moe_plugin.adapter.cpu_host.stand_ins import provide


def install() -> None:
    provide(
        "_C",
        prepack_moe_weight,
        static_scaled_fp8_quant,
        dynamic_scaled_fp8_quant,
        dynamic_per_token_scaled_fp8_quant,
    )


def prepack_moe_weight(weight: Tensor, packed: Tensor, _isa: str) -> None:
    packed.copy_(weight)


def static_scaled_fp8_quant(output: Tensor, x: Tensor, scale: Tensor, _group: Any = None) -> None:
    output[: len(x)] = fp8.to_e4m3(x.float(), scale)


def dynamic_scaled_fp8_quant(output: Tensor, x: Tensor, scale: Tensor) -> None:
    output[: len(x)], scale[:] = fp8.quantize(x, x.shape)


def dynamic_per_token_scaled_fp8_quant(
    output: Tensor, x: Tensor, scale: Tensor, limit: Tensor | None
) -> None:
    bounded = x if limit is None else x.clamp(-limit, limit)
    output[: len(x)], scale[: len(x)] = fp8.quantize(bounded, (1, x.shape[1]))
