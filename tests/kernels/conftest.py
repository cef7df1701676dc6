"""The same tests run the Triton kernels on the GPU if there is one, else in the interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM, finding no driver, stubs Triton out

from tests.kernels import sanitizer
from tests.kernels.support import DEVICE


@pytest.fixture(autouse=True)
def run_triton(monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "1" if DEVICE == "cpu" else "0")
    if DEVICE == "cpu":
        sanitizer.check_addresses(monkeypatch)


@pytest.fixture
def poisoned(monkeypatch):
    sanitizer.poison_workspace(monkeypatch)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched so far."""
    from triton.runtime.jit import KernelInterface

    names, stock = [], KernelInterface.__getitem__

    def record(kernel, grid):
        names.append(kernel.__name__)
        return stock(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    return names
