"""A quick way to run the small integer kernels that vLLM launches in every step.

Triton's interpreter takes a millisecond over each. This runs the same source with NumPy in the
place of `triton.language`, of which these kernels use only a few words.
"""

import ctypes
import functools
import itertools
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.worker.gpu import block_table, input_batch

KERNELS = {
    block_table: ("_gather_block_tables_kernel", "_compute_slot_mappings_kernel"),
    input_batch: (
        "_prepare_pos_seq_lens_kernel",
        "_combine_sampled_and_draft_tokens_kernel",
        "_get_num_sampled_and_rejected_kernel",
        "_post_update_kernel",
    ),
}
LAUNCH_OPTIONS = ("num_warps", "num_stages")
FIRST_ADDRESS, ADDRESSES = 4096, 2**48


def install() -> None:
    for module, names in KERNELS.items():
        for name in names:
            setattr(module, name, Kernel(getattr(module, name).fn))


class Pointer:
    """One index, or an array of them, into all of memory as an array of one type."""

    __array_ufunc__ = None

    def __init__(self, memory: np.ndarray, index: Any) -> None:
        self.memory, self.index = memory, index

    @classmethod
    def at(cls, address: int, dtype: str) -> "Pointer":
        memory = _memory(dtype)
        return cls(memory, (address - FIRST_ADDRESS) // memory.itemsize)

    def __add__(self, offset: Any) -> "Pointer":
        wide = offset if isinstance(offset, int) else offset.astype(np.int64)
        return Pointer(self.memory, self.index + wide)

    def __sub__(self, offset: Any) -> "Pointer":
        return self + -offset

    def load(self, mask: Any = None, other: int = 0) -> Any:
        if mask is None:
            return (
                self.memory.item(self.index)
                if isinstance(self.index, int)
                else self.memory[self.index]
            )
        mask = np.broadcast_to(mask, self.index.shape)
        values = np.full(mask.shape, other, self.memory.dtype)
        values[mask] = self.memory[self.index[mask]]
        return values

    def store(self, values: Any, mask: Any = None) -> None:
        if mask is None:
            self.memory[self.index] = values
        else:
            self.memory[self.index[mask]] = values[mask] if np.ndim(values) else values


class Kernel:
    def __init__(self, function: Any) -> None:
        self.grid: tuple[int, ...] = ()
        self.program: tuple[int, ...] = ()
        language = SimpleNamespace(
            program_id=lambda axis: self.program[axis],
            num_programs=lambda axis: self.grid[axis],
            load=Pointer.load,
            store=Pointer.store,
            range=range,
            arange=np.arange,
            maximum=np.maximum,
            where=np.where,
            int32="int32",
        )
        words = {"tl": language, "_load_ptr": lambda place, dtype: Pointer.at(place.load(), dtype)}
        self.fn = FunctionType(
            function.__code__, function.__globals__ | words, argdefs=function.__defaults__
        )

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        positional = list(map(_argument, args))
        named = {
            key: _argument(value) for key, value in kwargs.items() if key not in LAUNCH_OPTIONS
        }
        self.grid = grid
        for self.program in itertools.product(*map(range, grid)):
            self.fn(*positional, **named)


def _argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Pointer.at(value.data_ptr(), str(value.dtype).removeprefix("torch."))
    return value


@functools.cache
def _memory(dtype: str) -> np.ndarray:
    everything = (ctypes.c_char * ADDRESSES).from_address(FIRST_ADDRESS)
    return np.frombuffer(memoryview(everything), dtype)
