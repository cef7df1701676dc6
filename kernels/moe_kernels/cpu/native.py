"""What Numba lacks here: raw addresses, atomics, and a cache that follows all our files."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import intrinsic

LINE = 64  # bytes in a line of the caches
# No reference counts and no exceptions, so that these run on threads that Python does not know.
OPTIONS = {"_nrt": False, "error_model": "numpy"}
_SOURCES = ("cpu/*.py", "formats/*.py", "config.py", "fp8.py", "reference.py")
native = functools.partial(numba.njit, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


def native_for(variant: object, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`native`, for a closure that is compiled once for each `variant`."""
    return lambda function: native(_named_for(function, variant), **options)


def entry_point(work: Callable[[int], None], variant: object = None) -> Any:
    """Compile `work(address)` as a C function, or load it from Numba's cache on disk."""
    work = _named_for(work, variant)
    function = CFunc(work, ((types.int64,), types.void), locals={}, options=dict(OPTIONS))
    with contextlib.suppress(RuntimeError):  # there is no folder that may be written to
        function._cache = _Cache(work)
    function.compile()
    return function


def _named_for(function: Callable[..., Any], variant: object) -> Callable[..., Any]:
    """Numba makes a function's symbol and its cache's file from its name.

    Under one name, variants that different processes had cached would be linked to each other.
    """
    cpu = cpu_target.target_context.codegen().magic_tuple()
    function.__qualname__ += "_" + hashlib.sha256(repr((variant, cpu)).encode()).hexdigest()[:16]
    return function


class _Cache(FunctionCache):
    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba's own misses changes to callees in other files, and never matches a closure."""
        return signature, _source_digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except (EOFError, pickle.UnpicklingError):  # a damaged file costs only the time to compile
            self.flush()
            return None


@functools.cache
def _source_digest() -> str:
    library = Path(__file__).parents[1]
    paths = [path for files in _SOURCES for path in sorted(library.glob(files))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`address` as a pointer to a NumPy scalar type."""
    kind = types.CPointer(dtype.dtype)

    def build(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), build


@intrinsic
def record(_: Any, address: Any, dtype: Any) -> Any:
    """The record of a NumPy dtype that lies at `address`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype), build


@intrinsic
def fetch_add(_: Any, address: Any, value: Any) -> Any:
    """Add to the int64 at `address` atomically, ordering other memory too. Its earlier value."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        target = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", target, arguments[1], "acq_rel")

    return types.int64(types.int64, types.int64), build


@intrinsic
def yield_cpu(_: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.int32(), build


def _conversion(source: Any, target: Any, convert: Callable[[ir.IRBuilder, Any], Any]) -> Any:
    @intrinsic
    def conversion(_: Any, value: Any) -> Any:
        return target(source), lambda context, builder, _, values: convert(builder, values[0])

    return conversion


_FLOAT, _HALF = ir.FloatType(), ir.HalfType()
bits_of = _conversion(types.float32, types.int32, lambda b, v: b.bitcast(v, ir.IntType(32)))
float_of = _conversion(types.int32, types.float32, lambda b, v: b.bitcast(v, _FLOAT))
from_half = _conversion(
    types.uint16, types.float32, lambda b, v: b.fpext(b.bitcast(v, _HALF), _FLOAT)
)
to_half = _conversion(
    types.float32, types.uint16, lambda b, v: b.bitcast(b.fptrunc(v, _HALF), ir.IntType(16))
)
