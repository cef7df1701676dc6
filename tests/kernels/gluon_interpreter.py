"""Runs the Gluon kernels' source on a CPU, on top of Triton's interpreter, which has no Gluon.

Layouts mean nothing here: the compiler checks those. What this models is the concurrency. Every
role of every program is a thread, a seeded draw says which goes on at each barrier, and copies land
as late as it likes. Until a copy lands its target is NaN, and a product reads its operands only
when it is waited for. A hang raises, and so does an arrival that a barrier does not expect.
"""

import importlib
import random
import sys
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

MODULES = ("ring", "queue", "grouped_mlp", "decode")  # each after those that it imports
MOST_POLLS = 100_000
WARP = 32


class Hang(Exception):
    pass


class Schedule:
    """Lets one thread run at a time."""

    def __init__(self, seed):
        self.draw, self.roles, self.copies = random.Random(seed), [], []
        self.paused, self.local, self.warps = threading.Semaphore(0), threading.local(), 0
        self.errors, self.polls = [], 0

    def add(self, function, arguments, warps):
        role = SimpleNamespace(turn=threading.Semaphore(0), ready=lambda: True, copies=deque())
        role.warps, role.pace = warps, self.draw.choice([1, 1, 30])

        def work():
            self.local.role = role
            role.turn.acquire()
            try:
                function(*arguments)
            except Exception as error:
                self.errors.append(error)
            self.roles.remove(role)
            self.paused.release()

        self.roles.append(role)
        self.copies.append(role.copies)
        threading.Thread(target=work, daemon=True).start()

    def pause(self, until=lambda: True):
        role = self.local.role
        role.ready = until
        self.paused.release()
        role.turn.acquire()

    def later(self, action, ordered=True):
        """A warp's own copies land in order. The copy engine's land at any time."""
        if ordered:
            self.local.role.copies.append(action)
        else:
            self.copies.append(deque([action]))

    def run(self):
        while self.roles and not self.errors:
            ready = [role for role in self.roles if role.ready()]
            copies = [queue for queue in self.copies if queue]
            if not (ready or copies) or self.polls > MOST_POLLS:
                raise Hang(f"{len(self.roles)} roles wait for what will never come")
            paces = [role.pace for role in ready] + [2] * len(copies)
            (chosen,) = self.draw.choices([*ready, *copies], paces)
            if isinstance(chosen, deque):
                chosen.popleft()()
            else:
                chosen.turn.release()
                self.paused.acquire()
        if self.errors:
            raise self.errors[0]


class Barrier:
    def __init__(self, count):
        self.count, self.missing, self.bytes, self.phase = count, count, 0, 0

    def arrive(self, count=1, change_in_bytes=0):
        self.missing, self.bytes = self.missing - count, self.bytes + change_in_bytes
        assert self.missing >= 0, "more arrivals than the barrier's count"
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.count, self.phase + 1


class Shared:
    """A view of shared memory. For barriers its one element is a `Barrier`."""

    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, array.shape

    def index(self, index):
        assert 0 <= int(index) < len(self.array)
        return Shared(self.array[int(index)], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def load(self, layout=None):
        handle = interpreter.TensorHandle(self.array.copy(), self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, list(self.shape)))

    def store(self, value):
        self.array[...] = value.handle.data.reshape(self.shape)

    def spoil(self):
        self.array.view(np.uint8)[...] = 0xFF


def install(monkeypatch, seed=0):
    """Define the Gluon kernels anew, on this module's stand-ins."""
    schedule = Schedule(seed)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    with mock.patch.dict(sys.modules, _gluon(schedule)):
        for name in MODULES:
            module = importlib.reload(sys.modules[f"moe_kernels.gpu.hopper.{name}"])
            module.tl = tl  # the interpreter looks for it among a kernel's globals
            module.prefetch = lambda pointers: tl.load(pointers)  # so that addresses are checked


