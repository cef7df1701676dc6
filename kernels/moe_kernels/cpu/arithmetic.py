"""Rows of float32: reading, rounding, activating and writing them. LLVM vectorizes these loops."""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32, int32, uint16

from moe_kernels import fp8, reference
from moe_kernels.config import ACTIVATIONS
from moe_kernels.cpu.native import bits_of, float_of, from_half, native, pointer, to_half

TYPE_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
BF16, FP16, FP32 = TYPE_CODES.values()
SILU, GELU, GELU_TANH, RELU2, SWIGLU_STEP = map(
    ACTIVATIONS.index, ("silu", "gelu", "gelu_tanh", "relu2", "swiglu_step")
)
# The numbers are the bits of float32 values. A limit or a cap is infinite if there is none.
ACTIVATION = np.dtype(
    [(name, np.int64) for name in ("kind", "limit", "alpha", "beta", "gate_cap", "up_cap")]
)

E4M3_MAX, MIN_AMAX = float32(fp8.E4M3_MAX), float32(fp8.MIN_AMAX)
E4M3_STEP = float32(1 / fp8.E4M3_MAX)
FP16_STEP = float32(1 / reference.FP16_HEADROOM)
ONE, _INFINITY = float32(1), float32(np.inf)
_EXPONENT, _MAGNITUDE = int32(0x7F800000), int32(0x7FFFFFFF)
_SMALLEST_E4M3_NORMAL = int32(float32(2**-6).view(int32))


@native
def size_of(code: int) -> int:
    return 4 if code == FP32 else 2


@native
def read_row(source: int, code: int, target: int, count: int) -> None:
    values, halves = pointer(target, float32), pointer(source, uint16)
    if code == BF16:
        for i in range(count):
            values[i] = float_of(int32(halves[i]) << 16)
    elif code == FP16:
        for i in range(count):
            values[i] = from_half(halves[i])
    else:
        for i in range(count):
            values[i] = pointer(source, float32)[i]


@native
def write_row(source: int, target: int, code: int, count: int) -> None:
    values, halves = pointer(source, float32), pointer(target, uint16)
    if code == BF16:
        for i in range(count):
            halves[i] = bits_of(_to_bf16(values[i])) >> 16
    elif code == FP16:
        for i in range(count):
            halves[i] = to_half(values[i])
    else:
        for i in range(count):
            pointer(target, float32)[i] = values[i]


@native
def fill_row(address: int, value: float, count: int) -> None:
    for i in range(count):
        pointer(address, float32)[i] = value


@native
def add_row(source: int, weight: float32, target: int, count: int) -> None:
    for i in range(count):
        pointer(target, float32)[i] += weight * pointer(source, float32)[i]


@native
def scale_row(address: int, factor: float32, count: int) -> None:
    for i in range(count):
        pointer(address, float32)[i] *= factor


@native
def multiply_rows(source: int, target: int, count: int) -> None:
    for i in range(count):
        pointer(target, float32)[i] *= pointer(source, float32)[i]


@native(fastmath={"reassoc", "contract"})
def dot(first: int, second: int, count: int) -> float32:
    total = float32(0)
    for i in range(count):
        total += pointer(first, float32)[i] * pointer(second, float32)[i]
    return total


@native
def round_to_bf16(address: int, count: int) -> None:
    values = pointer(address, float32)
    for i in range(count):
        values[i] = _to_bf16(values[i])


@native
def round_to_fp16(address: int, count: int) -> None:
    """One group, scaled down on the way if it would overflow. `reference.rounded`."""
    values = pointer(address, float32)
    scale = _ceil_to_power_of_two(max(_peak(address, count) * FP16_STEP, ONE))
    inverse = ONE / scale
    for i in range(count):
        values[i] = from_half(to_half(values[i] * inverse)) * scale


@native
def round_to_e4m3(address: int, count: int, static_scale: int, ue8m0: bool) -> float32:
    """Replace one group with its values in e4m3, and return their scale. `reference.rounded`.

    `static_scale` is the address of the scale to use, or zero.
    """
    values = pointer(address, float32)
    if static_scale:
        scale = pointer(static_scale, float32)[0]
    else:
        scale = max(_peak(address, count), MIN_AMAX) * E4M3_STEP
        if ue8m0:
            scale = _ceil_to_power_of_two(scale)
    inverse = ONE / scale
    for i in range(count):
        value = _clamp(values[i] * inverse, -E4M3_MAX, E4M3_MAX)
        # Adding 1.5 × 2 ** 20 times the value's power of two leaves it three bits of mantissa.
        power = max(int32(bits_of(value) & _EXPONENT), _SMALLEST_E4M3_NORMAL)
        shifter = float_of(power) * float32(1.5 * 2**20)
        values[i] = (value + shifter) - shifter
    return scale


