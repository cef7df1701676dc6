"""What the first launches of decode and of a batch have in common: they route, and quantize `x`."""

from typing import Any, NamedTuple

from torch import Tensor

from moe_kernels.config import Experts
from moe_kernels.gpu.operands import layer_of, matrices
from moe_kernels.gpu.quantize import VALUES_PER_WARP, quantized_like
from moe_kernels.gpu.routing import CHOICE_ARGUMENTS, Choices, dense

# One compiled kernel must serve every value and alignment of these arguments.
UNSPECIALIZED = (*CHOICE_ARGUMENTS, "expert_map", "num_local", "tokens", "a13_scale")


class FirstLaunch(NamedTuple):
    arguments: dict[str, Any]
    quantizers: int  # the programs that quantize
    x: Tensor  # as the first product takes it, once the launch is done
    x_scale: Tensor | None


def first_launch(
    x: Tensor, x_scale: Tensor | None, choices: Choices, experts: Experts, warps: int
) -> FirstLaunch:
    """For a kernel of `warps` warps, each of which routes one token at a time."""
    values, scale, quantizers = quantized_like(x, experts, warps)
    arguments = {
        # For the programs that route.
        **choices.arguments(),
        "expert_map": dense(experts.expert_map),
        "num_local": experts.num_local,
        "tokens": len(x),
        "TOKENS": warps,
        # For the programs that quantize.
        "x": matrices(x),
        "a13_scale": experts.a13_scale,
        "values": values,
        "scale": scale,
        "LAYER": layer_of(experts),
        "VALUES": warps * VALUES_PER_WARP,
        "num_warps": warps,
    }
    if values is None:
        return FirstLaunch(arguments, quantizers, x, x_scale)
    return FirstLaunch(arguments, quantizers, values, scale)
