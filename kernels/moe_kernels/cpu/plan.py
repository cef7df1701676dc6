"""Native calls whose records are made once for each layout of the arguments.

Python is slow after a layer's weights have swept the caches. So checking arguments and sizing work
happen once for the same shapes, strides, types and options, and a call only fills in addresses.
"""

from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe_kernels.cpu import threads
from moe_kernels.cpu.native import LINE
from moe_kernels.fp8 import cdiv

MOST_PLANS = 1024
Arguments = Mapping[str, Any]
T = TypeVar("T")


class At(NamedTuple):
    """An address in the argument of this name or, with no name, in the workspace."""

    name: str | None
    offset: int = 0


Field = int | At


class Plan:
    """It holds no tensor and no address, so it keeps nothing alive and never goes stale."""

    def __init__(self) -> None:
        self._calls: list[tuple[Any, array[int], list[tuple[int, str | None]], int]] = []
        self._workspace_bytes = 0

    def reserve(self, size: int) -> At:
        start = self._workspace_bytes
        self._workspace_bytes += cdiv(size, LINE) * LINE
        return At(None, start)

    def add(self, function: Any, fields: tuple[Field, ...], count: int) -> None:
        """`function` will run on `count` threads, with a record of these fields."""
        record = threads.job_record(f.offset if isinstance(f, At) else f for f in fields)
        first = len(record) - len(fields)
        slots = [(slot, f.name) for slot, f in enumerate(fields, first) if isinstance(f, At)]
        self._calls.append((function, record, slots, count))

    def run(self, like: Tensor, arguments: Arguments) -> None:
        workspace = like.new_empty(self._workspace_bytes, dtype=torch.uint8)
        base = workspace.data_ptr()
        for function, template, slots, count in self._calls:
            record = template[:]
            for slot, name in slots:
                record[slot] += base if name is None else arguments[name].data_ptr()
            threads.start(function, record, count)


def address_of(arguments: Arguments, name: str) -> Field:
    """Zero for an argument that is absent."""
    return 0 if arguments.get(name) is None else At(name)


_REMEMBERED: dict[tuple[Any, ...], Any] = {}


def remembered(make: Callable[[Arguments, int], T], arguments: Arguments) -> T:
    """`make(arguments, threads)`, which may depend on no tensor's values or address."""
    count = threads.available()
    layouts = [
        (value.dtype, value.shape, value.stride(), value.is_cpu)
        if isinstance(value, Tensor)
        else tuple(value)
        if type(value) is list
        else value
        for value in arguments.values()
    ]
    key = (make, count, *layouts)
    try:
        return _REMEMBERED[key]
    except KeyError:
        if len(_REMEMBERED) >= MOST_PLANS:
            _REMEMBERED.clear()
    made = _REMEMBERED[key] = make(arguments, count)
    return made
