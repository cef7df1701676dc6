"""The three steps that every path is made of: quantize, multiply, activate."""

import math

import triton
import triton.language as tl

from moe_kernels import fp8, reference

MIN_AMAX = tl.constexpr(fp8.MIN_AMAX)
E4M3_STEP = tl.constexpr(1 / fp8.E4M3_MAX)
LOG2_E = tl.constexpr(math.log2(math.e))
FP16_STEP = tl.constexpr(1 / reference.FP16_HEADROOM)


@triton.jit
def encode(
    values: tl.tensor, static_scale: tl.tensor, DTYPE: tl.constexpr, LAYER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Round [rows, group] to the weights' type, with a scale per row. `reference.rounded`."""
    values = values.to(tl.float32)
    scale = tl.full((values.shape[0],), 1.0, tl.float32)
    if static_scale is not None:
        scale *= tl.load(static_scale).to(tl.float32)
    elif LAYER.fp8_activations:
        scale = dynamic_scale(_peak(values), LAYER)
    elif LAYER.inner_scaled:
        scale = _ceil_to_power_of_two(tl.maximum(_peak(values) * FP16_STEP, 1.0))
    if LAYER.inner_scaled:
        values = scaled(values, scale)
    return values.to(DTYPE), scale  # the conversion to e4m3 saturates


@triton.jit
def dynamic_scale(peak: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """The scale that brings values of magnitude up to `peak` into the range of e4m3."""
    scale = tl.maximum(peak, MIN_AMAX) * E4M3_STEP
    if LAYER.ue8m0:
        scale = _ceil_to_power_of_two(scale)
    return scale


@triton.jit
def scaled(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # An exact reciprocal: 16-bit inputs often land on ties, which must break as on the CPU.
    return values * tl.expand_dims(tl.div_rn(1.0, scale), -1)


@triton.jit
def accumulate(
    total: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    WEIGHTS_FIRST: tl.constexpr,
) -> tl.tensor:
    """Add the product of `x` [tokens, k] and `w` [rows, k] to `total`.

    `total` is [rows, tokens] if `WEIGHTS_FIRST`, else [tokens, rows]: the matrix instruction needs
    64 on its first axis and only 8 on its second. `x_scale` is [tokens] and `w_scale` a scalar or
    [rows]; the second or both may be None.
    """
    left = w if WEIGHTS_FIRST else x
    right = tl.trans(x if WEIGHTS_FIRST else w)
    if x_scale is None:
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        # A fresh product for each group, which also keeps FP8's short accumulator out of the sum.
        scale = tl.expand_dims(x_scale, 0 if WEIGHTS_FIRST else 1)
        if w_scale is not None:
            scale *= by_row(w_scale, WEIGHTS_FIRST)
        total += tl.dot(left, right, input_precision="ieee") * scale
    return total


@triton.jit
def by_row(values: tl.tensor, WEIGHTS_FIRST: tl.constexpr) -> tl.tensor:
    """A scalar, or a value for each weight row, in a form that broadcasts over such a `total`."""
    return values if len(values.shape) == 0 else tl.expand_dims(values, 1 if WEIGHTS_FIRST else 0)


@triton.jit
def activate(first: tl.tensor, second: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """`reference.activate`, of gate and up in the order in which `w13` has them."""
    gate, up = (second, first) if LAYER.up_first else (first, second)
    if LAYER.limit > 0:
        up = tl.clamp(up, -LAYER.limit, LAYER.limit, propagate_nan=tl.PropagateNan.ALL)
    if LAYER.beta != 0:
        up += LAYER.beta
    return open_gate(gate, LAYER) * _capped(up, LAYER.up_cap)


@triton.jit
def open_gate(gate: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """The gate's factor. It is the whole activation of experts that have no up rows."""
    if LAYER.activation != "swiglu_step":
        gate = _limited(gate, LAYER.limit)
    if LAYER.activation == "gelu":
        opened = gate * (0.5 + 0.5 * tl.erf(gate * 0.7071067811865476))
    elif LAYER.activation == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        opened = _times_sigmoid(gate, 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate))
    elif LAYER.activation == "relu2":
        positive = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
        opened = positive * positive
    elif LAYER.activation == "swiglu_step":
        opened = _limited(_times_sigmoid(gate, gate), LAYER.limit)
    else:
        tl.static_assert(LAYER.activation == "silu" or LAYER.activation == "situ")
        opened = _times_sigmoid(_capped(gate, LAYER.gate_cap), gate * LAYER.alpha)
    return opened


@triton.jit
def _limited(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT > 0:
        values = tl.minimum(values, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return values


@triton.jit
def _capped(values: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(values / CAP)`. Near zero the exponential's form cancels, so a series serves."""
    if CAP > 0:
        z = values * (1 / CAP)
        square = z * z
        series = 1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
        far = CAP - 2 * CAP / (1.0 + tl.exp2(z * (2 * LOG2_E)))
        values = tl.where(square < 1 / 16, values * series, far)
    return values


@triton.jit
def _times_sigmoid(gate: tl.tensor, values: tl.tensor) -> tl.tensor:
    """`exp2` is one instruction, where `exp` takes four."""
    return gate / (1.0 + tl.exp2(values * -LOG2_E))


@triton.jit
def _peak(values: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude, compared as integers: a warp reduces those in one step."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)


@triton.jit
def _ceil_to_power_of_two(scale: tl.tensor) -> tl.tensor:
    bits = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return bits.to(tl.float32, bitcast=True)
