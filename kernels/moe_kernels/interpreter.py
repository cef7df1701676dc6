"""Repairs to Triton's interpreter (3.6 to 3.8), so that it computes what a GPU would.

It holds bf16 and FP8 as unsigned integers, does bf16 arithmetic on those integers, and rounds
casts to either type wrongly, all without an error.
"""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import torch

from moe_kernels.fp8 import E4M3, E4M3_MAX

_TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": E4M3,
}


@functools.cache
def mend() -> None:
    """Patch the interpreter for this process. Later calls do nothing."""
    from triton.runtime import interpreter

    _mend_casts(interpreter)
    _mend_arithmetic(interpreter)
    _mend_launches(interpreter)


def _mend_casts(interpreter: Any) -> None:
    builder = interpreter.InterpreterBuilder
    stock_convert, stock_cast = interpreter._convert_float, builder.cast_impl
    tl = interpreter.tl
    e4m3_values = torch.arange(256, dtype=torch.uint8).view(E4M3).float().numpy()

    def convert(data: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        known = source.name in _TORCH_TYPES and target.name in _TORCH_TYPES
        if not known or rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return stock_convert(data, source, target, rounding)
        raw = data.flatten().view(np.uint8)
        if source == tl.float8e4nv:
            values = torch.from_numpy(e4m3_values[raw])
        else:
            values = torch.from_numpy(raw).view(_TORCH_TYPES[source.name]).float()
        if target == tl.float8e4nv:
            values = values.clamp(-E4M3_MAX, E4M3_MAX)  # the hardware's conversion saturates
        raw = values.to(_TORCH_TYPES[target.name]).view(torch.uint8).numpy()
        return raw.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)

    def cast(self: Any, value: Any, target: Any) -> Any:
        if tl.bfloat16 in (value.dtype.scalar, target.scalar):
            value = stock_cast(self, value, tl.float32)
        return stock_cast(self, value, target)

    interpreter._convert_float = convert
    builder.cast_impl = cast
    builder.get_bf16 = lambda self, value: cast(self, self.get_fp32(value), tl.bfloat16)


def _mend_arithmetic(interpreter: Any) -> None:
    builder = interpreter.InterpreterBuilder
    stock_binary, stock_dot = builder.binary_op, builder.create_dot
    tl = interpreter.tl

    def widen(self: Any, value: Any) -> Any:
        if value.dtype.scalar in (tl.bfloat16, tl.float8e4nv):
            return self.create_fp_to_fp(value, tl.float32, None)
        return value

    def binary(self: Any, left: Any, right: Any, op: Any) -> Any:
        if not left.dtype.scalar.is_bf16():
            return stock_binary(self, left, right, op)
        result = stock_binary(self, widen(self, left), widen(self, right), op)
        if result.data.dtype == np.bool_:
            return interpreter.TensorHandle(result.data, tl.int1)
        return self.cast_impl(result, tl.bfloat16)

    def dot(self: Any, left: Any, right: Any, total: Any, *options: Any) -> Any:
        if total.dtype.scalar != tl.float32:
            return stock_dot(self, left, right, total, *options)
        # In float32, BLAS would round a row by its place in the tile. A GPU treats all alike.
        product = widen(self, left).data.astype(np.float64) @ widen(self, right).data
        return interpreter.TensorHandle((product + total.data).astype(np.float32), tl.float32)

    # Loop counters are plain integers here, and `integer % constexpr` is left undefined.
    tl.constexpr.__rmod__ = lambda self, other: tl.constexpr(other % self.value)
    builder.binary_op = binary
    builder.create_dot = dot


def _mend_launches(interpreter: Any) -> None:
    stock_launch = interpreter.GridExecutor.__call__
    stock_patch_tensor = interpreter._patch_lang_tensor
    patched: set[str] = set()

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        # A GPU overflows, and reduces rows of NaN, in silence.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return stock_launch(self, *args, **kwargs)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Stock Triton patches its whole language again on every call of a helper, which takes
        # most of a kernel's time. Once per module and launch is enough.
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        stock_patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # It also checks every integer operation for overflow, and discards the answer unless debugging.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(
        options, sanitize_overflow=options.debug
    )
    interpreter.GridExecutor.__call__ = launch
    interpreter.InterpretedFunction.__call__ = call
    interpreter._patch_lang_tensor = patch_tensor
