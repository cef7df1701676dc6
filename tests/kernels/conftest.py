"""The same tests run the Triton kernels on the GPU if there is one, else in the interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM, finding no driver, stubs Triton out

from tests.kernels import sanitizer
from tests.kernels.support import DEVICE


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("backends")
    names = marker.args if marker else ("triton", "native")
    if "launches" in metafunc.fixturenames and not marker:
        names = ("triton",)
    names = [name for name in names if name == "triton" or DEVICE == "cpu"]
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    """With no GPU a test runs on the Triton kernels, and again on the native CPU ones."""
    interpreted = request.param == "triton" and DEVICE == "cpu"
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", str(int(interpreted)))
    if interpreted:
        sanitizer.check_addresses(monkeypatch)
    return request.param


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