def _gluon(schedule):
    class Kernel(interpreter.InterpretedFunction):
        def run(self, *args, **options):
            schedule.warps = options["num_warps"]
            # Rewriting turns them into strings, and the interpreter knows only "tl.constexpr".
            self.rewrite().__annotations__ = self.fn.__annotations__
            return super().run(*args, **options)

    def jit(function=None, **_):
        return jit if function is None else Kernel(function)

    def descriptor(tensor, block, layout):
        return TensorDescriptor.from_tensor(tensor, block)

    language, hopper = _Language(schedule), _hopper(schedule)
    gluon = SimpleNamespace(jit=jit, constexpr_function=lambda f: f, language=language)
    name = "triton.experimental.gluon"
    return {
        "triton.experimental": SimpleNamespace(gluon=gluon),
        name: gluon,
        f"{name}.language.nvidia": SimpleNamespace(hopper=hopper),
        f"{name}.language.nvidia.hopper": hopper,
        f"{name}.language.nvidia.ampere": SimpleNamespace(mma_v2=lambda *three: tl.dot(*three)),
        f"{name}.nvidia.hopper": SimpleNamespace(
            TensorDescriptor=SimpleNamespace(from_tensor=descriptor)
        ),
    }


class _Language:
    """`gluon.language`. Whatever is not here is Triton's own."""

    shared_memory_descriptor = Shared

    def __init__(self, schedule):
        self.schedule = schedule

    def __getattr__(self, name):
        return (lambda *_, **__: None) if name.endswith("Layout") else getattr(tl, name)

    def barrier(self):
        """A role is one thread here."""

    def num_warps(self):
        return getattr(self.schedule.local, "role", self.schedule).warps

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout):
        return tl.zeros(shape, dtype) + value

    def zeros(self, shape, dtype, layout):
        return tl.zeros(shape, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def allocate_shared_memory(self, dtype, shape, layout, value=None):
        kind = object if dtype == tl.int64 else interpreter._get_np_dtype(dtype)
        memory = Shared(np.empty([int(size) for size in shape], kind), dtype)
        if value is not None:
            memory.store(value)
        elif kind is not object:
            memory.spoil()
        return memory

    def atomic_add(self, pointer, value, sem):
        self.schedule.polls = self.schedule.polls + 1 if value == 0 else 0
        self.schedule.pause()
        return tl.atomic_add(pointer, value, sem=sem)

    def warp_specialize(self, roles, worker_num_warps, worker_num_regs):
        """The last program starts them all, so that programs run side by side."""
        for role, warps in zip(roles, [self.schedule.warps, *worker_num_warps], strict=True):
            self.schedule.add(*role, warps)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            self.schedule.run()


def _hopper(schedule):
    def init(barrier, count):
        barrier.array[0] = Barrier(int(count))

    def wait(barrier, phase):
        schedule.pause(until=lambda parity=int(phase): barrier.array[0].phase % 2 != parity)

    def arrive(barrier, pred=True):
        if pred:
            barrier.array[0].arrive()
            schedule.pause()

    def copy_tile(descriptor, corner, barrier, target):
        def land():
            target.store(descriptor.load(corner))
            barrier.array[0].arrive(0, -target.array.nbytes)

        target.spoil()
        schedule.later(land, ordered=False)

    def copy(target, pointers, mask=None):
        values = tl.load(pointers) if mask is None else tl.load(pointers, mask, other=0.0)
        target.spoil()
        schedule.later(partial(target.store, values))

    def arrive_after_copies(barrier, increment_count):
        assert not increment_count
        schedule.later(partial(barrier.array[0].arrive, WARP * schedule.local.role.warps))

    def start_product(left, right, registers, use_acc, is_async):
        assert is_async and not use_acc
        return lambda: tl.dot(left.load(), right.load())

    def wait_for_product(outstanding, deps):
        schedule.pause()
        return deps[0]()

    return SimpleNamespace(
        warpgroup_mma=start_product,
        warpgroup_mma_wait=wait_for_product,
        tma=SimpleNamespace(async_copy_global_to_shared=copy_tile),
        async_copy=SimpleNamespace(
            async_copy_global_to_shared=copy, mbarrier_arrive=arrive_after_copies
        ),
        mbarrier=SimpleNamespace(
            MBarrierLayout=lambda: None,
            init=init,
            wait=wait,
            arrive=arrive,
            expect=lambda barrier, size: barrier.array[0].arrive(1, int(size)),
        ),
    )
