"""How far a right kernel may be from the reference, element by element."""

import torch
from torch import Tensor

from moe_kernels import reference
from moe_kernels.config import Experts

FLOAT32_SUM_ERROR = 2.0**-17
FP8_SUM_ERROR = 2.0**-9  # Hopper's FP8 instruction keeps about 14 bits of a running sum
TENSOR_CORE_SUM_ERROR = 2.0**-14  # the 16-bit instructions truncate, where an adder would round


class KernelMismatch(RuntimeError):
    """A kernel's result is not the reference's."""


def tolerance(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    out_dtype: torch.dtype,
    x_scale: Tensor | None = None,
) -> Tensor:
    """The error allowed in each element of `fused_experts`, and zero where nothing is added.

    It has three parts: the order of summation; the rounding of each expert's output and of their
    sum to `out_dtype`; and intermediate values so near a rounding boundary that the first part
    decides which way they go. The last is rare but large in FP8, so it is granted only to the
    outputs of the values that are in fact that near.
    """
    sum_error = FLOAT32_SUM_ERROR
    if x.is_cuda and experts.operand_dtype != torch.float32:
        sum_error = FP8_SUM_ERROR if experts.fp8_activations else TENSOR_CORE_SUM_ERROR
    limits = torch.finfo(out_dtype)
    inputs = reference.rounded_input(x, x_scale, experts)
    rounding, variance = torch.zeros_like(inputs), torch.zeros_like(inputs)
    for expert, tokens, slots in reference.assignments(ids, experts):
        w13 = reference.matrix(experts, "w13", expert)
        before, weight = reference.router_factors(weights[tokens, slots, None], experts)
        sums = reference.linear(inputs[tokens], w13) * before
        gate, up = reference.gate_and_up(reference.biased(sums, experts.w13_bias, expert), experts)
        inner = reference.activate(gate, up, experts)
        doubt = sum_error * (inner.abs() + _rms(inner))
        for moved in ((gate + sum_error * _rms(gate), up), (gate, up + sum_error * _rms(up))):
            doubt += (reference.activate(*moved, experts) - inner).abs()
        low, middle, high = (
            reference.rounded(inner + sign * doubt, experts.a2_scale, experts)
            for sign in (-1, 0, 1)
        )
        w2 = reference.matrix(experts, "w2", expert).T
        outputs = reference.biased(middle @ w2, experts.w2_bias, expert) * weight
        steps = outputs.abs() + limits.smallest_normal * weight.abs().clamp(min=1)
        rounding.index_add_(0, tokens, limits.eps * steps + sum_error * _rms(outputs))
        variance.index_add_(0, tokens, (high - low).square() @ w2.square() * weight.square())
    return rounding + 2 * variance.sqrt()


def compare(what: str, got: Tensor, expected: Tensor, allowed: Tensor | float) -> None:
    """Raise `KernelMismatch` unless every element is within `allowed`. NaN never is."""
    if got.shape != expected.shape:
        raise KernelMismatch(f"{what}: shape {list(got.shape)}, not {list(expected.shape)}")
    excess = (got.double() - expected.double()).abs() - allowed
    if wrong := int((~(excess <= 0)).sum()):
        worst = torch.unravel_index(excess.nan_to_num(torch.inf).argmax(), excess.shape)
        raise KernelMismatch(
            f"{what}: {wrong} of {got.numel()} elements differ from the reference; the worst, at "
            f"{[int(i) for i in worst]}, is {got[worst].item():.6g} for "
            f"{expected[worst].item():.6g}"
        )


def row_errors(got: Tensor, expected: Tensor) -> Tensor:
    """Each row's error over its length. Zero where both are zero, and infinite if not finite."""
    distance = (got.double() - expected.double()).norm(dim=1)
    relative = (distance / expected.double().norm(dim=1)).nan_to_num(torch.inf, torch.inf)
    return relative.masked_fill(distance == 0, 0)


def dense_weights(weights: Tensor, ids: Tensor, num_experts: int) -> Tensor:
    """[tokens, experts] weights, in which the order of choices and identity experts don't show."""
    real = (ids >= 0) & (ids < num_experts)
    blank = weights.new_zeros(len(ids), num_experts, dtype=torch.float32)
    return blank.scatter_add(1, ids.long() * real, weights.float() * real)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean(1, keepdim=True).sqrt()
