"""Running native code on torch's own pool of threads, and sharing its work out.

A second pool would compete with torch's for the cores. Threads draw tickets for items of work, and
wait only for items that another has drawn, so one that the system is slow to schedule delays no
item that it does not hold.
"""

import ctypes
import os
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from moe_kernels.cpu.native import fetch_add, native, yield_cpu

# The library that `torch._C` links to, whichever OpenMP that is.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None

_COUNTERS = ("threads_started", "tickets", "finished")
_STARTED, _TICKETS, _FINISHED = 0, 8, 16


def available() -> int:
    return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))


def job_layout(*fields: str | tuple[str, np.dtype]) -> np.dtype:
    """The record that a job's threads share: its counters, then these. A bare name is an int64."""
    return np.dtype([(f, np.int64) if isinstance(f, str) else f for f in (*_COUNTERS, *fields)])


def run(function: Any, fields: tuple[int, ...], threads: int) -> None:
    """Call `function` on up to `threads` threads, with the address of a record of `fields`."""
    start(function, job_record(fields), threads)


def job_record(fields: Iterable[int]) -> "array[int]":
    return array("q", (0, 0, 0, *fields))


def start(function: Any, record: "array[int]", threads: int) -> None:
    """Returns when every thread has."""
    _parallel(function.address, record.buffer_info()[0], threads, 0)


def float_field(value: float) -> int:
    """The bits of a float32, which `native.float_of` reads back."""
    return array("i", array("f", [value]).tobytes())[0]


@native
def thread_number(job: int) -> int:
    """Ask once."""
    return fetch_add(job + _STARTED, 1)


@native
def draw_ticket(job: int) -> int:
    return fetch_add(job + _TICKETS, 1)


@native
def finish_item(job: int) -> None:
    fetch_add(job + _FINISHED, 1)


@native
def wait_for_items(job: int, count: int) -> None:
    while fetch_add(job + _FINISHED, 0) < count:
        yield_cpu()
