"""What compute-sanitizer and a real scheduler would expose, for the interpreter."""

import mmap

import numpy as np
import torch


def check_addresses(monkeypatch):
    """Fail any load, store or atomic outside the tensors that the kernel was given."""
    from triton.runtime import interpreter

    from moe_kernels.interpreter import mend

    mend()
    builder, spans = interpreter.InterpreterBuilder, []
    stock_launch = interpreter.GridExecutor.__call__

    def launch(self, *args, **kwargs):
        spans[:] = [_span(tensor) for tensor in _tensors((*args, *kwargs.values()))]
        return stock_launch(self, *args, **kwargs)

    def guard(name, pointers_at, mask_at):
        stock = getattr(builder, name)

        def guarded(self, *args, **kwargs):
            mask = args[mask_at]
            mask = mask if isinstance(mask, np.ndarray) else mask.data
            used = args[pointers_at].data[mask.astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in spans), "out of bounds"
            return stock(self, *args, **kwargs)

        monkeypatch.setattr(builder, name, guarded)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)


def poison_workspace(monkeypatch):
    """Fill new floats with NaN and new integers with a value that is no valid index."""
    stock = torch.Tensor.new_empty

    def new_empty(self, *args, **kwargs):
        tensor = stock(self, *args, **kwargs)
        tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0x3F)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def sparse(elements, dtype, device):
    """A flat tensor that takes no CPU memory until it is written."""
    if device != "cpu":
        return torch.empty(elements, dtype=dtype, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, flags), dtype=dtype)


def reverse_schedule(monkeypatch):
    """Run every grid's programs last to first, and every atomic's lanes too."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    set_index, atomic = builder.set_grid_idx, builder.create_atomic_rmw

    def flipped(handle):
        return interpreter.TensorHandle(np.flip(handle.data).copy(), handle.dtype)

    def set_reversed(self, *index):
        set_index(self, *(size - 1 - i for size, i in zip(self.grid_dim, index, strict=True)))

    def reversed_atomic(self, op, pointers, values, mask, *rest):
        return flipped(atomic(self, op, flipped(pointers), flipped(values), flipped(mask), *rest))

    monkeypatch.setattr(builder, "set_grid_idx", set_reversed)
    monkeypatch.setattr(builder, "create_atomic_rmw", reversed_atomic)


def run_last_programs(monkeypatch, module, count):
    """Have `module` run only the last `count` programs of its one-dimensional grids."""
    from triton.runtime.interpreter import InterpreterBuilder

    stock = module.launch

    def launch(kernel, grid, *args, **options):
        def set_index(self, x, y, z):
            self.grid_idx = (grid[0] - count + x, y, z)

        with monkeypatch.context() as patch:
            patch.setattr(InterpreterBuilder, "set_grid_idx", set_index)
            stock(kernel, (count,), *args, **options)

    monkeypatch.setattr(module, "launch", launch)


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument
        elif hasattr(argument, "block_shape"):  # a descriptor
            yield argument.base


def _span(tensor):
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.dtype.itemsize