@native
def activate(gate_row: int, up_row: int, count: int, activation: Any) -> None:
    """Into the gate's row. `activation` is an `ACTIVATION`. `reference.activate`."""
    gates, ups = pointer(gate_row, float32), pointer(up_row, float32)
    kind, limit = activation.kind, float_of(activation.limit)
    if limit < _INFINITY:
        gate_limit = _INFINITY if kind == SWIGLU_STEP else limit
        for i in range(count):
            gates[i] = _clamp(gates[i], -_INFINITY, gate_limit)
            ups[i] = _clamp(ups[i], -limit, limit)
    if kind == SILU:
        alpha, beta = float_of(activation.alpha), float_of(activation.beta)
        for i in range(count):
            gates[i] = gates[i] / (ONE + exp(-alpha * gates[i])) * (ups[i] + beta)
    elif kind == GELU:
        for i in range(count):
            gates[i] = gates[i] * (0.5 + 0.5 * math.erf(gates[i] * 0.5**0.5)) * ups[i]
    elif kind == GELU_TANH:  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        for i in range(count):
            gate = gates[i]
            twice = float32(1.5957691216057308) * gate * (ONE + float32(0.044715) * gate * gate)
            gates[i] = gate / (ONE + exp(-twice)) * ups[i]
    elif kind == RELU2:
        for i in range(count):
            gate = _clamp(gates[i], float32(0), _INFINITY)
            gates[i] = gate * gate * ups[i]
    elif kind == SWIGLU_STEP:
        for i in range(count):
            gates[i] = _clamp(gates[i] / (ONE + exp(-gates[i])), -_INFINITY, limit) * ups[i]
    else:
        _cap_softly(up_row, float_of(activation.up_cap), count)
        for i in range(count):
            ups[i] /= ONE + exp(-gates[i])
        _cap_softly(gate_row, float_of(activation.gate_cap), count)
        multiply_rows(up_row, gate_row, count)


@native
def _cap_softly(address: int, cap: float32, count: int) -> None:
    """`cap * tanh(value / cap)`. Near zero a series stands in, since the exponential cancels."""
    values = pointer(address, float32)
    for i in range(count if cap < _INFINITY else 0):
        ratio = values[i] / cap
        square = ratio * ratio
        series = float32(2 / 15) + square * (float32(-17 / 315) + square * float32(62 / 2835))
        near = values[i] * (ONE + square * (float32(-1 / 3) + square * series))
        far = cap - (cap + cap) / (ONE + exp(ratio + ratio))
        values[i] = near if square < float32(1 / 16) else far


@native(fastmath={"contract"})
def exp(value: float32) -> float32:
    """To a few units in the last place, from e ** −87 to e ** 88. `math.exp` is not a vector."""
    value = _clamp(value, float32(-87), float32(88))
    shifted = value * float32(math.log2(math.e)) + float32(1.5 * 2**23)  # its last bits are whole
    whole = shifted - float32(1.5 * 2**23)
    rest = value - whole * float32(0.693359375) - whole * float32(math.log(2) - 0.693359375)
    series = float32(1 / 720) + rest * float32(1 / 5040)
    series = float32(1 / 24) + rest * (float32(1 / 120) + rest * series)
    series = ONE + rest * (ONE + rest * (float32(1 / 2) + rest * (float32(1 / 6) + rest * series)))
    return series * float_of((bits_of(shifted) + 127) << 23)


@native
def _clamp(value: float32, low: float32, high: float32) -> float32:
    """NaN stays NaN."""
    value = low if value < low else value
    return high if value > high else value


@native
def _to_bf16(value: float32) -> float32:
    bits = bits_of(value)
    rounded = float_of((bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF)
    return rounded if value == value else float32(np.nan)


@native
def _peak(address: int, count: int) -> float32:
    """Magnitudes are compared as integers, whose maximum LLVM may take in any order."""
    peak = int32(0)
    for i in range(count):
        peak = max(peak, int32(pointer(address, int32)[i] & _MAGNITUDE))
    return float_of(peak)


@native
def _ceil_to_power_of_two(scale: float32) -> float32:
    return float_of((bits_of(scale) + 0x7FFFFF) & _EXPONENT)
